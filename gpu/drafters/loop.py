"""Drafts from a model, by recordings that follow the verification without the host knowing its outcome.

First the model goes over the step's rows again, one position further on, so that its entries hold what the target's
tokens and states make of them. That happens in every step, also while nobody drafts: others will reuse these entries.
Then it goes on from each sequence's last accepted row, a draft at a time.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ..buffers import Buffers
from ..kernels.interface import Rows, SampleRows, SampleRuns
from ..step.batch import PADDING_POSITION, Extent, Recordings, RowBuffer, SequenceRows, Shape, Slot
from .interface import Drafter, DrafterContext, DraftModel


class ModelDrafter(Drafter):
    def __init__(self, model: DraftModel, most_drafts: int, context: DrafterContext) -> None:
        self._model = model
        self._context = context
        self._caches = context.states.caches
        self._ops = context.ops
        self._device = context.ops.device
        self._padding_slot = context.buckets.padding_slot
        device = self._device
        slots = self._padding_slot  # it comes after all the others
        rows = context.buckets.most_rows + slots  # a sequence's first span may be a row longer than the target's
        self._rows = RowBuffer(device, rows, self._padding_slot)
        self._row_buffers = Buffers(device, rows)
        self._caught_up = self._hidden(self._row_buffers, rows)
        self._draft_buffers = Buffers(device, slots)
        self._catch_up_passes = Recordings(self._ops, context.buckets, self._catch_up)
        self._draft_passes = Recordings(self._ops, context.buckets, self._draft)

        # A column for each sampled sequence. The host writes the cursors as if no draft were accepted: the row to go
        # on from, then for each new draft the position that it is made from and the one that it stands at.
        self._cursors = device.zeros([1 + 2 * most_drafts, slots], torch.int32)
        self._slots = device.zeros([most_drafts, slots], torch.int32)
        self._drafts = device.zeros([most_drafts, slots], torch.int32)
        self._indices = device.put(torch.arange(slots, dtype=torch.int32))
        self._zeros = device.zeros([slots], torch.int32)
        self._tiles = torch.stack([self._indices, torch.ones_like(self._indices)], dim=1)

    def add_sequence(self, slot: Slot) -> None:
        self._context.states.add_sequence(slot.index)

    def taps(self, rows: int) -> Mapping[int, Tensor]:
        return self._model.taps(rows, self._row_buffers)

    def launch(self, sequences: Sequence[SequenceRows], shape: Shape) -> None:
        spans = list(map(self._span, sequences))
        depth = shape.draft_depth
        with self._device.one_upload():
            extent = self._rows.fill(spans, shape)
            self._context.states.lay_out(sequences, spans, extent)
            if depth:
                self._lay_out(sequences, spans, depth, shape.sampled_sequences)
        self._catch_up_passes.replay(shape, extent)
        accepted: list[int] = []
        for number in range(depth):
            if number and self._context.states.has_states:
                # Recurrent layers replay the accepted drafts, so for them the host waits to learn how many there are.
                accepted = accepted or self._device.read(self._context.accepted).tolist()
                self._lay_out_states(sequences, accepted, number, shape.sampled_sequences)
            self._draft_passes.replay(shape, number, shape.sampled_sequences, shape.rank_sampled)

    def _lay_out_states(self, sequences: Sequence[SequenceRows], accepted: list[int], number: int, runs: int) -> None:
        sampled = [sequence for sequence in sequences if sequence.sampled]
        rows = [
            (run, sequence.slot.index, sequence.slot.length + accepted[run] + number)
            for run, sequence in enumerate(sampled)
            if number < sequence.proposals
        ]
        with self._device.one_upload():
            self._context.states.lay_out_drafts(rows, Extent(runs, runs, longest_tile=1))

    def _span(self, sequence: SequenceRows) -> tuple[int, int, int]:
        """The entry at `start` is there from an earlier step or a hit. Entry 0 exists only if it takes no state."""
        from_0 = not sequence.start and not self._model.reads_states
        return sequence.slot.index, 0 if from_0 else sequence.start + 1, sequence.end + 1

    def _lay_out(
        self, sequences: Sequence[SequenceRows], spans: Sequence[tuple[int, int, int]], depth: int, runs: int
    ) -> None:
        """Once a sequence has all its drafts, its column goes on as padding."""
        cursors = np.empty((1 + 2 * depth, runs), np.int32)
        slots = np.empty((depth, runs), np.int32)
        cursors[0] = 0
        cursors[1:] = PADDING_POSITION
        slots[:] = self._padding_slot
        row = 0
        run = 0
        for sequence, (slot, start, end) in zip(sequences, spans, strict=True):
            if sequence.sampled:
                length = sequence.slot.length
                count = sequence.proposals
                positions = (length + at + step for at in range(count) for step in (0, 1))
                cursors[: 1 + 2 * count, run] = (row + length - start, *positions)
                slots[:count, run] = slot
                run += 1
            row += end - start
        self._device.writer(self._cursors)[: len(cursors), :runs] = cursors
        self._device.writer(self._slots)[:depth, :runs] = slots

    def collect(self, run: int, sequence: SequenceRows, tokens: Sequence[int]) -> tuple[int, ...]:
        if run == 0:
            self._drafted = self._device.read(self._drafts)
        return tuple(max(draft, 0) for draft in self._drafted[: sequence.proposals, run].tolist())

    def _catch_up(self, extent: Extent) -> None:
        context = self._context
        hidden = self._caught_up[: extent.rows]
        self._row_buffers.rank_rows = extent.rank_rows
        self._model.inherit(context.hidden[: extent.rows], hidden, self._row_buffers)
        self._model.forward(context.state.tokens, self._rows.view(extent), self._caches, hidden, self._row_buffers)

    def _draft(self, number: int, runs: int, rank_runs: tuple[int, ...]) -> None:
        ops = self._ops
        context = self._context
        buffers = self._draft_buffers
        buffers.rank_rows = rank_runs
        slots = self._slots[number, :runs]
        cursors = self._cursors[:, :runs]
        drafts = self._drafts[number, :runs]
        hidden = self._hidden(buffers, runs)
        logits = buffers("logits", runs, context.vocab_size)
        if number:
            rows = Rows(slots, cursors[1 + 2 * number], self._tiles[:runs], longest_tile=1)
            self._model.forward(context.state.tokens, rows, self._caches, hidden, buffers)
        else:
            ops.advance(cursors, context.accepted[:runs])
            ops.gather(self._caught_up, cursors[0], hidden)
        self._model.logits(hidden, logits, buffers)
        # With the target's own noise, penalties and bans, which makes the two agree far more often.
        none = self._zeros[:runs]
        samples = SampleRows(slots, cursors[2 + 2 * number], guided=none, masks=none, relaxed=none)
        ops.sample(logits, samples, context.state, drafts)
        # A run of one row accepts nothing, and just puts its token in place.
        ops.accept(drafts, samples, SampleRuns(self._indices[:runs], drafts=none, accepted=none), context.state.tokens)

    def _hidden(self, buffers: Buffers, rows: int) -> Tensor:
        return buffers("hidden", rows, self._model.hidden_size)
