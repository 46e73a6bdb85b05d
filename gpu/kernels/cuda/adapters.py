"""What LoRA adapters add to a product. The first kernel takes rows through `a`, and the second through `b`.

A program has one tile of rows, which share an adapter. Its shape is always the same, and so is each row's sum.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv
from triton.language import constexpr, tensor

from ..low_rank import ADAPTER_TILE, AdapterRows, LowRank, padded
from .chaining import await_earlier_kernels
from .launcher import Launcher, strided

ROWS = constexpr(ADAPTER_TILE)
PANEL = constexpr(16)
DEPTH = constexpr(128)  # inputs to a step of `shrink`
COLUMNS = constexpr(128)  # outputs to a program of `expand`


def add_low_rank(launch: Launcher, x: Tensor, low_rank: LowRank, rows: AdapterRows, out: Tensor) -> None:
    width = padded(low_rank.max_rank, PANEL.value)
    reduced = launch.scratch("reduced rows", x, width, low_rank.factors.dtype)
    shared = rows.order, rows.tiles, low_rank.factors, low_rank.starts, low_rank.ranks, x.shape[1], *strided(reduced)
    tiles = len(rows.tiles)
    outputs = out.shape[1]
    launch(shrink, (tiles, width // PANEL.value), *shared, *strided(x))
    launch(expand, (tiles, cdiv(outputs, COLUMNS.value)), *shared, low_rank.scales, *strided(out), outputs)


@triton.jit
def _read_tile(order: tensor, tiles: tensor) -> tuple[tensor, tensor, tensor, tensor]:
    """This program's slot, how many rows it has, their numbers as a column, and which of those are real."""
    tile = tiles + 3 * tl.program_id(0)
    count = tl.load(tile + 2)
    within = tl.arange(0, ROWS)[:, None]
    rows = tl.load(order + tl.load(tile + 1) + within, within < count, other=0)
    return tl.load(tile), count, rows.to(tl.int64), within < count


@triton.jit(do_not_specialize=["starts", "ranks"])
def shrink(
    order: tensor, tiles: tensor, factors: tensor, starts: tensor, ranks: tensor, inputs: tensor, reduced: tensor,
    reduced_stride: tensor, x: tensor, x_stride: tensor, CHAINED: constexpr,
) -> None:  # fmt: skip
    """The grid is (tile, panel of the rank)."""
    await_earlier_kernels(CHAINED)
    slot, count, rows, real_rows = _read_tile(order, tiles)
    first = tl.program_id(1) * PANEL
    if (count > 0) & (first < tl.load(ranks + slot)):
        panel = factors + tl.multiple_of(tl.load(starts + slot), PANEL) + first * inputs
        columns = tl.arange(0, PANEL)[None, :]
        sums = tl.zeros([ROWS, PANEL], tl.float32)
        for at in range(0, inputs, DEPTH):
            steps = at + tl.arange(0, DEPTH)
            values = tl.load(x + rows * x_stride + steps[None, :], real_rows & (steps[None, :] < inputs), other=0.0)
            weights = tl.load(panel + steps[:, None] * PANEL + columns, steps[:, None] < inputs, other=0.0)
            sums = tl.dot(values, weights, sums, "ieee")
        tl.store(reduced + rows * reduced_stride + first + columns, sums.to(reduced.dtype.element_ty), real_rows)


@triton.jit(do_not_specialize=["starts", "ranks", "scales"])
def expand(
    order: tensor, tiles: tensor, factors: tensor, starts: tensor, ranks: tensor, inputs: tensor, reduced: tensor,
    reduced_stride: tensor, scales: tensor, out: tensor, out_stride: tensor, outputs: tensor, CHAINED: constexpr,
) -> None:  # fmt: skip
    """The grid is (tile, run of outputs)."""
    await_earlier_kernels(CHAINED)
    slot, count, rows, real_rows = _read_tile(order, tiles)
    rank = tl.load(ranks + slot)
    if (count > 0) & (rank > 0):
        b = factors + tl.multiple_of(tl.load(starts + slot), PANEL) + tl.cdiv(rank, PANEL) * PANEL * inputs
        columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        tops = b + columns // PANEL * PANEL * rank + columns % PANEL
        sums = tl.zeros([ROWS, COLUMNS], tl.float32)
        for at in range(0, rank, PANEL):
            steps = at + tl.arange(0, PANEL)
            real_values = real_rows & (steps[None, :] < rank)
            values = tl.load(reduced + rows * reduced_stride + steps[None, :], real_values, other=0.0)
            weights = tl.load(tops + steps[:, None] * PANEL, (steps[:, None] < rank) & (columns < outputs), other=0.0)
            sums = tl.dot(values, weights, sums, "ieee")
        places = out + rows * out_stride + columns
        inside = real_rows & (columns < outputs)
        total = tl.load(places, inside, other=0.0).to(tl.float32) + sums * tl.load(scales + slot)
        tl.store(places, total.to(out.dtype.element_ty), inside)
