"""Elementary functions that Triton lacks."""

import math

import triton
import triton.language as tl
from triton.language import constexpr, tensor

LOG2_E = constexpr(math.log2(math.e))


@triton.jit
def tanh(x: tensor) -> tensor:
    decay = tl.exp2(tl.abs(x) * (-2 * LOG2_E))
    size = (1 - decay) / (1 + decay)
    return tl.where(x > 0, size, -size)
