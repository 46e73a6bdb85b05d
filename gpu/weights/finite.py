"""Looks through an update for NaN and infinity, which a training run that has diverged leaves behind."""

from concurrent.futures import ThreadPoolExecutor

import torch

from ...protocol.errors import ConfigError
from ...protocol.host_limits import usable_cores
from ...protocol.model_info import ModelInfo
from ..parallel.world import World
from .files import DTYPES, FileTensor, list_tensors

VALUES_AT_ONCE = 2**20
WIDE_RANGE = torch.bfloat16, torch.float32


def refuse_non_finite(model: ModelInfo, world: World) -> None:
    """The ranks share the work. GGUF files, which no trainer writes, are left out."""
    models = [model, model.drafter] if model.drafter else [model]
    for file in (file for info in models if not info.gguf_types for file in info.weight_files):
        if file.endswith(".safetensors") and (name := _first_non_finite(file, world)):
            raise ConfigError(f"tensor {name} holds NaN or an infinity; check whether the training has diverged")


def _first_non_finite(file: str, world: World) -> str | None:
    entries = list_tensors([file])[world.rank :: world.config.ranks]
    with ThreadPoolExecutor(usable_cores()) as pool:
        verdicts = pool.map(_is_finite, entries)
        return next((entry.name for entry, is_finite in zip(entries, verdicts, strict=True) if not is_finite), None)


def _is_finite(entry: FileTensor) -> bool:
    """A sum is many times faster than a test of each value. Other dtypes are widened first, a part at a time."""
    if entry.dtype not in DTYPES or not DTYPES[entry.dtype].is_floating_point:
        return True
    tensor = entry.read()
    if tensor.dtype in WIDE_RANGE:
        return bool(tensor.sum().isfinite())
    return all(bool(part.float().sum().isfinite()) for part in tensor.reshape(-1).split(VALUES_AT_ONCE))
