"""Gathers whole pages for a KV transfer from the ranks that each keep some pieces of them, and scatters them.

So what travels between servers does not depend on how either divides the model. The leader tells the others which
blocks it wants to read or write, a few at a time, and they serve it on a thread beside their steps.
"""

import itertools
import threading
from collections.abc import Collection, Iterator, Sequence
from operator import attrgetter

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray

from ...protocol.layout import KvLayout, pieces
from ...protocol.messages import BlockPages, StoreEntry
from ...protocol.model_info import ModelInfo
from ...protocol.parallel import Shard, ranks_of_pool
from ..reloading import ReloadableStage
from .world import World

BYTES_AT_ONCE = 2**23
Command = tuple[bool, Sequence[BlockPages]]  # whether to write, and which blocks
Bytes = NDArray[np.uint8]


class ShardedPages:
    def __init__(self, pool: ReloadableStage, world: World, model: ModelInfo, layout: KvLayout) -> None:
        config = world.config
        self._pool = pool
        self._world = world
        self._layout = layout
        self._group = world.new_group("pages", range(config.ranks), on_gpu=False)
        self._leader = config.ranks - 1
        self._pieces = [
            tuple(pieces(model, config.kv_cache_config, layout.groups, layout.states, Shard.of_rank(rank, config)))
            for rank in range(config.ranks)
        ]
        self._kinds = list(map(self._pieces.index, self._pieces))  # equal for ranks that keep the same pieces
        self._numbers = itertools.count()
        self._lock = threading.Lock()

    def serve_leader(self) -> None:
        for number in self._numbers:
            writing, blocks = msgspec.msgpack.decode(self._world.store.pop(f"pages {number}"), type=Command)
            if self._world.rank not in self._keepers(blocks):
                continue
            if writing:
                self._group.receive(torch.from_numpy(local := self._new_buffer(blocks)), self._leader)
                self._write_local(blocks, local)
                self._group.send(torch.zeros(1), self._leader)
            elif self._world.rank in self._sources(blocks):
                self._group.send(torch.from_numpy(self._read_local(blocks)), self._leader)

    def read_pages(self, blocks: Sequence[BlockPages]) -> Iterator[memoryview]:
        for batch in self._batches(blocks):
            whole = self._new_buffer(batch, self._layout.page_bytes)
            with self._lock:
                self._broadcast((False, batch))
                for rank in self._sources(batch):
                    if rank == self._leader:
                        local = self._read_local(batch)
                    else:
                        self._group.receive(torch.from_numpy(local := self._new_buffer(batch)), rank)
                    for in_whole, in_local in self._matching_pieces(batch, rank, whole, local):
                        in_whole[:] = in_local
            yield from (page.data for page in whole)

    def write_pages(self, blocks: Sequence[BlockPages]) -> Iterator[memoryview]:
        for batch in self._batches(blocks):
            whole = self._new_buffer(batch, self._layout.page_bytes)
            yield from (page.data for page in whole)
            with self._lock:
                self._broadcast((True, batch))
                for rank in self._keepers(batch):
                    local = self._new_buffer(batch)
                    for in_whole, in_local in self._matching_pieces(batch, rank, whole, local):
                        in_local[:] = in_whole
                    if rank == self._leader:
                        self._write_local(batch, local)
                    else:
                        self._group.send(torch.from_numpy(local), rank)
                for rank in self._keepers(batch):
                    if rank != self._leader:
                        self._group.receive(torch.zeros(1), rank)

    def _keepers(self, blocks: Sequence[BlockPages]) -> range:
        """A transfer's blocks all lie in one pool."""
        return ranks_of_pool(blocks[0].rank, self._world.config)

    def _sources(self, blocks: Sequence[BlockPages]) -> Collection[int]:
        """Of the ranks that keep the same pieces, only one is read."""
        return {self._kinds[rank]: rank for rank in self._keepers(blocks)}.values()

    def _broadcast(self, command: Command) -> None:
        self._world.store.broadcast(StoreEntry(f"pages {next(self._numbers)}", msgspec.msgpack.encode(command)))

    def _batches(self, blocks: Sequence[BlockPages]) -> Iterator[Sequence[BlockPages]]:
        count = max(BYTES_AT_ONCE // (self._layout.page_bytes * self._layout.pages_per_block), 1)
        return (blocks[at : at + count] for at in range(0, len(blocks), count))

    def _matching_pieces(
        self, blocks: Sequence[BlockPages], rank: int, whole: Bytes, local: Bytes
    ) -> Iterator[list[Bytes]]:
        firsts = itertools.accumulate((len(block.pages) for block in blocks), initial=0)
        by_group = {group: list(kept) for group, kept in itertools.groupby(self._pieces[rank], attrgetter("group"))}
        for block, first in zip(blocks, firsts, strict=False):
            for piece in by_group.get(block.group, ()):
                places = (whole, piece.whole_page, piece.whole_offset), (local, piece.rank_page, piece.rank_offset)
                yield [pages[first + page, at : at + piece.size] for pages, page, at in places]

    def _new_buffer(self, blocks: Sequence[BlockPages], page_bytes: int = 0) -> Bytes:
        count = sum(len(block.pages) for block in blocks)
        return np.zeros((count, page_bytes or self._layout.rank_page_bytes), np.uint8)

    def _read_local(self, blocks: Sequence[BlockPages]) -> Bytes:
        return np.stack([np.array(page) for page in self._pool.read_pages(blocks)])

    def _write_local(self, blocks: Sequence[BlockPages], local: Bytes) -> None:
        for buffer, page in zip(self._pool.write_pages(blocks), local, strict=True):
            buffer[:] = page.data
