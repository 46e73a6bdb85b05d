"""Linear layers.

A matrix is packed once. A panel is PANEL of its outputs, stored as [depth, PANEL], where the depth is the dimension
that is summed over. A strip is two panels. A task multiplies one block of rows by one strip.
"""

import math
from typing import NamedTuple, assert_never

import torch
from torch import Tensor
from torch.nn import functional

from ..options import Activation, ClampedSwiglu, GatedActivation
from . import lossless
from .functions import sigmoid
from .jit import Kernel, call_address, inline
from .simd import Ptr, Vec, fma, load, store, where
from .target import LANES, PANEL, STRIP, TILE_ROWS
from .tile import multiply

ROW_BLOCK_BYTES = 256 * 1024  # a block of rows stays in the L2 cache while all the strips pass by


def activation_coefficients(activation: GatedActivation) -> tuple[float, float, float]:
    """Each activation is x * sigmoid(a * x + b * x**3). Returns a, b, and the limit if it is clamped, or else 0."""
    match activation:
        case Activation.SILU:
            return 1.0, 0.0, 0.0
        case Activation.GELU_TANH:
            return math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi), 0.0
        case ClampedSwiglu(alpha, limit):
            return float(alpha), 0.0, float(limit)
        case _:
            assert_never(activation)


def as_strips(columns: Tensor, gated: bool) -> Tensor:
    """[outputs, ...] to [strips, 2, PANEL, ...], padded with zeros. Gated, a strip is a gate panel and its up panel."""
    halves = torch.unflatten(columns, 0, (2 if gated else 1, -1))
    if missing := -halves.shape[1] % (PANEL if gated else STRIP):
        halves = functional.pad(halves, (0, 0) * (columns.ndim - 1) + (0, missing))
    if gated:
        return torch.unflatten(halves, 1, (-1, PANEL)).transpose(0, 1)
    return torch.unflatten(halves[0], 0, (-1, 2, PANEL))


def row_block_height(x: Tensor) -> int:
    tiles = ROW_BLOCK_BYTES // (x.shape[1] * x.element_size() * TILE_ROWS)
    return TILE_ROWS * min(max(tiles, 4), 16)


def pair_up(weight: Tensor) -> Tensor:
    """bfloat16 as the dot-product instruction takes it: two neighbouring steps of the depth to a word."""
    return weight.contiguous().view(torch.int32)


class Layout(NamedTuple):
    """What the kernels below need to know of a matrix, however its strips are stored."""

    strips: int
    strip_bytes: int
    depth: int  # as `product` counts it
    product: int  # the address of function(sums, x, x_stride, rows, strip, depth, decoder), which fills [rows, STRIP]
    decoder: int = 0  # for integer codes, the address of the function that turns them into floats


STRIPS, STRIP_BYTES, DEPTH, PRODUCT, DECODER = range(len(Layout._fields))


def multiply_plain(sums: Ptr, x: Ptr, x_stride: int, rows: int, strip: Ptr, lines: int, _decoder: int) -> None:
    multiply(sums, STRIP, x, x_stride, strip, PANEL, PANEL * lines, rows, 2, lines, False, strip + STRIP * lines)


def multiply_compressed(sums: Ptr, x: Ptr, x_stride: int, rows: int, strip: Ptr, lines: int, _decoder: int) -> None:
    lossless.multiply_strip(sums, x, x_stride, rows, strip, lines)


@inline
def _gated(gate: Vec, up: Vec, a: float, b: float, limit: float) -> Vec:
    if limit:  # NaN stays NaN
        gate = where(gate > limit, limit, gate)
        up = where(up > limit, limit, where(up < -limit, -limit, up)) + 1.0
    return gate * sigmoid(gate * fma(gate * b, gate, a)) * up


@inline
def _product(
    task: int, sums: Ptr, x: Ptr, x_stride: int, rows: int, row_block: int, weight: Ptr, layout: Ptr,
    bias: Ptr, biased: int,
) -> tuple[int, int, int]:  # fmt: skip
    """Fill `sums` with this task's block of rows times its strip. Returns the first row, the rows and the strip."""
    first = task // layout[STRIPS] * row_block
    strip = task % layout[STRIPS]
    count = min(row_block, rows - first)
    start = weight + strip * layout[STRIP_BYTES]
    call_address(layout[PRODUCT], sums, x + first * x_stride, x_stride, count, start, layout[DEPTH], layout[DECODER])
    if biased:
        for at in range(0, count * STRIP, LANES):
            store(sums + at, load(sums + at) + load(bias + (strip * STRIP + at % STRIP)))
    return first, count, strip


@Kernel
def linear(
    task: int, sums: Ptr, x: Ptr, x_stride: int, rows: int, row_block: int, weight: Ptr, layout: Ptr,
    bias: Ptr, biased: int, out: Ptr, out_stride: int, outputs: int, add: int,
) -> None:  # fmt: skip
    first, count, strip = _product(task, sums, x, x_stride, rows, row_block, weight, layout, bias, biased)
    width = min(STRIP, outputs - strip * STRIP)
    for row in range(count):
        target = out + ((first + row) * out_stride + strip * STRIP)
        for at in range(0, width, LANES):
            result = load(sums + (row * STRIP + at))
            store(target + at, result + load(target + at, width - at) if add else result, width - at)


@Kernel
def gated_linear(
    task: int, sums: Ptr, x: Ptr, x_stride: int, rows: int, row_block: int, weight: Ptr, layout: Ptr,
    bias: Ptr, biased: int, out: Ptr, out_stride: int, outputs: int, a: float, b: float, limit: float,
) -> None:  # fmt: skip
    first, count, strip = _product(task, sums, x, x_stride, rows, row_block, weight, layout, bias, biased)
    width = min(PANEL, outputs - strip * PANEL)
    for row in range(count):
        gates = sums + row * STRIP
        target = out + ((first + row) * out_stride + strip * PANEL)
        for at in range(0, width, LANES):
            store(target + at, _gated(load(gates + at), load(gates + (PANEL + at)), a, b, limit), width - at)


@Kernel
def gate(
    row: int, _: Ptr, gates_and_ups: Ptr, out: Ptr, out_stride: int, outputs: int, a: float, b: float, limit: float
) -> None:
    """The end of `gated_linear`, where the gates and the ups are of different schemes."""
    gates = gates_and_ups + row * 2 * outputs
    for at in range(0, outputs, LANES):
        gated = _gated(load(gates + at, outputs - at), load(gates + (outputs + at), outputs - at), a, b, limit)
        store(out + (row * out_stride + at), gated, outputs - at)


_linear = inline(linear.function)
_gated_linear = inline(gated_linear.function)


@Kernel
def expert_linear(
    task: int, sums: Ptr, x: Ptr, x_stride: int, batches: Ptr, row_block: int, weight: Ptr, layout: Ptr,
    bias: Ptr, biased: int, out: Ptr, out_stride: int, outputs: int, add: int,
) -> None:  # fmt: skip
    """A task takes all of an expert's rows through one strip, which therefore comes from memory once."""
    strips = layout[STRIPS]
    batch = batches + task // strips * 3
    expert = batch[0]
    first = batch[1]
    rows = batch[2]
    for step in range((rows + row_block - 1) // row_block):
        _linear(
            step * strips + task % strips, sums, x + first * x_stride, x_stride, rows, row_block,
            weight + expert * strips * layout[STRIP_BYTES], layout, bias + expert * strips * STRIP, biased,
            out + first * out_stride, out_stride, outputs, add,
        )  # fmt: skip


@Kernel
def expert_gated_linear(
    task: int, sums: Ptr, x: Ptr, x_stride: int, batches: Ptr, row_block: int, weight: Ptr, layout: Ptr,
    bias: Ptr, biased: int, out: Ptr, out_stride: int, outputs: int, a: float, b: float, limit: float,
) -> None:  # fmt: skip
    strips = layout[STRIPS]
    batch = batches + task // strips * 3
    expert = batch[0]
    first = batch[1]
    rows = batch[2]
    for step in range((rows + row_block - 1) // row_block):
        _gated_linear(
            step * strips + task % strips, sums, x + first * x_stride, x_stride, rows, row_block,
            weight + expert * strips * layout[STRIP_BYTES], layout, bias + expert * strips * STRIP, biased,
            out + first * out_stride, out_stride, outputs, a, b, limit,
        )  # fmt: skip


@Kernel
def linear_per_head(
    task: int, sums: Ptr, x: Ptr, x_stride: int, rows: int, row_block: int, weight: Ptr, layout: Ptr,
    bias: Ptr, biased: int, out: Ptr, out_stride: int, outputs: int, head_stride: int,
) -> None:  # fmt: skip
    strips = layout[STRIPS]
    per_head = (rows + row_block - 1) // row_block * strips
    head = task // per_head
    _linear(
        task % per_head, sums, x + head * head_stride, x_stride, rows, row_block,
        weight + head * strips * layout[STRIP_BYTES], layout, bias, biased,
        out + head * outputs, out_stride, outputs, 0,
    )  # fmt: skip


@Kernel
def embed(
    row: int, _: Ptr, tokens: Ptr, tokens_stride: int, slots: Ptr, positions: Ptr, table: Ptr, packing: int,
    out: Ptr, width: int, scale: float,
) -> None:  # fmt: skip
    """Reads the packed matrix, so that tied embeddings are stored once. `packing` is 2 if it was paired up."""
    token = tokens[slots[row] * tokens_stride + positions[row]]
    column = table + (token // PANEL * PANEL * width + token % PANEL * packing)
    for part in range(packing):
        for step in range(0, width, packing):
            out[row * width + step + part] = column[step * PANEL + part] * scale


@Kernel
def embed_compressed(
    row: int, _: Ptr, tokens: Ptr, tokens_stride: int, slots: Ptr, positions: Ptr, table: Ptr, panel_stride: int,
    out: Ptr, width: int, scale: float,
) -> None:  # fmt: skip
    token = tokens[slots[row] * tokens_stride + positions[row]]
    lossless.read_column(table + token // PANEL * panel_stride, token % PANEL, out + row * width, scale)
