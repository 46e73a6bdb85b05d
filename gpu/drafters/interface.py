"""What the executor asks of a drafter, and what the drafters' loop asks of a model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple

from torch import Tensor

from ..buffers import Buffers
from ..kernels.interface import Kernels, Rows, SamplerState
from ..models.interface import Caches
from ..step.batch import Buckets, SequenceRows, Shape, Slot
from ..step.states import StateRows


class DrafterContext(NamedTuple):
    """What the executor shares with its drafter."""

    ops: Kernels
    buckets: Buckets
    state: SamplerState  # drafts go into its `tokens`, after those that are known
    vocab_size: int
    hidden: Tensor  # [rows] the target's states after its last layer
    accepted: Tensor  # [runs] how many of its drafts each sampled sequence has kept
    states: StateRows  # it has the caches of the drafter's own layers


class Drafter(ABC):
    def add_sequence(self, slot: Slot) -> None:  # noqa: B027
        """A sequence has joined."""

    def taps(self, rows: int) -> Mapping[int, Tensor]:
        """Where the target is to leave the output of some of its layers."""
        return {}

    def launch(self, sequences: Sequence[SequenceRows], shape: Shape) -> None:  # noqa: B027
        """Start the kernels that follow a step's verification, without waiting for its results."""

    @abstractmethod
    def collect(self, run: int, sequence: SequenceRows, tokens: Sequence[int]) -> tuple[int, ...]:
        """Up to `sequence.proposals` drafts, to follow the new tokens of the step's `run`th sampled sequence."""


class DraftModel(ABC):
    """Its entry i is made from token i and, if it reads states, from state i - 1: the target's, or else its own."""

    reads_states: ClassVar[bool]
    hidden_size: int

    def taps(self, rows: int, buffers: Buffers) -> Mapping[int, Tensor]:
        return {}

    def inherit(self, target: Tensor, hidden: Tensor, buffers: Buffers) -> None:  # noqa: B027
        """Fill `hidden` from the target's states and taps."""

    @abstractmethod
    def forward(self, tokens: Tensor, rows: Rows, caches: Caches, hidden: Tensor, buffers: Buffers) -> None:
        """Turn each row's state before its token into the state after it."""

    @abstractmethod
    def logits(self, hidden: Tensor, out: Tensor, buffers: Buffers) -> None:
        """Over the target's vocabulary, so that each token meets the noise that it will meet there."""
