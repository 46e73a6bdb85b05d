"""Questions about one row of scores, each answered by sweeps of one program over it. Nothing sorts the vocabulary."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

NEVER = constexpr(-float("inf"))
NOBODY = constexpr(2**30)
INFINITE_BITS = constexpr(0x7F800000)
FIRST_STRIDE = constexpr(2**18)  # in a score's bits, which is some 3% of it


@triton.jit
def read(scores: tensor, start: tensor, vocab: tensor, CHUNK: constexpr) -> tuple[tensor, tensor]:
    tokens = start + tl.arange(0, CHUNK)
    return tokens, tl.load(scores + tokens, tokens < vocab, other=NEVER)


@triton.jit
def winner(peaks: tensor, holders: tensor) -> tuple[tensor, tensor]:
    """From each lane's best score and its token. Of equals, the first."""
    peak = tl.max(peaks)
    return peak, tl.min(tl.where(peaks == peak, holders, NOBODY))


@triton.jit
def best_after(scores: tensor, vocab: tensor, level: tensor, token: tensor, CHUNK: constexpr) -> tuple[tensor, tensor]:
    """The score and the token that rank next after these."""
    peaks = tl.full([CHUNK], NEVER, tl.float32)
    holders = tl.zeros([CHUNK], tl.int32)
    for start in range(0, vocab, CHUNK):
        tokens, values = read(scores, start, vocab, CHUNK)
        better = (values > peaks) & ((values < level) | ((values == level) & (tokens > token)))
        peaks = tl.where(better, values, peaks)
        holders = tl.where(better, tokens, holders)
    peak, holder = winner(peaks, holders)
    return peak, holder


@triton.jit
def count_above(scores: tensor, vocab: tensor, level: tensor, CHUNK: constexpr) -> tensor:
    counts = tl.zeros([CHUNK], tl.int32)
    for start in range(0, vocab, CHUNK):
        counts += (read(scores, start, vocab, CHUNK)[1] > level).to(tl.int32)
    return tl.sum(counts)


@triton.jit
def mass_above(scores: tensor, vocab: tensor, level: tensor, peak: tensor, CHUNK: constexpr) -> tensor:
    masses = tl.zeros([CHUNK], tl.float32)
    for start in range(0, vocab, CHUNK):
        values = read(scores, start, vocab, CHUNK)[1]
        masses += tl.where(values > level, tl.exp(values - peak), 0.0)
    return tl.sum(masses)


@triton.jit
def _negative(bits: tensor) -> tensor:
    return -bits.to(tl.float32, bitcast=True)


@triton.jit
def lowest_in_nucleus(scores: tensor, vocab: tensor, nucleus: tensor, CHUNK: constexpr) -> tensor:
    """The lowest level that has less than this mass above it. No score is positive."""
    inside = tl.zeros([], tl.int32)
    outside = tl.full([], INFINITE_BITS, tl.int32)
    while outside - inside > 1:
        middle = inside + (outside - inside) // 2
        is_inside = mass_above(scores, vocab, _negative(middle), 0.0, CHUNK) < nucleus
        inside = tl.where(is_inside, middle, inside)
        outside = tl.where(is_inside, outside, middle)
    return _negative(inside)


@triton.jit
def _narrow_down(low: tensor, middle: tensor, high: tensor, count: tensor, k: tensor) -> tuple[tensor, tensor]:
    return tl.where(count > k, low, middle + (count < k)), tl.where(count < k, high, middle)


@triton.jit
def below_best(scores: tensor, vocab: tensor, k: tensor, CHUNK: constexpr) -> tensor:
    """A level with just the k best above it, and their ties. No score is positive, so their bits can be bisected.

    The search begins below the k best of the lanes' peaks. That takes one sweep to find, and is seldom far off.
    """
    peaks = tl.full([CHUNK], NEVER, tl.float32)
    for start in range(0, vocab, CHUNK):
        peaks = tl.maximum(peaks, read(scores, start, vocab, CHUNK)[1])
    low = tl.full([], 1, tl.int32)
    high = tl.full([], INFINITE_BITS, tl.int32)
    while low < high:
        middle = low + (high - low) // 2
        low, high = _narrow_down(low, middle, high, tl.sum((peaks > _negative(middle)).to(tl.int32)), k)

    low = tl.full([], 1, tl.int32)
    stride = tl.zeros([], tl.int32)
    while low < high:
        middle = tl.maximum(low + (high - low) // 2, high - stride)
        count = count_above(scores, vocab, _negative(middle), CHUNK)
        low, high = _narrow_down(low, middle, high, count, k)
        stride = tl.minimum(tl.maximum(2 * stride, FIRST_STRIDE), INFINITE_BITS // 2)
    return _negative(high)
