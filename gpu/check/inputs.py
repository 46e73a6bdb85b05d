"""Random inputs. They are made on the host, so that the reference gets the same ones, and are the same in every run."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..device import Device
from ..weights.codes import Codes
from ..weights.quantised import EXPONENT, FP8, INT4, Quantised, Scheme, unpack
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
        if scheme.factors != torch.float32:
            return self._random_fields(outputs, inputs, scheme)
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

    def _random_fields(self, outputs: int, inputs: int, scheme: Scheme) -> Quantised:
        """For the schemes of GGUF and other files, which may have high bits, offsets and two levels of scales."""
        tensors = {}
        for name, field in scheme.fields.items():
            shape = outputs, field.width(inputs)
            if name in ("codes", "high_bits"):
                data = self.integers(256, outputs, shape[1] * field.dtype.itemsize)
                tensors[name] = data.to(torch.uint8).view(field.dtype)
            elif name == "zero_points":
                tensors[name] = (6 + self.integers(5, *shape)).to(field.dtype)
            elif name in ("minimums", "minimum_factors"):
                # They take about half the codes' range off, so that the weights lie around zero.
                scales = tensors["scales" if name == "minimums" else "factors"]
                size = 1 if field.dtype == torch.int8 else -(2 ** (scheme.codes.bits - 1))
                tensors[name] = (scales * self.uniform(0.8, 1.2, *shape) * size).to(field.dtype)
            elif field.dtype == EXPONENT:
                tensors[name] = (126 + self.integers(3, *shape)).to(field.dtype)
            elif field.dtype == torch.int8:
                tensors[name] = (1 + self.integers(63, *shape)).to(field.dtype)
            else:
                tensors[name] = self.uniform(0.5, 2, *shape).to(field.dtype)

        lengths = unpack(Quantised(scheme, **tensors)).norm(dim=1, keepdim=True)
        outer_level = ("factors", "minimum_factors") if scheme.factors else ("scales", "minimums")
        for name in tensors.keys() & outer_level:
            scales = tensors[name]
            smaller = scales - lengths.log2().round() if scales.dtype == EXPONENT else scales / lengths
            tensors[name] = smaller.to(scales.dtype)
        return Quantised(scheme, **tensors)


def to_device(device: Device, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A copy in the device's own kind of buffer, beyond whose end a CPU's vector loads may run."""
    return device.zeros(tensor.shape, dtype or tensor.dtype).copy_(device.put(tensor))


def unwritten(device: Device, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """All its bits are set. That is NaN in every floating-point format, so a value that no kernel wrote stands out."""
    tensor = device.zeros(shape, dtype)
    tensor.view(torch.uint8).fill_(255)
    return tensor
