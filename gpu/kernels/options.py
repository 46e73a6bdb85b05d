"""The choices that a layer passes to the kernels. Each set of kernels matches on all the members of each enum."""

from enum import StrEnum

from msgspec import Struct


class Activation(StrEnum):
    SILU = "silu"
    GELU_TANH = "gelu_tanh"


class Scoring(StrEnum):
    """How a router's logits become the experts' scores."""

    SOFTMAX = "softmax"
    SIGMOID = "sigmoid"  # comes with a bias, which sways only the choice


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
