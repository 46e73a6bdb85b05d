"""Rounding activations to int8, for the integer matmul. Each slice of 32 columns of each row is rounded by itself.

A slice becomes a record: its codes in the order of the steps, and then its scale and some sums. A block of rows has
its records slice by slice, as the matmul reads them. It takes the place that its rows would take one after another.
"""

from llvmlite import ir
from numba import types

from .dot_products import LARGEST_ACTIVATION
from .integer_strips import SLICE, STEP_COLUMNS
from .jit import Kernel, inline
from .simd import F32, I8, I16, I32, I64, Builder, Pointer, Ptr, Value, broadcast, call, primitive, shuffle, widen

# Where these are in a record.
SCALE = 32  # a float
SUM = 36  # of the codes, as a float
HALF_SUMS = 40  # the same for each half of the slice
PAIR_SUMS = 48  # for each half, two int16: the sums of its steps' first two codes, and of their last two
RECORD = 56
ROW_BLOCK = 64
SMALLEST_SCALE = 1e-30  # so that a slice of zeros is not divided by zero


def row_bytes(depth: int) -> int:
    return -(-depth // SLICE) * RECORD


@primitive(Pointer, types.none)
def _round_slice(b: Builder, x: Value, record: Value) -> None:
    floats = ir.VectorType(F32, SLICE)
    words = ir.VectorType(I32, SLICE)
    values = widen(b, b.load(b.bitcast(x, ir.VectorType(x.type.pointee, SLICE).as_pointer()), align=1))
    # As integers, NaN and infinity are the largest. They make the scale, and so the row's results, not finite.
    sizes = b.and_(b.bitcast(values, words), words(0x7FFFFFFF))
    largest = b.bitcast(call(b, f"llvm.vector.reduce.smax.v{SLICE}i32", I32, sizes), F32)
    scale = b.fdiv(largest, F32(LARGEST_ACTIVATION))
    scale = b.select(b.fcmp_ordered("<", scale, F32(SMALLEST_SCALE)), F32(SMALLEST_SCALE), scale)
    # Adding this leaves the nearest integer in the low bits of the mantissa.
    rounder = floats(1.5 * 2**23)
    shifted = b.fadd(b.fdiv(values, broadcast(b, scale, F32, SLICE)), rounder)
    codes = b.sub(b.bitcast(shifted, words), b.bitcast(rounder, words))
    narrow = b.trunc(codes, ir.VectorType(I8, SLICE))

    def put(offset: int, value: Value) -> None:
        b.store(value, b.bitcast(b.gep(record, [I64(offset)]), value.type.as_pointer()), align=2)

    def sum_of(columns: list[int]) -> Value:
        return call(b, f"llvm.vector.reduce.add.v{len(columns)}i32", I32, shuffle(b, codes, codes, columns))

    put(0, shuffle(b, narrow, narrow, [column for step in STEP_COLUMNS for column in step]))
    put(SCALE, scale)
    half_sums = []
    for half, steps in enumerate([STEP_COLUMNS[:4], STEP_COLUMNS[4:]]):
        pair_sums = [sum_of([column for step in steps for column in step[first : first + 2]]) for first in (0, 2)]
        half_sums.append(b.add(*pair_sums))
        put(HALF_SUMS + 4 * half, b.sitofp(half_sums[half], F32))
        put(PAIR_SUMS + 4 * half, b.trunc(pair_sums[0], I16))
        put(PAIR_SUMS + 4 * half + 2, b.trunc(pair_sums[1], I16))
    put(SUM, b.sitofp(b.add(*half_sums), F32))


@inline
def _round_row(x: Ptr, depth: int, row: int, rows: int, out: Ptr, out_stride: int, padded: Ptr) -> None:
    """`x` is this row, of so many that begin at `out`."""
    first = row // ROW_BLOCK * ROW_BLOCK
    slice_stride = min(ROW_BLOCK, rows - first) * RECORD
    record = out + (first * out_stride + (row - first) * RECORD)
    whole = depth // SLICE * SLICE
    for at in range(0, whole, SLICE):
        _round_slice(x + at, record)
        record = record + slice_stride
    if whole < depth:
        for at in range(SLICE):
            padded[at] = x[whole + at] if whole + at < depth else 0.0
        _round_slice(padded, record)


@Kernel
def round_rows(
    task: int, scratch: Ptr, x: Ptr, x_stride: int, rows: int, depth: int, out: Ptr, out_stride: int
) -> None:
    """A task is one head's columns of one row. In `out` all of a head's rows lie together."""
    head = task // rows
    row = task % rows
    source = x + (row * x_stride + head * depth)
    _round_row(source, depth, row, rows, out + head * rows * out_stride, out_stride, scratch)


@Kernel
def round_expert_rows(
    task: int, scratch: Ptr, x: Ptr, x_stride: int, batches: Ptr, depth: int, out: Ptr, out_stride: int
) -> None:
    """A task is one expert's run of rows, whose blocks begin with its first."""
    first = batches[3 * task + 1]
    rows = batches[3 * task + 2]
    for row in range(rows):
        _round_row(x + (first + row) * x_stride, depth, row, rows, out + first * out_stride, out_stride, scratch)
