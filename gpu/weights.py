"""Reading a checkpoint's tensors, one at a time, into the form that the kernels want."""

import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..protocol.errors import ConfigError, first_line
from .kernels.interface import Kernels, Matrix

REMEDY = "the checkpoint is damaged or incomplete; download it again"
# Of a multimodal checkpoint we read the text model, under the names that it would have by itself.
TEXT_PREFIX = re.compile(r"^(model\.)?language_model\.")
VISION = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")


class Weights:
    def __init__(self, files: Sequence[str], kernels: Kernels, report: Callable[[int, int], None]) -> None:
        self._kernels = kernels
        self._report = report
        self._files: dict[str, tuple[str, str]] = {}
        self._read: set[str] = set()
        self.elements = 0
        for file in files:
            try:
                with safe_open(file, "pt") as shard:
                    stored = shard.keys()
                    names = [name for name in stored if not VISION.match(name)]
                    self._files |= {TEXT_PREFIX.sub(r"\1", name): (file, name) for name in names}
                    self.elements += sum(math.prod(shard.get_slice(name).get_shape()) for name in names)
            except (SafetensorError, OSError) as error:
                raise ConfigError(f"cannot read {file} ({first_line(error)}): {REMEDY}") from None

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def tensor(self, name: str, *shape: int) -> Tensor:
        if name not in self._files:
            raise ConfigError(f"tensor {name} is missing: {REMEDY}")
        # Opened anew each time, so that no more of the file stays mapped than is being read.
        file, stored = self._files[name]
        with safe_open(file, "pt") as shard:
            tensor: Tensor = shard.get_tensor(stored)
        where = f"tensor {stored} in {Path(file).name}"
        if tensor.shape != shape:
            raise ConfigError(
                f"{where} has shape {list(tensor.shape)}, but config.json implies {list(shape)}; "
                "use the config.json that belongs to these weights"
            )
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise ConfigError(f"{where} is quantised ({tensor.dtype}); use a 16- or 32-bit checkpoint")
        self._read.add(name)
        self._report(len(self._read), len(self._files))
        return tensor

    def vector(self, name: str, size: int) -> Tensor:
        return self.tensor(name, size).to(torch.float32, copy=True)

    def linear(self, parts: dict[str, int], inputs: int, *, bias: bool = False, gated: bool = False) -> Matrix:
        """The named layers, each with so many outputs, as one matrix."""
        weights = [self.tensor(f"{name}.weight", outputs, inputs) for name, outputs in parts.items()]
        biases = [self.vector(f"{name}.bias", outputs) for name, outputs in parts.items() if bias]
        pack = self._kernels.pack_gated if gated else self._kernels.pack
        return pack(torch.cat(weights) if len(weights) > 1 else weights[0], torch.cat(biases) if bias else None)
