"""What a recurrent layer has in place of keys and values.

A state cannot be wound back, so it must never take in a draft that may yet be rejected. Such rows are computed, but
the state is stored before them, and their inputs are kept. The next step replays those that turned out to be right.
"""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from ..buffers import Buffers
from ..kernels.interface import Kernels, Rows
from ..kernels.states import StateRuns, StateUnits

# From the inputs of some rows to their outputs. It reads nothing else of a row, and leaves the inputs as they are.
Recurrence = Callable[[Tensor, StateRuns, StateUnits, Tensor, Buffers], None]


class StateCache:
    def __init__(self, units: StateUnits, runs: StateRuns) -> None:
        """`runs` has room for the largest step, and is filled anew for each."""
        self._units = units
        self._runs = runs

    def run(self, recurrence: Recurrence, inputs: Tensor, out: Tensor, rows: Rows, buffers: Buffers) -> None:
        """`inputs` and `out` are float32, with a line for each of the rows."""
        runs = StateRuns(self._runs.runs[: len(rows.tiles)], self._runs.stores[: len(inputs)])
        recurrence(inputs, runs, self._units, out, buffers)


@dataclass(frozen=True)
class Replay:
    """How a step's rows are joined with those that it replays. Each tensor holds moves for `copy_rows`."""

    slots: int  # that can be in use
    rows_per_slot: int  # that a layer can keep
    buffers: Buffers  # with room for the joined rows
    kept_to_joined: Tensor
    step_to_joined: Tensor
    joined_to_step: Tensor
    step_to_kept: Tensor

    def most_kept_rows(self, tiles: int) -> int:
        """In a step with so many tiles, of which each sequence has at least one."""
        return min(tiles, self.slots) * self.rows_per_slot


class ReplayingStateCache(StateCache):
    def __init__(self, units: StateUnits, runs: StateRuns, ops: Kernels, replay: Replay) -> None:
        super().__init__(units, runs)
        self._ops = ops
        self._replay = replay
        self._capacity = replay.slots * replay.rows_per_slot
        self._own_buffers = Buffers(ops.device, self._capacity)

    def run(self, recurrence: Recurrence, inputs: Tensor, out: Tensor, rows: Rows, buffers: Buffers) -> None:
        replay = self._replay
        count, width = inputs.shape
        most_kept = replay.most_kept_rows(len(rows.tiles))
        kept = self._own_buffers("kept inputs", self._capacity, width)
        joined_inputs = replay.buffers("joined inputs", count + most_kept, width)
        joined_out = replay.buffers("joined outputs", count + most_kept, out.shape[1])

        self._ops.copy_rows(kept, replay.kept_to_joined[:most_kept], joined_inputs)
        self._ops.copy_rows(inputs, replay.step_to_joined[:count], joined_inputs)
        super().run(recurrence, joined_inputs, joined_out, rows, replay.buffers)
        self._ops.copy_rows(joined_out, replay.joined_to_step[:count], out)
        self._ops.copy_rows(inputs, replay.step_to_kept[:most_kept], kept)
