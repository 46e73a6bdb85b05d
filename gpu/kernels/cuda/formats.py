"""Numbers as memory holds them. Cards before sm_89 lack fp8: there it comes as uint8, and is converted here."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, tensor

FP8_LIMIT = constexpr(448.0)
FP8_NAN = constexpr(0x7F)


class Rounded(NamedTuple):
    """Activations in fp8, for a matmul with fp8 weights."""

    codes: tensor  # [rows, width]
    scales: tensor  # [groups of columns, rows], with room for a whole tile beyond the last row
    scales_stride: tensor


@triton.jit
def read_block(
    source: tensor, stride: tensor, first: tensor, end: tensor, at: tensor, depth: tensor,
    COUNT: constexpr, DEPTH: constexpr, BULK: constexpr,
) -> tensor:  # fmt: skip
    """A block of a matrix, with zeros beyond its depth. With BULK, `source` is a descriptor for the copy engine."""
    if BULK:
        block = source.load([first, at])
    else:
        lines = first + tl.arange(0, COUNT)[:, None]
        columns = at + tl.arange(0, DEPTH)[None, :]
        block = tl.load(source + lines.to(tl.int64) * stride + columns, (lines < end) & (columns < depth), other=0.0)
    return block


@triton.jit
def widen(stored: tensor, dtype: constexpr) -> tensor:
    """Exactly: both 16-bit types hold every fp8 value."""
    if stored.dtype == tl.uint8:
        bits = stored.to(tl.uint16)
        half = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.float16, bitcast=True) * 256.0
        stored = tl.where(bits & 0x7F == FP8_NAN, float("nan"), half)
    return stored.to(dtype)


@triton.jit
def widen_fp4(bits: tensor) -> tensor:
    """From a uint16 for each code to float16."""
    return ((bits & 8) << 12 | (bits & 7) << 9).to(tl.float16, bitcast=True) * 16384.0


@triton.jit
def narrow(x: tensor, dtype: constexpr) -> tensor:
    """From float32 to the nearest, ties to even. fp8 saturates."""
    if dtype.primitive_bitwidth == 8:
        x = tl.where(x > FP8_LIMIT, FP8_LIMIT, tl.where(x < -FP8_LIMIT, -FP8_LIMIT, x))
    if dtype == tl.uint8:
        size = tl.abs(x)
        bits = size.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3)
        subnormal = (size + 2.0**14).to(tl.int32, bitcast=True) & 0xF  # the sum's last place is fp8's
        code = tl.where(x != x, FP8_NAN, tl.where(size < 2.0**-6, subnormal, normal))
        x = code | x.to(tl.int32, bitcast=True) >> 24 & 0x80
    return x.to(dtype)


@triton.jit
def is_finite(x: tensor) -> tensor:
    return tl.abs(x) < float("inf")


@triton.jit
def store_rounded(
    values: tensor, rounded: Rounded, row: tensor, first: tensor, width: tensor, SCALED: constexpr
) -> None:
    """Part of a row, from column `first` on, with zeros as padding. The largest of each SCALED goes to the limit."""
    GROUPS: constexpr = values.shape[0] // SCALED
    grouped = values.to(tl.float32).reshape(GROUPS, SCALED)
    groups = first // SCALED + tl.arange(0, GROUPS)[:, None]
    columns = groups * SCALED + tl.arange(0, SCALED)[None, :]
    scales = tl.maximum(tl.max(tl.abs(grouped), 1, keep_dims=True), 1e-20) * (1 / FP8_LIMIT)
    codes = narrow(grouped * tl.div_rn(1.0, scales), rounded.codes.dtype.element_ty)
    tl.store(rounded.codes + row * width + columns, codes, columns < width)
    tl.store(rounded.scales + groups * rounded.scales_stride + row, scales, groups * SCALED < width)
