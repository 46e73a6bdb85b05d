"""The sampler and log-probabilities, a row at a time to a program. Nothing sorts the vocabulary.

A program's threads hand scores to each other through its row of the workspace, hence the barriers.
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

if TYPE_CHECKING:
    State = interface.SamplerState
else:  # Triton takes tuples apart, but not dataclasses
    State = namedtuple("State", [field.name for field in fields(interface.SamplerState)])

BANNED, BANNING_BIAS = constexpr(interface.BANNED), constexpr(interface.BANNING_BIAS)
BIASES, BANS, TOP = map(constexpr, (limits.MAX_LOGIT_BIASES, limits.MAX_STOP_TOKENS, limits.MAX_TOP_LOGPROBS))
POSITION_STRIDE = constexpr(noise.POSITION_STRIDE)
SCRAMBLE_FIRST, SCRAMBLE_SECOND = constexpr(noise.SCRAMBLE_FIRST), constexpr(noise.SCRAMBLE_SECOND)
LONGEST_RUN = constexpr(interface.QUERY_TILE)
NEVER = constexpr(-float("inf"))
NOBODY = constexpr(2**30)


@triton.jit
def _read(scores: tensor, start: tensor, vocab: tensor, CHUNK: constexpr) -> tuple[tensor, tensor]:
    tokens = start + tl.arange(0, CHUNK)
    return tokens, tl.load(scores + tokens, tokens < vocab, other=NEVER)


@triton.jit
def _winner(peaks: tensor, holders: tensor) -> tuple[tensor, tensor]:
    """From each lane's best score and its token. Of equals, the first."""
    peak = tl.max(peaks)
    return peak, tl.min(tl.where(peaks == peak, holders, NOBODY))


@triton.jit
def _best_after(scores: tensor, vocab: tensor, level: tensor, token: tensor, CHUNK: constexpr) -> tuple[tensor, tensor]:
    """The score and the token that rank next after these."""
    peaks, holders = tl.full([CHUNK], NEVER, tl.float32), tl.zeros([CHUNK], tl.int32)
    for start in range(0, vocab, CHUNK):
        tokens, values = _read(scores, start, vocab, CHUNK)
        better = (values > peaks) & ((values < level) | ((values == level) & (tokens > token)))
        peaks, holders = tl.where(better, values, peaks), tl.where(better, tokens, holders)
    peak, holder = _winner(peaks, holders)
    return peak, holder


@triton.jit
def _count_above(scores: tensor, vocab: tensor, level: tensor, CHUNK: constexpr) -> tensor:
    counts = tl.zeros([CHUNK], tl.int32)
    for start in range(0, vocab, CHUNK):
        counts += (_read(scores, start, vocab, CHUNK)[1] > level).to(tl.int32)
    return tl.sum(counts)


@triton.jit
def _mass_above(scores: tensor, vocab: tensor, level: tensor, peak: tensor, CHUNK: constexpr) -> tensor:
    masses = tl.zeros([CHUNK], tl.float32)
    for start in range(0, vocab, CHUNK):
        values = _read(scores, start, vocab, CHUNK)[1]
        masses += tl.where(values > level, tl.exp(values - peak), 0.0)
    return tl.sum(masses)


@triton.jit
def _negative(bits: tensor) -> tensor:
    return -bits.to(tl.float32, bitcast=True)


@triton.jit
def _below_best(scores: tensor, vocab: tensor, k: tensor, CHUNK: constexpr) -> tensor:
    """A level with just the k best above it, and their ties. No score is positive, so their bits can be bisected."""
    low, high = tl.full([], 1, tl.int32), tl.full([], 0x7F800000, tl.int32)
    while low < high:
        middle = low + (high - low) // 2
        count = _count_above(scores, vocab, _negative(middle), CHUNK)
        low, high = tl.where(count > k, low, middle + (count < k)), tl.where(count < k, high, middle)
    return _negative(high)


@triton.jit
def _scramble(x: tensor) -> tensor:
    x = (x ^ x >> 16) * SCRAMBLE_FIRST
    x = (x ^ x >> 15) * SCRAMBLE_SECOND
    return x ^ x >> 15


@triton.jit
def _noisy_best(scores: tensor, vocab: tensor, level: tensor, least: tensor, key: tensor, CHUNK: constexpr) -> tensor:
    peaks, holders = tl.full([CHUNK], NEVER, tl.float32), tl.zeros([CHUNK], tl.int32)
    for start in range(0, vocab, CHUNK):
        tokens, values = _read(scores, start, vocab, CHUNK)
        bits = _scramble(_scramble(tokens.to(tl.uint32) ^ key.to(tl.uint32)) + (key >> 32).to(tl.uint32))
        noisy = values - tl.log(-tl.log(((bits >> 9).to(tl.float32) + 0.5) * 2.0**-23))
        better = (values > level) & (values >= least) & (noisy > peaks)
        peaks, holders = tl.where(better, noisy, peaks), tl.where(better, tokens, holders)
    return _winner(peaks, holders)[1]


@triton.jit
def _draw(
    scores: tensor, vocab: tensor, peak: tensor, state: State, seat: tensor, position: tensor, CHUNK: constexpr
) -> tensor:
    temperature, top_k, top_p = (
        tl.load(state.temperature + seat),
        tl.load(state.top_k + seat),
        tl.load(state.top_p + seat),
    )
    tl.debug_barrier()
    for start in range(0, vocab, CHUNK):
        tokens, values = _read(scores, start, vocab, CHUNK)
        tl.store(scores + tokens, tl.div_rn(values - peak, temperature), tokens < vocab)
    tl.debug_barrier()
    level, nucleus = tl.full([], NEVER, tl.float32), tl.zeros([], tl.float32)
    if top_k > 0:
        level = _below_best(scores, vocab, top_k, CHUNK)
    if top_p < 1:
        nucleus = top_p * _mass_above(scores, vocab, level, 0.0, CHUNK)
    least = tl.log(tl.load(state.min_p + seat))
    key = tl.load(state.noise_key + seat) + position.to(tl.int64) * POSITION_STRIDE
    # If the winner lies outside the nucleus, so does all that is no likelier. Strike those out and look again.
    token, again = tl.zeros([], tl.int32), tl.full([], True, tl.int1)
    while again:
        token = _noisy_best(scores, vocab, level, least, key, CHUNK)
        score = tl.load(scores + token)
        again = (top_p < 1) & (score < 0) & (score > level)
        if again:
            again = _mass_above(scores, vocab, score, 0.0, CHUNK) >= nucleus
        level = score
    return token


@triton.jit
def _tally(tally: tensor, vocab: tensor, history: tensor, prompt: tensor, length: tensor, CHUNK: constexpr) -> None:
    """0 for a token that has not occurred, else 1 more than it was generated. Small integers add up in any order."""
    lanes = tl.arange(0, CHUNK)
    for start in range(0, vocab, CHUNK):
        tl.store(tally + start + lanes, 0.0, start + lanes < vocab)
    tl.debug_barrier()
    for start in range(0, length, CHUNK):
        inside = start + lanes < length
        tl.store(tally + tl.load(history + start + lanes, inside, other=0), 1.0, inside)
    tl.debug_barrier()
    for start in range(prompt, length, CHUNK):
        inside = start + lanes < length
        tl.atomic_add(tally + tl.load(history + start + lanes, inside, other=0), 1.0, inside)
    tl.debug_barrier()


@triton.jit
def _adjust(
    logits: tensor, vocab: tensor, state: State, seat: tensor, history: tensor, position: tensor, mask: tensor,
    guided: tensor, scores: tensor, CHUNK: constexpr,
) -> tensor:  # fmt: skip
    """Fill `scores` with the logits after penalties, biases, bans and the mask. False if a logit is not finite."""
    penalties = state.penalties + 3 * seat
    repetition, presence, frequency = tl.load(penalties), tl.load(penalties + 1), tl.load(penalties + 2)
    penalised = (repetition != 1) | (presence != 0) | (frequency != 0)
    if penalised:
        _tally(scores, vocab, history, tl.load(state.prompt_length + seat), position, CHUNK)
    sound = tl.full([CHUNK], 1, tl.int32)
    for start in range(0, vocab, CHUNK):
        tokens, values = _read(logits, start, vocab, CHUNK)
        sound &= (is_finite(values) | (tokens >= vocab)).to(tl.int32)
        if penalised:
            tally = _read(scores, start, vocab, CHUNK)[1]
            repeated = tl.where(values > 0, tl.div_rn(values, repetition), values * repetition)
            values = tl.where(tally > 0, repeated, values) - tl.where(
                tally > 1, frequency * (tally - 1) + presence, 0.0
            )
        if guided:
            words = tl.load(mask + tokens // 32, tokens < vocab)
            values = tl.where(words >> tokens % 32 & 1 == 1, values, NEVER)
        tl.store(scores + tokens, values, tokens < vocab)
    tl.debug_barrier()
    listed = tl.arange(0, BIASES) < tl.load(state.bias_count + seat)
    biased = scores + tl.load(state.bias_tokens + seat * BIASES + tl.arange(0, BIASES), listed, other=0)
    biases = tl.load(state.bias_values + seat * BIASES + tl.arange(0, BIASES), listed)
    tl.store(biased, tl.load(biased, listed) + biases, listed)
    tl.debug_barrier()
    banning = (tl.arange(0, BANS) < tl.load(state.ban_count + seat)) & (position < tl.load(state.ban_until + seat))
    banned = scores + tl.load(state.ban_tokens + seat * BANS + tl.arange(0, BANS), banning, other=0)
    tl.store(banned, tl.minimum(tl.load(banned, banning), BANNED), banning)  # what is masked stays so
    tl.debug_barrier()
    return tl.min(sound) == 1


@triton.jit
def _is_close(
    scores: tensor, vocab: tensor, peak: tensor, draft: tensor, top_k: tensor, delta: tensor, state: State,
    seat: tensor, CHUNK: constexpr,
) -> tensor:  # fmt: skip
    score, at = tl.load(scores + draft), tl.arange(0, BIASES)
    listed = at < tl.load(state.bias_count + seat)
    own = tl.load(state.bias_tokens + seat * BIASES + at, listed, other=-1) == draft
    bias = tl.min(tl.load(state.bias_values + seat * BIASES + at, own, other=0.0))
    near = 1 - tl.exp(score - peak) <= delta * _mass_above(scores, vocab, NEVER, peak, CHUNK)
    return (score > BANNED) & (bias > BANNING_BIAS) & near & (_count_above(scores, vocab, score, CHUNK) < top_k)


@triton.jit(do_not_specialize=["rows", "seats", "positions", "guided", "masks", "relaxed", "out"])
def sample(
    logits: tensor, rows: tensor, vocab: tensor, seats: tensor, positions: tensor, guided: tensor, masks: tensor,
    relaxed: tensor, relaxed_delta: tensor, state: State, tokens_stride: tensor, workspace: tensor, out: tensor,
    CHUNK: constexpr, CHAINED: constexpr,
) -> None:  # fmt: skip
    await_earlier_kernels(CHAINED)
    scores = workspace + tl.program_id(0).to(tl.int64) * vocab
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        seat, position, wide_row = tl.load(seats + row), tl.load(positions + row), tl.cast(row, tl.int64)
        history, mask = state.tokens + seat.to(tl.int64) * tokens_stride, masks + wide_row * tl.cdiv(vocab, 32)
        masked, token = tl.load(guided + row) != 0, tl.full([], -1, tl.int32)
        if _adjust(logits + wide_row * vocab, vocab, state, seat, history, position, mask, masked, scores, CHUNK):
            peak, token = _best_after(scores, vocab, float("inf"), -1, CHUNK)
            top_k, taken = tl.load(relaxed + row), tl.full([], False, tl.int1)
            if top_k > 0:
                draft = tl.load(history + position)
                taken = _is_close(scores, vocab, peak, draft, top_k, relaxed_delta, state, seat, CHUNK)
                token = tl.where(taken, draft, token)
            if ~taken & (tl.load(state.temperature + seat) > 0):
                token = _draw(scores, vocab, peak, state, seat, position, CHUNK)
        tl.store(out + row, token)
        tl.debug_barrier()


@triton.jit(do_not_specialize=["sampled", "seats", "positions", "firsts", "drafts", "accepted"])
def accept(
    sampled: tensor, seats: tensor, positions: tensor, firsts: tensor, drafts: tensor, accepted: tensor, tokens: tensor,
    tokens_stride: tensor, CHAINED: constexpr,
) -> None:  # fmt: skip
    await_earlier_kernels(CHAINED)
    run, at = tl.program_id(0), tl.arange(0, LONGEST_RUN)
    first, drafted = tl.load(firsts + run), at < tl.load(drafts + run)
    places = tokens + tl.load(seats + first).to(tl.int64) * tokens_stride + tl.load(positions + first)
    own, following = tl.load(sampled + first + at, drafted), tl.load(sampled + first + at + 1, drafted, other=-1)
    count = tl.min(tl.where((own == tl.load(places + at, drafted)) & (following >= 0), LONGEST_RUN, at))
    tl.store(accepted + run, count)
    tl.store(places + count, tl.maximum(tl.load(sampled + first + count), 0))


@triton.jit(do_not_specialize=["tokens", "top", "logprob", "rank", "top_tokens", "top_logprobs"])
def logprobs(
    logits: tensor, vocab: tensor, tokens: tensor, top: tensor, logprob: tensor, rank: tensor, top_tokens: tensor,
    top_logprobs: tensor, CHUNK: constexpr, CHAINED: constexpr,
) -> None:  # fmt: skip
    await_earlier_kernels(CHAINED)
    row = tl.program_id(0)
    scores, token, count = logits + row.to(tl.int64) * vocab, tl.load(tokens + row), tl.load(top + row)
    if (token < 0) | (count < 0):
        return
    if _count_above(scores, vocab, NEVER, CHUNK) < vocab:  # NaN is above nothing, and +inf spoils the sum below
        tl.store(logprob + row, float("nan"))
        return
    peak, best = _best_after(scores, vocab, float("inf"), -1, CHUNK)
    normaliser, own, level = tl.log(_mass_above(scores, vocab, NEVER, peak, CHUNK)), tl.load(scores + token), peak
    tl.store(logprob + row, own - peak - normaliser)
    tl.store(rank + row, 1 + _count_above(scores, vocab, own, CHUNK))
    for place in range(count):
        if place > 0:
            level, best = _best_after(scores, vocab, level, best, CHUNK)
        tl.store(top_tokens + row * TOP + place, best)
        tl.store(top_logprobs + row * TOP + place, level - peak - normaliser)
