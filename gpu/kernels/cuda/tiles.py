"""How work is cut up for a card. Nothing is timed at a start, so every start computes the same bits.

A kind of card may have a table in `tables/`, which `make bench-gpu` writes from timings. What no table covers gets
the cautious tiles of this file, which all use one kind of tensor-core instruction.
"""

import math
from bisect import bisect_left
from enum import StrEnum
from functools import cache
from pathlib import Path
from typing import NamedTuple

import msgspec
from triton import cdiv, next_power_of_2

from ...weights.quantised import FP8
from ..interface import QUERY_TILE, LayerCache

TABLES = Path(__file__).with_name("tables")
SHORTEST_DOT = 16  # that a tensor core takes, on any side
SCALED_DEPTH = 128  # the most products of codes that are added up before their scale is applied
TIMED_ROWS = (16, 32, 64, 128, 256, 512, 1024, 4096)  # a batch gets the tile of the next, or of the last
TIMED_LINES = (1024, 4096, 6144, 28672)  # a matrix gets the tiles of the nearest
TIMED_HEAD = 128  # no larger heads take attention's tiles from a table


class Card(NamedTuple):
    capability: int  # 90 for sm_90
    processors: int
    shared_bytes: int  # that one program may use

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89

    @property
    def table_file(self) -> Path:
        return TABLES / f"sm_{self.capability}.json"


class Operands(StrEnum):
    HALF = "16 bits"
    FP8 = "fp8"  # on both sides, with a scale for each line and each row
    FP8_BLOCKS = "fp8 in blocks"
    BYTES = "8-bit weights"  # which are widened, as are the next
    FP4 = "4-bit weights"
    FLOAT32 = "float32"  # multiplied without tensor cores, which would round it
    PACKED_FLOAT32 = "quantised weights in float32"


class MatmulTile(NamedTuple):
    """Tiles differ in which sums run side by side, not in the order of any."""

    LINES: int
    ROWS: int
    DEPTH: int
    num_warps: int
    num_stages: int
    BULK: bool = False  # loads go through the copy engine
    PREFETCH: int = 0  # bytes of each line that are fetched while earlier kernels still run


class AttentionTile(NamedTuple):
    LINES: int  # pairs of a row and a head
    STEP: int  # positions; the bits depend on it
    num_warps: int
    num_stages: int


class AttentionTiles(msgspec.Struct, frozen=True):
    tall: AttentionTile
    short: AttentionTile | None = None  # for the sequences that have no more lines in a step: those that decode
    span: int = 256  # positions that go to a split together; the bits depend on it
    warps_per_processor: int = 16  # a step with fewer shares out its splits


class TileTable(msgspec.Struct):
    timed_on: str = ""
    matmul: dict[Operands, dict[int, list[MatmulTile]]] = {}  # by TIMED_LINES, and then for each of TIMED_ROWS
    attention: dict[str, AttentionTiles] = {}  # by `pool_kind`


class ByRows(NamedTuple):
    tiles: list[MatmulTile]

    def for_rows(self, rows: int) -> MatmulTile:
        return self.tiles[bisect_left(TIMED_ROWS[:-1], rows)]

    @property
    def distinct(self) -> list[MatmulTile]:
        return list(dict.fromkeys(self.tiles))


class Untimed(NamedTuple):
    """The lines, rows, depth, warps and stages of the tiles for few rows, for some and for many."""

    value_bytes: int
    few: tuple[int, int, int, int, int]
    some: tuple[int, int, int, int, int]
    many: tuple[int, int, int, int, int]


UNTIMED = {
    Operands.HALF: Untimed(2, (64, 16, 128, 4, 5), (64, 64, 64, 4, 4), (128, 128, 64, 8, 4)),
    Operands.FP8: Untimed(1, (64, 16, 256, 4, 5), (64, 64, 128, 4, 4), (128, 128, 128, 8, 4)),
    Operands.FP8_BLOCKS: Untimed(1, (64, 16, 128, 4, 6), (64, 64, 128, 4, 4), (128, 128, 128, 8, 4)),
    Operands.BYTES: Untimed(2, (64, 16, 128, 4, 4), (64, 64, 128, 4, 3), (128, 64, 128, 8, 3)),
    Operands.FP4: Untimed(2, (64, 16, 128, 4, 4), (64, 64, 128, 4, 3), (128, 64, 128, 8, 3)),
    Operands.FLOAT32: Untimed(4, (64, 16, 32, 4, 3), (64, 64, 32, 4, 3), (64, 64, 32, 4, 3)),
    Operands.PACKED_FLOAT32: Untimed(4, (32, 16, 128, 4, 2), (32, 32, 128, 4, 2), (32, 32, 128, 4, 2)),
}


def read_table(card: Card) -> TileTable:
    return (
        msgspec.json.decode(card.table_file.read_bytes(), type=TileTable) if card.table_file.exists() else TileTable()
    )


def pool_kind(cache: LayerCache) -> str:
    return "fp8" if cache.pages.dtype == FP8 else "16 bits"


def padded(size: int) -> int:
    return max(int(next_power_of_2(size)), SHORTEST_DOT)


class Tiles:
    def __init__(self, card: Card, table: TileTable) -> None:
        self._card = card
        self._table = table
        self.matmuls = cache(self._matmuls)

    def _matmuls(self, operands: Operands, lines: int) -> ByRows:
        if by_lines := self._table.matmul.get(operands):
            return ByRows(by_lines[min(by_lines, key=lambda timed: abs(math.log(timed / lines)))])
        return ByRows([untimed_matmul_tile(self._card, operands, rows, lines) for rows in TIMED_ROWS])

    def attention(self, value_bytes: int, cache: LayerCache, group: int, dim: int, rope_dim: int) -> AttentionTiles:
        timed = self._table.attention.get(pool_kind(cache))
        if timed and value_bytes == 2 and dim <= TIMED_HEAD and not rope_dim and cache.block >= SHORTEST_DOT:
            return timed
        tile = untimed_attention_tile(self._card, value_bytes, group, padded(dim), rope_dim and padded(rope_dim))
        if cache.pages.dtype == FP8 and not self._card.has_fp8:
            tile = tile._replace(num_stages=1)  # Triton fails to pipeline keys that it must convert by hand
        # Latent attention has one key head, so it needs more splits to fill a card.
        return AttentionTiles(tile, span=64 if rope_dim else 256)


def untimed_matmul_tile(card: Card, operands: Operands, rows: int, lines: int) -> MatmulTile:
    """The largest that the rows fill by more than half, and that leaves few processors idle."""
    untimed = UNTIMED[operands]
    few, some, many = (MatmulTile(*sizes) for sizes in (untimed.few, untimed.some, untimed.many))
    tile = some if rows > few.ROWS else few
    if rows > many.ROWS // 2 and 4 * cdiv(rows, many.ROWS) * cdiv(lines, many.LINES) >= 3 * card.processors:
        tile = many
    stage_bytes = (tile.LINES + tile.ROWS) * tile.DEPTH * untimed.value_bytes  # packed weights take less
    return tile._replace(num_stages=max(min(tile.num_stages, (card.shared_bytes - 1024) // stage_bytes), 2))


def untimed_attention_tile(card: Card, value_bytes: int, group: int, dim: int, rope_dim: int) -> AttentionTile:
    roomy = dim <= 128 and value_bytes == 2
    lines = min(64 if roomy else 64 // value_bytes, padded(QUERY_TILE * group))
    step = 64 if roomy else 32
    query_bytes = (dim + rope_dim) * value_bytes
    position_bytes = (dim + (rope_dim or dim)) * value_bytes
    room = card.shared_bytes - lines * query_bytes - 8192
    if 2 * step * position_bytes > room:
        step //= 2
    # A step's keys are found through its pages, so it takes five stages to have two steps' keys on their way.
    stages = 5 if room >= 3 * step * position_bytes else max(1, min(room // (step * position_bytes), 3))
    return AttentionTile(lines, step, 8 if dim > 256 else 4, stages)
