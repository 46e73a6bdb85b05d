"""Reading a checkpoint's tensors, one at a time, into the form that the kernels want."""

import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..protocol.errors import ConfigError, first_line
from ..protocol.model import FP8_BLOCK
from .kernels.interface import Kernels, Matrix

REMEDY = "the checkpoint is damaged or incomplete; download it again"
# Of a multimodal checkpoint we read the text model, under the names that it would have by itself.
TEXT_PREFIX = re.compile(r"^(model\.)?language_model\.")
VISION = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")
LAYER = re.compile(r"model\.layers\.(\d+)\.")
MTP_COPY = re.compile(LAYER.pattern + r"(embed_tokens|shared_head\.head)\.")  # of the model's own embeddings
SCALES = "_scale_inv"  # after the name of an fp8 matrix: what each of its blocks is to be multiplied by


class Weights:
    def __init__(self, files: Sequence[str], layers: int, kernels: Kernels, report: Callable[[int, int], None]) -> None:
        """Only the first `layers` layers will be read, so only they count in `elements` and in the progress."""
        self._kernels = kernels
        self._report = report
        self._files: dict[str, tuple[str, str]] = {}
        self._read: set[str] = set()
        sizes: dict[str, int] = {}
        for file in files:
            try:
                with safe_open(file, "pt") as shard:
                    stored = shard.keys()
                    names = {TEXT_PREFIX.sub(r"\1", name): name for name in stored}
                    self._files |= {name: (file, names[name]) for name in names}
                    sizes |= {name: math.prod(shard.get_slice(names[name]).get_shape()) for name in names}
            except (SafetensorError, OSError) as error:
                raise ConfigError(f"cannot read {file} ({first_line(error)}): {REMEDY}") from None
        wanted = [size for name, size in sizes.items() if _is_wanted(name, layers)]
        self.elements, self._wanted = sum(wanted), len(wanted)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def stored(self, name: str, *shape: int) -> Tensor:
        """As it is in the file."""
        if name not in self._files:
            raise ConfigError(f"tensor {name} is missing: {REMEDY}")
        # Opened anew each time, so that no more of the file stays mapped than is being read.
        file, stored = self._files[name]
        with safe_open(file, "pt") as shard:
            tensor: Tensor = shard.get_tensor(stored)
        if tensor.shape != shape:
            raise ConfigError(
                f"{self._where(name)} has shape {list(tensor.shape)}, but config.json implies {list(shape)}; "
                "use the config.json that belongs to these weights"
            )
        self._read.add(name)
        self._report(len(self._read), self._wanted)
        return tensor

    def _where(self, name: str) -> str:
        file, stored = self._files[name]
        return f"tensor {stored} in {Path(file).name}"

    def tensor(self, name: str, *shape: int) -> Tensor:
        tensor = self.stored(name, *shape)
        if tensor.dtype == torch.float8_e4m3fn and name + SCALES in self:
            scales = self.tensor(name + SCALES, *shape[:-2], *(-(-size // FP8_BLOCK) for size in shape[-2:]))
            tensor = _dequantise(tensor, scales, self._kernels.dtype)
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise ConfigError(f"{self._where(name)} is quantised ({tensor.dtype}); use a 16- or 32-bit checkpoint")
        return tensor

    def vector(self, name: str, size: int) -> Tensor:
        return self._kernels.device.put(self.tensor(name, size).to(torch.float32, copy=True))

    def linear(self, parts: dict[str, int], inputs: int, *, bias: bool = False, gated: bool = False) -> Matrix:
        pack = self._kernels.pack_gated if gated else self._kernels.pack
        return pack(*self.joined(parts, inputs, bias=bias))

    def joined(self, parts: dict[str, int], inputs: int, *, bias: bool = False) -> tuple[Tensor, Tensor | None]:
        """The named layers, each with so many outputs, as one weight and one bias."""
        weights = [self.tensor(f"{name}.weight", outputs, inputs) for name, outputs in parts.items()]
        biases = [self.vector(f"{name}.bias", outputs) for name, outputs in parts.items() if bias]
        return torch.cat(weights) if len(weights) > 1 else weights[0], torch.cat(biases) if bias else None


def _is_wanted(name: str, layers: int) -> bool:
    layer = LAYER.match(name)
    return not (VISION.match(name) or MTP_COPY.match(name) or (layer and int(layer[1]) >= layers))


def _dequantise(weight: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    by_column = scales.float().repeat_interleave(FP8_BLOCK, -1)[..., : weight.shape[-1]]
    bands = zip(weight.split(FP8_BLOCK, -2), by_column.split(1, -2), strict=True)
    return torch.cat([(band.float() * scale).to(dtype) for band, scale in bands], -2)
