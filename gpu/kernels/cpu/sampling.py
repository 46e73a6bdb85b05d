"""The sampler and log-probabilities, a row to a task. Nothing sorts the vocabulary."""

import math

import numpy as np

from ..interface import BANNED, BANNING_BIAS
from ..noise import POSITION_STRIDE, SCRAMBLE_FIRST, SCRAMBLE_SECOND
from .functions import exp, log, scalar_exp, scalar_log
from .jit import Kernel, helper, inline
from .simd import Ptr, Vec, any_lane, count_from, lane_sum, load, splat, splat_word, store, to_floats, where
from .target import LANES

INFINITE_BITS = 0x7F800000  # of a float32
BANNED_BELOW = BANNED / 2  # however that was rounded


def scratch_floats(vocab: int) -> int:
    return 2 * (vocab + 2 * LANES)


@helper
def _copy_finite(logits: Ptr, vocab: int, scores: Ptr) -> bool:
    """Copy a row, padded to whole vectors with tokens that never win. False if it holds NaN or an infinity."""
    nan_if_infinite = splat(0.0)
    for at in range(0, vocab, LANES):
        values = load(logits + at, vocab - at)
        store(scores + at, values)
        nan_if_infinite = nan_if_infinite + values * 0.0
    store(scores + vocab, splat(-math.inf))
    return bool(lane_sum(nan_if_infinite) == 0)


@helper
def _argmax(scores: Ptr, vocab: int) -> int:
    """Of equal scores, the first."""
    best = 0
    highest = scores[0]
    for at in range(0, vocab, LANES):
        if any_lane(load(scores + at) > highest):
            for token in range(at, at + LANES):
                if scores[token] > highest:
                    best = token
                    highest = scores[token]
    return best


@helper
def _mass_above(scores: Ptr, vocab: int, level: float, inclusive: bool) -> float:
    """The sum of exp(score) over the scores above `level`. Partial sums are float64, since thousands are tiny."""
    mass = 0.0
    for start in range(0, vocab, 32 * LANES):
        partial = splat(0.0)
        for at in range(start, min(start + 32 * LANES, vocab), LANES):
            values = load(scores + at)
            partial = partial + where(values >= level if inclusive else values > level, exp(values), 0.0)
        mass += lane_sum(partial)
    return mass


@helper
def _kth_largest(scores: Ptr, vocab: int, k: int, heap: Ptr) -> float:
    for at in range(k):
        heap[at] = -math.inf
    for start in range(0, vocab, LANES):
        if not any_lane(load(scores + start) > heap[0]):
            continue
        for token in range(start, start + LANES):
            if scores[token] > heap[0]:  # replace the least of the k best, and sift the new score down
                parent = 0
                while 2 * parent + 1 < k:
                    child = 2 * parent + 1
                    child += child + 1 < k and heap[child + 1] < heap[child]
                    if heap[child] >= scores[token]:
                        break
                    heap[parent] = heap[child]
                    parent = child
                heap[parent] = scores[token]
    return float(heap[0])


@inline
def _scramble(x: Vec) -> Vec:
    x = (x ^ x >> 16) * SCRAMBLE_FIRST
    x = (x ^ x >> 15) * SCRAMBLE_SECOND
    return x ^ x >> 15


@helper
def _draw(scores: Ptr, vocab: int, key: int, top_k: int, top_p: float, min_p: float, noisy: Ptr) -> int:
    """`scores` are already scaled, with a maximum of zero."""
    cutoff = _kth_largest(scores, vocab, top_k, noisy) if top_k else -math.inf
    nucleus = top_p * _mass_above(scores, vocab, cutoff, True) if top_p < 1 else math.inf
    if min_p > 0:
        cutoff = max(cutoff, scalar_log(min_p))
    for at in range(0, vocab, LANES):
        values = load(scores + at)
        result = splat(-math.inf)
        if any_lane(values >= cutoff):
            bits = _scramble(_scramble(count_from(at) ^ key) + (key >> 32))
            uniform = (to_floats(bits >> 9) + 0.5) * 2.0**-23
            result = where(values >= cutoff, values - log(-log(uniform)), result)
        store(noisy + at, result)
    # If the winner lies outside the nucleus, so does all that is no likelier. Strike those out and look again.
    while True:
        token = _argmax(noisy, vocab)
        if top_p >= 1 or scores[token] == 0 or _mass_above(scores, vocab, scores[token], False) < nucleus:
            return token
        for at in range(0, vocab, LANES):
            store(noisy + at, where(load(scores + at) > scores[token], load(noisy + at), -math.inf))


@helper
def _penalise(
    logits: Ptr, history: Ptr, prompt_length: int, length: int, penalties: Ptr, scores: Ptr, counts: Ptr
) -> None:
    repetition = penalties[0]
    presence = penalties[1]
    frequency = penalties[2]
    if repetition == 1 and presence == 0 and frequency == 0:
        return
    for at in range(length):
        counts[history[at]] = 0
    for at in range(prompt_length, length):
        counts[history[at]] += 1
    for at in range(length):
        token = history[at]
        logit = logits[token] / repetition if logits[token] > 0 else logits[token] * repetition
        scores[token] = logit - (frequency * counts[token] + presence) if counts[token] else logit


@helper
def _count_above(scores: Ptr, vocab: int, level: float) -> int:
    count = splat(0.0)
    for at in range(0, vocab, LANES):
        count = count + where(load(scores + at) > level, 1.0, 0.0)
    return int(lane_sum(count))


@helper
def _is_close(scores: Ptr, vocab: int, draft: int, highest: float, top_k: int, delta: float, shifted: Ptr) -> bool:
    if scores[draft] <= BANNED_BELOW or _count_above(scores, vocab, scores[draft]) >= top_k:
        return False
    for at in range(0, vocab, LANES):
        store(shifted + at, load(scores + at) - highest)
    return bool(1 - scalar_exp(shifted[draft]) <= delta * _mass_above(shifted, vocab, -math.inf, False))


@helper
def _ban(scores: Ptr, tokens: Ptr, count: int) -> None:
    for at in range(count):
        scores[tokens[at]] = BANNED


@helper
def _ban_last_tokens(scores: Ptr, output: Ptr, length: int, count: int, bounds: Ptr, words: Ptr) -> None:
    """Of the bad words with whose other tokens the output ends."""
    for word in range(count):
        last = bounds[word + 1] - 1
        others = last - bounds[word]
        matched = 0
        while matched < min(others, length) and words[last - 1 - matched] == output[length - 1 - matched]:
            matched += 1
        if matched == others:
            scores[words[last]] = BANNED


@helper
def _mask(scores: Ptr, vocab: int, masks: Ptr, row: int) -> None:
    mask = masks + row * ((vocab + 31) // 32)
    for at in range(0, vocab, LANES):
        allowed = splat_word(mask[at // 32]) >> count_from(at % 32) & 1
        store(scores + at, where(allowed == 1, load(scores + at), -math.inf))


@helper
def _lowest_kept(scores: Ptr, vocab: int, top_k: int, top_p: float, min_p: float, spare: Ptr) -> float:
    """The level from which `_draw` can return a token. No score is positive, so their bits can be bisected."""
    cutoff = _kth_largest(scores, vocab, top_k, spare) if top_k else -math.inf
    if top_p < 1:
        nucleus = top_p * _mass_above(scores, vocab, cutoff, True)
        inside = 0
        outside = INFINITE_BITS
        while outside - inside > 1:
            middle = (inside + outside) // 2
            if _mass_above(scores, vocab, _negative(middle), False) < nucleus:
                inside = middle
            else:
                outside = middle
        cutoff = max(cutoff, _negative(inside))
    return max(cutoff, scalar_log(min_p)) if min_p > 0 else cutoff


@helper
def _negative(bits: int) -> float:
    return -float(np.int32(bits).view(np.float32))


@Kernel
def sample(
    row: int, scores: Ptr, logits: Ptr, vocab: int, slots: Ptr, positions: Ptr, tokens: Ptr, tokens_stride: int,
    prompt_length: Ptr, noise_key: Ptr, temperature: Ptr, top_k: Ptr, top_p: Ptr, min_p: Ptr, penalties: Ptr,
    bias_count: Ptr, bias_tokens: Ptr, bias_values: Ptr, bias_stride: int,
    ban_count: Ptr, ban_tokens: Ptr, ban_stride: int, ban_until: Ptr,
    word_count: Ptr, word_bounds: Ptr, bounds_stride: int, word_tokens: Ptr, words_stride: int,
    guided: Ptr, masks: Ptr, relaxed: Ptr, out: Ptr, relaxed_delta: float,
) -> None:  # fmt: skip
    slot = slots[row]
    position = positions[row]
    raw = logits + row * vocab
    history = tokens + slot * tokens_stride
    spare = scores + (vocab // LANES + 2) * LANES
    if not _copy_finite(raw, vocab, scores):
        out[row] = -1
        return
    _penalise(raw, history, prompt_length[slot], position, penalties + 3 * slot, scores, spare)
    draft = history[position]
    tolerance = relaxed[row]
    for at in range(slot * bias_stride, slot * bias_stride + bias_count[slot]):
        scores[bias_tokens[at]] += bias_values[at]
        if bias_tokens[at] == draft and bias_values[at] <= BANNING_BIAS:
            tolerance = 0
    if position < ban_until[slot]:
        _ban(scores, ban_tokens + slot * ban_stride, ban_count[slot])
    _ban_last_tokens(
        scores, history + prompt_length[slot], positions[row] - prompt_length[slot], word_count[slot],
        word_bounds + slot * bounds_stride, word_tokens + slot * words_stride,
    )  # fmt: skip
    if guided[row]:
        _mask(scores, vocab, masks, row)
    token = _argmax(scores, vocab)
    highest = scores[token]
    if tolerance and _is_close(scores, vocab, draft, highest, tolerance, relaxed_delta, spare):
        token = draft
    elif temperature[slot] > 0:
        for at in range(0, vocab, LANES):
            store(scores + at, (load(scores + at) - highest) / temperature[slot])
        key = noise_key[slot] + position * POSITION_STRIDE
        token = _draw(scores, vocab, key, top_k[slot], top_p[slot], min_p[slot], spare)
    out[row] = token


@Kernel
def process_logits(
    row: int, scores: Ptr, logits: Ptr, vocab: int, slots: Ptr, positions: Ptr, tokens: Ptr, tokens_stride: int,
    prompt_length: Ptr, temperature: Ptr, top_k: Ptr, top_p: Ptr, min_p: Ptr, penalties: Ptr,
    bias_count: Ptr, bias_tokens: Ptr, bias_values: Ptr, bias_stride: int,
    ban_count: Ptr, ban_tokens: Ptr, ban_stride: int, ban_until: Ptr,
    word_count: Ptr, word_bounds: Ptr, bounds_stride: int, word_tokens: Ptr, words_stride: int,
    guided: Ptr, masks: Ptr, sampled: Ptr, top: Ptr,
) -> None:  # fmt: skip
    if top[row] < 0 or sampled[row] < 0:
        return
    slot = slots[row]
    raw = logits + row * vocab
    spare = scores + (vocab // LANES + 2) * LANES
    _copy_finite(raw, vocab, scores)
    history = tokens + slot * tokens_stride
    _penalise(raw, history, prompt_length[slot], positions[row], penalties + 3 * slot, scores, spare)
    for at in range(slot * bias_stride, slot * bias_stride + bias_count[slot]):
        scores[bias_tokens[at]] += bias_values[at]
    if positions[row] < ban_until[slot]:
        _ban(scores, ban_tokens + slot * ban_stride, ban_count[slot])
    _ban_last_tokens(
        scores, history + prompt_length[slot], positions[row] - prompt_length[slot], word_count[slot],
        word_bounds + slot * bounds_stride, word_tokens + slot * words_stride,
    )  # fmt: skip
    if guided[row]:
        _mask(scores, vocab, masks, row)
    highest = scores[_argmax(scores, vocab)]
    for at in range(0, vocab, LANES):
        store(scores + at, load(scores + at) - highest)
    lowest = BANNED
    if temperature[slot] > 0:
        for at in range(0, vocab, LANES):
            store(scores + at, load(scores + at) / temperature[slot])
        cutoff = _lowest_kept(scores, vocab, top_k[slot], top_p[slot], min_p[slot], spare)
        lowest = max(lowest, min(cutoff, scores[sampled[row]]))
    for token in range(vocab):
        raw[token] = scores[token] if scores[token] >= lowest else BANNED


@Kernel
def logprobs(
    row: int, scores: Ptr, logits: Ptr, vocab: int, tokens: Ptr, top: Ptr,
    logprob: Ptr, rank: Ptr, top_tokens: Ptr, top_logprobs: Ptr, top_stride: int,
) -> None:  # fmt: skip
    if top[row] < 0 or tokens[row] < 0:
        return
    raw = logits + row * vocab
    shifted = scores + (vocab // LANES + 2) * LANES
    if not _copy_finite(raw, vocab, scores):
        logprob[row] = math.nan
        return
    highest = scores[_argmax(scores, vocab)]
    for at in range(0, vocab, LANES):
        store(shifted + at, load(scores + at) - highest)
    normaliser = scalar_log(_mass_above(shifted, vocab, -math.inf, False))
    logprob[row] = shifted[tokens[row]] - normaliser
    rank[row] = 1 + _count_above(scores, vocab, raw[tokens[row]])
    for at in range(row * top_stride, row * top_stride + top[row]):
        best = _argmax(scores, vocab)
        top_tokens[at] = best
        top_logprobs[at] = shifted[best] - normaliser
        scores[best] = -math.inf
