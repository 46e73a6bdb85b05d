"""Kernels that add each row's LoRA adapter to the products of a model's projections.

A model is built on these in place of the device's own. A matrix that `gpu/layers/linear.py` has named comes back from
`pack` with a note of which rows and columns of which projections it holds. So any way in which a layer joins, reorders
or splits its projections applies to an adapter's factors too.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ...protocol.adapters import ProjectionShape
from ..kernels.interface import Kernels, Matrix
from ..kernels.low_rank import padded
from ..kernels.options import GatedActivation
from ..weights.stored import Packable, Stored


class Target(NamedTuple):
    """Adjacent outputs of a packed matrix that come from one projection."""

    projection: ProjectionShape
    rows: Tensor  # of the projection, one for each of those outputs
    columns: range  # of the projection


@dataclass(frozen=True)
class AdaptedMatrix(Matrix):
    """It has no weight of its own, so an operation that would overlook the adapters fails on it."""

    base: Matrix
    targets: tuple[tuple[int, slice], ...]  # each one's number, and its outputs


class RunningAdapters(Protocol):
    def add_to(self, out: Tensor, x: Tensor, target: int) -> None:
        """Add to each row of a target's outputs what that row's adapter makes of `x`."""

    def gates_and_ups(self, rows: int, width: int) -> Tensor:
        """A buffer for them."""


class AdaptedKernels:
    """All operations but those below are the device's own."""

    adapters: RunningAdapters  # from the stage that runs the model

    def __init__(self, ops: Kernels, layer_names: Iterable[str]) -> None:
        """Only projections within these layers are adapted. The others do not see all the rows of a step."""
        self.unadapted = ops
        self._prefixes = tuple(f"{name}." for name in layer_names)
        self.targets: list[Target] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unadapted, name)

    def slot_size(self, max_rank: int, panel: int) -> int:
        """How many values the factors of the largest adapter have."""
        inputs = sum(len(target.columns) for target in self.targets)
        outputs = sum(padded(len(target.rows), panel) for target in self.targets)
        return padded(max_rank, panel) * inputs + outputs * max_rank

    def pack(self, weight: Packable, bias: Tensor | None = None) -> Matrix:
        matrix = self.unadapted.pack(weight, bias)
        targets = self._add_targets(weight)
        return AdaptedMatrix(torch.empty(0), None, matrix.outputs, matrix, targets) if targets else matrix

    def pack_gated(self, weight: Packable, bias: Tensor | None = None) -> Matrix:
        """An adapter's share must be added before the activation, so that is left to an operation of its own."""
        if not (targets := self._add_targets(weight)):
            return self.unadapted.pack_gated(weight, bias)
        matrix = self.unadapted.pack_gates_and_ups(weight, bias)
        return AdaptedMatrix(torch.empty(0), None, matrix.outputs // 2, matrix, targets)

    def _add_targets(self, weight: Packable) -> tuple[tuple[int, slice], ...]:
        if not isinstance(weight, Stored):
            return ()
        added = []
        first = 0
        for projection, rows in weight.by_projection():
            if projection.name.startswith(self._prefixes):
                added.append((len(self.targets), slice(first, first + len(rows))))
                self.targets.append(Target(projection, torch.from_numpy(rows), weight.columns))
            first += len(rows)
        return tuple(added)

    def linear(
        self, x: Tensor, matrix: Matrix, out: Tensor, *, add: bool = False, batches: Tensor | None = None
    ) -> None:
        if not isinstance(matrix, AdaptedMatrix):
            self.unadapted.linear(x, matrix, out, add=add, batches=batches)
            return
        self.unadapted.linear(x, matrix.base, out, add=add)
        for target, outputs in matrix.targets:
            self.adapters.add_to(out[:, outputs], x, target)

    def gated_linear(
        self, x: Tensor, matrix: Matrix, activation: GatedActivation, out: Tensor, *, batches: Tensor | None = None
    ) -> None:
        if not isinstance(matrix, AdaptedMatrix):
            self.unadapted.gated_linear(x, matrix, activation, out, batches=batches)
            return
        gates_and_ups = self.adapters.gates_and_ups(len(x), matrix.base.outputs)
        self.linear(x, matrix, gates_and_ups)
        self.unadapted.gate(gates_and_ups, activation, out)

    # Given a matrix, these two may round their result for it alone. An adapter reads that result too.

    def norm_for(self, matrix: Matrix | None, *arguments: Any) -> Tensor:
        return self.unadapted.norm_for(None if isinstance(matrix, AdaptedMatrix) else matrix, *arguments)

    def attention_for(self, matrix: Matrix | None, *arguments: Any) -> Tensor:
        return self.unadapted.attention_for(None if isinstance(matrix, AdaptedMatrix) else matrix, *arguments)
