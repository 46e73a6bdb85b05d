"""Paged attention. Prefill and decode are one kernel, so they cannot disagree.

A task takes a tile of one sequence's rows and one KV head, with all the query heads that share it. It walks the
context in spans at fixed positions, and keeps an online softmax for each query. The products may fill lanes beyond
a block or a head from whatever lies there; lanes never mix, and those are never used.
"""

import math

from .functions import exp, tanh
from .jit import Kernel, helper, inline
from .simd import Ptr, fma, lane_max, lane_sum, load, maximum, splat, store
from .target import LANES, PANEL
from .tile import multiply

SPAN = 256  # a multiple of every block size
SCORES_STRIDE = SPAN + PANEL


def scratch_floats(queries: int, head_dim: int) -> int:
    return queries * (2 * (head_dim + PANEL) + SCORES_STRIDE + 2)


@inline
def _rotate_heads(heads: Ptr, count: int, dim: int, angles: Ptr, rotated_dims: int) -> None:
    half = rotated_dims // 2
    for at in range(0, half, LANES):
        left = half - at
        cos = load(angles + at, left)
        sin = load(angles + (half + at), left)
        for head in range(count):
            pairs = heads + (head * dim + at)
            low = load(pairs, left)
            high = load(pairs + half, left)
            store(pairs, low * cos - high * sin, left)
            store(pairs + half, high * cos + low * sin, left)


@Kernel
def rotate(
    row: int, _: Ptr, x: Ptr, x_stride: int, heads: int, dim: int, rotations: Ptr, rotated_dims: int, positions: Ptr
) -> None:
    _rotate_heads(x + row * x_stride, heads, dim, rotations + positions[row] * rotated_dims, rotated_dims)


@Kernel
def rotate_and_store(
    task: int, _: Ptr, qkv: Ptr, qkv_stride: int, rotations: Ptr, rotated_dims: int, slots: Ptr, positions: Ptr,
    tiles: Ptr, pages: Ptr, page_stride: int, tables: Ptr, table_stride: int, block: int, kv_heads: int, group: int,
    dim: int,
) -> None:  # fmt: skip
    tile = task // kv_heads
    head = task % kv_heads
    for row in range(tiles[2 * tile], tiles[2 * tile] + tiles[2 * tile + 1]):
        position = positions[row]
        queries = qkv + (row * qkv_stride + head * group * dim)
        key = qkv + (row * qkv_stride + (kv_heads * group + head) * dim)
        value = key + kv_heads * dim
        angles = rotations + position * rotated_dims
        _rotate_heads(queries, group, dim, angles, rotated_dims)
        _rotate_heads(key, 1, dim, angles, rotated_dims)
        page = pages + (tables[slots[row] * table_stride + position // block] * page_stride + head * 2 * block * dim)
        offset = position % block
        for at in range(dim):
            page[at * block + offset] = key[at]
        for at in range(0, dim, LANES):
            store(page + ((block + offset) * dim + at), load(value + at, dim - at), dim - at)


@inline
def update_softmax(scores: Ptr, begin: int, end: int, running: Ptr, sums: Ptr, width: int) -> None:
    """Turn scores[begin:end] into weights, and rescale what earlier spans left in `running` and `sums`."""
    aligned = begin // LANES * LANES  # a position always falls into the same lane
    for unseen in range(aligned, begin):
        scores[unseen] = -math.inf
    store(scores + end, splat(-math.inf))
    maxima = splat(running[0])
    for at in range(aligned, end, LANES):
        maxima = maximum(load(scores + at), maxima)
    highest = lane_max(maxima)
    total = splat(0.0)
    for at in range(aligned, end, LANES):
        weights = exp(load(scores + at) - highest)
        store(scores + at, weights)
        total = total + weights
    rescale = exp(splat(running[0] - highest))
    running[0] = highest
    running[1] = lane_max(fma(rescale, running[1], lane_sum(total)))
    for at in range(0, width, LANES):
        store(sums + at, load(sums + at) * rescale)


@helper
def _add_values(
    sums: Ptr, width: int, weights: Ptr, queries: int, positions: tuple[int, int], paged: tuple[Ptr, int, Ptr, int, int]
) -> None:
    """Add the values at this range of positions, each times its query's weight there."""
    begin, end = positions
    values, page_stride, table, block, dim = paged
    while begin < end:
        index = begin // block
        count = min(end, (index + 1) * block) - begin
        next_block = values + table[index + 1 if begin + count < end else index] * page_stride
        start = values + (table[index] * page_stride + begin % block * dim)
        multiply(
            sums, width, weights + begin, SCORES_STRIDE, start, dim, PANEL,
            queries, width // PANEL, count, True, next_block,
        )  # fmt: skip
        begin += count


@inline
def start_softmax(sums: Ptr, width: int, running: Ptr, queries: int) -> None:
    """For each query, `sums` is its weighted values, and `running` its highest score and the sum of its weights."""
    for query in range(queries):
        running[2 * query] = -math.inf
        running[2 * query + 1] = 0.0
    for at in range(0, queries * width, LANES):
        store(sums + at, splat(0.0))


@inline
def _start_from_sinks(running: Ptr, sinks: Ptr, queries: int, group: int) -> None:
    """A sink is the first score that its head sees. It has a weight, and no value to add to the sums."""
    for query in range(queries):
        running[2 * query] = sinks[query % group]
        running[2 * query + 1] = 1.0


@inline
def _cap_scores(scores: Ptr, queries: int, begin: int, end: int, soft_cap: float) -> None:
    for query in range(queries):
        for at in range(query * SCORES_STRIDE + begin, query * SCORES_STRIDE + end, LANES):
            store(scores + at, tanh(load(scores + at) / soft_cap) * soft_cap)


@inline
def accumulate_span(
    sums: Ptr, width: int, running: Ptr, scores: Ptr, tile: tuple[int, int, int, int], positions: tuple[int, int, int],
    paged: tuple[Ptr, int, Ptr, int, int],
) -> None:  # fmt: skip
    """Take one span's scores into the online softmax of a tile's queries, `group` to a token."""
    first, tokens, group, window = tile
    span, begin, end = positions
    # Each token's values are added in the order of their positions: first those that only it and earlier
    # tokens still see, then those that the whole tile sees, then those that earlier tokens do not see yet.
    common_begin = min(max(begin, first + tokens - window), end)
    common_end = max(min(end, first + 1), common_begin)
    weights = scores + -span
    for token in range(tokens):
        first_query = token * group
        visible_begin = max(begin, first + token + 1 - window)
        visible_end = min(end, first + token + 1)
        if visible_begin < visible_end:
            for query in range(first_query, first_query + group):
                update_softmax(
                    scores + query * SCORES_STRIDE, visible_begin - span, visible_end - span,
                    running + 2 * query, sums + query * width, width,
                )  # fmt: skip
        early = visible_begin, min(visible_end, common_begin)
        _add_values(sums + first_query * width, width, weights + first_query * SCORES_STRIDE, group, early, paged)
    _add_values(sums, width, weights, tokens * group, (common_begin, common_end), paged)
    for token in range(tokens):
        first_query = token * group
        late = (common_end, min(end, first + token + 1))
        _add_values(sums + first_query * width, width, weights + first_query * SCORES_STRIDE, group, late, paged)


@inline
def finish_softmax(
    sums: Ptr, width: int, running: Ptr, tokens: int, group: int, dim: int, out: Ptr, out_stride: int
) -> None:
    for query in range(tokens * group):
        target = out + (query // group * out_stride + query % group * dim)
        for at in range(0, dim, LANES):
            store(target + at, load(sums + (query * width + at)) / running[2 * query + 1], dim - at)


@Kernel
def attend(
    task: int, scratch: Ptr, x: Ptr, x_stride: int, slots: Ptr, positions: Ptr, tiles: Ptr, tile_count: int,
    pages: Ptr, page_stride: int, tables: Ptr, table_stride: int, block: int, group: int, dim: int, window: int,
    earliest: int, out: Ptr, out_stride: int, sinks: Ptr, has_sinks: int, scale: float, soft_cap: float,
) -> None:  # fmt: skip
    """A `soft_cap` of zero is none."""
    head = task // tile_count
    tile = task % tile_count
    row = tiles[2 * tile]
    tokens = tiles[2 * tile + 1]
    if tokens == 0:
        return
    first = positions[row]
    table = tables + slots[row] * table_stride
    keys = pages + head * 2 * block * dim
    values = keys + block * dim
    paged_values = values, page_stride, table, block, dim

    count = tokens * group
    width = (dim + PANEL - 1) // PANEL * PANEL
    queries = scratch
    sums = scratch + count * width
    scores = scratch + 2 * count * width
    running = scores + count * SCORES_STRIDE
    for query in range(count):
        source = x + ((row + query // group) * x_stride + (head * group + query % group) * dim)
        for at in range(0, dim, LANES):
            store(queries + (query * width + at), load(source + at, dim - at) * scale)
    start_softmax(sums, width, running, count)
    if has_sinks:
        _start_from_sinks(running, sinks + head * group, count, group)

    oldest = max(first + 1 - window, earliest)
    for span in range(oldest // SPAN * SPAN, first + tokens, SPAN):
        begin = max(span, oldest)
        end = min(span + SPAN, first + tokens)
        for index in range(begin // block, (end - 1) // block + 1):
            more = (index + 1) * block < end
            next_block = keys + table[index + 1] * page_stride if more else values + table[begin // block] * page_stride
            multiply(
                scores + (index * block - span), SCORES_STRIDE, queries, width, keys + table[index] * page_stride,
                block, PANEL, count, (block + PANEL - 1) // PANEL, dim, False, next_block,
            )  # fmt: skip
        if soft_cap:
            _cap_scores(scores, count, begin - span, end - span, soft_cap)
        accumulate_span(sums, width, running, scores, (first, tokens, group, window), (span, begin, end), paged_values)
    finish_softmax(sums, width, running, tokens, group, dim, out + (row * out_stride + head * group * dim), out_stride)
