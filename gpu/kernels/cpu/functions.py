"""Elementary functions on vectors, good to about one unit in the last place of float32.

Kernels use these for scalars too, because the C library's may round differently on another machine.
"""

import math

from .jit import inline
from .simd import Vec, bits_of, fma, from_bits, lane_max, splat, to_floats, where

# ln 2 in two parts; the first is short enough that a whole multiple of it is exact.
LN2_HIGH = 355 / 512
LN2_LOW = math.log(2) - LN2_HIGH
# Adding this leaves the nearest integer, as a biased exponent, in the low bits of the mantissa.
ROUNDER = 1.5 * 2**23 + 127
SQRT_HALF_BITS = 0x3F3504F3


@inline
def exp(x: Vec) -> Vec:
    """For x up to 88. What would be subnormal is zero, and NaN stays NaN."""
    shifted = fma(x, 1 / math.log(2), ROUNDER)
    twos = shifted - ROUNDER
    rest = fma(twos, -LN2_LOW, fma(twos, -LN2_HIGH, x))
    series = fma(fma(fma(fma(rest, 1 / 720, 1 / 120), rest, 1 / 24), rest, 1 / 6), rest, 1 / 2)
    series = fma(fma(series, rest, 1.0), rest, 1.0)
    return where(x < -87.0, 0.0, series * from_bits(bits_of(shifted) << 23))


@inline
def log(x: Vec) -> Vec:
    """For positive, normal x."""
    bits = bits_of(x) + (0x3F800000 - SQRT_HALF_BITS)
    twos = to_floats((bits >> 23) - 127)
    mantissa = from_bits((bits & 0x7FFFFF) + SQRT_HALF_BITS)  # within a factor of sqrt(2) of 1
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    square = ratio * ratio
    series = fma(fma(fma(fma(square, 2 / 9, 2 / 7), square, 2 / 5), square, 2 / 3), square, 2.0)
    return fma(twos, math.log(2), series * ratio)


@inline
def scalar_exp(x: float) -> float:
    return float(lane_max(exp(splat(x))))


@inline
def scalar_log(x: float) -> float:
    return float(lane_max(log(splat(x))))


@inline
def tanh(x: Vec) -> Vec:
    """Near zero its error is about 1e-7, however small the result."""
    decay = exp(where(x > 0.0, -x, x) * 2.0)
    size = (-decay + 1.0) / (decay + 1.0)
    return where(x > 0.0, size, -size)


@inline
def sigmoid(x: Vec) -> Vec:
    decay = exp(where(x > 0.0, -x, x))
    return where(x > 0.0, 1.0, decay) / (decay + 1.0)


@inline
def softplus(x: Vec) -> Vec:
    """log(1 + exp(x)). It adds back what the 1 swallows of a small exp(x)."""
    small = exp(where(x > 0.0, -x, x))
    rounded = small + 1.0
    return where(x > 0.0, x, 0.0) + (log(rounded) + (small - (rounded - 1.0)) / rounded)
