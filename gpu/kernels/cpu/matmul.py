"""Linear layers.

A matrix is packed once. A panel is PANEL of its outputs, stored as [depth, PANEL], where the depth is the dimension
that is summed over. A strip is two panels. A task multiplies one block of rows by one strip.
"""

import math
from collections.abc import Callable
from typing import assert_never

import torch
from torch import Tensor
from torch.nn import functional

from ..options import Activation
from . import lossless
from .functions import sigmoid
from .jit import Kernel, by_types, inline
from .simd import Ptr, fma, load, store
from .target import LANES, PANEL, TILE_ROWS
from .tile import multiply

STRIP = 2 * PANEL
ROW_BLOCK_BYTES = 256 * 1024  # a block of rows stays in the L2 cache while all the strips pass by


def activation_coefficients(activation: Activation) -> tuple[float, float]:
    """Each activation is x * sigmoid(a * x + b * x**3). Returns a and b."""
    match activation:
        case Activation.SILU:
            return 1.0, 0.0
        case Activation.GELU_TANH:
            return math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi)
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


def _multiply_plain(sums: Ptr, x: Ptr, x_stride: int, rows: int, strip: Ptr, lines: int) -> None:
    multiply(sums, STRIP, x, x_stride, strip, PANEL, PANEL * lines, rows, 2, lines, False, strip + STRIP * lines)


def _multiply_compressed(sums: Ptr, x: Ptr, x_stride: int, rows: int, strip: Ptr, lines: int) -> None:
    lossless.multiply_strip(sums, x, x_stride, rows, strip, lines)


@by_types
def _multiply_strip(sums: Ptr, x: Ptr, x_stride: int, rows: int, strip: Ptr, lines: int) -> Callable[..., None]:
    return _multiply_compressed if f"torch.{strip.element}" == str(lossless.TAG) else _multiply_plain


@inline
def _product(
    task: int, sums: Ptr, x: Ptr, x_stride: int, rows: int, row_block: int, weight: Ptr, strips: int, depth: int,
    bias: Ptr, biased: int,
) -> tuple[int, int, int]:  # fmt: skip
    """Fill `sums` with this task's block of rows times its strip. Returns the first row, the rows and the strip."""
    first = task // strips * row_block
    strip = task % strips
    count = min(row_block, rows - first)
    _multiply_strip(sums, x + first * x_stride, x_stride, count, weight + strip * STRIP * depth, depth)
    if biased:
        for at in range(0, count * STRIP, LANES):
            store(sums + at, load(sums + at) + load(bias + (strip * STRIP + at % STRIP)))
    return first, count, strip


@Kernel
def linear(
    task: int, sums: Ptr, x: Ptr, x_stride: int, rows: int, row_block: int, weight: Ptr, strips: int, depth: int,
    bias: Ptr, biased: int, out: Ptr, out_stride: int, outputs: int, add: int,
) -> None:  # fmt: skip
    first, count, strip = _product(task, sums, x, x_stride, rows, row_block, weight, strips, depth, bias, biased)
    width = min(STRIP, outputs - strip * STRIP)
    for row in range(count):
        target = out + ((first + row) * out_stride + strip * STRIP)
        for at in range(0, width, LANES):
            result = load(sums + (row * STRIP + at))
            store(target + at, result + load(target + at, width - at) if add else result, width - at)


@Kernel
def gated_linear(
    task: int, sums: Ptr, x: Ptr, x_stride: int, rows: int, row_block: int, weight: Ptr, strips: int, depth: int,
    bias: Ptr, biased: int, out: Ptr, out_stride: int, outputs: int, a: float, b: float,
) -> None:  # fmt: skip
    first, count, strip = _product(task, sums, x, x_stride, rows, row_block, weight, strips, depth, bias, biased)
    width = min(PANEL, outputs - strip * PANEL)
    for row in range(count):
        gate = sums + row * STRIP
        target = out + ((first + row) * out_stride + strip * PANEL)
        for at in range(0, width, LANES):
            z = load(gate + at)
            store(target + at, z * sigmoid(z * fma(z * b, z, a)) * load(gate + (PANEL + at)), width - at)


_linear = inline(linear.function)
_gated_linear = inline(gated_linear.function)


@Kernel
def expert_linear(
    task: int, sums: Ptr, x: Ptr, x_stride: int, batches: Ptr, row_block: int, weight: Ptr, strips: int, depth: int,
    bias: Ptr, biased: int, out: Ptr, out_stride: int, outputs: int, add: int,
) -> None:  # fmt: skip
    """A task takes all of an expert's rows through one strip, which therefore comes from memory once."""
    batch = batches + task // strips * 3
    expert = batch[0]
    first = batch[1]
    rows = batch[2]
    for step in range((rows + row_block - 1) // row_block):
        _linear(
            step * strips + task % strips, sums, x + first * x_stride, x_stride, rows, row_block,
            weight + expert * strips * STRIP * depth, strips, depth, bias, biased,
            out + first * out_stride, out_stride, outputs, add,
        )  # fmt: skip


@Kernel
def expert_gated_linear(
    task: int, sums: Ptr, x: Ptr, x_stride: int, batches: Ptr, row_block: int, weight: Ptr, strips: int, depth: int,
    bias: Ptr, biased: int, out: Ptr, out_stride: int, outputs: int, a: float, b: float,
) -> None:  # fmt: skip
    batch = batches + task // strips * 3
    expert = batch[0]
    first = batch[1]
    rows = batch[2]
    for step in range((rows + row_block - 1) // row_block):
        _gated_linear(
            step * strips + task % strips, sums, x + first * x_stride, x_stride, rows, row_block,
            weight + expert * strips * STRIP * depth, strips, depth, bias, biased,
            out + first * out_stride, out_stride, outputs, a, b,
        )  # fmt: skip


@Kernel
def linear_per_head(
    task: int, sums: Ptr, x: Ptr, x_stride: int, rows: int, row_block: int, weight: Ptr, strips: int, depth: int,
    bias: Ptr, biased: int, out: Ptr, out_stride: int, outputs: int, inputs: int,
) -> None:  # fmt: skip
    per_head = (rows + row_block - 1) // row_block * strips
    head = task // per_head
    _linear(
        task % per_head, sums, x + head * inputs, x_stride, rows, row_block, weight + head * strips * STRIP * depth,
        strips, depth, bias, biased, out + head * outputs, out_stride, outputs, 0,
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
