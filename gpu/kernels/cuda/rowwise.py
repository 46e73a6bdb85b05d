"""Kernels in which a program has one row, or a part of one."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from .. import interface
from .chaining import await_earlier_kernels
from .formats import FP8_LIMIT, narrow

BANNED = constexpr(interface.BANNED)


@triton.jit
def rms_norm(
    x: tensor, x_stride: tensor, weight: tensor, size: tensor, eps: tensor, out: tensor, out_stride: tensor,
    ADD: constexpr, SIZE: constexpr, CHAINED: constexpr,
) -> None:  # fmt: skip
    """The grid is (row, run of `size` columns)."""
    await_earlier_kernels(CHAINED)
    row, within = tl.program_id(0).to(tl.int64), tl.arange(0, SIZE)
    columns, inside = tl.program_id(1) * size + within, within < size
    values = tl.load(x + row * x_stride + columns, inside, other=0.0)
    normed = values * tl.rsqrt(tl.sum(values * values) / size + eps) * tl.load(weight + within, inside)
    places = out + row * out_stride + columns
    if ADD:
        normed += tl.load(places, inside)
    tl.store(places, normed.to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["indices"])
def gather(
    x: tensor,
    x_stride: tensor,
    indices: tensor,
    width: tensor,
    out: tensor,
    out_stride: tensor,
    CHUNK: constexpr,
    CHAINED: constexpr,
) -> None:
    """Without indices, a copy."""
    await_earlier_kernels(CHAINED)
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    source = row if indices is None else tl.load(indices + row).to(tl.int64)
    values = tl.load(x + source * x_stride + columns, columns < width)
    tl.store(out + row * out_stride + columns, values.to(out.dtype.element_ty), columns < width)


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
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    source = tl.load(sources + columns, columns < width, other=-1)
    values = tl.load(logits + row * stride + source, source >= 0, other=BANNED)
    tl.store(out + row * out_stride + columns, values, columns < width)


@triton.jit(do_not_specialize=["width"])
def advance(cursors: tensor, stride: tensor, by: tensor, width: tensor, CHUNK: constexpr, CHAINED: constexpr) -> None:
    await_earlier_kernels(CHAINED)
    columns = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    places, inside = cursors + tl.program_id(0) * stride + columns, columns < width
    tl.store(places, tl.load(places, inside) + tl.load(by + columns, inside), inside)


@triton.jit
def to_fp8(
    x: tensor,
    x_stride: tensor,
    width: tensor,
    codes: tensor,
    scales: tensor,
    GROUP: constexpr,
    CHUNK: constexpr,
    CHAINED: constexpr,
) -> None:
    """With each group's largest value at the limit."""
    await_earlier_kernels(CHAINED)
    row, groups = tl.program_id(0).to(tl.int64), tl.program_id(1) * (CHUNK // GROUP) + tl.arange(0, CHUNK // GROUP)
    columns = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    values = tl.load(x + row * x_stride + columns, columns < width, other=0.0).to(tl.float32)
    own = tl.maximum(tl.max(tl.abs(values), 1), 1e-20) / FP8_LIMIT
    tl.store(codes + row * width + columns, narrow(values / own[:, None], codes.dtype.element_ty), columns < width)
    tl.store(scales + row * tl.cdiv(width, GROUP) + groups, own, groups * GROUP < width)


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
