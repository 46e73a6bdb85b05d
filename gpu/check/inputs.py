"""Random inputs. They are made on the host, so that the reference gets the same ones, and are the same in every run."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..device import Device
from ..weights.codes import Codes
from ..weights.quantised import FP8, INT4, Quantised, Scheme, unpack
from ..weights.rounding import quantise


class Inputs:
    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator)

    def uniform(self, low: float, high: float, *shape: int) -> Tensor:
        return low + (high - low) * torch.rand(shape, generator=self._generator)

    def integers(self, end: int, *shape: int) -> Tensor:
        return torch.randint(end, shape, generator=self._generator)

    def permutation(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self._generator)

    def activations(self, rows: int, width: int) -> Tensor:
        """Exact in the model's dtype. Rows differ in size, so that a scale which they share would show."""
        return (self.normal(rows, width) * self.uniform(0.5, 2, rows, 1)).to(self._dtype).float()

    def weight(self, outputs: int, inputs: int, scheme: Scheme | None) -> Tensor | Quantised:
        """Its products are about as large as its inputs."""
        if not scheme or inputs % scheme.codes.alignment:
            return (self.normal(outputs, inputs) / math.sqrt(inputs)).to(self._dtype)
        if scheme == INT4:
            return quantise(self.normal(outputs, inputs) / math.sqrt(inputs), scheme)
        if scheme.codes is Codes.FP4:
            codes = self.integers(256, outputs, inputs // 2)
        elif scheme.codes is Codes.FP8:
            codes = (self.normal(outputs, inputs) * 100).clamp(torch.finfo(FP8).min, torch.finfo(FP8).max)
        else:
            codes = self.integers(255, outputs, inputs) - 127
        codes = codes.to(scheme.codes.dtype)
        scales = self.uniform(0.5, 2, outputs, -(-inputs // scheme.group)).to(scheme.scales)
        lengths = unpack(Quantised(scheme, codes, scales, torch.ones(outputs, 1))).norm(dim=1, keepdim=True)
        return Quantised(scheme, codes, scales, self.uniform(0.7, 1.4, outputs, 1) / lengths)


def to_device(device: Device, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A copy in the device's own kind of buffer, beyond whose end a CPU's vector loads may run."""
    return device.zeros(tensor.shape, dtype or tensor.dtype).copy_(device.put(tensor))


def unwritten(device: Device, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """All its bits are set. That is NaN in every floating-point format, so a value that no kernel wrote stands out."""
    tensor = device.zeros(shape, dtype)
    tensor.view(torch.uint8).fill_(255)
    return tensor
