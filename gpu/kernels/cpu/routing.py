"""Sending rows to their experts, and adding up what comes back."""

import math

from .functions import exp, sigmoid
from .jit import Kernel, inline
from .simd import Ptr, fma, lane_max, lane_sum, load, maximum, splat, store
from .target import LANES

WORST = -1e30  # takes the place of NaN, so that any row gets valid experts. Excluded experts have -inf.


def scratch_floats(experts: int) -> int:
    return 3 * (experts + LANES)


@inline
def _softmax(logits: Ptr, count: int, out: Ptr) -> None:
    for at in range(0, count, LANES):
        store(out + at, load(logits + at, count - at))
    store(out + count, splat(-math.inf))
    maxima = splat(-math.inf)
    total = splat(0.0)
    for at in range(0, count, LANES):
        maxima = maximum(load(out + at), maxima)
    for at in range(0, count, LANES):
        store(out + at, exp(load(out + at) - lane_max(maxima)))
        total = total + load(out + at)
    for at in range(0, count, LANES):
        store(out + at, load(out + at) / lane_sum(total))


@inline
def _take_best(biased_scores: Ptr, count: int) -> int:
    best = 0
    for index in range(1, count):
        if biased_scores[index] > biased_scores[best]:
            best = index
    biased_scores[best] = -math.inf
    return best


@inline
def _keep_best_groups(biased_scores: Ptr, groups: int, size: int, kept: int, group_scores: Ptr) -> None:
    for group in range(groups):
        best = second = -math.inf
        for expert in range(group * size, (group + 1) * size):
            best, second = max(best, biased_scores[expert]), max(second, min(best, biased_scores[expert]))
        group_scores[group] = best + second
    for _ in range(kept):
        _take_best(group_scores, groups)
    for expert in range(groups * size):
        if group_scores[expert // size] > -math.inf:
            biased_scores[expert] = -math.inf


@Kernel
def choose(
    row: int, scratch: Ptr, logits: Ptr, bias: Ptr, count: int, use_sigmoid: int, groups: int, kept_groups: int,
    chosen: int, normalised: int, experts: Ptr, weights: Ptr, scale: float,
) -> None:  # fmt: skip
    scores = scratch
    biased_scores = scratch + (count + LANES)
    group_scores = scratch + 2 * (count + LANES)
    if use_sigmoid:
        for at in range(0, count, LANES):
            store(scores + at, sigmoid(load(logits + (row * count + at), count - at)))
    else:
        _softmax(logits + row * count, count, scores)
    for at in range(0, count, LANES):
        store(biased_scores + at, maximum(load(scores + at) + load(bias + at, count - at), WORST))
    if kept_groups < groups:
        _keep_best_groups(biased_scores, groups, count // groups, kept_groups, group_scores)
    total = 1e-20  # every sigmoid may be zero
    for choice in range(row * chosen, (row + 1) * chosen):
        experts[choice] = _take_best(biased_scores, count)
        total += scores[experts[choice]]
    for choice in range(row * chosen, (row + 1) * chosen):
        weights[choice] = scores[experts[choice]] * (scale / total if normalised else scale)


@Kernel
def sort_by_expert(
    _task: int, _: Ptr, experts: Ptr, choices: int, chosen: int, places: Ptr, sources: Ptr, batches: Ptr, count: int
) -> None:
    """A counting sort, in one task. Until the end, `batches` has a line for each expert, used or not."""
    for expert in range(count):
        batches[3 * expert + 2] = 0
    for choice in range(choices):
        batches[3 * experts[choice] + 2] += 1
    first = 0
    for expert in range(count):
        batches[3 * expert + 1] = first
        first += batches[3 * expert + 2]
        batches[3 * expert + 2] = 0
    for choice in range(choices):
        batch = batches + 3 * experts[choice]
        places[choice] = batch[1] + batch[2]
        sources[places[choice]] = choice // chosen
        batch[2] += 1
    line = batches
    for expert in range(count):
        first = batches[3 * expert + 1]
        rows = batches[3 * expert + 2]
        batches[3 * expert + 2] = 0
        if rows:
            line[0] = expert
            line[1] = first
            line[2] = rows
            line = line + 3


@Kernel
def combine(row: int, _: Ptr, results: Ptr, places: Ptr, weights: Ptr, chosen: int, out: Ptr, width: int) -> None:
    for at in range(0, width, LANES):
        total = load(out + (row * width + at), width - at)
        for choice in range(row * chosen, (row + 1) * chosen):
            total = fma(load(results + (places[choice] * width + at), width - at), weights[choice], total)
        store(out + (row * width + at), total, width - at)
