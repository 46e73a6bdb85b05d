"""The host's side of attention: which tiles a step needs, and whether it shares out its splits."""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton import cdiv

from ...weights.quantised import FP8
from ..interface import QUERY_TILE, LayerCache, Rows
from ..options import AttentionOptions
from . import attention, rope
from .launcher import Launcher, strided, warps_for
from .products import Rounding
from .tiles import AttentionTile, AttentionTiles, Tiles, padded

NO_WINDOW = 2**30
KV_SPLITS = attention.KV_SPLITS.value
PARTIALS = 2**19  # values for each processor, that the splits of a step may leave for `merge`
MERGED_AT_ONCE = 256  # columns
IN_TRITON = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


class Queries(NamedTuple):
    plain: Tensor
    options: AttentionOptions
    kv_heads: int
    dim: int
    rotary: Tensor | None = None  # of latent attention
    projected: rope.Projected | None = None  # from which `plain` and the step's keys and values are still to be made

    @property
    def heads(self) -> int:
        return self.plain.shape[1] // self.dim

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def rope_dim(self) -> int:
        return 0 if self.rotary is None else self.rotary.shape[1] // self.group


class Attending:
    def __init__(self, launch: Launcher, dtype: torch.dtype, tiles: Tiles) -> None:
        self._launch = launch
        self._dtype = dtype
        self._tiles = tiles

    def math(self, cache: LayerCache) -> torch.dtype:
        """What the tensor cores take. A card widens fp8 to float16 in one instruction, and to bfloat16 in three."""
        return torch.float16 if cache.pages.dtype == FP8 and self._dtype.itemsize == 2 else self._dtype

    def paged(self, cache: LayerCache) -> rope.Paged:
        return rope.Paged(*strided(self._launch.as_card_takes(cache.pages)), *strided(cache.tables))

    def rotate_and_store(self, projected: rope.Projected, rows: Rows, cache: LayerCache, rotated: Tensor) -> None:
        kv_heads = cache.pages.shape[1]
        dim = cache.head_dim
        self._launch(
            rope.rotate_and_store, (len(rotated), kv_heads), projected, *strided(rotated), rows.slots, rows.positions,
            self.paged(cache), KV_HEADS=kv_heads, GROUP=projected.qkv.shape[1] // (kv_heads * dim) - 2, DIM=dim,
            TURNED=projected.rotations.shape[1], BLOCK=cache.block, num_warps=1,
        )  # fmt: skip

    def attend(
        self, queries: Queries, rows: Rows, cache: LayerCache, out: Tensor, rounding: Rounding | None = None
    ) -> bool:
        """Returns whether the results were rounded on the way, in place of going to `out`."""
        warming_up = self._launch.warming_up
        options = queries.options
        tiles = self._tiles.attention(self._dtype.itemsize, cache, queries.group, queries.dim, queries.rope_dim)
        # Only a tile that is its sequence's whole part of the step needs no keys from another.
        stores = rows.longest_tile < QUERY_TILE
        if queries.projected and (not stores or warming_up):
            self.rotate_and_store(queries.projected, rows, cache, queries.plain[: 0 if stores else None])

        lines = min(rows.longest_tile, len(out)) * queries.group
        largest = tiles.short if tiles.short and lines <= tiles.short.LINES else tiles.tall
        shares = self._shares(queries, len(rows.tiles), lines, largest, tiles)

        window = cache.window or (NO_WINDOW if cache.first else None)
        turned = queries.projected.rotations.shape[1] if queries.projected else 0

        def launch(tile: AttentionTile, fewest_lines: int, most_lines: int, needed: bool) -> None:
            programs = len(rows.tiles) * queries.kv_heads * cdiv(most_lines, tile.LINES) if needed else 0
            rotary = (None, 0) if queries.rotary is None else strided(queries.rotary)
            if needed or warming_up:
                self._launch(
                    attention.attend, (programs, shares), *strided(queries.plain), *rotary,
                    float(options.scale), float(options.soft_cap) if options.soft_cap else None, options.sinks,
                    queries.projected, int(stores), rows.slots, rows.positions, rows.tiles, fewest_lines, most_lines,
                    self.paged(cache), window, cache.first, self._partials(), *strided(out),
                    KV_HEADS=queries.kv_heads, GROUP=queries.group, DIM=queries.dim, WIDE=padded(queries.dim),
                    ROPE=queries.rope_dim, WIDE_ROPE=padded(queries.rope_dim), TURNED=turned, BLOCK=cache.block,
                    SPAN=tiles.span, MATH=IN_TRITON[self.math(cache)], **tile._asdict(),
                )  # fmt: skip

        if tiles.short:
            launch(tiles.short, 0, tiles.short.LINES, True)
        launch(tiles.tall, tiles.short.LINES + 1 if tiles.short else 0, lines, largest is tiles.tall)
        if shares > 1 or warming_up:
            self._merge(queries, rows, tiles.span, out if shares > 1 else out[:0], rounding)
        return shares > 1 and rounding is not None

    def _shares(self, queries: Queries, count: int, lines: int, tile: AttentionTile, tiles: AttentionTiles) -> int:
        """Among how many programs the splits of each of `count` tiles are shared out."""
        partials = len(queries.plain) * queries.heads * KV_SPLITS * (queries.dim + attention.PARTIAL_TAIL.value)
        if partials > len(self._partials()):
            return 1
        warps = count * queries.kv_heads * cdiv(lines, tile.LINES) * tile.num_warps
        return min(max(tiles.warps_per_processor * self._launch.gpu.card.processors // warps, 1), KV_SPLITS)

    def _partials(self) -> Tensor:
        return self._launch.workspace("partials", PARTIALS * self._launch.gpu.card.processors)

    def _merge(self, queries: Queries, rows: Rows, span: int, out: Tensor, rounding: Rounding | None) -> None:
        chunk = max(MERGED_AT_ONCE, rounding.group if rounding else 0)
        self._launch(
            attention.merge, (len(out), cdiv(out.shape[1], chunk)), rows.positions, queries.options.sinks,
            self._partials(), *strided(out), rounding and rounding.target, HEADS=queries.heads, DIM=queries.dim,
            SPAN=span, SCALED=rounding and rounding.group, CHUNK=chunk, num_warps=warps_for(4 * chunk),
        )  # fmt: skip
