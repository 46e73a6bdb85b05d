"""Kernels in which a program has one row, or a part of one."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from .. import interface
from .chaining import await_earlier_kernels
from .formats import Rounded, is_finite, store_rounded
from .functions import tanh

BANNED = constexpr(interface.BANNED)


@triton.jit
def rms_norm(
    x: tensor, x_stride: tensor, weight: tensor, size: tensor, eps: tensor, out: tensor, out_stride: tensor,
    rounded: Rounded, ADD: constexpr, SIZE: constexpr, SCALED: constexpr, CHAINED: constexpr,
) -> None:  # fmt: skip
    """The grid is (row, run of `size` columns). With `rounded`, whole rows go there, SCALED columns to a scale."""
    row = tl.program_id(0).to(tl.int64)
    within = tl.arange(0, SIZE)
    columns = tl.program_id(1) * size + within
    inside = within < size
    weights = tl.load(weight + within, inside, other=0.0)
    await_earlier_kernels(CHAINED)
    values = tl.load(x + row * x_stride + columns, inside, other=0.0)
    normed = values * tl.rsqrt(tl.sum(values * values) / size + eps) * weights
    places = out + row * out_stride + columns
    if ADD:
        normed += tl.load(places, inside)
    if rounded is None:
        tl.store(places, normed.to(out.dtype.element_ty), inside)
    else:
        store_rounded(normed.to(out.dtype.element_ty), rounded, row, 0, size, min(SCALED, SIZE))


@triton.jit(do_not_specialize=["indices"])
def gather(
    x: tensor,
    x_stride: tensor,
    indices: tensor,
    width: tensor,
    out: tensor,
    out_stride: tensor,
    ADD: constexpr,
    CHUNK: constexpr,
    CHAINED: constexpr,
) -> None:
    """Without indices, a copy."""
    await_earlier_kernels(CHAINED)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    source = row if indices is None else tl.load(indices + row).to(tl.int64)
    values = tl.load(x + source * x_stride + columns, columns < width)
    if ADD:
        values += tl.load(out + row * out_stride + columns, columns < width)
    tl.store(out + row * out_stride + columns, values.to(out.dtype.element_ty), columns < width)


@triton.jit(do_not_specialize=["moves"])
def copy_rows(
    x: tensor, x_stride: tensor, moves: tensor, width: tensor, out: tensor, out_stride: tensor,
    CHUNK: constexpr, CHAINED: constexpr,
) -> None:  # fmt: skip
    await_earlier_kernels(CHAINED)
    source = tl.load(moves + 2 * tl.program_id(0)).to(tl.int64)
    target = tl.load(moves + 2 * tl.program_id(0) + 1).to(tl.int64)
    columns = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    inside = (columns < width) & (source >= 0)
    tl.store(out + target * out_stride + columns, tl.load(x + source * x_stride + columns, inside), inside)


@triton.jit
def multiply_elements(
    x: tensor, x_stride: tensor, by: tensor, by_stride: tensor, width: tensor, out: tensor, out_stride: tensor,
    BY_STEP: constexpr, BY_ITSELF: constexpr, BY_SIGMOID: constexpr, CHUNK: constexpr, CHAINED: constexpr,
) -> None:  # fmt: skip
    await_earlier_kernels(CHAINED)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    inside = columns < width
    product = tl.load(x + row * x_stride + columns, inside).to(tl.float32)
    factor = tl.load(by + row * by_stride + columns * BY_STEP, inside).to(tl.float32)
    if BY_ITSELF:
        product *= factor
    if BY_SIGMOID:
        product /= 1 + tl.exp(-factor)
    tl.store(out + row * out_stride + columns, product.to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["indices"])
def scale_rows(
    x: tensor, x_stride: tensor, width: tensor, factors: tensor, indices: tensor, CHUNK: constexpr, CHAINED: constexpr
) -> None:
    await_earlier_kernels(CHAINED)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    factor = tl.load(factors if indices is None else factors + tl.load(indices + row))
    places = x + row * x_stride + columns
    tl.store(places, tl.load(places, columns < width) * factor, columns < width)


@triton.jit
def soft_cap(x: tensor, x_stride: tensor, width: tensor, cap: tensor, CHUNK: constexpr, CHAINED: constexpr) -> None:
    await_earlier_kernels(CHAINED)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    places = x + row * x_stride + columns
    values = tl.load(places, columns < width)
    tl.store(places, tl.where(is_finite(values), tanh(values / cap) * cap, float("nan")), columns < width)


@triton.jit
def spread(
    logits: tensor,
    stride: tensor,
    sources: tensor,
    width: tensor,
    out: tensor,
    out_stride: tensor,
    CHUNK: constexpr,
    CHAINED: constexpr,
) -> None:
    await_earlier_kernels(CHAINED)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    source = tl.load(sources + columns, columns < width, other=-1)
    values = tl.load(logits + row * stride + source, source >= 0, other=BANNED)
    tl.store(out + row * out_stride + columns, values, columns < width)


@triton.jit(do_not_specialize=["width"])
def advance(cursors: tensor, stride: tensor, by: tensor, width: tensor, CHUNK: constexpr, CHAINED: constexpr) -> None:
    await_earlier_kernels(CHAINED)
    columns = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    places = cursors + tl.program_id(0) * stride + columns
    inside = columns < width
    tl.store(places, tl.load(places, inside) + tl.load(by + columns, inside), inside)


@triton.jit
def round_to_fp8(
    x: tensor,
    x_stride: tensor,
    width: tensor,
    rounded: Rounded,
    SCALED: constexpr,
    CHUNK: constexpr,
    CHAINED: constexpr,
) -> None:
    await_earlier_kernels(CHAINED)
    row = tl.program_id(0).to(tl.int64)
    first = tl.program_id(1) * CHUNK
    columns = first + tl.arange(0, CHUNK)
    store_rounded(tl.load(x + row * x_stride + columns, columns < width, other=0.0), rounded, row, first, width, SCALED)


@triton.jit(do_not_specialize=["terms", "length", "out"])
def add_in_order(
    terms: tensor, length: tensor, out: tensor, TERMS: constexpr, CHUNK: constexpr, CHAINED: constexpr
) -> None:
    await_earlier_kernels(CHAINED)
    at = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    total = tl.load(terms + at, at < length)
    for term in tl.static_range(1, TERMS):
        total += tl.load(terms + term * length + at, at < length)
    tl.store(out + at, total, at < length)
