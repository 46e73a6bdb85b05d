"""Looks through an update for NaN and infinity, which a training run that has diverged leaves behind."""

import torch
from torch import Tensor

from ...protocol.errors import ConfigError
from ...protocol.model_info import ModelInfo
from ..parallel.world import World
from .files import list_tensors

VALUES_AT_ONCE = 2**20


def refuse_non_finite(model: ModelInfo, world: World) -> None:
    """The ranks share the work. GGUF files, which no trainer writes, are left out."""
    models = [model, model.drafter] if model.drafter else [model]
    files = [file for info in models for file in info.weight_files if file.endswith(".safetensors")]
    for tensor in list_tensors(files)[world.rank :: world.config.ranks]:
        if not _is_finite(tensor.read()):
            raise ConfigError(f"tensor {tensor.name} holds NaN or an infinity; check whether the training has diverged")


def _is_finite(tensor: Tensor) -> bool:
    """A sum is many times faster than a test of each value. It is done in parts, which stay in the CPU's cache."""
    if not tensor.is_floating_point():
        return True
    parts = tensor.reshape(-1).split(VALUES_AT_ONCE)
    return all(bool(part.to(torch.float32).sum().isfinite()) for part in parts)
