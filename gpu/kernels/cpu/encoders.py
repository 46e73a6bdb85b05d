"""Attention that is not causal, and pooling."""

import math
from typing import assert_never

from ....protocol.pooling import PoolingMode
from ..interface import ENCODER_TILE
from .attention import SCORES_STRIDE, SPAN, finish_softmax, start_softmax, update_softmax
from .jit import Kernel, inline
from .simd import Ptr, fma, load, maximum, splat, store
from .target import LANES, PANEL
from .tile import multiply

QUERIES_AT_ONCE = 12  # whole register tiles, whose scores stay in the L1 cache
FIRST, LAST, MAX, MEAN, MEAN_SQRT_LEN, WEIGHTED_MEAN = range(6)


def attention_scratch_floats(head_dim: int) -> int:
    width = head_dim + PANEL
    return ENCODER_TILE * (2 * width + 2) + 2 * SPAN * width + QUERIES_AT_ONCE * SCORES_STRIDE


@inline
def _copy_rows(source: Ptr, stride: int, rows: int, dim: int, scale: float, target: Ptr, width: int) -> None:
    for row in range(rows):
        for at in range(0, dim, LANES):
            store(target + (row * width + at), load(source + (row * stride + at), dim - at) * scale)


@inline
def _pack_keys(source: Ptr, stride: int, rows: int, dim: int, panels: Ptr) -> None:
    """As the right side of a product: [panels, dim, PANEL]."""
    for row in range(rows):
        column = panels + (row // PANEL * PANEL * dim + row % PANEL)
        for at in range(dim):
            column[at * PANEL] = source[row * stride + at]


@Kernel
def full_attention(
    task: int, scratch: Ptr, qkv: Ptr, stride: int, tiles: Ptr, heads: int, dim: int, out: Ptr, out_stride: int,
    scale: float,
) -> None:  # fmt: skip
    """A task takes one head of one tile. It walks the sequence in spans, with an online softmax for each query."""
    tile = tiles + task // heads * 4
    first_row = tile[0]
    count = tile[1]
    first_key = tile[2]
    length = tile[3]
    if count == 0:
        return
    column = task % heads * dim
    width = (dim + PANEL - 1) // PANEL * PANEL
    queries = scratch
    sums = queries + ENCODER_TILE * width
    keys = sums + ENCODER_TILE * width
    values = keys + SPAN * width
    scores = values + SPAN * width
    running = scores + QUERIES_AT_ONCE * SCORES_STRIDE

    _copy_rows(qkv + (first_row * stride + column), stride, count, dim, scale, queries, width)
    start_softmax(sums, width, running, count)
    for span in range(0, length, SPAN):
        seen = min(SPAN, length - span)
        span_keys = qkv + ((first_key + span) * stride + heads * dim + column)
        _pack_keys(span_keys, stride, seen, dim, keys)
        _copy_rows(span_keys + heads * dim, stride, seen, dim, 1.0, values, width)
        for first in range(0, count, QUERIES_AT_ONCE):
            rows = min(QUERIES_AT_ONCE, count - first)
            multiply(
                scores, SCORES_STRIDE, queries + first * width, width, keys, PANEL, PANEL * dim,
                rows, (seen + PANEL - 1) // PANEL, dim, False, keys,
            )  # fmt: skip
            for query in range(first, first + rows):
                query_scores = scores + (query - first) * SCORES_STRIDE
                update_softmax(query_scores, 0, seen, running + 2 * query, sums + query * width, width)
            multiply(
                sums + first * width, width, scores, SCORES_STRIDE, values, width, PANEL,
                rows, width // PANEL, seen, True, values,
            )  # fmt: skip
    finish_softmax(sums, width, running, count, 1, dim, out + (first_row * out_stride + column), out_stride)


def pooling_code(mode: PoolingMode) -> int:
    match mode:
        case PoolingMode.CLS:
            return FIRST
        case PoolingMode.LAST_TOKEN:
            return LAST
        case PoolingMode.MAX:
            return MAX
        case PoolingMode.MEAN:
            return MEAN
        case PoolingMode.MEAN_SQRT_LEN:
            return MEAN_SQRT_LEN
        case PoolingMode.WEIGHTED_MEAN:
            return WEIGHTED_MEAN
        case _:
            assert_never(mode)


@Kernel
def pool(run: int, _: Ptr, x: Ptr, width: int, runs: Ptr, totals: Ptr, out: Ptr, mode: int) -> None:
    first_row = runs[4 * run]
    count = runs[4 * run + 1]
    total = totals + runs[4 * run + 2] * width
    start = runs[4 * run + 3]
    end = start + count
    for row in range(count):
        position = start + row
        if (mode == FIRST and position > 0) or (mode == LAST and position < end - 1):
            continue
        for at in range(0, width, LANES):
            values = load(x + ((first_row + row) * width + at), width - at)
            if position > 0 and mode == MAX:
                values = maximum(load(total + at, width - at), values)
            elif position > 0 and mode != LAST:
                values = fma(values, position + 1 if mode == WEIGHTED_MEAN else 1, load(total + at, width - at))
            store(total + at, values, width - at)

    divisor = splat(1.0)
    if mode == MEAN:
        divisor = splat(end)
    elif mode == MEAN_SQRT_LEN:
        divisor = splat(math.sqrt(end))
    elif mode == WEIGHTED_MEAN:
        divisor = splat(end * (end + 1) // 2)
    for at in range(0, width, LANES):
        store(out + (run * width + at), load(total + at, width - at) / divisor, width - at)
