"""The last stage of a pooling model. Where an `Executor` would sample a sequence's token, it reports its vector."""

from collections.abc import Mapping

import numpy as np
import torch

from ...protocol.messages import Delta, Ending, Pool, StepDone
from ..buffers import Buffers
from ..layers.full_attention import encoder_tiles
from ..models.bert import EncoderRows, encoder_spec
from ..models.interface import Model
from .batch import Extent, power_of_two
from .stage import Collect, LaunchedStep, Masks, Setting, Stage

POOLED = Ending("stop")


class Pooler(Stage):
    def __init__(self, model: Model, setting: Setting) -> None:
        super().__init__(model, setting)
        assert setting.info.pooling
        self._pooling = setting.info.pooling
        device = self.ops.device
        slots = setting.config.max_batch_size
        self._runs = device.zeros([slots, 4], torch.int32)
        self._totals = device.zeros([slots, model.hidden_size], torch.float32)
        self._vectors = device.zeros([slots, self._pooling.dimensions], torch.float32)
        self._head_buffers = Buffers(device, slots)

    def sample(self, launched: LaunchedStep, masks: Masks, processed: Mapping[int, bytes] = {}) -> Collect:
        sequences = launched.sequences
        count = len(sequences)
        if sequences:
            runs = [(rows.first_row, rows.end - rows.start, rows.slot.index, rows.start) for rows in sequences]
            self.ops.device.writer(self._runs)[:count] = runs
            pooled = self._head_buffers("pooled", count, self.model.hidden_size)
            hidden = self._hidden(launched.shape.rows)
            self.ops.pool(hidden, self._pooling.mode, self._runs[:count], self._totals, pooled)
            self.model.logits(pooled, self._vectors[:count], self._head_buffers)
        # A GPU keeps pinned memory for each shape that it downloads.
        download = self.ops.device.download(self._vectors[: power_of_two(max(count, 1))])

        def collect() -> StepDone:
            (vectors,) = download()
            deltas = []
            broken = []
            for rows, vector in zip(sequences, vectors, strict=False):
                if rows.sampled and np.isfinite(vector).all():
                    deltas.append(Delta(rows.id, pooled=vector.astype("<f4").tobytes(), ending=POOLED))
                elif rows.sampled:
                    broken.append(rows.id)
            return StepDone(launched.step, tuple(deltas), tuple(broken))

        return collect


class EncoderPooler(Pooler):
    """Every sequence lies whole in one step, end to end with the others."""

    def __init__(self, model: Model, setting: Setting) -> None:
        super().__init__(model, setting)
        self._spec = encoder_spec(setting.info)
        most_rows = self._buckets.most_rows
        self._position_ids = self.ops.device.zeros([most_rows], torch.int32)
        self._token_types = self.ops.device.zeros([most_rows], torch.int32)
        self._tiles = self.ops.device.zeros([most_rows, 4], torch.int32)

    def _lay_out(self, launched: LaunchedStep) -> Extent:
        extent = super()._lay_out(launched)
        position_ids: list[int] = []
        token_types: list[int] = []
        for rows in launched.sequences:
            join = rows.slot.join
            assert isinstance(join.task, Pool) and (rows.start, rows.end) == (0, len(join.prompt))
            position_ids += self._spec.position_ids(join.prompt.tokens)
            token_types += join.task.token_types or bytes(rows.end)
        tiles = encoder_tiles(rows.end for rows in launched.sequences)
        write = self.ops.device.writer
        write(self._position_ids)[: len(position_ids)] = position_ids
        # A model with one type takes every token for that one, whatever its tokenizer says of a pair.
        write(self._token_types)[: len(token_types)] = np.minimum(token_types, self._spec.type_vocab_size - 1)
        write(self._tiles)[: extent.tiles] = tiles + [(0, 0, 0, 0)] * (extent.tiles - len(tiles))
        return extent

    def _forward_pass(self, extent: Extent) -> None:
        rows = EncoderRows(
            **vars(self._rows.view(extent)),
            position_ids=self._position_ids[: extent.rows],
            token_types=self._token_types[: extent.rows],
            encoder_tiles=self._tiles[: extent.tiles],
        )
        self.model.forward(self._sampler.state.tokens, rows, (), self._hidden(extent.rows), self._row_buffers)
