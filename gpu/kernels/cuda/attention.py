"""Attention over the pool: one kernel for prefill, decode and drafts, grouped or latent.

Positions are dealt out to KV_SPLITS splits, SPAN at a time. Each split has a softmax of its own, and the splits are
folded together in order. A step with work for the whole card does all that in one program. A small one shares out
the splits, and `merge` folds them by the same formula. Neither the grid nor the workspace depends on the context.

A line is one head of one row. A program has LINES of those that share a key head and a tile of rows. All sums are
made by tensor cores, that of the softmax too, so they do not depend on how a tile is spread over threads.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from .chaining import await_earlier_kernels
from .formats import Rounded, store_rounded, widen
from .functions import LOG2_E, tanh
from .rope import Paged, Projected, rotate_and_store_row

KV_SPLITS = constexpr(32)
NO_PEAK = constexpr(-1e30)  # finite, so that a split of which a row sees nothing folds in as exactly nothing
PARTIAL_TAIL = constexpr(4)  # a split's peak and mass follow its sums, and padding keeps the next ones aligned


@triton.jit
def _fold(
    peak: tensor, mass: tensor, sums: tensor, other_peak: tensor, other_mass: tensor, other_sums: tensor
) -> tuple[tensor, tensor, tensor]:
    higher = tl.maximum(peak, other_peak)
    share = tl.exp2(peak - higher)
    other_share = tl.exp2(other_peak - higher)
    return higher, mass * share + other_mass * other_share, sums * share + other_sums * other_share


@triton.jit
def _sink_peaks(sinks: tensor, heads: tensor, inside: tensor) -> tensor:
    """A sink is folded in before the splits, as one of mass 1 whose sums are zero."""
    return tl.maximum(tl.load(sinks + heads, inside, other=0.0) * LOG2_E, NO_PEAK)


@triton.jit
def _steps_before(step: tensor, split: tensor, PER_SPAN: constexpr) -> tensor:
    """How many of the context's steps before this one are the split's."""
    rest = step % (KV_SPLITS * PER_SPAN) - split * PER_SPAN
    return step // (KV_SPLITS * PER_SPAN) * PER_SPAN + tl.minimum(tl.maximum(rest, 0), PER_SPAN)


@triton.jit
def _partial(partials: tensor, line: tensor, split: tensor, DIM: constexpr) -> tensor:
    """Where a split of one of the step's lines has its sums, then its peak and its mass."""
    return partials + (line * KV_SPLITS + split) * (DIM + PARTIAL_TAIL)


@triton.jit
def _pages(table: tensor, first: tensor, highest: tensor, STEP: constexpr, BLOCK: constexpr) -> tensor:
    """The page of each position of a step. They are read one by one: Triton can then load keys steps ahead."""
    pages = tl.load(table + first // BLOCK)
    if STEP > BLOCK:
        blocks = tl.arange(0, STEP) // BLOCK
        for block in tl.static_range(1, STEP // BLOCK):
            pages = tl.where(
                blocks == block, tl.load(table + tl.minimum(first // BLOCK + block, highest // BLOCK)), pages
            )
        pages = tl.max_constancy(pages, BLOCK)
    return pages.to(tl.int64)


@triton.jit(
    do_not_specialize=[
        "sinks", "slots", "positions", "tiles", "window", "earliest", "fewest_lines", "most_lines", "stores"
    ]
)  # fmt: skip
def attend(
    queries: tensor, query_stride: tensor, rotary: tensor, rotary_stride: tensor, scale: tensor, soft_cap: tensor,
    sinks: tensor, projected: Projected, stores: tensor, slots: tensor, positions: tensor, tiles: tensor,
    fewest_lines: tensor, most_lines: tensor, cache: Paged, window: tensor, earliest: tensor, partials: tensor,
    out: tensor, out_stride: tensor,
    KV_HEADS: constexpr, GROUP: constexpr, DIM: constexpr, WIDE: constexpr, ROPE: constexpr, WIDE_ROPE: constexpr,
    TURNED: constexpr, BLOCK: constexpr, SPAN: constexpr, MATH: constexpr, LINES: constexpr, STEP: constexpr,
    CHAINED: constexpr,
) -> None:  # fmt: skip
    """The grid is (tile of rows, its lines and key head; share of the splits). `rotary` is None unless latent, and
    `window` if every row sees all before it. `soft_cap` and `sinks` may be None too.

    Tiles of rows with fewer than `fewest_lines` or more than `most_lines` are left to another launch. With `stores`,
    a program first makes its tile's queries, keys and values from `projected`. Several may write the same ones.
    """
    await_earlier_kernels(CHAINED)
    per_tile = KV_HEADS * tl.cdiv(most_lines, LINES)
    tile = tl.program_id(0) // per_tile
    part = tl.program_id(0) % per_tile
    first_row = tl.load(tiles + 2 * tile)
    count = tl.load(tiles + 2 * tile + 1)
    kv_head = part % KV_HEADS
    first_line = part // KV_HEADS * LINES
    if (first_line >= count * GROUP) | (count * GROUP < fewest_lines) | (count * GROUP > most_lines):
        return
    start = tl.load(positions + first_row)
    table = cache.tables + tl.load(slots + first_row).to(tl.int64) * cache.table_stride
    lowest = tl.zeros([], tl.int32)
    highest = start + count - 1
    if window is not None:
        lowest = tl.maximum(start + 1 - window, earliest)
    splits = tl.minimum(highest // SPAN + 1, KV_SPLITS)
    if tl.program_id(1) >= splits:
        return
    if projected is not None:
        for row in tl.range(first_row, first_row + count * stores, num_stages=1):
            rotate_and_store_row(
                projected, queries, query_stride, row, kv_head, slots, positions, cache, KV_HEADS, GROUP, DIM, TURNED,
                BLOCK,
            )  # fmt: skip
        tl.debug_barrier()

    lines = first_line + tl.arange(0, LINES)[:, None]
    dims = tl.arange(0, WIDE)
    real = lines < count * GROUP
    within = tl.minimum(lines // GROUP, count - 1)
    rows = (first_row + within).to(tl.int64)
    heads = kv_head * GROUP + lines % GROUP
    columns = heads * DIM + dims[None, :]
    inside = real & (dims[None, :] < DIM)
    query = tl.load(queries + rows * query_stride + columns, inside, other=0.0).to(MATH)
    if rotary is not None:
        turns = tl.arange(0, WIDE_ROPE)[None, :]
        turned = tl.load(rotary + rows * rotary_stride + heads * ROPE + turns, real & (turns < ROPE), other=0.0)
        turned = turned.to(MATH)
    newest = start + within

    all_peak = tl.full([LINES, 1], NO_PEAK, tl.float32)
    all_mass = tl.zeros([LINES, 1], tl.float32)
    all_sums = tl.zeros([LINES, WIDE], tl.float32)
    if sinks is not None:
        all_peak = _sink_peaks(sinks, heads, real)
        all_mass += 1
    ones = tl.full([STEP, 16], 1, tl.float32).to(MATH)
    PER_SPAN: constexpr = SPAN // STEP
    for split in range(tl.program_id(1), splits, tl.num_programs(1)):
        peak = tl.full([LINES, 1], NO_PEAK, tl.float32)
        masses = tl.zeros([LINES, 16], tl.float32)
        sums = tl.zeros([LINES, WIDE], tl.float32)
        begin = _steps_before(lowest // STEP, split, PER_SPAN)
        for step in range(begin, _steps_before(highest // STEP + 1, split, PER_SPAN)):
            others = step // PER_SPAN * (KV_SPLITS - 1) + split  # spans before this step that are not the split's
            first = others * SPAN + step * STEP
            at = first + tl.arange(0, STEP)
            offsets = tl.arange(0, STEP) % BLOCK if STEP >= BLOCK else first % BLOCK + tl.arange(0, STEP)
            page = cache.pages + _pages(table, first, highest, STEP, BLOCK) * cache.page_stride
            written = at[:, None] <= highest
            seen = at[None, :] <= newest
            if window is not None:
                written &= at[:, None] >= lowest
                seen &= at[None, :] >= tl.maximum(newest + 1 - window, earliest)
            if rotary is None:
                # Keys are read whole, which keeps the loads wide: a score that is not seen is replaced below.
                head_page = page + kv_head * 2 * BLOCK * DIM
                keys = tl.load((head_page + offsets)[None, :] + dims[:, None] * BLOCK, dims[:, None] < DIM, other=0.0)
                scores = tl.dot(query, widen(keys, MATH), input_precision="ieee")
                entries = (head_page + (BLOCK + offsets) * DIM)[:, None]
                values = widen(tl.load(entries + dims[None, :], written & (dims[None, :] < DIM), other=0.0), MATH)
            else:
                entries = (page + offsets * (DIM + ROPE))[:, None]
                values = widen(tl.load(entries + dims[None, :], written & (dims[None, :] < DIM), other=0.0), MATH)
                keys = widen(tl.load(entries + DIM + turns, written & (turns < ROPE), other=0.0), MATH)
                scores = tl.dot(query, tl.trans(values), input_precision="ieee")
                scores = tl.dot(turned, tl.trans(keys), scores, "ieee")
            if soft_cap is None:
                scores *= scale * LOG2_E
            else:
                scores = tanh(scores * (scale / soft_cap)) * (soft_cap * LOG2_E)
            scores = tl.where(seen, scores, -float("inf"))
            higher = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
            share = tl.exp2(peak - higher)
            weights = tl.exp2(scores - higher).to(MATH)
            peak = higher
            masses = tl.dot(weights, ones, masses * share, "ieee")
            sums = tl.dot(weights, values, sums * share, "ieee")
        mass = tl.max(masses, 1, keep_dims=True)  # they are all the same
        if tl.num_programs(1) == 1:
            all_peak, all_mass, all_sums = _fold(all_peak, all_mass, all_sums, peak, mass, sums)
        else:
            partial = _partial(partials, rows * (KV_HEADS * GROUP) + heads, split, DIM)
            tl.store(partial + dims[None, :], sums, inside)
            tl.store(partial + DIM, peak, real)
            tl.store(partial + DIM + 1, mass, real)
    if tl.num_programs(1) == 1:
        result = all_sums * tl.div_rn(1.0, all_mass)
        tl.store(out + rows * out_stride + columns, result.to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["positions", "sinks"])
def merge(
    positions: tensor, sinks: tensor, partials: tensor, out: tensor, out_stride: tensor, rounded: Rounded,
    HEADS: constexpr, DIM: constexpr, SPAN: constexpr, SCALED: constexpr, CHUNK: constexpr, CHAINED: constexpr,
) -> None:  # fmt: skip
    """The grid is (row, chunk of its columns). With `rounded`, the results go there, SCALED columns to a scale."""
    await_earlier_kernels(CHAINED)
    row = tl.program_id(0).to(tl.int64)
    first = tl.program_id(1) * CHUNK
    columns = first + tl.arange(0, CHUNK)
    inside = columns < HEADS * DIM
    peak = tl.full([CHUNK], NO_PEAK, tl.float32)
    mass = tl.zeros([CHUNK], tl.float32)
    sums = tl.zeros([CHUNK], tl.float32)
    if sinks is not None:
        peak = _sink_peaks(sinks, columns // DIM, inside)
        mass += 1
    for split in tl.range(tl.minimum(tl.load(positions + row) // SPAN + 1, KV_SPLITS), loop_unroll_factor=4):
        partial = _partial(partials, row * HEADS + columns // DIM, split, DIM)
        split_peak = tl.load(partial + DIM, inside, other=0.0)
        split_mass = tl.load(partial + DIM + 1, inside, other=1.0)
        split_sums = tl.load(partial + columns % DIM, inside, other=0.0)
        peak, mass, sums = _fold(peak, mass, sums, split_peak, split_mass, split_sums)
    result = (sums * tl.div_rn(1.0, mass)).to(out.dtype.element_ty)
    if rounded is None:
        tl.store(out + row * out_stride + columns, result, inside)
    else:
        store_rounded(result, rounded, row, first, HEADS * DIM, SCALED)
