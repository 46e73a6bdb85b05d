"""Latent attention: one entry per position serves every head, as its key and as its value.

The pool holds the entries as values are held, one after another. To score them as they lie, the product is
transposed: entries are its rows and queries its lanes. Only the scores are transposed back. The rest is `attention`'s.
"""

from .attention import SCORES_STRIDE, SPAN, accumulate_span, finish_softmax, start_softmax
from .jit import Kernel, inline
from .simd import Ptr, load, splat, store
from .target import LANES, PANEL, TILE_ROWS
from .tile import multiply

FEWEST_HEADS = 4  # that a task takes. A short tile's tasks take more, to fill a panel with queries.
RUN = 2 * TILE_ROWS  # entries that are widened and scored at a time


def scratch_floats(tokens: int, dim: int) -> int:
    queries, width = (-(-size // PANEL) * PANEL for size in (tokens * FEWEST_HEADS, dim))
    return queries * (2 * width + RUN + SCORES_STRIDE + 2) + RUN * width


@inline
def _rotate(x: Ptr, rotation: Ptr, half: int) -> None:
    for at in range(0, half, LANES):
        left = half - at
        cos = load(rotation + at, left)
        sin = load(rotation + (half + at), left)
        low = load(x + at, left)
        high = load(x + (half + at), left)
        store(x + at, low * cos - high * sin, left)
        store(x + (half + at), high * cos + low * sin, left)


@Kernel
def rotate_and_store(
    row: int, _: Ptr, rotary: Ptr, rotary_stride: int, entries: Ptr, entries_stride: int, rotations: Ptr, slots: Ptr,
    positions: Ptr, pages: Ptr, page_stride: int, tables: Ptr, table_stride: int, block: int,
    heads: int, rank: int, rope: int,
) -> None:  # fmt: skip
    position = positions[row]
    entry = entries + row * entries_stride
    dim = rank + rope
    for head in range(heads + 1):
        rotated = rotary + (row * rotary_stride + head * rope) if head < heads else entry + rank
        _rotate(rotated, rotations + position * rope, rope // 2)
    stored = pages + (tables[slots[row] * table_stride + position // block] * page_stride + position % block * dim)
    for at in range(0, dim, LANES):
        store(stored + at, load(entry + at, dim - at), dim - at)


@Kernel
def attend(
    task: int, scratch: Ptr, absorbed: Ptr, absorbed_stride: int, rotary: Ptr, rotary_stride: int, slots: Ptr,
    positions: Ptr, tiles: Ptr, pages: Ptr, page_stride: int, tables: Ptr, table_stride: int, block: int,
    heads: int, rank: int, rope: int, window: int, earliest: int, out: Ptr, out_stride: int, scale: float,
) -> None:  # fmt: skip
    parts = (heads + FEWEST_HEADS - 1) // FEWEST_HEADS
    tile = task // parts
    part = task % parts
    row = tiles[2 * tile]
    tokens = tiles[2 * tile + 1]
    if tokens == 0:
        return
    heads_per_task = max(PANEL // tokens, FEWEST_HEADS)
    head = part * heads_per_task
    group = min(heads_per_task, heads - part * heads_per_task)
    if group <= 0:
        return
    first = positions[row]
    table = tables + slots[row] * table_stride
    dim = rank + rope

    count = tokens * group
    width = (rank + PANEL - 1) // PANEL * PANEL
    panels = (count + PANEL - 1) // PANEL
    padded = (dim + PANEL - 1) // PANEL * PANEL
    queries = scratch  # [panels, dim, PANEL]
    widened = queries + panels * dim * PANEL  # [RUN, padded]
    transposed = widened + RUN * padded  # [RUN, panels * PANEL]
    sums = transposed + RUN * panels * PANEL
    scores = sums + count * width
    running = scores + count * SCORES_STRIDE
    for at in range((panels - 1) * dim * PANEL, panels * dim * PANEL, LANES):
        store(queries + at, splat(0.0))  # leftovers in the spare lanes could be subnormal, and slow
    for query in range(count):
        query_row = row + query // group
        query_head = head + query % group
        column = queries + (query // PANEL * dim * PANEL + query % PANEL)
        for at in range(rank):
            column[at * PANEL] = absorbed[query_row * absorbed_stride + query_head * rank + at] * scale
        for at in range(rope):
            column[(rank + at) * PANEL] = rotary[query_row * rotary_stride + query_head * rope + at] * scale
    start_softmax(sums, width, running, count)

    oldest = max(first + 1 - window, earliest)
    for span in range(oldest // SPAN * SPAN, first + tokens, SPAN):
        begin = max(span, oldest)
        end = min(span + SPAN, first + tokens)
        for start in range(begin, end, RUN):
            run = min(RUN, end - start)
            for index in range(run):
                entry = pages + (table[(start + index) // block] * page_stride + (start + index) % block * dim)
                for at in range(0, dim, LANES):
                    store(widened + (index * padded + at), load(entry + at))
            multiply(
                transposed,
                panels * PANEL,
                widened,
                padded,
                queries,
                PANEL,
                dim * PANEL,
                run,
                panels,
                dim,
                False,
                queries,
            )
            for query in range(count):
                for index in range(run):
                    scores[query * SCORES_STRIDE + start - span + index] = transposed[index * panels * PANEL + query]
        paged = pages, page_stride, table, block, dim
        accumulate_span(sums, width, running, scores, (first, tokens, group, window), (span, begin, end), paged)
    finish_softmax(sums, width, running, tokens, group, rank, out + (row * out_stride + head * rank), out_stride)
