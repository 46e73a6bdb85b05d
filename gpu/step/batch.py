"""A step as the kernels see it: rows in buffers that never move, in one of a few shapes that are recorded once.

Padding is rows of a tensor and nothing more. They all have one spare slot, whose table names one spare page, and
nothing that keeps a sequence's state ever hears of them.
"""

from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import NamedTuple

import torch

from ...protocol.config.engine import EngineConfig
from ...protocol.layout import KvLayout
from ...protocol.messages import Grant, Join, Prompt
from ...protocol.sampling import Sampling
from ..device import Device
from ..kernels.interface import QUERY_TILE, Kernels, Rows

PADDING_POSITION = 1  # the first that every layer has: a drafter's may lack position 0
RECORDINGS = 128  # shapes that stay recorded, besides the buckets
ROUNDING_STEP = 64  # rows, of which a tile of the matmul has at least as many


@dataclass
class Slot:
    """The runner's record of a running sequence. `index` is its row in the block tables and the sampler's tensors."""

    index: int
    length: int  # of the tokens known so far
    join: Join
    joined_at: int  # the step
    drafts: tuple[int, ...] = ()  # for the next step to check
    thinking: bool = False  # for relaxed acceptance
    needs_logits: bool = False  # whether the host reads or changes them


@dataclass(slots=True)
class SequenceRows:
    """One sequence's rows in a step. The last of them hold its drafts."""

    slot: Slot
    first_row: int
    start: int
    end: int
    drafts: tuple[int, ...]
    sampled: bool
    grant: Grant

    @property
    def id(self) -> int:
        return self.slot.join.sequence

    @property
    def prompt(self) -> Prompt:
        return self.slot.join.prompt

    @property
    def sampling(self) -> Sampling:
        return self.slot.join.task.sampling

    @property
    def proposals(self) -> int:
        """How many drafts to make for the next step."""
        return self.grant.proposals


class Shape(NamedTuple):
    rows: int
    tiles: int
    sample_rows: int  # rows that are sampled
    sampled_sequences: int
    bucket: bool = False
    draft_depth: int = 0  # the most drafts to make for any sequence
    # If ranks with different sequences share the experts: the `rows` and the `sampled_sequences` of each.
    rank_rows: tuple[int, ...] = ()
    rank_sampled: tuple[int, ...] = ()


class Extent(NamedTuple):
    """All that the launches of a forward pass depend on."""

    rows: int
    tiles: int
    longest_tile: int
    rank_rows: tuple[int, ...] = ()
    has_images: bool = False


class Buckets:
    """The shapes to which steps are padded.

    A step in which all decode has a bucket's shape if it has so many sequences, with equally many rows. On a GPU, where
    a graph saves more than padding costs, every other step is rounded up too, so that its shape comes again.
    """

    def __init__(self, config: EngineConfig, layout: KvLayout, on_gpu: bool) -> None:
        graphs = config.cuda_graph_config
        self.sizes = graphs.buckets(config.max_batch_size)
        self.padding_slot = config.max_batch_size
        self.pads_decode = on_gpu if graphs.enable_padding is None else graphs.enable_padding
        self._pads_all = self.pads_decode and on_gpu and graphs.enabled
        self._drafts = bool(layout.paging.lookahead)  # by a model
        widest = 1 + config.speculative_config.most_drafts
        self.most_rows = max(layout.tokens_per_step, max(self.sizes, default=0) * widest)
        self.most_sample_rows = min(config.max_batch_size * widest, self.most_rows)
        self._most_sampled = min(config.max_batch_size, self.most_sample_rows)

    def shape(self, sequences: Sequence[SequenceRows]) -> Shape:
        shape = self._padded(sequences)
        depth = max([sequence.grant.proposals for sequence in sequences], default=0) if self._drafts else 0
        return shape._replace(draft_depth=depth) if depth else shape

    def _padded(self, sequences: Sequence[SequenceRows]) -> Shape:
        counts = [sequence.end - sequence.start for sequence in sequences]
        widths = [1 + len(sequence.drafts) for sequence in sequences if sequence.sampled]
        all_decode = counts == widths
        tiles = len(counts) if all_decode else sum(-(-count // QUERY_TILE) for count in counts)
        exact = Shape(sum(counts), tiles, sum(widths), len(widths))
        if sequences and all_decode and (at := bisect_left(self.sizes, len(sequences))) < len(self.sizes):
            size = self.sizes[at]
            rows = size * max(widths)
            return Shape(rows, size, rows, size, bucket=True) if self.pads_decode or rows == exact.rows else exact
        return self._rounded(exact) if sequences and self._pads_all else exact

    def _rounded(self, exact: Shape) -> Shape:
        """Tiles of padding are empty, and cost next to nothing. Each sequence of padding needs a row to sample."""
        rows = min(round_up(exact.rows), self.most_rows)
        tiles = min(power_of_two(exact.tiles), rows)
        spare = self.most_sample_rows - exact.sample_rows
        sampled = min(round_up(exact.sampled_sequences), self._most_sampled, exact.sampled_sequences + spare)
        padding = sampled - exact.sampled_sequences
        sample_rows = min(round_up(exact.sample_rows + padding), self.most_sample_rows)
        return Shape(rows, tiles, sample_rows, sampled)


def power_of_two(count: int) -> int:
    """The least that is not below `count`. 0 stays 0."""
    return count and 1 << (count - 1).bit_length()


def round_up(count: int) -> int:
    """To a power of two up to 64, to a multiple of 64 up to 1,024, and beyond that by at most an eighth."""
    ceiling = power_of_two(count)
    if ceiling <= ROUNDING_STEP:
        return ceiling
    step = max(ROUNDING_STEP, ceiling // 16)
    return -(-count // step) * step


class Recordings:
    """Runs `operations(*sizes)` from a recording. It keeps those of all buckets, and the latest of the rest."""

    def __init__(self, ops: Kernels, buckets: Buckets, operations: Callable[..., None], eager: bool = False) -> None:
        """`eager` operations use torch between the kernels, so they cannot be recorded."""
        eager |= ops.device.has_own_memory and not buckets.sizes  # no CUDA graphs

        def record(*sizes: Hashable) -> Callable[[], None]:
            run = partial(operations, *sizes)
            return run if eager else ops.record(run)

        self._buckets = cache(record)
        self._others = lru_cache(RECORDINGS)(record)

    def replay(self, shape: Shape, *sizes: Hashable) -> None:
        (self._buckets if shape.bucket else self._others)(*sizes)()


class RowBuffer:
    def __init__(self, device: Device, capacity: int, padding_slot: int) -> None:
        self._rows = device.zeros([2, capacity], torch.int32)  # slot, position
        self._tiles = device.zeros([capacity, 2], torch.int32)
        self._device = device
        self._padding_slot = padding_slot

    def fill(self, spans: Iterable[tuple[int, int, int]], shape: Shape) -> Extent:
        """From each span's slot, start and end, padded if `shape` is larger."""
        slots: list[int] = []
        positions: list[int] = []
        tiles: list[tuple[int, int]] = []
        for slot, start, end in spans:
            first = len(slots)
            count = end - start
            slots += [slot] * count
            positions += range(start, end)
            for at in range(0, count, QUERY_TILE):
                tiles.append((first + at, min(QUERY_TILE, count - at)))
        longest_tile = power_of_two(max((length for _, length in tiles), default=1))
        tiles += [(0, 0)] * (shape.tiles - len(tiles))
        positions += [PADDING_POSITION] * (shape.rows - len(slots))
        slots += [self._padding_slot] * (shape.rows - len(slots))
        self._device.writer(self._rows)[:, : len(slots)] = slots, positions
        self._device.writer(self._tiles)[: len(tiles)] = tiles
        return Extent(len(slots), len(tiles), longest_tile, shape.rank_rows)

    def view(self, extent: Extent) -> Rows:
        slots, positions = self._rows[:, : extent.rows]
        return Rows(slots, positions, self._tiles[: extent.tiles], extent.longest_tile)
