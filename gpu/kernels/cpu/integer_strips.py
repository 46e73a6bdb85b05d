"""Strips of integer codes: how they are laid out, and the code that reads them.

A strip has STRIP outputs. It holds each of the scheme's tensors in turn, transposed, so that a vector load gets one
element for each of several outputs. Codes are transposed as int32 words. The depth is padded to whole slices of 32
columns, and a slice is eight steps of four. An even step has the even columns of eight, and the next step the odd
ones, since that is how a word of 4-bit codes falls apart.
"""

from collections.abc import Callable
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.extending import models, register_model
from torch import Tensor
from torch.nn import functional

from ...weights.codes import TABLES, Codes
from ...weights.quantised import EXPONENT, Field, Quantised, Scheme
from .dot_products import BYTES, WORDS, high_halves, look_up, low_halves
from .simd import ELEMENTS, F32, I8, I64, Builder, Value, lanes_of, widen
from .target import PANEL, STRIP

SLICE = 32
STEPS = 8
STEP_COLUMNS = [[step // 2 * 8 + 2 * byte + step % 2 for byte in range(4)] for step in range(STEPS)]
CODE_WORDS = Field(torch.int32, 8)
CACHE_LINE = 64
FLOATS = lanes_of(F32)


class StripPointer(types.Type):  # type: ignore[misc]
    """The Numba type of a strip's address. Functions that take one are compiled for its scheme."""

    def __init__(self, scheme: Scheme) -> None:
        self.scheme = scheme
        super().__init__(f"StripPointer{tuple(scheme)}")


register_model(StripPointer)(lambda manager, kind: models.PrimitiveModel(manager, kind, I8.as_pointer()))


def planes(scheme: Scheme) -> dict[str, Field]:
    """A strip's tensors in their order. The widest elements come first, which keeps all aligned."""
    fields = scheme.fields | {"codes": CODE_WORDS}
    if scheme.codes is Codes.INT8:
        fields["odd_codes"] = CODE_WORDS
    return dict(sorted(fields.items(), key=lambda item: -item[1].dtype.itemsize))


def strip_bytes(scheme: Scheme, depth: int) -> int:
    padded = -(-depth // SLICE) * SLICE
    return sum(field.width(padded) * STRIP * field.dtype.itemsize for field in planes(scheme).values())


def pack(weight: Quantised, as_strips: Callable[[Tensor], Tensor], out: Tensor) -> None:
    """Fill `out`, which is [strips, strip_bytes] of zeros."""
    padded = -(-weight.shape[1] // SLICE) * SLICE
    tensors = weight.tensors | _as_words(weight.codes, weight.scheme.codes)
    start = 0
    for name, field in planes(weight.scheme).items():
        integers = {1: torch.int8, 2: torch.int16, 4: torch.int32}[field.dtype.itemsize]
        end = start + field.width(padded) * STRIP * integers.itemsize
        plane = out[:, start:end].view(integers).unflatten(1, (-1, 2, PANEL))
        elements = as_strips(tensors[name].view(integers)).permute(0, 3, 1, 2)
        plane[:, : elements.shape[1]] = elements
        start = end


def _as_words(codes: Tensor, kind: Codes) -> dict[str, Tensor]:
    if missing := -codes.shape[1] % (CODE_WORDS.columns // kind.per_byte):
        codes = functional.pad(codes, (0, missing))
    flat = codes.flatten()
    if flat.storage_offset() % 4:  # a cut that words could not be aligned with
        flat = flat.clone()
    if kind is not Codes.INT8:
        return {"codes": flat.view(torch.int32).view(len(codes), -1)}
    pairs = flat.view(torch.int16).view(len(codes), -1)
    return {"codes": pairs.to(torch.int8).view(torch.int32), "odd_codes": (pairs >> 8).to(torch.int8).view(torch.int32)}


def value_range(codes: Codes) -> tuple[int, int]:
    if codes in TABLES:
        return min(TABLES[codes]), max(TABLES[codes])
    return (0, 2**codes.bits - 1) if codes.is_unsigned else (-128, 127)


class StripReader:
    """Writes the code that reads a strip. Its methods take a slice's number, and the first of a vector's outputs."""

    def __init__(self, b: Builder, scheme: Scheme, strip: Value, depth: Value) -> None:
        self.b = b
        self.scheme = scheme
        self.planes = planes(scheme)
        self.slices = b.udiv(b.add(depth, I64(SLICE - 1)), I64(SLICE))
        self.groups = max(SLICE // scheme.group, 1)  # that a slice has, or has a part of
        self.starts = {}
        self.nbytes = I64(0)
        for name, field in self.planes.items():
            self.starts[name] = b.gep(strip, [self.nbytes])
            lines = b.udiv(b.add(b.mul(self.slices, I64(SLICE)), I64(field.columns - 1)), I64(field.columns))
            self.nbytes = b.add(self.nbytes, b.mul(lines, I64(STRIP * field.dtype.itemsize)))

    def values(self, index: Value, step: int, output: Value, bias: int = 0) -> Value:
        """A vector of bytes, with the codes' values plus `bias`."""
        b = self.b
        codes = self.scheme.codes
        if codes is Codes.INT8:
            stored = self._load("odd_codes" if step % 2 else "codes", index, 4 * step, output)
            return b.add(b.bitcast(stored, BYTES), BYTES(bias))
        both = b.bitcast(self._load("codes", index, 4 * step, output), BYTES)
        low_bits = high_halves(b, both) if step % 2 else low_halves(b, both)
        if codes in TABLES:
            return look_up(b, [value + bias for value in TABLES[codes]], low_bits)
        return b.or_(low_bits, self._high_bits(index, step, output)) if codes.high_bits else low_bits

    def _high_bits(self, index: Value, step: int, output: Value) -> Value:
        b = self.b
        count = self.scheme.codes.high_bits
        words = self._load("high_bits", index, 4 * step, output)
        left = 4 - step * count % 8
        moved = b.shl(words, WORDS(left)) if left >= 0 else b.lshr(words, WORDS(-left))
        return b.and_(b.bitcast(moved, BYTES), BYTES(2**count - 1 << 4))

    def scale(self, index: Value, group: int, output: Value) -> Value:
        """With its factor, and the codes' unit."""
        return self._with_factor("scales", "factors", index, group, output, self.scheme.codes.unit)

    def minimum(self, index: Value, group: int, output: Value) -> Value | None:
        if "minimums" not in self.planes:
            return None
        return self._with_factor("minimums", "minimum_factors", index, group, output, 1.0)

    def zero_point(self, index: Value, group: int, output: Value, constant: int) -> Value | None:
        """The stored one, if any, plus `constant`, as floats. None if that is always zero."""
        if "zero_points" not in self.planes:
            return FLOATS(float(constant)) if constant else None
        stored = self._floats("zero_points", index, group, output)
        return self.b.fadd(stored, FLOATS(float(constant))) if constant else stored

    def _with_factor(self, name: str, factor: str, index: Value, group: int, output: Value, unit: float) -> Value:
        b = self.b
        floats = self._floats(name, index, group, output)
        times = 2 * unit if self.planes[name].dtype == EXPONENT else unit
        if times != 1:
            floats = b.fmul(floats, FLOATS(times))
        return b.fmul(floats, self._floats(factor, index, group, output)) if factor in self.planes else floats

    def _floats(self, name: str, index: Value, group: int, output: Value) -> Value:
        """Exponents give half of what they stand for, since the largest would overflow."""
        b = self.b
        dtype = self.planes[name].dtype
        stored = self._load(name, index, group * self.scheme.group, output)
        if dtype == torch.int8:
            return b.sitofp(stored, FLOATS)
        if dtype != EXPONENT:
            return widen(b, stored)
        exponents = b.zext(stored, WORDS)
        normal = b.shl(b.sub(exponents, WORDS(1)), WORDS(23))
        subnormal = b.shl(b.add(exponents, WORDS(1)), WORDS(21))
        return b.bitcast(b.select(b.icmp_signed("<", exponents, WORDS(2)), subnormal, normal), FLOATS)

    def _load(self, name: str, index: Value, column: int, output: Value) -> Value:
        """The elements for this column of the slice."""
        b = self.b
        field = self.planes[name]
        element: Any = I8 if field.dtype.itemsize == 1 else ELEMENTS[str(field.dtype).removeprefix("torch.")]
        if field.columns <= SLICE:
            line = b.add(b.mul(index, I64(SLICE // field.columns)), I64(column // field.columns))
        else:
            line = b.udiv(index, I64(field.columns // SLICE))
        start = b.bitcast(self.starts[name], element.as_pointer())
        place = b.gep(start, [b.add(b.mul(line, I64(STRIP)), output)])
        return b.load(b.bitcast(place, ir.PointerType(lanes_of(element))), align=1)
