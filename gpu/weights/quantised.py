"""Quantised matrices. Every format that is read is brought into this one form, which is all that the kernels know."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ...protocol.quantization import FP4_GROUP, FP8_BLOCK

FP8, FP4 = torch.float8_e4m3fn, torch.uint8  # fp4 is two to a byte, with the even column in the low half
FP4_VALUES = [sign * size for sign in (1, -1) for size in (0.0, 0.5, 1, 1.5, 2, 3, 4, 6)]
WHOLE_ROW = 2**30
SMALLEST_GROUP = 16  # a step of a tensor core
ROWS_AT_ONCE = 1024


class Scheme(NamedTuple):
    codes: torch.dtype
    group: int  # columns to a scale, a power of two

    @property
    def per_byte(self) -> int:
        return 2 if self.codes == FP4 else 1

    @property
    def scales(self) -> torch.dtype:
        return FP8 if self.codes == FP4 else torch.float32

    def nbytes(self, outputs: int, inputs: int) -> int:
        return outputs * (inputs // self.per_byte + -(-inputs // self.group) * self.scales.itemsize + 4)

    def cut(self, start: int, stop: int) -> "Scheme | None":
        """For these columns. A cut through a group makes all groups smaller; None if they would be too small."""
        group = self.group if self.group == WHOLE_ROW else math.gcd(self.group, start)
        return Scheme(self.codes, group) if group >= SMALLEST_GROUP and stop % self.per_byte == 0 else None


NVFP4 = Scheme(FP4, FP4_GROUP)
FP8_BY_BLOCK = Scheme(FP8, FP8_BLOCK)
FP8_BY_ROW = Scheme(FP8, WHOLE_ROW)
INT8 = Scheme(torch.int8, 64)  # heads are multiples of this, so a rank's share is quantised as the whole would be


@dataclass(frozen=True)
class Quantised:
    """weight[row, column] = codes[row, column] * scales[row, column // group] * factors[row]

    Each row has scales of its own, even if the file shares them, so rows can be picked, reordered and joined freely.
    """

    scheme: Scheme
    codes: Tensor
    scales: Tensor
    factors: Tensor

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.codes.shape[1] * self.scheme.per_byte

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.codes, self.scales, self.factors

    def __getitem__(self, rows: slice | Tensor) -> "Quantised":
        return Quantised(self.scheme, *(tensor[rows] for tensor in self.tensors))

    def columns(self, start: int, stop: int, scheme: Scheme) -> "Quantised":
        """`scheme` is what `Scheme.cut` gives."""
        codes = self.codes[:, start // scheme.per_byte : stop // scheme.per_byte]
        groups = torch.arange(start, stop, scheme.group) // self.scheme.group
        return Quantised(scheme, codes, self.scales[:, groups.to(codes.device)], self.factors)


Weight = Tensor | Quantised


def unpack(weight: Weight) -> Tensor:
    if isinstance(weight, Tensor):
        return weight
    codes, scales, factors = weight.tensors
    if codes.dtype == FP4:
        halves = torch.stack([codes & 15, codes >> 4], -1).flatten(1)
        codes = torch.tensor(FP4_VALUES, device=codes.device)[halves.int()]
    groups = torch.arange(codes.shape[1], device=codes.device) // weight.scheme.group
    return codes.float() * (scales.float() * factors[:, None])[:, groups]


def join(parts: Sequence[Weight]) -> Weight:
    """Row after row. Parts of different schemes are unpacked."""
    if len(parts) == 1:
        return parts[0]
    packed = [part for part in parts if isinstance(part, Quantised)]
    if len(packed) < len(parts) or len({part.scheme for part in packed}) > 1:
        return torch.cat([unpack(part) for part in parts])
    return Quantised(packed[0].scheme, *map(torch.cat, zip(*(part.tensors for part in packed), strict=True)))


def to_int8(weight: Tensor) -> Weight:
    """To the nearest, with each group's largest weight at 127."""
    bands = []
    for band in weight.split(ROWS_AT_ONCE):
        groups = functional.pad(band.float(), (0, -band.shape[1] % INT8.group)).unflatten(1, (-1, INT8.group))
        scales = groups.abs().amax(-1) / 127
        codes = (groups / scales[..., None].clamp(min=1e-30)).round_().to(torch.int8).flatten(1)
        bands.append(Quantised(INT8, codes[:, : band.shape[1]], scales, scales.new_ones(len(band))))
    return join(bands)
