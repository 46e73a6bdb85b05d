"""Whole pages for a transfer, from and to the ranks that each keep some pieces of them.

So what travels between servers does not depend on how either divides the model. The leader tells the others which
blocks it wants to read or write, a few at a time, and they serve it on a thread beside their steps.
"""

import itertools
import threading
from collections.abc import Iterator, Sequence

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray

from ...protocol.layout import KvLayout, pieces
from ...protocol.messages import BlockPages, Note
from ...protocol.model_info import ModelInfo
from ...protocol.parallel import Shard
from ..pool import KvPool
from .world import World

BYTES_AT_ONCE = 2**23
Errand = tuple[bool, Sequence[BlockPages]]  # whether to write
Bytes = NDArray[np.uint8]


class WholePages:
    def __init__(self, pool: KvPool, world: World, model: ModelInfo, layout: KvLayout) -> None:
        config = world.config
        self._pool = pool
        self._world = world
        self._layout = layout
        self._circle = world.circle("pages", range(config.ranks), on_gpu=False)
        self._leader = config.ranks - 1
        self._pieces = [
            tuple(pieces(model, config.kv_cache_config, layout.groups, Shard.of_rank(rank, config)))
            for rank in range(config.ranks)
        ]
        self._sources = {own: rank for rank, own in enumerate(self._pieces)}.values()  # one of those that are alike
        self._numbers = itertools.count()
        self._turn = threading.Lock()

    def serve_the_leader(self) -> None:
        for number in self._numbers:
            writing, blocks = msgspec.msgpack.decode(self._world.board.take(f"pages {number}"), type=Errand)
            if writing:
                self._circle.receive(torch.from_numpy(own := self._room_for(blocks)), self._leader)
                self._write_own(blocks, own)
                self._circle.send(torch.zeros(1), self._leader)
            elif self._world.rank in self._sources:
                self._circle.send(torch.from_numpy(self._read_own(blocks)), self._leader)

    def read_pages(self, blocks: Sequence[BlockPages]) -> Iterator[memoryview]:
        for batch in self._batches(blocks):
            whole = self._room_for(batch, self._layout.page_bytes)
            with self._turn:
                self._announce((False, batch))
                for rank in self._sources:
                    if rank == self._leader:
                        own = self._read_own(batch)
                    else:
                        self._circle.receive(torch.from_numpy(own := self._room_for(batch)), rank)
                    for in_whole, in_own in self._matching(batch, rank, whole, own):
                        in_whole[:] = in_own
            yield from (page.data for page in whole)

    def write_pages(self, blocks: Sequence[BlockPages]) -> Iterator[memoryview]:
        for batch in self._batches(blocks):
            whole = self._room_for(batch, self._layout.page_bytes)
            yield from (page.data for page in whole)
            with self._turn:
                self._announce((True, batch))
                for rank in range(self._leader + 1):
                    own = self._room_for(batch)
                    for in_whole, in_own in self._matching(batch, rank, whole, own):
                        in_own[:] = in_whole
                    if rank == self._leader:
                        self._write_own(batch, own)
                    else:
                        self._circle.send(torch.from_numpy(own), rank)
                for rank in range(self._leader):
                    self._circle.receive(torch.zeros(1), rank)

    def _announce(self, errand: Errand) -> None:
        self._world.board.say(Note(f"pages {next(self._numbers)}", msgspec.msgpack.encode(errand)))

    def _batches(self, blocks: Sequence[BlockPages]) -> Iterator[Sequence[BlockPages]]:
        count = max(BYTES_AT_ONCE // (self._layout.page_bytes * self._layout.pages_per_block), 1)
        return (blocks[at : at + count] for at in range(0, len(blocks), count))

    def _matching(self, blocks: Sequence[BlockPages], rank: int, whole: Bytes, own: Bytes) -> Iterator[list[Bytes]]:
        firsts = itertools.accumulate((len(block.pages) for block in blocks), initial=0)
        for (block, first), piece in itertools.product(zip(blocks, firsts, strict=False), self._pieces[rank]):
            if piece.group == block.group:
                places = (whole, piece.whole_offset), (own, piece.rank_offset)
                yield [pages[first + piece.page, at : at + piece.size] for pages, at in places]

    def _room_for(self, blocks: Sequence[BlockPages], page_bytes: int = 0) -> Bytes:
        count = sum(len(block.pages) for block in blocks)
        return np.zeros((count, page_bytes or self._layout.rank_page_bytes), np.uint8)

    def _read_own(self, blocks: Sequence[BlockPages]) -> Bytes:
        return np.stack([np.array(page) for page in self._pool.read_pages(blocks)])

    def _write_own(self, blocks: Sequence[BlockPages], own: Bytes) -> None:
        for buffer, page in zip(self._pool.write_pages(blocks), own, strict=True):
            buffer[:] = page.data
