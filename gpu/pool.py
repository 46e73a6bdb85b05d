"""The KV pool's memory, the host tier's, and the runner's copy of the block tables."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import attrgetter

import numpy as np
import torch

from ..protocol.config.engine import EngineConfig
from ..protocol.layout import KvLayout, pieces
from ..protocol.messages import BlockPages, PageCopy, Swap, TableEdit
from ..protocol.model_info import ModelInfo, RecurrentState
from ..protocol.parallel import Shard
from ..protocol.state_layout import FLOAT_BYTES
from .device import Device
from .kernels.interface import LayerCache
from .kernels.states import StateUnits


class KvPool:
    def __init__(self, device: Device, model: ModelInfo, layout: KvLayout, config: EngineConfig, shard: Shard) -> None:
        dtype = torch.float8_e4m3fn if config.kv_cache_config.dtype == "fp8" else getattr(torch, model.dtype)
        slots = config.max_batch_size + 1  # the last slot and the last page are for padding
        block = layout.tokens_per_block
        page_bytes = layout.rank_page_bytes
        self.pages = device.zeros([layout.pages + 1, page_bytes // dtype.itemsize], dtype, huge_pages=True)
        self._device = device
        self._bytes = self.pages.view(torch.uint8)
        self._host = device.staging(layout.host_pages, page_bytes) if layout.host_pages else np.empty(0, np.uint8)
        most_blocks = layout.blocks(layout.max_seq_len)
        tables = [device.zeros([slots, group.pages_per_block, most_blocks], torch.int32) for group in layout.groups]
        for table in tables:
            table[-1] = layout.pages
        self._tables = [(device.writer(table.transpose(1, 2)), table.shape[1]) for table in tables]

        # A state's number is its sequence's slot. Then come the snapshots that one step can take, each after a row.
        self.first_snapshot = config.max_batch_size
        if layout.states:
            snapshots = min(layout.tokens_per_step, layout.pages // layout.pages_per_state)
            states = device.zeros([self.first_snapshot + snapshots, layout.pages_per_state], torch.int32)
            self._tables.append((device.writer(states.unsqueeze(1)), layout.pages_per_state))

        caches: dict[int | None, LayerCache | StateUnits] = {}
        cuts = shard.kept_layers(model)
        kept = pieces(model, config.kv_cache_config, layout.groups, layout.states, shard)
        for number, (piece, *others) in groupby(kept, attrgetter("layer")):
            layer = model.pool_layers[number]
            if isinstance(layer.content, RecurrentState):
                places = [(unit.rank_page, unit.rank_offset // FLOAT_BYTES) for unit in (piece, *others)]
                floats = self.pages.view(torch.float32)
                caches[number] = StateUnits(floats, states, device.put(torch.tensor(places, dtype=torch.int32)))
                continue
            content = layer.content.on_one_of(cuts[number].count)
            window = layout.groups[piece.group].kind.window
            values = self.pages.narrow(1, piece.rank_offset // dtype.itemsize, block * content.width)
            pages = values.unflatten(1, content.block_shape(block))
            table = tables[piece.group][:, piece.rank_page]
            caches[number] = LayerCache(pages, table, block, window, first=layer.first_position)

        # For each layer that this rank computes. Several may have the same cache, and some none.
        self.layers = [caches.get(model.cache_of(layer)) for layer in shard.stage.of(model.layers)]
        self.draft_layers: list[LayerCache | StateUnits | None] = []
        if model.drafter and shard.is_last:
            first = len(model.cached_layers)
            numbers = map(model.drafter.cache_of, range(model.drafter.layers))
            self.draft_layers = [None if number is None else caches[first + number] for number in numbers]

    def edit(self, slot: int, edit: TableEdit) -> None:
        table, pages_per_block = self._tables[edit.group]
        pages = np.reshape(edit.pages, (-1, pages_per_block))
        table[slot, edit.first_block : edit.first_block + len(pages)] = pages

    def name_state(self, number: int, pages: tuple[int, ...]) -> None:
        """From now on, the state with this number lies in these pages."""
        self.edit(number, TableEdit(len(self._tables) - 1, 0, pages))

    def copy(self, copy: PageCopy) -> None:
        """In its turn among the step's kernels."""
        for source, target in zip(copy.source, copy.target, strict=True):
            self._bytes[target].copy_(self._bytes[source])

    # The rest may run on any thread, beside a step that writes to none of its pages.

    def swap(self, swap: Swap) -> Iterator[None]:
        """Yields after each block."""
        for source, target, copies in ((self._host, self._bytes, swap.fetches), (self._bytes, self._host, swap.saves)):
            for copy in copies:
                self._device.move([source[page] for page in copy.source], [target[page] for page in copy.target])
                yield

    def read_pages(self, blocks: Sequence[BlockPages]) -> Iterator[memoryview]:
        """Each page's bytes, valid until the next is asked for."""
        return self._device.visit((self._bytes[page] for block in blocks for page in block.pages), writing=False)

    def write_pages(self, blocks: Sequence[BlockPages]) -> Iterator[memoryview]:
        """Likewise, a buffer to fill for each page. They are all in the pool once the iterator is exhausted."""
        return self._device.visit((self._bytes[page] for block in blocks for page in block.pages), writing=True)
