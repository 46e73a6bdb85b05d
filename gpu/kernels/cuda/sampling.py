"""The sampler and log-probabilities.

A row's work is spread over fixed chunks of the vocabulary. `adjust` and `draw` leave a summary of each, from which
`choose` takes the token. A program's threads hand scores to each other through memory, hence the barriers.
"""

from collections import namedtuple
from dataclasses import fields
from typing import TYPE_CHECKING

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from ....protocol import sampling as limits
from .. import interface, noise
from .chaining import await_earlier_kernels
from .formats import is_finite
from .sweeps import NEVER, NOBODY, below_best, best_after, count_above, lowest_in_nucleus, mass_above, read, winner

if TYPE_CHECKING:
    State = interface.SamplerState
else:  # Triton takes tuples apart, but not dataclasses
    State = namedtuple("State", [field.name for field in fields(interface.SamplerState)])

BANNED = constexpr(interface.BANNED)
BANNING_BIAS = constexpr(interface.BANNING_BIAS)
BIASES, BANS = map(constexpr, (limits.MAX_LOGIT_BIASES, limits.MAX_STOP_TOKENS))
WORDS, WORD_TOKENS = map(constexpr, (limits.MAX_BAD_WORDS, limits.MAX_BAD_WORD_TOKENS))
POSITION_STRIDE = constexpr(noise.POSITION_STRIDE)
SCRAMBLE_FIRST = constexpr(noise.SCRAMBLE_FIRST)
SCRAMBLE_SECOND = constexpr(noise.SCRAMBLE_SECOND)
LONGEST_RUN = constexpr(interface.QUERY_TILE)
SUMMARY_FIELDS = constexpr(5)
PEAK, BEST, MASS, NOISY_PEAK, DRAWN = map(constexpr, range(5))  # BEST is -1 if a logit is not finite


@triton.jit
def _scramble(x: tensor) -> tensor:
    x = (x ^ x >> 16) * SCRAMBLE_FIRST
    x = (x ^ x >> 15) * SCRAMBLE_SECOND
    return x ^ x >> 15


@triton.jit
def _with_noise(values: tensor, tokens: tensor, state: State, slot: tensor, position: tensor) -> tensor:
    """Of scores relative to the best one. Those below min_p get NEVER."""
    key = tl.load(state.noise_key + slot) + position.to(tl.int64) * POSITION_STRIDE
    bits = _scramble(_scramble(tokens.to(tl.uint32) ^ key.to(tl.uint32)) + (key >> 32).to(tl.uint32))
    noisy = values - tl.log(-tl.log(((bits >> 9).to(tl.float32) + 0.5) * 2.0**-23))
    return tl.where(values >= tl.log(tl.load(state.min_p + slot)), noisy, NEVER)


@triton.jit
def _summary(summaries: tensor, row: tensor, field: constexpr, CHUNKS: constexpr) -> tensor:
    """Where a row's chunks have this field. Tokens are held as floats, which is exact."""
    return summaries + (row * SUMMARY_FIELDS + field) * CHUNKS


@triton.jit
def _over_chunks(summaries: tensor, row: tensor, field: constexpr, other: constexpr, CHUNKS: constexpr) -> tensor:
    chunks = tl.arange(0, triton.next_power_of_2(CHUNKS))
    return tl.load(_summary(summaries, row, field, CHUNKS) + chunks, chunks < CHUNKS, other=other)


@triton.jit
def _tally(
    tally: tensor, first: tensor, vocab: tensor, history: tensor, prompt: tensor, length: tensor, CHUNK: constexpr
) -> None:
    """For one chunk: 0 for a token that has not occurred, else 1 more than it was generated."""
    lanes = tl.arange(0, CHUNK)
    tl.store(tally + first + lanes, 0.0, first + lanes < vocab)
    tl.debug_barrier()
    for start in range(0, length, CHUNK):
        tokens = tl.load(history + start + lanes, start + lanes < length, other=-CHUNK)
        tl.store(tally + tokens, 1.0, tokens // CHUNK == first // CHUNK)
    tl.debug_barrier()
    for start in range(prompt, length, CHUNK):
        tokens = tl.load(history + start + lanes, start + lanes < length, other=-CHUNK)
        tl.atomic_add(tally + tokens, 1.0, tokens // CHUNK == first // CHUNK)  # small integers add up in any order
    tl.debug_barrier()


@triton.jit
def _bias_and_ban(scores: tensor, state: State, slot: tensor, position: tensor, CHUNK: constexpr) -> None:
    """Those tokens that lie in this program's chunk."""
    tl.debug_barrier()
    at = tl.arange(0, BIASES)
    tokens = tl.load(state.bias_tokens + slot * BIASES + at, at < tl.load(state.bias_count + slot), other=-CHUNK)
    in_chunk = tokens // CHUNK == tl.program_id(1)
    tl.store(
        scores + tokens,
        tl.load(scores + tokens, in_chunk) + tl.load(state.bias_values + slot * BIASES + at, in_chunk),
        in_chunk,
    )
    tl.debug_barrier()
    banning = (tl.arange(0, BANS) < tl.load(state.ban_count + slot)) & (position < tl.load(state.ban_until + slot))
    banned = tl.load(state.ban_tokens + slot * BANS + tl.arange(0, BANS), banning, other=-CHUNK)
    banning = banned // CHUNK == tl.program_id(1)
    tl.store(scores + banned, tl.minimum(tl.load(scores + banned, banning), BANNED), banning)  # the masked stay so
    tl.debug_barrier()


@triton.jit
def _ban_last_tokens(
    scores: tensor, state: State, slot: tensor, history: tensor, position: tensor, CHUNK: constexpr
) -> None:
    """Of the bad words with whose other tokens the output ends, if they lie in this program's chunk."""
    tl.debug_barrier()
    bounds = state.word_bounds + slot * (WORDS + 1) + tl.arange(0, WORDS)
    words = state.word_tokens + slot * WORD_TOKENS
    listed = tl.arange(0, WORDS) < tl.load(state.word_count + slot)
    last = tl.load(bounds + 1, listed, other=1) - 1
    others = last - tl.load(bounds, listed, other=0)
    banned = tl.load(words + last, listed, other=-CHUNK)
    banning = (banned // CHUNK == tl.program_id(1)) & (others <= position - tl.load(state.prompt_length + slot))
    for back in range(1, 1 + tl.max(tl.where(banning, others, 0))):
        is_within = banning & (back <= others)
        differs = tl.load(words + last - back, is_within, other=0) != tl.load(history + position - back)
        banning = banning & ~(is_within & differs)
    tl.store(scores + banned, tl.minimum(tl.load(scores + banned, banning), BANNED), banning)
    tl.debug_barrier()


@triton.jit(do_not_specialize=["slots", "positions", "guided", "masks"])
def adjust(
    logits: tensor, vocab: tensor, slots: tensor, positions: tensor, guided: tensor, masks: tensor, state: State,
    tokens_stride: tensor, all_scores: tensor, summaries: tensor, CHUNK: constexpr, CHUNKS: constexpr,
    CHAINED: constexpr,
) -> None:  # fmt: skip
    """The grid is (row, chunk). The scores are the logits after penalties, the mask, biases and bans."""
    await_earlier_kernels(CHAINED)
    row = tl.program_id(0).to(tl.int64)
    chunk = tl.program_id(1)
    slot = tl.load(slots + row)
    position = tl.load(positions + row)
    scores = all_scores + row * vocab
    tokens, values = read(logits + row * vocab, chunk * CHUNK, vocab, CHUNK)
    sound = tl.min((is_finite(values) | (tokens >= vocab)).to(tl.int32)) == 1

    penalties = state.penalties + 3 * slot
    repetition = tl.load(penalties)
    presence = tl.load(penalties + 1)
    frequency = tl.load(penalties + 2)
    history = state.tokens + slot.to(tl.int64) * tokens_stride
    if (repetition != 1) | (presence != 0) | (frequency != 0):
        _tally(scores, chunk * CHUNK, vocab, history, tl.load(state.prompt_length + slot), position, CHUNK)
        tally = read(scores, chunk * CHUNK, vocab, CHUNK)[1]
        repeated = tl.where(values > 0, tl.div_rn(values, repetition), values * repetition)
        values = tl.where(tally > 0, repeated, values) - tl.where(tally > 1, frequency * (tally - 1) + presence, 0.0)
        tl.debug_barrier()
    if tl.load(guided + row) != 0:
        words = tl.load(masks + row * tl.cdiv(vocab, 32) + tokens // 32, tokens < vocab)
        values = tl.where(words >> tokens % 32 & 1 == 1, values, NEVER)
    tl.store(scores + tokens, values, tokens < vocab)
    if (tl.load(state.bias_count + slot) > 0) | (position < tl.load(state.ban_until + slot)):
        _bias_and_ban(scores, state, slot, position, CHUNK)
        values = read(scores, chunk * CHUNK, vocab, CHUNK)[1]
    if tl.load(state.word_count + slot) > 0:
        _ban_last_tokens(scores, state, slot, history, position, CHUNK)
        values = read(scores, chunk * CHUNK, vocab, CHUNK)[1]

    peak, best = winner(values, tokens)
    tl.store(_summary(summaries, row, PEAK, CHUNKS) + chunk, peak)
    tl.store(_summary(summaries, row, BEST, CHUNKS) + chunk, tl.where(sound, best, -1).to(tl.float32))


@triton.jit(do_not_specialize=["slots", "positions"])
def draw(
    vocab: tensor, slots: tensor, positions: tensor, state: State, all_scores: tensor, summaries: tensor,
    CHUNK: constexpr, CHUNKS: constexpr, CHAINED: constexpr,
) -> None:  # fmt: skip
    """The grid is (row, chunk). Each chunk's mass and its winner under noise, as if there were no top_k or top_p."""
    await_earlier_kernels(CHAINED)
    row = tl.program_id(0).to(tl.int64)
    chunk = tl.program_id(1)
    slot = tl.load(slots + row)
    temperature = tl.load(state.temperature + slot)
    if temperature > 0:
        tokens, values = read(all_scores + row * vocab, chunk * CHUNK, vocab, CHUNK)
        values = tl.div_rn(values - tl.max(_over_chunks(summaries, row, PEAK, NEVER, CHUNKS)), temperature)
        noisy, drawn = winner(_with_noise(values, tokens, state, slot, tl.load(positions + row)), tokens)
        tl.store(_summary(summaries, row, MASS, CHUNKS) + chunk, tl.sum(tl.exp(values)))
        tl.store(_summary(summaries, row, NOISY_PEAK, CHUNKS) + chunk, noisy)
        tl.store(_summary(summaries, row, DRAWN, CHUNKS) + chunk, drawn.to(tl.float32))


@triton.jit
def _draw_above(
    scores: tensor, vocab: tensor, level: tensor, state: State, slot: tensor, position: tensor, CHUNK: constexpr
) -> tensor:
    peaks = tl.full([CHUNK], NEVER, tl.float32)
    holders = tl.zeros([CHUNK], tl.int32)
    for start in range(0, vocab, CHUNK):
        tokens, values = read(scores, start, vocab, CHUNK)
        noisy = _with_noise(values, tokens, state, slot, position)
        better = (values > level) & (noisy > peaks)
        peaks = tl.where(better, noisy, peaks)
        holders = tl.where(better, tokens, holders)
    return winner(peaks, holders)[1]


@triton.jit
def _cut_off(
    token: tensor, scores: tensor, vocab: tensor, peak: tensor, mass: tensor, state: State, slot: tensor,
    position: tensor, CHUNK: constexpr,
) -> tensor:  # fmt: skip
    """The drawn token if top_k and top_p let it pass, and otherwise the winner among those that they do."""
    temperature = tl.load(state.temperature + slot)
    top_k = tl.load(state.top_k + slot)
    top_p = tl.load(state.top_p + slot)
    tl.debug_barrier()
    for start in range(0, vocab, CHUNK):
        tokens, values = read(scores, start, vocab, CHUNK)
        tl.store(scores + tokens, tl.div_rn(values - peak, temperature), tokens < vocab)
    tl.debug_barrier()
    level = tl.full([], NEVER, tl.float32)
    if top_k > 0:
        level = below_best(scores, vocab, top_k, CHUNK)
        if top_p < 1:
            mass = mass_above(scores, vocab, level, 0.0, CHUNK)
        if tl.load(scores + token) <= level:
            token = _draw_above(scores, vocab, level, state, slot, position, CHUNK)
    # If the winner lies outside the nucleus, so does all that is no likelier. Strike those out and look again.
    again = top_p < 1
    while again:
        score = tl.load(scores + token)
        again = (score < 0) & (score > level)
        if again:
            again = mass_above(scores, vocab, score, 0.0, CHUNK) >= top_p * mass
        if again:
            level = score
            token = _draw_above(scores, vocab, level, state, slot, position, CHUNK)
    return token


@triton.jit
def _is_close(
    scores: tensor, vocab: tensor, peak: tensor, draft: tensor, top_k: tensor, delta: tensor, state: State,
    slot: tensor, CHUNK: constexpr,
) -> tensor:  # fmt: skip
    score = tl.load(scores + draft)
    at = tl.arange(0, BIASES)
    listed = at < tl.load(state.bias_count + slot)
    is_draft = tl.load(state.bias_tokens + slot * BIASES + at, listed, other=-1) == draft
    bias = tl.min(tl.load(state.bias_values + slot * BIASES + at, is_draft, other=0.0))
    near = 1 - tl.exp(score - peak) <= delta * mass_above(scores, vocab, NEVER, peak, CHUNK)
    return (score > BANNED) & (bias > BANNING_BIAS) & near & (count_above(scores, vocab, score, CHUNK) < top_k)


@triton.jit(do_not_specialize=["slots", "positions", "relaxed", "out"])
def choose(
    vocab: tensor, slots: tensor, positions: tensor, relaxed: tensor, relaxed_delta: tensor, state: State,
    tokens_stride: tensor, all_scores: tensor, summaries: tensor, out: tensor, CHUNK: constexpr, CHUNKS: constexpr,
    CHAINED: constexpr,
) -> None:  # fmt: skip
    """A program for each row. It reads the scores again only for top_k, top_p and relaxed acceptance."""
    await_earlier_kernels(CHAINED)
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row)
    position = tl.load(positions + row)
    scores = all_scores + row * vocab
    bests = _over_chunks(summaries, row, BEST, NOBODY, CHUNKS).to(tl.int32)
    if tl.min(bests) < 0:
        tl.store(out + row, -1)
        return
    peak, token = winner(_over_chunks(summaries, row, PEAK, NEVER, CHUNKS), bests)
    among = tl.load(relaxed + row)
    taken = tl.full([], False, tl.int1)
    if among > 0:
        draft = tl.load(state.tokens + slot.to(tl.int64) * tokens_stride + position)
        taken = _is_close(scores, vocab, peak, draft, among, relaxed_delta, state, slot, CHUNK)
        token = tl.where(taken, draft, token)
    if ~taken & (tl.load(state.temperature + slot) > 0) & (peak > NEVER):
        drawn = _over_chunks(summaries, row, DRAWN, NOBODY, CHUNKS).to(tl.int32)
        token = winner(_over_chunks(summaries, row, NOISY_PEAK, NEVER, CHUNKS), drawn)[1]
        if (tl.load(state.top_k + slot) > 0) | (tl.load(state.top_p + slot) < 1):
            mass = tl.sum(_over_chunks(summaries, row, MASS, 0.0, CHUNKS))
            token = _cut_off(token, scores, vocab, peak, mass, state, slot, position, CHUNK)
    tl.store(out + row, token)


@triton.jit(do_not_specialize=["sampled", "slots", "positions", "firsts", "drafts", "accepted"])
def accept(
    sampled: tensor, slots: tensor, positions: tensor, firsts: tensor, drafts: tensor, accepted: tensor, tokens: tensor,
    tokens_stride: tensor, CHAINED: constexpr,
) -> None:  # fmt: skip
    await_earlier_kernels(CHAINED)
    run = tl.program_id(0)
    at = tl.arange(0, LONGEST_RUN)
    first = tl.load(firsts + run)
    drafted = at < tl.load(drafts + run)
    places = tokens + tl.load(slots + first).to(tl.int64) * tokens_stride + tl.load(positions + first)
    chosen = tl.load(sampled + first + at, drafted)
    following = tl.load(sampled + first + at + 1, drafted, other=-1)
    count = tl.min(tl.where((chosen == tl.load(places + at, drafted)) & (following >= 0), LONGEST_RUN, at))
    tl.store(accepted + run, count)
    tl.store(places + count, tl.maximum(tl.load(sampled + first + count), 0))


@triton.jit(do_not_specialize=["slots", "sampled", "top"])
def scale_and_truncate(
    vocab: tensor, slots: tensor, sampled: tensor, top: tensor, state: State, all_scores: tensor, summaries: tensor,
    logits: tensor, CHUNK: constexpr, CHUNKS: constexpr, CHAINED: constexpr,
) -> None:  # fmt: skip
    """A program for each row, after `adjust`. It puts the scores that were drawn from in the place of the logits."""
    await_earlier_kernels(CHAINED)
    row = tl.program_id(0).to(tl.int64)
    token = tl.load(sampled + row)
    if (token < 0) | (tl.load(top + row) < 0):
        return
    slot = tl.load(slots + row)
    scores = all_scores + row * vocab
    temperature = tl.load(state.temperature + slot)
    peak = tl.max(_over_chunks(summaries, row, PEAK, NEVER, CHUNKS))
    for start in range(0, vocab, CHUNK):
        tokens, values = read(scores, start, vocab, CHUNK)
        tl.store(scores + tokens, tl.div_rn(values - peak, tl.where(temperature > 0, temperature, 1.0)), tokens < vocab)
    tl.debug_barrier()
    below_top_k = tl.full([], NEVER, tl.float32)
    lowest = tl.full([], NEVER, tl.float32)
    if temperature > 0:
        if tl.load(state.top_k + slot) > 0:
            below_top_k = below_best(scores, vocab, tl.load(state.top_k + slot), CHUNK)
        if tl.load(state.top_p + slot) < 1:
            nucleus = tl.load(state.top_p + slot) * mass_above(scores, vocab, below_top_k, 0.0, CHUNK)
            lowest = lowest_in_nucleus(scores, vocab, nucleus, CHUNK)
        lowest = tl.maximum(lowest, tl.log(tl.load(state.min_p + slot)))
    own_score = tl.load(scores + token)
    for start in range(0, vocab, CHUNK):
        tokens, values = read(scores, start, vocab, CHUNK)
        is_kept = ((values > below_top_k) & (values >= lowest)) | (values >= own_score)
        tl.store(logits + row * vocab + tokens, tl.where(is_kept & (values > BANNED), values, BANNED), tokens < vocab)


@triton.jit(do_not_specialize=["tokens", "top", "logprob", "rank", "top_tokens", "top_logprobs", "top_stride"])
def logprobs(
    logits: tensor, vocab: tensor, tokens: tensor, top: tensor, logprob: tensor, rank: tensor, top_tokens: tensor,
    top_logprobs: tensor, top_stride: tensor, CHUNK: constexpr, CHAINED: constexpr,
) -> None:  # fmt: skip
    await_earlier_kernels(CHAINED)
    row = tl.program_id(0)
    scores = logits + row.to(tl.int64) * vocab
    token = tl.load(tokens + row)
    count = tl.load(top + row)
    if (token < 0) | (count < 0):
        return
    if count_above(scores, vocab, NEVER, CHUNK) < vocab:  # NaN is above nothing, and +inf spoils the sum below
        tl.store(logprob + row, float("nan"))
        return
    peak, best = best_after(scores, vocab, float("inf"), -1, CHUNK)
    normaliser = tl.log(mass_above(scores, vocab, NEVER, peak, CHUNK))
    score = tl.load(scores + token)
    level = peak
    tl.store(logprob + row, score - peak - normaliser)
    tl.store(rank + row, 1 + count_above(scores, vocab, score, CHUNK))
    for place in range(count):
        if place > 0:
            level, best = best_after(scores, vocab, level, best, CHUNK)
        tl.store(top_tokens + row * top_stride + place, best)
        tl.store(top_logprobs + row * top_stride + place, level - peak - normaliser)
