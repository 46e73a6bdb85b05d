"""One attention layer with a KV cache of its own, and random sequences to run through it."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.interface import QUERY_TILE, Kernels, LayerCache, Rows
from ..kernels.options import AttentionOptions
from ..step.batch import RowBuffer, Shape
from .inputs import Inputs, to_device, unwritten
from .shapes import Heads, LatentHeads

PADDING_SLOT = 0
CHECKED_SLOT = 1
DISTINCT_QUERIES = 61
SCORE_SPREAD = 2.0  # a few positions then have most of the weight, so that a wrong one shows
SINKS = 0.0, 8.0  # their range, over which they take anything from little of the weight to most of it
TABLE_ALIGNMENT = 16  # that of the engine's tables; Triton would compile anew for another


class Span(NamedTuple):
    slot: int
    start: int
    end: int


class PendingAttention(NamedTuple):
    """Its keys and values are in the cache. `attend` fills `out`."""

    attend: Callable[[], None]
    out: Tensor


class RandomSequence:
    """Once rotated, its keys and values are exact in the cache's dtype, so right kernels all store the same ones."""

    def __init__(self, heads: Heads, length: int, cache_dtype: torch.dtype) -> None:
        inputs = Inputs(cache_dtype)
        self.heads = heads
        self.cache_dtype = cache_dtype
        if isinstance(heads, LatentHeads):
            self.key_dim = heads.kv_rank + heads.rope_dim
            self.value_dim = heads.kv_rank
            self.entries = inputs.normal(length, self.key_dim).to(cache_dtype).float()
            rotated = self.entries[:, None, heads.kv_rank :]
        else:
            self.key_dim = heads.head_dim
            self.value_dim = heads.head_dim
            self.entries = inputs.normal(length, 2 * heads.kv_heads * heads.head_dim).to(cache_dtype).float()
            rotated = self.entries.unflatten(1, (-1, heads.head_dim))[:, : heads.kv_heads, : heads.rotated_dims]
        angles = inputs.uniform(0, math.tau, length, rotated.shape[2] // 2)
        self.rotations = torch.cat([angles.cos(), angles.sin()], dim=1)
        self.queries = inputs.normal(DISTINCT_QUERIES, heads.heads * self.key_dim) * SCORE_SPREAD
        _rotate_back(rotated, angles[:, None])
        self.sinks = inputs.uniform(*SINKS, heads.heads)


def _rotate_back(keys: Tensor, angles: Tensor) -> None:
    low, high = keys.chunk(2, dim=-1)
    cos = angles.cos()
    sin = angles.sin()
    keys.copy_(torch.cat([low * cos + high * sin, high * cos - low * sin], dim=-1))


class PagedLayer:
    """The checked slot holds the sequence. Each other slot holds its entries from another starting point."""

    def __init__(
        self, ops: Kernels, sequence: RandomSequence, lengths: Sequence[int], block: int, window: int | None
    ) -> None:
        """`lengths` are those of the checked slot and of the slots after it."""
        self._ops = ops
        self._sequence = sequence
        self._entries = ops.device.put(sequence.entries)
        self._queries = ops.device.put(sequence.queries)
        self._rotations = to_device(ops.device, sequence.rotations)
        self._sinks = to_device(ops.device, sequence.sinks)

        heads = sequence.heads
        tables = _scattered_tables([-(-length // block) for length in (2, *lengths)])
        page = (
            [block, sequence.key_dim] if isinstance(heads, LatentHeads) else [heads.kv_heads, 2, block * heads.head_dim]
        )
        pages = unwritten(ops.device, [int(tables.max()) + 1, *page], sequence.cache_dtype)
        self._cache = LayerCache(pages, to_device(ops.device, tables), block, window)

    def store(self, spans: Sequence[Span], padding: int = 0) -> PendingAttention:
        """Writes the spans' keys and values to the cache. `padding` is the number of extra rows and tiles."""
        ops = self._ops
        cache = self._cache
        heads = self._sequence.heads
        rows = self._rows(spans, padding)
        slots = rows.slots.long()
        positions = rows.positions.long()
        entries = self._entries[(positions + 7 * (slots - CHECKED_SLOT)) % len(self._entries)]
        queries = self._queries[positions % DISTINCT_QUERIES]
        scale = self._sequence.key_dim**-0.5
        out = unwritten(ops.device, [len(slots), heads.heads * self._sequence.value_dim], ops.operand_dtype)
        if isinstance(heads, LatentHeads):
            absorbed = to_device(ops.device, queries[:, : out.shape[1]])
            rotary = to_device(ops.device, queries[:, out.shape[1] :])
            ops.rotate_and_store_latent(rotary, to_device(ops.device, entries), self._rotations, rows, cache)
            return PendingAttention(partial(ops.latent_attention, absorbed, rotary, scale, rows, cache, out), out)
        qkv = to_device(ops.device, torch.cat([queries, entries], dim=1))
        ops.rotate_and_store(qkv, self._rotations, rows, cache)
        options = AttentionOptions(scale, heads.soft_cap, self._sinks if heads.sinks else None)
        return PendingAttention(partial(ops.attention, qkv[:, : out.shape[1]], options, rows, cache, out), out)

    def run(self, spans: Sequence[Span], padding: int = 0) -> Tensor:
        step = self.store(spans, padding)
        step.attend()
        return step.out

    def _rows(self, spans: Sequence[Span], padding: int) -> Rows:
        rows = sum(span.end - span.start for span in spans) + padding
        tiles = sum(-(-(span.end - span.start) // QUERY_TILE) for span in spans) + padding
        buffer = RowBuffer(self._ops.device, -(-rows // TABLE_ALIGNMENT) * TABLE_ALIGNMENT, PADDING_SLOT)
        return buffer.view(buffer.fill(spans, Shape(rows, tiles, sample_rows=0, sampled_sequences=0)))


def _scattered_tables(blocks: list[int]) -> Tensor:
    """For slots with so many blocks each. Unused entries name page 0, which holds no block."""
    width = -(-max(blocks) // TABLE_ALIGNMENT) * TABLE_ALIGNMENT
    tables = torch.zeros(len(blocks), width, dtype=torch.int32)
    pages = 1 + Inputs(torch.float32).permutation(sum(blocks))
    for table, table_pages in zip(tables, pages.split(blocks), strict=True):
        table[: len(table_pages)] = table_pages
    return tables
