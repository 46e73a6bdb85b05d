"""The choices that a layer passes to the kernels. Each set of kernels matches on all the members of each enum."""

from dataclasses import dataclass
from enum import StrEnum
from typing import assert_never

from msgspec import Struct
from torch import Tensor


class Activation(StrEnum):
    SILU = "silu"
    GELU_TANH = "gelu_tanh"


class ClampedSwiglu(Struct, frozen=True):
    """gpt-oss's activation: g * sigmoid(alpha * g) * (u + 1).

    `g` is the gate, and at most `limit`. `u` is the up, and within `limit` of zero.
    """

    alpha: float
    limit: float


GatedActivation = Activation | ClampedSwiglu


class Gating(StrEnum):
    """What the second factor of `multiply` goes through."""

    NONE = "none"
    SIGMOID = "sigmoid"
    SILU = "silu"

    @property
    def factors(self) -> tuple[bool, bool]:
        """Compiled kernels take it as flags: whether to multiply by the gate, and whether by its sigmoid."""
        match self:
            case Gating.NONE:
                return True, False
            case Gating.SIGMOID:
                return False, True
            case Gating.SILU:
                return True, True
            case _:
                assert_never(self)


class PlainActivation(StrEnum):
    """For a layer without a gate."""

    GELU = "gelu"
    GELU_TANH = "gelu_tanh"
    SILU = "silu"
    RELU = "relu"
    RELU_SQUARED = "relu_squared"
    TANH = "tanh"


class Scoring(StrEnum):
    """How a router's logits become the experts' scores."""

    SOFTMAX = "softmax"
    SIGMOID = "sigmoid"  # comes with a bias, which sways only the choice

    @property
    def is_sigmoid(self) -> bool:
        """Compiled kernels take the choice as a flag."""
        match self:
            case Scoring.SOFTMAX:
                return False
            case Scoring.SIGMOID:
                return True
            case _:
                assert_never(self)


class Experts(Struct, frozen=True, kw_only=True):
    """A layer's routed experts, and how a token chooses among them."""

    count: int
    chosen: int  # by each token
    size: int  # an expert's intermediate size
    scoring: Scoring = Scoring.SOFTMAX
    groups: int = 1
    kept_groups: int = 1  # a token chooses within so many groups: those whose two best experts add up to most
    normalised: bool = True  # whether the chosen experts' scores are divided by their sum
    scale: float = 1.0


@dataclass(frozen=True)
class AttentionOptions:
    """How the products of queries and keys become the weights of the values."""

    scale: float  # a score is the product times this
    soft_cap: float | None = None  # with one, a score then becomes soft_cap * tanh(score / soft_cap)
    # [heads] in float32, on the device. A head's sink joins its softmax as one more score, whose value is zero.
    sinks: Tensor | None = None
