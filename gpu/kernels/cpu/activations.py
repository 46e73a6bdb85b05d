"""Activations that have no gate. A task is one row."""

import math
from typing import assert_never

from ..options import PlainActivation
from .functions import exp, sigmoid, tanh
from .jit import Kernel, inline
from .simd import Ptr, Vec, fma, load, splat, store, where
from .target import LANES

GELU, GELU_TANH, SILU, RELU, RELU_SQUARED, TANH = range(6)
STEEPNESS = math.sqrt(8 / math.pi)  # of GELU's approximation, written as a sigmoid


def activation_code(activation: PlainActivation) -> int:
    match activation:
        case PlainActivation.GELU:
            return GELU
        case PlainActivation.GELU_TANH:
            return GELU_TANH
        case PlainActivation.SILU:
            return SILU
        case PlainActivation.RELU:
            return RELU
        case PlainActivation.RELU_SQUARED:
            return RELU_SQUARED
        case PlainActivation.TANH:
            return TANH
        case _:
            assert_never(activation)


@inline
def _normal_distribution(x: Vec) -> Vec:
    """The probability of a value below x, to about 1e-7. It is formula 26.2.17 of Abramowitz and Stegun."""
    denominator = fma(where(x > 0.0, x, -x), 0.2316419, 1.0)
    t = splat(1.0) / denominator
    series = fma(fma(fma(fma(t, 1.330274429, -1.821255978), t, 1.781477937), t, -0.356563782), t, 0.319381530)
    tail = exp(x * x * -0.5) * (series * t * (1 / math.sqrt(2 * math.pi)))
    return where(x > 0.0, -tail + 1.0, tail)


@inline
def _activated(x: Vec, activation: int) -> Vec:
    if activation == GELU:
        return x * _normal_distribution(x)
    if activation == GELU_TANH:
        return x * sigmoid(x * fma(x * (0.044715 * STEEPNESS), x, STEEPNESS))
    if activation == SILU:
        return x * sigmoid(x)
    if activation == TANH:
        return tanh(x)
    positive = where(x < 0.0, 0.0, x)
    return positive * positive if activation == RELU_SQUARED else positive


@Kernel
def activate(row: int, _: Ptr, x: Ptr, x_stride: int, out: Ptr, out_stride: int, width: int, activation: int) -> None:
    for at in range(0, width, LANES):
        activated = _activated(load(x + (row * x_stride + at), width - at), activation)
        store(out + (row * out_stride + at), activated, width - at)
