"""Tells the recurrent layers of a model, or of its drafter, what to do with the states in each step."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...protocol.layout import KvLayout
from ..buffers import Buffers
from ..kernels.interface import Kernels
from ..kernels.states import StateRuns, StateUnits
from ..layers.state_cache import Replay, ReplayingStateCache, StateCache
from ..models.interface import Caches
from ..pool import KvPool
from .batch import Buckets, Extent, SequenceRows
from .walks import StatePositions, Walk

NONE = -1  # as a state, or as a row to copy
Move = tuple[int, int]  # of a row: from where, to where


class SequenceWalk(NamedTuple):
    slot: int
    first_row: int  # in the step
    walk: Walk
    snapshots: dict[int, int]  # by position, the state that is to hold each


class StateRows:
    """`caches` are the pool's, with a `StateCache` for each recurrent layer."""

    def __init__(self, ops: Kernels, pool: KvPool, layout: KvLayout, buckets: Buckets, is_drafter: bool) -> None:
        layers = pool.draft_layers if is_drafter else pool.layers
        self.caches: Caches = layers
        self.has_states = any(isinstance(layer, StateUnits) for layer in layers)
        self._lookahead = layout.paging.lookahead if is_drafter else 0
        self._positions = StatePositions(self._lookahead)
        if not (layout.states and self.has_states):
            return
        self._pool = pool
        self._device = device = ops.device
        rows = buckets.most_rows + buckets.padding_slot  # a drafter has a row more for each new sequence
        slots = max(min(buckets.padding_slot, layout.pages // layout.pages_per_state), 1)
        rows_per_slot = layout.states.kept_rows(is_drafter)
        joined_rows = rows + slots * rows_per_slot
        self._runs = StateRuns(device.zeros([rows, 3], torch.int32), device.zeros([joined_rows], torch.int32))
        self._replay = None
        if rows_per_slot:
            moves = device.zeros([4, joined_rows, 2], torch.int32)
            self._replay = Replay(slots, rows_per_slot, Buffers(device, joined_rows), *moves)
        self.caches = [self._cache(ops, layer) if isinstance(layer, StateUnits) else layer for layer in layers]

    def _cache(self, ops: Kernels, units: StateUnits) -> StateCache:
        if self._replay:
            return ReplayingStateCache(units, self._runs, ops, self._replay)
        return StateCache(units, self._runs)

    def add_sequence(self, slot: int) -> None:
        self._positions.add_sequence(slot)

    def lay_out(self, sequences: Sequence[SequenceRows], spans: Iterable[tuple[int, int, int]], extent: Extent) -> None:
        """For a pass over a step's sequences. `spans` has the slot, start and end of each one's rows in that pass."""
        if not self.has_states:
            return
        walks = []
        row = 0
        next_state = self._pool.first_snapshot
        for sequence, (slot, start, end) in zip(sequences, spans, strict=True):
            snapshots = {}
            for snapshot in sequence.grant.snapshots:
                self._pool.name_state(next_state, snapshot.pages)
                snapshots[snapshot.position + self._lookahead] = next_state
                next_state += 1
            settled = sequence.grant.settled(sequence.end - len(sequence.drafts)) + self._lookahead
            walks.append(SequenceWalk(slot, row, self._positions.walk(slot, start, end, settled), snapshots))
            row += end - start
        self._write(walks, extent)

    def lay_out_drafts(self, rows: Iterable[tuple[int, int, int]], extent: Extent) -> None:
        """For a drafter's pass over one draft of each sequence, given by its row, slot and position."""
        walks = [
            SequenceWalk(slot, row, self._positions.walk(slot, position, position + 1, settled=0), {})
            for row, slot, position in rows
        ]
        self._write(walks, extent)

    def _write(self, walks: Sequence[SequenceWalk], extent: Extent) -> None:
        runs = []
        stores = [NONE] * (extent.rows + (self._replay.most_kept_rows(extent.tiles) if self._replay else 0))
        row = 0
        for slot, _, walk, snapshots in walks:
            assert self._replay or walk.first == walk.start
            runs.append((row, walk.end - walk.first, NONE if walk.from_zeros else slot))
            for position, state in [*snapshots.items(), (walk.stored, slot)]:
                if position > walk.first:
                    stores[row + position - 1 - walk.first] = state
            row += walk.end - walk.first
        runs += [(0, 0, NONE)] * (extent.tiles - len(runs))
        self._device.writer(self._runs.runs)[: len(runs)] = runs
        self._device.writer(self._runs.stores)[: len(stores)] = stores
        if self._replay:
            self._write_replay(self._replay, walks, extent)

    def _write_replay(self, replay: Replay, walks: Sequence[SequenceWalk], extent: Extent) -> None:
        """A slot's kept rows are those from its state's position on."""
        kept_to_joined: list[Move] = []
        step_to_joined: list[Move] = []
        step_to_kept: list[Move] = []
        joined = 0
        for slot, row, walk, _ in walks:
            kept = slot * replay.rows_per_slot
            assert slot < replay.slots and walk.end - walk.stored <= replay.rows_per_slot
            kept_to_joined += _moves(kept, joined, walk.start - walk.first)
            step_to_joined += _moves(row, joined + walk.start - walk.first, walk.end - walk.start)
            unsettled = max(walk.start, walk.stored)
            step_to_kept += _moves(row + unsettled - walk.start, kept + unsettled - walk.stored, walk.end - unsettled)
            joined += walk.end - walk.first
        most_kept = replay.most_kept_rows(extent.tiles)
        self._write_moves(replay.kept_to_joined, kept_to_joined, most_kept)
        self._write_moves(replay.step_to_joined, step_to_joined, extent.rows)
        self._write_moves(replay.joined_to_step, [(target, source) for source, target in step_to_joined], extent.rows)
        self._write_moves(replay.step_to_kept, step_to_kept, most_kept)

    def _write_moves(self, tensor: Tensor, moves: list[Move], count: int) -> None:
        self._device.writer(tensor)[:count] = moves + [(NONE, NONE)] * (count - len(moves))


def _moves(source: int, target: int, count: int) -> Iterable[Move]:
    return zip(range(source, source + count), range(target, target + count), strict=True)
