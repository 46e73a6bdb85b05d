"""The convolution and the scan of recurrent layers. A program takes a part of one unit of state through one run.

Programs never share out time: a scan goes row by row with its state in registers, in a prefill as in a decode. So a
row's result does not depend on where its sequence was cut.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2
from triton.language import constexpr, tensor

from ..recurrences import WIDEST_CONVOLUTION, Convolution, Scan
from ..states import StateRuns, StateUnits
from .chaining import await_earlier_kernels
from .launcher import Launcher, strided

CHANNELS = 128  # at most, to a program of the convolution
COLUMNS = 8  # to a program of the scan, which is one warp: its sums then need no shared memory


def convolve(
    launch: Launcher, x: Tensor, convolution: Convolution, runs: StateRuns, units: StateUnits, out: Tensor
) -> None:
    count = len(units)
    size = x.shape[1] // count
    channels = min(next_power_of_2(size), CHANNELS)
    launch(
        _convolve, (len(runs.runs), count, cdiv(size, channels)), *strided(x), convolution.weights, convolution.bias,
        runs.runs, runs.stores, *strided(units.pages), *strided(units.tables), units.places, *strided(out),
        WIDTH=convolution.width, SILU=convolution.silu, UNITS=count, SIZE=size, CHANNELS=channels,
        ROWS=WIDEST_CONVOLUTION,
    )  # fmt: skip


def scan(
    launch: Launcher, qkv: Tensor, gates: Tensor, recurrence: Scan, runs: StateRuns, units: StateUnits, out: Tensor
) -> None:
    launch(
        _scan, (len(runs.runs), recurrence.heads, cdiv(recurrence.value_dim, COLUMNS)), *strided(qkv), *strided(gates),
        recurrence.decay_rates, recurrence.step_biases, recurrence.skips, *recurrence.step_limits,
        runs.runs, runs.stores, *strided(units.pages), *strided(units.tables), units.places, *strided(out),
        IS_DELTA=recurrence.reads_before_writing, HEADS=recurrence.heads, KEY_HEADS=recurrence.key_heads,
        KEY_DIM=recurrence.key_dim, VALUE_DIM=recurrence.value_dim, LINES=next_power_of_2(recurrence.key_dim),
        COLUMNS=COLUMNS, num_warps=1,
    )  # fmt: skip


# Triton chooses a tile's layout, and with it the order of a sum, by the alignment of what is loaded and stored. These
# differ with the size of the pool and with speculation, so the compiler must not see theirs.
UNALIGNED = ["runs", "stores", "pages", "page_stride", "tables", "table_stride", "places", "out", "out_stride"]


@triton.jit
def _unit_in(
    pages: tensor, page_stride: tensor, tables: tensor, table_stride: tensor, place: tensor, state: tensor
) -> tensor:
    """For a state of -1 it is some address, which must not be used."""
    page = tl.load(tables + tl.maximum(state, 0) * table_stride + tl.load(place))
    return pages + page.to(tl.int64) * page_stride + tl.load(place + 1)


@triton.jit(do_not_specialize=UNALIGNED)
def _convolve(
    x: tensor, x_stride: tensor, weights: tensor, bias: tensor, runs: tensor, stores: tensor, pages: tensor,
    page_stride: tensor, tables: tensor, table_stride: tensor, places: tensor, out: tensor, out_stride: tensor,
    WIDTH: constexpr, SILU: constexpr, UNITS: constexpr, SIZE: constexpr, CHANNELS: constexpr, ROWS: constexpr,
    CHAINED: constexpr,
) -> None:  # fmt: skip
    """The grid is (run, unit, part of its channels). Only a run's first ROWS rows reach back into the history."""
    await_earlier_kernels(CHAINED)
    run = runs + 3 * tl.program_id(0)
    count = tl.load(run + 1)
    if count > 0:
        first = tl.load(run).to(tl.int64)
        source = tl.load(run + 2)
        place = places + 2 * tl.program_id(1)
        within = tl.program_id(2) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
        channels = tl.program_id(1) * SIZE + within
        history = _unit_in(pages, page_stride, tables, table_stride, place, source) + within
        for start in range(0, count, ROWS):
            rows = start + tl.arange(0, ROWS)[:, None]
            inside = (rows < count) & (within < SIZE)
            total = tl.broadcast_to(tl.load(bias + channels, within < SIZE), (ROWS, CHANNELS))
            window = ()  # a tuple grows as the compiler unrolls the loop
            for tap in tl.static_range(WIDTH):
                tapped = rows + tap - (WIDTH - 1)
                fresh = tl.load(x + (first + tapped) * x_stride + channels, inside & (tapped >= 0))
                kept = tl.load(history + (rows + tap) * SIZE, inside & (tapped < 0) & (source >= 0), other=0.0)
                inputs = tl.where(tapped >= 0, fresh, kept)
                total += inputs * tl.load(weights + tap * UNITS * SIZE + channels, within < SIZE)
                window += (inputs,)  # type: ignore[assignment]
            if SILU:
                total = total / (1 + tl.exp(-total))
            tl.store(out + (first + rows) * out_stride + channels, total, inside)

            tl.debug_barrier()  # a target may be the source, which other threads have been reading
            targets = tl.load(stores + first + rows, rows < count, other=-1)
            stored = _unit_in(pages, page_stride, tables, table_stride, place, targets) + within
            for line in tl.static_range(WIDTH - 1):
                tl.store(stored + line * SIZE, window[line + 1], inside & (targets >= 0))


@triton.jit
def _softplus(x: tensor) -> tensor:
    small = tl.exp(-tl.abs(x))
    rounded = 1 + small
    return tl.maximum(x, 0.0) + tl.log(rounded) + (small - (rounded - 1)) / rounded  # with what the 1 has swallowed


@triton.jit(do_not_specialize=["gates", "gates_stride", *UNALIGNED])
def _scan(
    qkv: tensor, qkv_stride: tensor, gates: tensor, gates_stride: tensor, decay_rates: tensor, step_biases: tensor,
    skips: tensor, least_step: tensor, most_step: tensor, runs: tensor, stores: tensor, pages: tensor,
    page_stride: tensor, tables: tensor, table_stride: tensor, places: tensor, out: tensor, out_stride: tensor,
    IS_DELTA: constexpr, HEADS: constexpr, KEY_HEADS: constexpr, KEY_DIM: constexpr, VALUE_DIM: constexpr,
    LINES: constexpr, COLUMNS: constexpr, CHAINED: constexpr,
) -> None:  # fmt: skip
    """The grid is (run, head, part of its value columns)."""
    head = tl.program_id(1)
    decay_rate = tl.load(decay_rates + head)
    step_bias = tl.load(step_biases + head)
    skip = tl.load(skips + head)
    await_earlier_kernels(CHAINED)
    run = runs + 3 * tl.program_id(0)
    count = tl.load(run + 1)
    if count > 0:
        first = tl.load(run).to(tl.int64)
        source = tl.load(run + 2)
        place = places + 2 * head
        lines = tl.arange(0, LINES)[:, None]
        columns = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        cells = lines * VALUE_DIM + columns
        inside = (lines < KEY_DIM) & (columns < VALUE_DIM)
        unit = _unit_in(pages, page_stride, tables, table_stride, place, source)
        state = tl.load(unit + cells, inside & (source >= 0), other=0.0)

        queries = qkv + head // (HEADS // KEY_HEADS) * KEY_DIM + lines
        values = qkv + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + columns
        for at in range(count):
            row = first + at
            query = tl.load(queries + row * qkv_stride, lines < KEY_DIM, other=0.0)
            key = tl.load(queries + row * qkv_stride + KEY_HEADS * KEY_DIM, lines < KEY_DIM, other=0.0)
            value = tl.load(values + row * qkv_stride, columns < VALUE_DIM, other=0.0)
            target = tl.load(stores + row)
            step = _softplus(tl.load(gates + row * gates_stride + head) + step_bias)
            step = tl.where(step < least_step, least_step, tl.where(step > most_step, most_step, step))
            state *= tl.exp(-decay_rate * step)
            if IS_DELTA:
                strength = tl.load(gates + row * gates_stride + HEADS + head)
                written = (value - tl.sum(key * state, 0, keep_dims=True)) / (1 + tl.exp(-strength))
            else:
                written = step * value
            state += key * written
            result = tl.sum(query * state, 0, keep_dims=True) + skip * value
            tl.store(out + row * out_stride + head * VALUE_DIM + columns, result, columns < VALUE_DIM)
            if target >= 0:
                tl.store(_unit_in(pages, page_stride, tables, table_stride, place, target) + cells, state, inside)
