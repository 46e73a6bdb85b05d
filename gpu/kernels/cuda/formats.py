"""Numbers as memory holds them. Cards before sm_89 lack fp8: there it comes as uint8, and is converted here."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

FP8_LIMIT = constexpr(448.0)
FP8_NAN = constexpr(0x7F)


@triton.jit
def widen(stored: tensor, dtype: constexpr) -> tensor:
    """Exactly: both 16-bit types hold every fp8 value."""
    if stored.dtype == tl.uint8:
        bits = stored.to(tl.uint16)
        half = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.float16, bitcast=True) * 256.0
        stored = tl.where(bits & 0x7F == FP8_NAN, float("nan"), half)
    return stored.to(dtype)


@triton.jit
def widen_fp4(pairs: tensor) -> tensor:
    """To float16, with twice the columns."""
    bits = tl.interleave(pairs & 15, pairs >> 4).to(tl.uint16)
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
