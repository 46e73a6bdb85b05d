"""Choosing experts, sorting a step's choices by expert, and adding up what the experts return."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from .chaining import await_earlier_kernels

NOBODY = constexpr(2**30)


@triton.jit
def _best(merits: tensor, ids: tensor, free: tensor) -> tensor:
    """Of equals, the lowest id."""
    peak = tl.max(tl.where(free, merits, -float("inf")))
    return tl.min(tl.where(free & (merits == peak), ids, NOBODY))


@triton.jit
def _in_best_groups(merits: tensor, groups: tensor, GROUPS: constexpr, KEPT: constexpr) -> tensor:
    """A group's merit is the sum of its two best experts'."""
    members = tl.arange(0, merits.shape[1])[None, :]
    first, place = tl.max(merits, 1, return_indices=True, keep_dims=True)
    sums = first + tl.max(tl.where(members == place, -float("inf"), merits), 1, keep_dims=True)
    sums = tl.where(sums == sums, sums, -float("inf"))
    free = groups < GROUPS
    for _ in range(KEPT):
        free &= groups != _best(sums, groups, free)
    return ~free


@triton.jit
def choose(
    logits: tensor, bias: tensor, scale: tensor, experts: tensor, weights: tensor,
    GROUPS: constexpr, MEMBERS: constexpr, KEPT: constexpr, CHOSEN: constexpr, SIGMOID: constexpr,
    NORMALISED: constexpr, CHAINED: constexpr,
) -> None:  # fmt: skip
    await_earlier_kernels(CHAINED)
    row = tl.program_id(0)
    groups = tl.arange(0, triton.next_power_of_2(GROUPS))[:, None]
    members = tl.arange(0, triton.next_power_of_2(MEMBERS))[None, :]
    ids = groups * MEMBERS + members
    free = (groups < GROUPS) & (members < MEMBERS)
    scores = tl.load(logits + row.to(tl.int64) * GROUPS * MEMBERS + ids, free, other=-float("inf"))
    if SIGMOID:
        scores = 1 / (1 + tl.exp(-scores))
    else:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    merits = scores + tl.load(bias + ids, free)
    merits = tl.where(free & (merits == merits), merits, -float("inf"))
    if KEPT < GROUPS:
        merits = tl.where(_in_best_groups(merits, groups, GROUPS, KEPT), merits, -float("inf"))

    ranks = tl.arange(0, triton.next_power_of_2(CHOSEN))
    shares = tl.zeros(ranks.shape, tl.float32)
    for rank in range(CHOSEN):
        expert = _best(merits, ids, free)
        tl.store(experts + row * CHOSEN + rank, expert)
        shares = tl.where(ranks == rank, tl.sum(tl.where(free & (ids == expert), scores, 0.0)), shares)
        free &= ids != expert
    if NORMALISED:
        shares /= tl.sum(shares) + 1e-20
    tl.store(weights + row * CHOSEN + ranks, shares * scale, ranks < CHOSEN)


@triton.jit(do_not_specialize=["choices"])
def sort_by_expert(
    experts: tensor, choices: tensor, places: tensor, sources: tensor, batches: tensor,
    CHOSEN: constexpr, BINS: constexpr, CHUNK: constexpr, CHAINED: constexpr,
) -> None:  # fmt: skip
    """A program for each expert. Each counts all the choices for itself, so none waits for another."""
    await_earlier_kernels(CHAINED)
    expert = tl.program_id(0)
    bins = tl.arange(0, BINS)
    counts = tl.zeros([BINS], tl.int32)
    for start in range(0, choices, CHUNK):
        at = start + tl.arange(0, CHUNK)
        counts += tl.histogram(tl.load(experts + at, at < choices, other=0), BINS, mask=at < choices)
    place = tl.sum(tl.where(bins < expert, counts, 0))
    length = tl.sum(tl.where(bins == expert, counts, 0))
    used = tl.sum((counts > 0).to(tl.int32))
    used_before = tl.sum(((counts > 0) & (bins < expert)).to(tl.int32))
    batch = batches + 3 * tl.where(length > 0, used_before, used + expert - used_before)
    tl.store(batch, expert)
    tl.store(batch + 1, place)
    tl.store(batch + 2, length)
    for start in range(0, tl.where(length > 0, choices, 0), CHUNK):
        at = start + tl.arange(0, CHUNK)
        matches = tl.load(experts + at, at < choices, other=-1) == expert
        sorted_at = place + tl.cumsum(matches.to(tl.int32), 0) - 1
        tl.store(places + at, sorted_at, matches)
        tl.store(sources + sorted_at, at // CHOSEN, matches)
        place += tl.sum(matches.to(tl.int32))


@triton.jit
def combine(
    results: tensor, places: tensor, weights: tensor, width: tensor, out: tensor, out_stride: tensor,
    CHOSEN: constexpr, CHUNK: constexpr, CHAINED: constexpr,
) -> None:  # fmt: skip
    await_earlier_kernels(CHAINED)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    targets = out + row * out_stride + columns
    inside = columns < width
    total = tl.load(targets, inside)
    for rank in tl.static_range(CHOSEN):
        place = tl.load(places + row * CHOSEN + rank).to(tl.int64)
        total += tl.load(results + place * width + columns, inside) * tl.load(weights + row * CHOSEN + rank)
    tl.store(targets, total, inside)


@triton.jit
def keep_experts(
    batches: tensor, count: tensor, first: tensor, kept: tensor, BINS: constexpr, CHAINED: constexpr
) -> None:
    await_earlier_kernels(CHAINED)
    at = tl.arange(0, BINS)
    experts = tl.load(batches + 3 * at, at < count) - first
    tl.debug_barrier()  # several threads may hold one run
    is_foreign = (experts < 0) | (experts >= kept)
    tl.store(batches + 3 * at, tl.where(is_foreign, 0, experts), at < count)
    tl.store(batches + 3 * at + 2, 0, is_foreign & (at < count))
