"""What encoders need beyond decoders: LayerNorm, activations without a gate, attention that is not causal, pooling."""

from typing import assert_never

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from ....protocol.pooling import PoolingMode
from ..options import PlainActivation
from .attention import NO_PEAK
from .chaining import await_earlier_kernels
from .functions import LOG2_E

POOLED_AT_ONCE = 128  # columns


def attention_tile(head_dim: int, itemsize: int) -> dict[str, int]:
    """It depends on the model alone, and fits the shared memory of every card."""
    wide = max(triton.next_power_of_2(head_dim), 16)
    side = 64 if wide * itemsize <= 256 else 32
    return {"WIDE": wide, "LINES": side, "STEP": side, "num_warps": 4, "num_stages": 2 if wide <= 128 else 1}


def activation_name(activation: PlainActivation) -> str:
    """Only those that `activate` computes may be listed."""
    match activation:
        case (
            PlainActivation.GELU
            | PlainActivation.GELU_TANH
            | PlainActivation.SILU
            | PlainActivation.RELU
            | PlainActivation.RELU_SQUARED
            | PlainActivation.TANH
        ):
            return activation.value
        case _:
            assert_never(activation)


def pooling_name(mode: PoolingMode) -> str:
    """Only those that `pool` computes may be listed."""
    match mode:
        case (
            PoolingMode.CLS
            | PoolingMode.LAST_TOKEN
            | PoolingMode.MAX
            | PoolingMode.MEAN
            | PoolingMode.MEAN_SQRT_LEN
            | PoolingMode.WEIGHTED_MEAN
        ):
            return mode.value
        case _:
            assert_never(mode)


@triton.jit
def layer_norm(
    x: tensor, x_stride: tensor, weight: tensor, bias: tensor, size: tensor, eps: tensor, out: tensor,
    out_stride: tensor, SIZE: constexpr, CHAINED: constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, SIZE)
    inside = columns < size
    weights = tl.load(weight + columns, inside, other=0.0)
    biases = tl.load(bias + columns, inside, other=0.0)
    await_earlier_kernels(CHAINED)
    values = tl.load(x + row * x_stride + columns, inside, other=0.0)
    centred = tl.where(inside, values - tl.sum(values) / size, 0.0)
    normed = centred * tl.rsqrt(tl.sum(centred * centred) / size + eps) * weights + biases
    tl.store(out + row * out_stride + columns, normed.to(out.dtype.element_ty), inside)


@triton.jit
def activate(
    x: tensor, x_stride: tensor, width: tensor, out: tensor, out_stride: tensor,
    ACTIVATION: constexpr, CHUNK: constexpr, CHAINED: constexpr,
) -> None:  # fmt: skip
    await_earlier_kernels(CHAINED)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    values = tl.load(x + row * x_stride + columns, columns < width, other=0.0)
    if ACTIVATION == "gelu":
        values = values * 0.5 * (1 + tl.erf(values * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":  # as (1 + tanh(x)) / 2 is sigmoid(2x)
        values = values / (1 + tl.exp(-1.5957691216057308 * (values + 0.044715 * values * values * values)))
    elif ACTIVATION == "silu":
        values = values / (1 + tl.exp(-values))
    elif ACTIVATION == "tanh":
        values = 2 / (1 + tl.exp(-2 * values)) - 1
    else:
        values = tl.where(values < 0, 0.0, values)
        if ACTIVATION == "relu_squared":
            values *= values
    tl.store(out + row * out_stride + columns, values.to(out.dtype.element_ty), columns < width)


@triton.jit(do_not_specialize=["tiles"])
def full_attention(
    qkv: tensor, stride: tensor, tiles: tensor, scale: tensor, out: tensor, out_stride: tensor,
    HEADS: constexpr, DIM: constexpr, WIDE: constexpr, MATH: constexpr, LINES: constexpr, STEP: constexpr,
    CHAINED: constexpr,
) -> None:  # fmt: skip
    """The grid is (tile, head, part of the tile's rows). Steps are counted from the sequence's first row."""
    await_earlier_kernels(CHAINED)
    tile = tiles + 4 * tl.program_id(0)
    count = tl.load(tile + 1)
    if tl.program_id(2) * LINES >= count:
        return
    first_key = tl.load(tile + 2).to(tl.int64)
    length = tl.load(tile + 3)
    lines = tl.program_id(2) * LINES + tl.arange(0, LINES)[:, None]
    rows = (tl.load(tile) + lines).to(tl.int64)
    dims = tl.arange(0, WIDE)[None, :]
    columns = tl.program_id(1) * DIM + dims
    inside = (lines < count) & (dims < DIM)
    queries = tl.load(qkv + rows * stride + columns, inside, other=0.0).to(MATH)

    peak = tl.full([LINES, 1], NO_PEAK, tl.float32)
    mass = tl.zeros([LINES, 1], tl.float32)
    sums = tl.zeros([LINES, WIDE], tl.float32)
    for first in range(0, length, STEP):
        at = first + tl.arange(0, STEP)
        entries = qkv + (first_key + at[:, None]) * stride + columns
        present = (at[:, None] < length) & (dims < DIM)
        keys = tl.load(entries + HEADS * DIM, present, other=0.0).to(MATH)
        values = tl.load(entries + 2 * HEADS * DIM, present, other=0.0).to(MATH)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        scores = tl.where(at[None, :] < length, scores * (scale * LOG2_E), -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
        share = tl.exp2(peak - higher)
        weights = tl.exp2(scores - higher)
        peak = higher
        mass = mass * share + tl.sum(weights, 1, keep_dims=True)
        sums = tl.dot(weights.to(MATH), values, sums * share, "ieee")
    tl.store(out + rows * out_stride + columns, (sums * tl.div_rn(1.0, mass)).to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["runs"])
def pool(
    x: tensor, width: tensor, runs: tensor, totals: tensor, out: tensor,
    MODE: constexpr, CHUNK: constexpr, CHAINED: constexpr,
) -> None:  # fmt: skip
    """The grid is (run, chunk of columns). Rows are taken one by one, so that it is no matter where a run ends."""
    await_earlier_kernels(CHAINED)
    run = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    inside = columns < width
    first_row = tl.load(runs + 4 * run).to(tl.int64)
    count = tl.load(runs + 4 * run + 1)
    kept = totals + tl.load(runs + 4 * run + 2).to(tl.int64) * width + columns
    start = tl.load(runs + 4 * run + 3)
    first_values = x + first_row * width + columns
    total = tl.load(kept, inside & (start > 0), other=-float("inf") if MODE == "max" else 0.0)
    if MODE == "cls":
        total = tl.where(start > 0, total, tl.load(first_values, inside))
    elif MODE == "lasttoken":
        total = tl.load(first_values + (count - 1) * width, inside)
    else:
        for row in range(count):
            values = tl.load(first_values + row * width, inside)
            if MODE == "max":
                total = tl.where(total > values, total, values)
            elif MODE == "weightedmean":
                total += values * (start + row + 1)
            else:
                total += values
    tl.store(kept, total, inside)
    length = (start + count).to(tl.float32)
    if MODE == "mean":
        total /= length
    elif MODE == "mean_sqrt_len_tokens":
        total /= tl.sqrt(length)
    elif MODE == "weightedmean":
        total /= length * (length + 1) / 2
    tl.store(out + run * width + columns, total, inside)
