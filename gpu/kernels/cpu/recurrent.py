"""The convolution and the scan of recurrent layers. A task takes one unit of state through one run of rows.

It works on a copy of the unit in its scratch memory, in float32 as the pool has it. So a row's result is the same
whether the row before it came in this run or in an earlier step. Lanes are channels or value columns, and never mix.
"""

from torch import Tensor

from ..recurrences import Convolution, Scan
from ..states import StateRuns, StateUnits
from .functions import exp, sigmoid, softplus
from .jit import Argument, Kernel, KernelCall, inline
from .simd import Ptr, Vec, fma, load, splat, store, where
from .target import LANES

BAND = 2 * LANES  # a head's columns go through the rows so many at a time, and stay in the L1 cache meanwhile
Pool = tuple[Ptr, int, Ptr, int]  # the pages, the states' tables, and the stride of each


def convolve(x: Tensor, convolution: Convolution, runs: StateRuns, units: StateUnits, out: Tensor) -> KernelCall:
    count = len(units)
    size = x.shape[1] // count
    return _convolve(
        x, x.stride(0), convolution.weights, convolution.bias, convolution.width, convolution.silu, count, size,
        *_addressing(runs, units), out, out.stride(0),
        tasks=len(runs.runs) * count, scratch=convolution.width * size,
    )  # fmt: skip


def scan(qkv: Tensor, gates: Tensor, recurrence: Scan, runs: StateRuns, units: StateUnits, out: Tensor) -> KernelCall:
    bands = -(-recurrence.value_dim // BAND)
    return _scan(
        qkv, qkv.stride(0), gates, gates.stride(0), recurrence.decay_rates, recurrence.step_biases, recurrence.skips,
        recurrence.reads_before_writing, recurrence.heads, recurrence.key_heads, recurrence.key_dim,
        recurrence.value_dim, *_addressing(runs, units), out, out.stride(0), *recurrence.step_limits,
        tasks=len(runs.runs) * recurrence.heads, scratch=2 * LANES + bands * recurrence.key_dim * BAND,
    )  # fmt: skip


def _addressing(runs: StateRuns, units: StateUnits) -> tuple[Argument, ...]:
    pool = units.pages, units.pages.stride(0), units.tables, units.tables.stride(0)
    return runs.runs, runs.stores, *pool, units.places


@inline
def _unit_in(pool: Pool, state: int, place: Ptr) -> Ptr:
    pages, page_stride, tables, table_stride = pool
    return pages + (tables[state * table_stride + place[0]] * page_stride + place[1])


@inline
def _copy(source: Ptr, target: Ptr, count: int) -> None:
    for at in range(0, count, LANES):
        store(target + at, load(source + at, count - at), count - at)


@Kernel
def _convolve(
    task: int, history: Ptr, x: Ptr, x_stride: int, weights: Ptr, bias: Ptr, width: int, silu: int, units: int,
    size: int, runs: Ptr, stores: Ptr, pages: Ptr, page_stride: int, tables: Ptr, table_stride: int, places: Ptr,
    out: Ptr, out_stride: int,
) -> None:  # fmt: skip
    run = runs + task // units * 3
    first = run[0]
    count = run[1]
    if count == 0:
        return
    pool = pages, page_stride, tables, table_stride
    place = places + task % units * 2
    channel = task % units * size
    kept = width - 1
    if run[2] >= 0:
        _copy(_unit_in(pool, run[2], place), history, kept * size)
    else:
        for at in range(kept * size):
            history[at] = 0.0

    inputs = x + (first * x_stride + channel)
    for row in range(count):
        target = out + ((first + row) * out_stride + channel)
        for at in range(0, size, LANES):
            total = load(bias + (channel + at), size - at)
            for tap in range(width):
                tapped = _input_of(row - kept + tap, inputs, x_stride, history + kept * size, size)
                weight = weights + (tap * units * size + channel)
                total = fma(load(tapped + at, size - at), load(weight + at, size - at), total)
            store(target + at, total * sigmoid(total) if silu else total, size - at)
        if stores[first + row] >= 0:
            stored = _unit_in(pool, stores[first + row], place)
            for line in range(kept):
                tapped = _input_of(row + 1 - kept + line, inputs, x_stride, history + kept * size, size)
                _copy(tapped, stored + line * size, size)


@inline
def _input_of(row: int, inputs: Ptr, stride: int, history_end: Ptr, size: int) -> Ptr:
    """Rows count from the run's first, so those of the history are negative."""
    return inputs + row * stride if row >= 0 else history_end + row * size


@Kernel
def _scan(
    task: int, scratch: Ptr, qkv: Ptr, qkv_stride: int, gates: Ptr, gates_stride: int, decay_rates: Ptr,
    step_biases: Ptr, skips: Ptr, is_delta: int, heads: int, key_heads: int, key_dim: int, value_dim: int,
    runs: Ptr, stores: Ptr, pages: Ptr, page_stride: int, tables: Ptr, table_stride: int, places: Ptr,
    out: Ptr, out_stride: int, least_step: float, most_step: float,
) -> None:  # fmt: skip
    run = runs + task // heads * 3
    first = run[0]
    end = first + run[1]
    if first == end:
        return
    head = task % heads
    pool = pages, page_stride, tables, table_stride
    place = places + 2 * head
    decays = scratch
    strengths = scratch + LANES
    bands = scratch + 2 * LANES  # [bands, key_dim, BAND]
    if run[2] >= 0:
        _read_state(_unit_in(pool, run[2], place), bands, key_dim, value_dim)
    else:
        for at in range(0, (value_dim + BAND - 1) // BAND * key_dim * BAND, LANES):
            store(bands + at, splat(0.0))

    queries = qkv + head // (heads // key_heads) * key_dim
    keys = queries + key_heads * key_dim
    values = qkv + (2 * key_heads * key_dim + head * value_dim)
    for start in range(first, end, LANES):
        # For the gates, and only here, a lane is a row.
        rows = min(LANES, end - start)
        head_gates = gates + (start * gates_stride + head)
        steps = softplus(_column(head_gates, gates_stride, rows, decays) + step_biases[head])
        steps = where(steps < least_step, least_step, where(steps > most_step, most_step, steps))
        store(decays, exp(steps * -decay_rates[head]))
        store(strengths, sigmoid(_column(head_gates + heads, gates_stride, rows, strengths)) if is_delta else steps)

        for column in range(0, value_dim, BAND):
            band = bands + column * key_dim
            columns = value_dim - column
            for row in range(start, start + rows):
                decay = decays[row - start]
                key = keys + row * qkv_stride
                low, high = _load_pair(values + (row * qkv_stride + column), columns)
                written = low, high
                if is_delta:
                    known_low, known_high = _recall(band, key, key_dim)
                    written = fma(known_low, -decay, low), fma(known_high, -decay, high)
                written = written[0] * strengths[row - start], written[1] * strengths[row - start]
                read_low, read_high = _update(band, decay, key, written, queries + row * qkv_stride, key_dim)
                results = fma(low, skips[head], read_low), fma(high, skips[head], read_high)
                _store_pair(out + (row * out_stride + head * value_dim + column), results, columns)
                if stores[row] >= 0:
                    _write_band(band, _unit_in(pool, stores[row], place) + column, key_dim, value_dim, columns)


@inline
def _column(top: Ptr, stride: int, rows: int, scratch: Ptr) -> Vec:
    store(scratch, splat(0.0))
    for row in range(rows):
        scratch[row] = top[row * stride]
    return load(scratch)


@inline
def _recall(band: Ptr, key: Ptr, key_dim: int) -> tuple[Vec, Vec]:
    """key @ band. Even and odd lines have sums of their own, so that more multiply-adds are under way at once."""
    even_low = even_high = odd_low = odd_high = splat(0.0)
    for line in range(0, key_dim - 1, 2):
        even = band + line * BAND
        even_low = fma(load(even), key[line], even_low)
        even_high = fma(load(even + LANES), key[line], even_high)
        odd_low = fma(load(even + BAND), key[line + 1], odd_low)
        odd_high = fma(load(even + (BAND + LANES)), key[line + 1], odd_high)
    if key_dim % 2:
        last = band + (key_dim - 1) * BAND
        even_low = fma(load(last), key[key_dim - 1], even_low)
        even_high = fma(load(last + LANES), key[key_dim - 1], even_high)
    return even_low + odd_low, even_high + odd_high


@inline
def _update(band: Ptr, decay: float, key: Ptr, written: tuple[Vec, Vec], query: Ptr, key_dim: int) -> tuple[Vec, Vec]:
    """band = decay * band + outer(key, written). Returns query @ band."""
    read_low = read_high = splat(0.0)
    for line in range(key_dim):
        at = band + line * BAND
        low = fma(written[0], key[line], load(at) * decay)
        high = fma(written[1], key[line], load(at + LANES) * decay)
        store(at, low)
        store(at + LANES, high)
        read_low = fma(low, query[line], read_low)
        read_high = fma(high, query[line], read_high)
    return read_low, read_high


@inline
def _read_state(unit: Ptr, bands: Ptr, key_dim: int, value_dim: int) -> None:
    for line in range(key_dim):
        for column in range(0, value_dim, BAND):
            pair = _load_pair(unit + (line * value_dim + column), value_dim - column)
            _store_pair(bands + (column * key_dim + line * BAND), pair, BAND)


@inline
def _write_band(band: Ptr, target: Ptr, key_dim: int, value_dim: int, columns: int) -> None:
    for line in range(key_dim):
        _store_pair(target + line * value_dim, _load_pair(band + line * BAND, BAND), columns)


@inline
def _load_pair(source: Ptr, count: int) -> tuple[Vec, Vec]:
    return load(source, count), load(source + LANES, max(count - LANES, 0))


@inline
def _store_pair(target: Ptr, pair: tuple[Vec, Vec], count: int) -> None:
    store(target, pair[0], count)
    store(target + LANES, pair[1], max(count - LANES, 0))
