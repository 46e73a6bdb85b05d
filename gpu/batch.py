"""A step as the kernels see it: rows in buffers that never move, in one of a few shapes that are recorded once.

Padding is rows of a tensor and nothing more. They all have one spare seat, whose table names one spare page, and
nothing that keeps a sequence's state ever hears of them.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import NamedTuple

import torch

from ..protocol.config import EngineConfig
from ..protocol.messages import Join
from .device import Device
from .kernels.interface import QUERY_TILE, Kernels, Rows

PADDING_POSITION = 1  # the first that every layer has: a drafter's may lack position 0
RECORDINGS = 64  # shapes that stay recorded, besides the buckets


@dataclass
class Seated:
    seat: int
    length: int  # of the tokens known so far
    join: Join
    since: int  # the step
    drafts: tuple[int, ...] = ()  # for the next step to check
    thinking: bool = False


@dataclass(slots=True)
class Share:
    """One sequence's rows in a step. The last of them hold its drafts."""

    seated: Seated
    first_row: int
    start: int
    end: int
    drafts: tuple[int, ...]
    sampled: bool
    proposals: int  # drafts to make for the next step


class Shape(NamedTuple):
    rows: int
    tiles: int
    picks: int  # rows that are sampled
    runs: int  # sequences that are sampled
    bucket: bool = False


class Buckets:
    """A step in which all decode has a bucket's shape if it has so many sequences, with equally many rows."""

    def __init__(self, config: EngineConfig) -> None:
        self.sizes = config.cuda_graph_config.buckets(config.max_batch_size)
        self.padding = config.cuda_graph_config.enable_padding
        self.padding_seat = config.max_batch_size
        widest = 1 + config.speculative_config.most_drafts
        self.most_rows = max(config.tokens_per_step, max(self.sizes, default=0) * widest)
        self.most_picks = min(config.max_batch_size * widest, self.most_rows)

    def shape(self, shares: Sequence[Share]) -> Shape:
        counts = [share.end - share.start for share in shares]
        widths = [1 + len(share.drafts) for share in shares if share.sampled]
        tiles = len(counts) if counts == widths else sum(-(-count // QUERY_TILE) for count in counts)
        shape = Shape(sum(counts), tiles, sum(widths), len(widths))
        if not shares or counts != widths or (at := bisect_left(self.sizes, len(shares))) == len(self.sizes):
            return shape
        size, rows = self.sizes[at], self.sizes[at] * max(widths)
        return Shape(rows, size, rows, size, bucket=True) if self.padding or rows == shape.rows else shape


class Recordings:
    """Runs `operations(*sizes)` from a recording. It keeps those of all buckets, and the latest of the rest."""

    def __init__(self, ops: Kernels, buckets: Buckets, operations: Callable[..., None], eager: bool = False) -> None:
        """`eager` operations use torch between the kernels, so they cannot be recorded."""
        eager |= ops.device.has_own_memory and not buckets.sizes  # no CUDA graphs

        def record(*sizes: int) -> Callable[[], None]:
            run = partial(operations, *sizes)
            return run if eager else ops.record(run)

        self._buckets, self._others = cache(record), lru_cache(RECORDINGS)(record)

    def replay(self, shape: Shape, *sizes: int) -> None:
        (self._buckets if shape.bucket else self._others)(*sizes)()


class RowBuffer:
    def __init__(self, device: Device, capacity: int, padding_seat: int) -> None:
        self._rows = device.zeros([2, capacity], torch.int32)  # seat, position
        self._tiles = device.zeros([capacity, 2], torch.int32)
        self._device, self._padding_seat = device, padding_seat

    def fill(self, spans: Iterable[tuple[int, int, int]], shape: Shape) -> tuple[int, int]:
        """From each span's seat, start and end, padded if `shape` is larger. Returns how many rows and tiles."""
        seats: list[int] = []
        positions: list[int] = []
        tiles: list[tuple[int, int]] = []
        for seat, start, end in spans:
            first, count = len(seats), end - start
            seats += [seat] * count
            positions += range(start, end)
            for at in range(0, count, QUERY_TILE):
                tiles.append((first + at, min(QUERY_TILE, count - at)))
        padding = max(shape.rows - len(seats), shape.tiles - len(tiles))
        tiles += [(len(seats) + at, 1) for at in range(shape.tiles - len(tiles))]
        positions += [PADDING_POSITION] * padding
        seats += [self._padding_seat] * padding
        self._device.writer(self._rows)[:, : len(seats)] = seats, positions
        self._device.writer(self._tiles)[: len(tiles)] = tiles
        return len(seats), len(tiles)

    def view(self, rows: int, tiles: int) -> Rows:
        return Rows(self._rows[0, :rows], self._rows[1, :rows], self._tiles[:tiles])
