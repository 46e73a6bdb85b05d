"""What a recurrent layer passes to `convolve` and `scan`: its small weights, and its rule."""

import math
from dataclasses import dataclass
from enum import StrEnum
from typing import assert_never

from torch import Tensor

WIDEST_CONVOLUTION = 16


@dataclass(frozen=True)
class Convolution:
    """A causal convolution of each channel by itself.

    Its state is in units of equally many adjacent channels. A unit is [width - 1, channels]: the latest inputs, the
    oldest first.
    """

    weights: Tensor  # [width, channels]; the last line is for a row's own input
    bias: Tensor  # [channels]
    silu: bool  # whether the results go through SiLU

    @property
    def width(self) -> int:
        return len(self.weights)


class UpdateRule(StrEnum):
    """What a row writes to a head's state, under its key."""

    DELTA = "delta"  # sigmoid(strength) * (value - key @ state): a part of what the state gets wrong
    MAMBA2 = "mamba2"  # step * value


@dataclass(frozen=True)
class Scan:
    """A linear recurrence. Each head's state is one unit, [key_dim, value_dim], and each row does this to it:

        step = clamp(softplus(step + step_bias), *step_limits)
        state = exp(-decay_rate * step) * state
        state = state + outer(key, what the rule writes)
        out = query @ state + skip * value

    Mamba2 calls the query C, the key B, the value x, the step dt, the decay rate -A, and the skip D.
    """

    rule: UpdateRule
    key_heads: int  # each one's query and key serve equally many adjacent heads
    key_dim: int
    value_dim: int
    decay_rates: Tensor  # [heads]
    step_biases: Tensor  # [heads]
    skips: Tensor  # [heads]
    step_limits: tuple[float, float] = (0.0, math.inf)

    @property
    def heads(self) -> int:
        return len(self.decay_rates)

    @property
    def reads_before_writing(self) -> bool:
        """Whether it is the delta rule, as compiled kernels take that."""
        match self.rule:
            case UpdateRule.DELTA:
                return True
            case UpdateRule.MAMBA2:
                return False
            case _:
                assert_never(self.rule)
