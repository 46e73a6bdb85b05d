"""Attention over the pool: one compiled kernel for prefill, decode and drafts, grouped or latent.

Positions are dealt out to STRANDS strands, SPAN at a time. Each strand has a softmax of its own, and the strands are
folded together in order. A step with work for the whole card does all that in one program. A small one shares out
the strands, and `merge` folds them by the same formula. Neither the grid nor the workspace depends on the context.

A line is one head of one row. A program has LINES of those that share a key head and a tile of rows.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from .chaining import await_earlier_kernels
from .formats import widen
from .rope import Paged

STRANDS = constexpr(16)
SPAN = constexpr(256)
NO_PEAK = constexpr(-1e30)  # finite, so that a strand of which a row sees nothing folds in as exactly nothing
LOG2_E = constexpr(1.4426950408889634)


@triton.jit
def _fold(
    peak: tensor, mass: tensor, sums: tensor, other_peak: tensor, other_mass: tensor, other_sums: tensor
) -> tuple[tensor, tensor, tensor]:
    higher = tl.maximum(peak, other_peak)
    share, other_share = tl.exp2(peak - higher), tl.exp2(other_peak - higher)
    return higher, mass * share + other_mass * other_share, sums * share + other_sums * other_share


@triton.jit
def _steps_before(step: tensor, strand: tensor, PER_SPAN: constexpr) -> tensor:
    """How many of the context's steps before this one are the strand's."""
    rest = step % (STRANDS * PER_SPAN) - strand * PER_SPAN
    return step // (STRANDS * PER_SPAN) * PER_SPAN + tl.minimum(tl.maximum(rest, 0), PER_SPAN)


@triton.jit
def _partial(partials: tensor, strand: tensor, lines: tensor, LINES: constexpr, WIDE: constexpr) -> tensor:
    """Where a line's strand has its sums, then its peak and its mass."""
    program = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    return partials + ((program * STRANDS + strand) * LINES + lines) * (WIDE + 4)


@triton.jit(do_not_specialize=["seats", "positions", "tiles", "window", "earliest"])
def attend(
    queries: tensor, query_stride: tensor, rotary: tensor, rotary_stride: tensor, scale: tensor,
    seats: tensor, positions: tensor, tiles: tensor, cache: Paged, window: tensor, earliest: tensor,
    partials: tensor, out: tensor, out_stride: tensor,
    KV_HEADS: constexpr, GROUP: constexpr, DIM: constexpr, WIDE: constexpr, ROPE: constexpr, WIDE_ROPE: constexpr,
    BLOCK: constexpr, LINES: constexpr, STEP: constexpr, CHAINED: constexpr,
) -> None:  # fmt: skip
    """The grid is (tile of rows; its lines and key head; share of the strands). `rotary` is None unless latent."""
    await_earlier_kernels(CHAINED)
    dtype: constexpr = out.dtype.element_ty
    first_row, count = tl.load(tiles + 2 * tl.program_id(0)), tl.load(tiles + 2 * tl.program_id(0) + 1)
    kv_head, first_line = tl.program_id(1) % KV_HEADS, tl.program_id(1) // KV_HEADS * LINES
    if first_line >= count * GROUP:
        return
    lines, dims = tl.arange(0, LINES)[:, None], tl.arange(0, WIDE)
    real = first_line + lines < count * GROUP
    within = tl.minimum((first_line + lines) // GROUP, count - 1)
    rows, heads = (first_row + within).to(tl.int64), kv_head * GROUP + (first_line + lines) % GROUP
    columns, inside = heads * DIM + dims[None, :], real & (dims[None, :] < DIM)
    query = tl.load(queries + rows * query_stride + columns, inside, other=0.0).to(dtype)
    if rotary is not None:
        turns = tl.arange(0, WIDE_ROPE)[None, :]
        turned = tl.load(rotary + rows * rotary_stride + heads * ROPE + turns, real & (turns < ROPE), other=0.0)
        turned = turned.to(dtype)

    table = cache.tables + tl.load(seats + first_row).to(tl.int64) * cache.table_stride
    start = tl.load(positions + first_row)
    lowest, highest = tl.maximum(start + 1 - window, earliest), start + count - 1
    newest = start + within
    oldest = tl.maximum(newest + 1 - window, earliest)

    all_peak, all_mass = tl.full([LINES, 1], NO_PEAK, tl.float32), tl.zeros([LINES, 1], tl.float32)
    all_sums = tl.zeros([LINES, WIDE], tl.float32)
    PER_SPAN: constexpr = SPAN // STEP
    for strand in range(tl.program_id(2), tl.minimum(highest // SPAN + 1, STRANDS), tl.num_programs(2)):
        peak, mass = tl.full([LINES, 1], NO_PEAK, tl.float32), tl.zeros([LINES, 1], tl.float32)
        sums = tl.zeros([LINES, WIDE], tl.float32)
        begin = _steps_before(lowest // STEP, strand, PER_SPAN)
        for step in range(begin, _steps_before(highest // STEP + 1, strand, PER_SPAN)):
            others = step // PER_SPAN * (STRANDS - 1) + strand  # spans before this step that are not the strand's
            at = others * SPAN + step * STEP + tl.arange(0, STEP)
            page = tl.load(table + tl.minimum(at // BLOCK, highest // BLOCK)).to(tl.int64) * cache.page_stride
            written = ((at >= lowest) & (at <= highest))[:, None]
            if rotary is None:
                # Keys are read whole, which keeps the loads wide: a score that is not seen is replaced below.
                own = cache.pages + page + kv_head * 2 * BLOCK * DIM
                keys = tl.load((own + at % BLOCK)[None, :] + dims[:, None] * BLOCK, dims[:, None] < DIM, other=0.0)
                scores = tl.dot(query, widen(keys, dtype), input_precision="ieee")
                slots = (own + (BLOCK + at % BLOCK) * DIM)[:, None]
                values = widen(tl.load(slots + dims[None, :], written & (dims[None, :] < DIM), other=0.0), dtype)
            else:
                slots = (cache.pages + page + at % BLOCK * (DIM + ROPE))[:, None]
                values = widen(tl.load(slots + dims[None, :], written & (dims[None, :] < DIM), other=0.0), dtype)
                keys = widen(tl.load(slots + DIM + turns, written & (turns < ROPE), other=0.0), dtype)
                scores = tl.dot(query, tl.trans(values), input_precision="ieee")
                scores = tl.dot(turned, tl.trans(keys), scores, "ieee")
            seen = (at[None, :] >= oldest) & (at[None, :] <= newest)
            scores = tl.where(seen, scores * (scale * LOG2_E), -float("inf"))
            higher = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
            share, weights = tl.exp2(peak - higher), tl.exp2(scores - higher)
            peak, mass = higher, mass * share + tl.sum(weights, 1, keep_dims=True)
            sums = tl.dot(weights.to(dtype), values, sums * share, "ieee")
        if tl.num_programs(2) == 1:
            all_peak, all_mass, all_sums = _fold(all_peak, all_mass, all_sums, peak, mass, sums)
        else:
            partial = _partial(partials, strand, lines, LINES, WIDE)
            tl.store(partial + dims[None, :], sums, real)
            tl.store(partial + WIDE, peak, real)
            tl.store(partial + WIDE + 1, mass, real)
    if tl.num_programs(2) == 1:
        tl.store(out + rows * out_stride + columns, tl.div_rn(all_sums, all_mass).to(dtype), inside)


@triton.jit(do_not_specialize=["positions", "tiles"])
def merge(
    positions: tensor, tiles: tensor, partials: tensor, out: tensor, out_stride: tensor,
    KV_HEADS: constexpr, GROUP: constexpr, DIM: constexpr, WIDE: constexpr, LINES: constexpr, AT_ONCE: constexpr,
    CHAINED: constexpr,
) -> None:  # fmt: skip
    """The grid is that of `attend`, but its last axis shares out the lines."""
    await_earlier_kernels(CHAINED)
    first_row, count = tl.load(tiles + 2 * tl.program_id(0)), tl.load(tiles + 2 * tl.program_id(0) + 1)
    kv_head, first_line = tl.program_id(1) % KV_HEADS, tl.program_id(1) // KV_HEADS * LINES
    if first_line + tl.program_id(2) * AT_ONCE >= count * GROUP:
        return
    lines, dims = tl.program_id(2) * AT_ONCE + tl.arange(0, AT_ONCE)[:, None], tl.arange(0, WIDE)[None, :]
    real, highest = first_line + lines < count * GROUP, tl.load(positions + first_row) + count - 1
    peak, mass = tl.full([AT_ONCE, 1], NO_PEAK, tl.float32), tl.zeros([AT_ONCE, 1], tl.float32)
    sums = tl.zeros([AT_ONCE, WIDE], tl.float32)
    for strand in tl.range(tl.minimum(highest // SPAN + 1, STRANDS), loop_unroll_factor=4):
        partial = _partial(partials, strand, lines, LINES, WIDE)
        own_peak, own_mass = tl.load(partial + WIDE, real, other=0.0), tl.load(partial + WIDE + 1, real, other=1.0)
        peak, mass, sums = _fold(peak, mass, sums, own_peak, own_mass, tl.load(partial + dims, real, other=0.0))
    rows, heads = (
        (first_row + (first_line + lines) // GROUP).to(tl.int64),
        kv_head * GROUP + (first_line + lines) % GROUP,
    )
    result = tl.div_rn(sums, mass).to(out.dtype.element_ty)
    tl.store(out + rows * out_stride + heads * DIM + dims, result, real & (dims < DIM))
