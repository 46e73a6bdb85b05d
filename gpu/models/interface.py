"""What a step asks of a model, and what a model asks of each of its layers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from torch import Tensor

from ..buffers import Buffers
from ..kernels.interface import Kernels, Rows

# One for each layer, of the type that the layer's spec has asked the pool for: a `LayerCache` for attention, or None.
Caches = Sequence[Any]
Taps = Mapping[int, Tensor]  # by layer, where to leave a copy of the state after it, for a drafter


class Layer(Protocol):
    def __call__(self, hidden: Tensor, rows: Rows, cache: Any, buffers: Buffers) -> None:
        """Update `hidden` in place."""


class Prologue(Protocol):
    def __call__(self, tokens: Tensor, rows: Rows, hidden: Tensor, buffers: Buffers) -> None:
        """Runs once a step, before the first layer. It leaves in the buffers what the layers will read there."""


class Model(ABC):
    ops: Kernels
    vocab_size: int
    hidden_size: int

    @abstractmethod
    def forward(
        self, tokens: Tensor, rows: Rows, caches: Caches, hidden: Tensor, buffers: Buffers, taps: Taps | None = None
    ) -> None:
        """Fill `hidden` with each row's state after the last layer, and each tap with the state after that layer."""

    @abstractmethod
    def logits(self, hidden: Tensor, out: Tensor, buffers: Buffers) -> None: ...
