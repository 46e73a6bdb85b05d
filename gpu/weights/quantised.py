"""Quantised matrices. Every format that is read is brought into this one form, which is all that the kernels know.

A weight is a small code. A group of adjacent columns of one row shares a scale and perhaps an offset, and a block of
groups may share a factor, which is a second level of scales. In float32, rounded after each operation:

    weight = (value(code) - zero point) * (scale * factor) + minimum * minimum's factor

What a scheme lacks is left out. Each row has its own scales and factors, even if the file shares them, so rows can be
picked, reordered and joined freely.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from ...protocol.quantization import FP4_GROUP, FP8_BLOCK, MXFP4_GROUP, SMALLEST_GROUP
from .codes import Codes, code_values

FP8 = torch.float8_e4m3fn
EXPONENT = torch.uint8  # as a scale, it stands for 2 ** (exponent - 127)
WHOLE_ROW = 2**30


class Offset(Enum):
    NONE = "none"  # unsigned codes are then centred: their zero point is 8, 16 or 32
    ZERO_POINT = "zero point"  # an int8 for each group, taken from the code
    MINIMUM = "minimum"  # a number for each group, of the scales' dtype, added to the scaled code


class Field(NamedTuple):
    """One of a quantised matrix's tensors. It has a row for each of the matrix's."""

    dtype: torch.dtype
    columns: int  # of the matrix, to each element

    def width(self, inputs: int) -> int:
        return -(-inputs // self.columns)


class Scheme(NamedTuple):
    codes: Codes
    group: int  # columns to a scale: a power of two from SMALLEST_GROUP to WHOLE_ROW
    scales: torch.dtype  # a float type, int8, or EXPONENT
    factors: torch.dtype | None = None  # a float type
    block: int = WHOLE_ROW  # columns to a factor: a power of two, and no less than the group
    offset: Offset = Offset.NONE

    @property
    def fields(self) -> dict[str, Field]:
        """The tensors that a `Quantised` of this scheme has, by name."""
        fields = {
            "codes": Field(self.codes.dtype, self.codes.per_byte),
            "scales": Field(self.scales, self.group),
        }
        if self.factors:
            fields["factors"] = Field(self.factors, self.block)
        if self.codes.high_bits:
            fields["high_bits"] = Field(torch.int32, self.codes.alignment)
        if self.offset is Offset.ZERO_POINT:
            fields["zero_points"] = Field(torch.int8, self.group)
        if self.offset is Offset.MINIMUM:
            fields["minimums"] = Field(self.scales, self.group)
            if self.factors:
                fields["minimum_factors"] = Field(self.factors, self.block)
        return fields

    @property
    def implied_zero_point(self) -> int:
        return 2 ** (self.codes.bits - 1) if self.codes.is_unsigned and self.offset is Offset.NONE else 0

    @property
    def period(self) -> int:
        """A run of columns that begins at a multiple of this has the same scheme as the whole row."""
        return max(field.columns for field in self.fields.values() if field.columns != WHOLE_ROW)

    def nbytes(self, outputs: int, inputs: int) -> int:
        return outputs * sum(field.width(inputs) * field.dtype.itemsize for field in self.fields.values())

    def cut(self, start: int, stop: int) -> "Scheme | None":
        """For these columns. A cut through a group or block makes them all smaller; None if they would be too small."""
        group = self.group if self.group == WHOLE_ROW else math.gcd(self.group, start)
        block = self.block if self.block == WHOLE_ROW else math.gcd(self.block, start)
        if group < SMALLEST_GROUP or start % self.codes.alignment or stop % self.codes.alignment:
            return None
        return self._replace(group=group, block=block)


NVFP4 = Scheme(Codes.FP4, FP4_GROUP, FP8, torch.float32)
MXFP4 = Scheme(Codes.FP4, MXFP4_GROUP, EXPONENT)
FP8_BY_BLOCK = Scheme(Codes.FP8, FP8_BLOCK, torch.float32, torch.float32)
FP8_BY_ROW = Scheme(Codes.FP8, WHOLE_ROW, torch.float32, torch.float32)
# Heads are multiples of 64 columns, so cutting among ranks seldom makes these groups smaller.
INT8 = Scheme(Codes.INT8, 64, torch.float32, torch.float32)
INT4 = Scheme(Codes.UINT4, 32, torch.int8, torch.bfloat16, 256, Offset.MINIMUM)


@dataclass(frozen=True)
class Quantised:
    """`Scheme.fields` says which tensors there are, and `codes.py` how the codes are laid out."""

    scheme: Scheme
    codes: Tensor
    scales: Tensor
    factors: Tensor | None = None
    high_bits: Tensor | None = None
    zero_points: Tensor | None = None
    minimums: Tensor | None = None
    minimum_factors: Tensor | None = None

    def __post_init__(self) -> None:
        outputs, inputs = self.shape
        found = {name: (tensor.dtype, tuple(tensor.shape)) for name, tensor in self.tensors.items()}
        needed = {name: (field.dtype, (outputs, field.width(inputs))) for name, field in self.scheme.fields.items()}
        assert found == needed, f"{self.scheme} needs {needed}, not {found}"

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.codes.shape[1] * self.scheme.codes.per_byte

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def __getitem__(self, rows: slice | Tensor) -> "Quantised":
        return Quantised(self.scheme, **{name: tensor[rows] for name, tensor in self.tensors.items()})

    def columns(self, start: int, stop: int) -> "Quantised":
        """`Scheme.cut` must allow this cut."""
        scheme = self.scheme.cut(start, stop)
        assert scheme
        tensors = {}
        for name, tensor in self.tensors.items():
            before = self.scheme.fields[name]
            after = scheme.fields[name]
            if before == after:
                first = start // before.columns
                tensors[name] = tensor[:, first : first + after.width(stop - start)]
            else:
                firsts = torch.arange(start, stop, after.columns, device=tensor.device)
                tensors[name] = tensor[:, firsts // before.columns]
        return Quantised(scheme, **tensors)


@dataclass(frozen=True)
class Mixed:
    """Matrices of different schemes, row after row. GGUF files often give values more bits than queries and keys."""

    parts: tuple[Tensor | Quantised, ...]

    @property
    def shape(self) -> tuple[int, int]:
        return sum(part.shape[0] for part in self.parts), self.parts[0].shape[1]


Weight = Tensor | Quantised | Mixed


def unpack(weight: Weight) -> Tensor:
    """In float32, unless it is plain already."""
    if isinstance(weight, Tensor):
        return weight
    if isinstance(weight, Mixed):
        return torch.cat([unpack(part).float() for part in weight.parts])
    scheme = weight.scheme

    def for_each_column(by_group: Tensor) -> Tensor:
        return by_group[:, torch.arange(weight.shape[1], device=by_group.device) // scheme.group]

    values = code_values(scheme.codes, weight.codes, weight.high_bits) - scheme.implied_zero_point
    if weight.zero_points is not None:
        values -= for_each_column(weight.zero_points)
    values *= for_each_column(_with_factors(weight.scales, weight.factors, scheme, scheme.codes.unit))
    if weight.minimums is not None:
        values += for_each_column(_with_factors(weight.minimums, weight.minimum_factors, scheme))
    return values


def _with_factors(by_group: Tensor, factors: Tensor | None, scheme: Scheme, unit: float = 1.0) -> Tensor:
    if by_group.dtype == EXPONENT:
        floats = (torch.exp2(by_group.double() - 127) * unit).float()
    else:
        floats = by_group.float() * unit
    if factors is None:
        return floats
    blocks = torch.arange(floats.shape[1], device=floats.device) // (scheme.block // scheme.group)
    return floats * factors.float()[:, blocks]


def scheme_of(weight: Tensor | Quantised) -> Scheme | None:
    return weight.scheme if isinstance(weight, Quantised) else None


def parts_of(weight: Weight) -> tuple[Tensor | Quantised, ...]:
    return weight.parts if isinstance(weight, Mixed) else (weight,)


def join(weights: Sequence[Weight]) -> Weight:
    """Row after row. Neighbours of one scheme become one matrix."""
    parts = [part for weight in weights for part in parts_of(weight)]
    joined = tuple(_join_alike(list(alike)) for _, alike in groupby(parts, scheme_of))
    return joined[0] if len(joined) == 1 else Mixed(joined)


def _join_alike(parts: Sequence[Tensor | Quantised]) -> Tensor | Quantised:
    first = parts[0]
    if len(parts) == 1:
        return first
    if isinstance(first, Tensor):
        return torch.cat([unpack(part) for part in parts])
    tensors = {name: torch.cat([getattr(part, name) for part in parts]) for name in first.tensors}
    return Quantised(first.scheme, **tensors)
