"""Runs a model's layers as the scheduler's plans say. It holds nothing that the scheduler could not send again.

The host writes a step's rows to buffers, and the kernels replay recordings. In a pipeline, all stages but the last are
just this. The last one, or the only one, is an `Executor` or a `Pooler`.

A step has three parts. `launch` queues its forward pass and `sample` the rest, and neither waits for the device.
`sample` returns the third, which waits for the results and collects them.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from ...protocol.config.engine import EngineConfig
from ...protocol.layout import KvLayout
from ...protocol.messages import Grant, RawLogits, Step, StepDone
from ...protocol.model_info import ModelInfo
from ...protocol.parallel import Shard
from ..adapters.kernels import AdaptedKernels
from ..adapters.slots import AdapterSlots
from ..buffers import Buffers
from ..models.interface import Model
from ..models.vision_model import VisionModel
from ..pool import KvPool
from .batch import Buckets, Extent, Recordings, RowBuffer, SequenceRows, Shape, Slot
from .connections import RankConnections
from .images import StepImages
from .sampler import Sampler
from .states import StateRows

Collect = Callable[[], StepDone]
Masks = Mapping[int, Sequence[bytes]]  # by sequence, its grammar's mask for each sampled row


class Setting(NamedTuple):
    info: ModelInfo  # of the whole model
    config: EngineConfig
    layout: KvLayout
    shard: Shard
    connections: RankConnections
    images: VisionModel | None


class LaunchedStep(NamedTuple):
    """A step between its forward pass and its sampling."""

    step: int
    sequences: list[SequenceRows]
    sampled: list[SequenceRows]
    shape: Shape


class Stage:
    def __init__(self, model: Model, setting: Setting) -> None:
        info, config, layout, shard, connections, images = setting
        self.model = model
        self.ops = model.ops
        self.layout = layout
        self._pipeline = connections.pipeline
        self._lockstep = connections.lockstep
        self._place = shard.stage
        self._layers = shard.stage.of(info.layers)
        self._captured_layers = info.drafter.captured_layers if info.drafter else ()
        device = model.ops.device
        buckets = Buckets(config, layout, on_gpu=device.has_own_memory and not info.foreign)
        self.pool = KvPool(device, info, layout, config, shard)
        self._slots: dict[int, Slot] = {}
        self._free_slots = list(reversed(range(config.max_batch_size)))

        self._buckets = buckets
        self._rows = RowBuffer(device, buckets.most_rows, buckets.padding_slot)
        self._states = StateRows(self.ops, self.pool, layout, buckets, is_drafter=False)
        self._row_buffers = Buffers(device, buckets.most_rows)
        self._forward_passes = Recordings(self.ops, buckets, self._forward_pass, eager=info.foreign)
        self._sampler = Sampler(self.ops, buckets.padding_slot + 1, layout.max_seq_len)
        self._images = images and StepImages(self.ops, images, model.hidden_size, buckets.most_rows, layout.max_seq_len)
        self._adapters = None
        if isinstance(self.ops, AdaptedKernels):
            self._adapters = AdapterSlots(self.ops, config.lora_config, buckets.most_rows)

    @property
    def launches_ahead(self) -> bool:
        """Whether the next step may be launched, though not sampled, while another thread collects this one."""
        return self.ops.device.has_own_memory

    def launch(self, step: Step) -> LaunchedStep:
        with self.ops.device.one_upload():
            self._apply_changes(step)
            sequences = self._assign_rows(step.grants)
            sampled = [sequence for sequence in sequences if sequence.sampled]
            launched = LaunchedStep(step.step, sequences, sampled, self._shape(sequences))
            if not launched.shape.rows:
                return launched
            extent = self._lay_out(launched)
        # After the upload, because the image encoder runs here, and its own inputs must reach the device before it.
        if self._images and self._images.lay_out(sequences, extent.rows):
            extent = extent._replace(has_images=True)
        self._run(launched.shape, extent)
        return launched

    def raw_logits(self, launched: LaunchedStep) -> RawLogits:
        """For the logits processors. Only an `Executor` has any."""
        return RawLogits(launched.step, {})

    def sample(self, launched: LaunchedStep, masks: Masks, processed: Mapping[int, bytes] = {}) -> Collect:
        """`processed` has, by sequence, what the logits processors have made of `raw_logits`."""
        download = self.ops.device.download()

        def collect() -> StepDone:
            download()  # once a step has reported, its pages may be copied
            return StepDone(launched.step, ())

        return collect

    def catch_up(self, done: StepDone) -> None:
        """With the tokens and drafts that the last stage has made."""
        for delta in done.deltas:
            if delta.tokens and (slot := self._slots.get(delta.sequence)) and slot.joined_at <= done.step:
                new_tokens = delta.tokens + delta.proposed
                tokens = self.ops.device.writer(self._sampler.state.tokens)
                tokens[slot.index, slot.length : slot.length + len(new_tokens)] = new_tokens
                slot.length += len(delta.tokens)
                slot.drafts = delta.proposed

    def leave(self, sequence: int) -> None:
        slot = self._slots.pop(sequence)
        self._free_slots.append(slot.index)
        if self._adapters and slot.join.prompt.adapter:
            self._adapters.leave(slot.join.prompt.adapter)

    def _apply_changes(self, step: Step) -> None:
        for sequence in step.leaves:
            self.leave(sequence)
        for join in step.joins:
            self._add_sequence(Slot(self._free_slots.pop(), len(join.tokens), join, step.step))
        for grant in step.grants:
            for edit in grant.edits:
                self.pool.edit(self._slots[grant.sequence].index, edit)
            for copy in grant.copies:
                self.pool.copy(copy)

    def _add_sequence(self, slot: Slot) -> None:
        self._slots[slot.join.sequence] = slot
        if self._adapters and slot.join.prompt.adapter:
            self._adapters.join(slot.join.prompt.adapter)
        self._states.add_sequence(slot.index)
        self._sampler.add_sequence(slot.index, slot.join.tokens, len(slot.join.prompt), slot.join.task.sampling)

    def _assign_rows(self, grants: Sequence[Grant]) -> list[SequenceRows]:
        sequences = []
        row = 0
        for grant in grants:
            slot = self._slots[grant.sequence]
            start, end = grant.known_rows(slot.length)
            if start < end:
                drafts = slot.drafts[: grant.drafts]
                sampled = end == slot.length
                sequences.append(SequenceRows(slot, row, start, end + len(drafts), drafts, sampled, grant))
                row += end + len(drafts) - start
        return sequences

    def _shape(self, sequences: list[SequenceRows]) -> Shape:
        shape = self._buckets.shape(sequences)
        return self._lockstep.agree(shape, self._buckets.pads_decode) if self._lockstep else shape

    def _lay_out(self, launched: LaunchedStep) -> Extent:
        if self._adapters:
            self._adapters.lay_out(launched.sequences, launched.shape.rows)
        spans = [(sequence.slot.index, sequence.start, sequence.end) for sequence in launched.sequences]
        extent = self._rows.fill(spans, launched.shape)
        self._states.lay_out(launched.sequences, spans, extent)
        return extent

    def _run(self, shape: Shape, extent: Extent) -> None:
        if self._pipeline and self._place.index > 0:
            for states in (self._hidden(shape.rows), *self._captured_states(shape.rows, self._layers.start).values()):
                self._pipeline.receive(states, self._place.index - 1)
        self._forward_passes.replay(shape, extent)
        if self._pipeline and self._place.index + 1 < self._place.count:
            for states in (self._hidden(shape.rows), *self._captured_states(shape.rows, self._layers.stop).values()):
                self._pipeline.send(states, self._place.index + 1)

    def _forward_pass(self, extent: Extent) -> None:
        rows = extent.rows
        batch = self._rows.view(extent)
        if self._images and extent.has_images:
            batch = self._images.view(batch)
        tokens = self._sampler.state.tokens
        self._row_buffers.rank_rows = extent.rank_rows
        self.model.forward(tokens, batch, self._states.caches, self._hidden(rows), self._row_buffers, self._taps(rows))

    def _taps(self, rows: int) -> Mapping[int, Tensor]:
        return self._captured_states(rows, self._layers.stop)

    def _captured_states(self, rows: int, end: int) -> dict[int, Tensor]:
        """The outputs of those layers before `end` that the drafter reads, on their way to the last stage."""
        size = self.model.hidden_size
        return {
            layer: self._row_buffers(f"after {layer}", rows, size) for layer in self._captured_layers if layer < end
        }

    def _hidden(self, rows: int) -> Tensor:
        return self._row_buffers("hidden", rows, self.model.hidden_size)
