"""How work is cut up for a card. Nothing is tuned by timing, so every start computes the same bits."""

from functools import cache
from typing import NamedTuple

from triton import cdiv, next_power_of_2

from ...quantised import FP4, Scheme
from ..interface import QUERY_TILE

SHORTEST_DOT = 16  # that a tensor core takes, on any side
SCALED_DEPTH = 128  # the most products of codes that are added up before their scale is applied


class Card(NamedTuple):
    capability: int  # 90 for sm_90
    processors: int
    shared_bytes: int  # that one program may use

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89


class MatmulTile(NamedTuple):
    OUTPUTS: int
    ROWS: int
    DEPTH: int
    num_warps: int
    num_stages: int


class AttentionTile(NamedTuple):
    LINES: int  # pairs of a row and a head
    STEP: int  # positions
    num_warps: int
    num_stages: int


def padded(size: int) -> int:
    return max(int(next_power_of_2(size)), SHORTEST_DOT)


@cache
def matmul_tiles(card: Card, value_bytes: int, gated: bool, scheme: Scheme | None = None) -> list[MatmulTile]:
    """For few rows, for some, and for many. They differ in which sums run side by side, not in the order of any."""

    def tile(outputs: int, rows: int, depth_bytes: int, warps: int, stages: int) -> MatmulTile:
        stage_bytes = ((1 + gated) * outputs + rows) * depth_bytes  # packed weights take less
        fitting = (card.shared_bytes - 1024) // stage_bytes
        return MatmulTile(outputs, rows, depth_bytes // value_bytes, warps, max(min(stages, fitting), 2))

    if scheme:  # All have one depth, at which 8-bit codes are scaled. That takes a second set of sums.
        depth_bytes = value_bytes * (SCALED_DEPTH if scheme.codes == FP4 else min(scheme.group, SCALED_DEPTH))
        if value_bytes == 4:
            return [tile(32, 16, depth_bytes, 4, 2), tile(32, 32, depth_bytes, 4, 2)]
        return [tile(64, 16, depth_bytes, 4, 4), tile(64, 64, depth_bytes, 4, 3), tile(128, 64, depth_bytes, 8, 3)]
    if value_bytes == 4:  # multiplied without tensor cores, which would round it
        return [tile(64, 16, 128, 4, 3), tile(64, 64, 128, 4, 3)]
    return [tile(64, 16, 256, 4, 3 if gated else 5), tile(64, 64, 128, 4, 4), tile(128, 128, 128, 8, 4)]


def best_matmul_tile(card: Card, tiles: list[MatmulTile], rows: int, outputs: int, matrices: int) -> MatmulTile:
    """The largest that the rows fill by more than half, and that leaves few processors idle."""
    few, some, many = tiles[0], tiles[1], tiles[-1]
    programs = matrices * cdiv(rows, many.ROWS) * cdiv(outputs, many.OUTPUTS)
    if rows > many.ROWS // 2 and 4 * programs >= 3 * card.processors:
        return many
    return some if rows > few.ROWS else few


def attention_tile(card: Card, value_bytes: int, group: int, dim: int, rope_dim: int) -> AttentionTile:
    """One for prefill, decode and drafts alike: a softmax's sum depends on how its row is spread over threads."""
    roomy = dim <= 128 and value_bytes == 2
    lines, step = min(64 if roomy else 64 // value_bytes, padded(QUERY_TILE * group)), 64 if roomy else 32
    query_bytes, position_bytes = (dim + rope_dim) * value_bytes, (dim + (rope_dim or dim)) * value_bytes
    room = card.shared_bytes - lines * query_bytes - 8192
    if 2 * step * position_bytes > room:
        step //= 2
    return AttentionTile(lines, step, 8 if dim > 256 else 4, max(1, min(room // (step * position_bytes), 3)))
