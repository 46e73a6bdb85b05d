"""Products with strips of integer codes.

With rounded activations, each group's products are summed exactly within a slice, so every CPU gets the same sum.
The slices are then scaled and added in their order, in float32:

    term   = (sum of products - zero point * sum of activations) * scale + minimum * sum of activations
    result = result + term * activations' scale

A slice's weights are unpacked once into registers, and all the rows pass by.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ...weights.quantised import Scheme
from .dot_products import BYTES, WORDS, Multiplicands, bias_for, dot, is_split, prepare
from .integer_strips import CACHE_LINE, FLOATS, SLICE, STEP_COLUMNS, STEPS, StripReader, strip_bytes, value_range
from .jit import Kernel, call_address
from .rounded_rows import HALF_SUMS, RECORD, SCALE, SUM
from .simd import F32, I32, I64, Builder, Ptr, Value, broadcast, call, multiply_add, splat, store
from .target import LANES, PANEL, REGISTER_LANES, STRIP
from .tile import multiply, separate_function

DECODED_DEPTH = 4 * SLICE  # that is held as floats at a time
SCRATCH_FLOATS = DECODED_DEPTH * STRIP
STREAMS = 4


def _for_scheme(emit: Callable[..., None]) -> Any:
    """Turns `emit(builder, scheme, strip, depth, ...)` into a function for kernels, which takes five arguments."""

    def typed(_: Any, strip: Any, depth: Any, first: Any, second: Any, out: Any) -> Any:
        def generate(context: Any, b: Builder, _: Any, arguments: list[Value]) -> Value:
            function, inner = separate_function(b.module, [value.type for value in arguments])
            emit(inner, strip.scheme, *function.args)
            inner.ret_void()
            b.call(function, arguments)
            return context.get_dummy_value()

        return types.none(strip, depth, first, second, out), generate

    return intrinsic(typed)


class _Group(NamedTuple):
    """What a slice has of one group, for one vector of outputs."""

    weights: Multiplicands
    scale: Value
    zero_point: Value | None
    minimum: Value | None


@_for_scheme
def _add_products(b: Builder, scheme: Scheme, strip: Value, depth: Value, x: Value, rows: Value, sums: Value) -> None:
    reader = StripReader(b, scheme, strip, depth)
    lowest, highest = value_range(scheme.codes)
    bias = bias_for(lowest)
    steps = STEPS // reader.groups

    def unpack(index: Value, output: Value) -> list[_Group]:
        weights = prepare(b, reader.values(index, output, bias), highest + bias)
        return [
            _Group(
                weights.steps(slice(group * steps, (group + 1) * steps)),
                reader.scale(index, group, output),
                reader.zero_point(index, group, output, bias),
                reader.minimum(index, group, output),
            )
            for group in range(reader.groups)
        ]

    # AVX-512's 32 registers hold two vectors of weights, unless those come as two digits.
    vectors = 2 if REGISTER_LANES == 16 and not is_split(highest + bias) else 1
    with cgutils.for_range(b, reader.slices) as slices:
        _prefetch_next_strip(b, reader, strip, slices.index)
        records = b.gep(x, [b.mul(b.mul(slices.index, rows), I64(RECORD))])
        with cgutils.for_range_slice(b, I64(0), I64(STRIP), I64(vectors * REGISTER_LANES)) as (first, _):
            outputs = [b.add(first, I64(vector * REGISTER_LANES)) for vector in range(vectors)]
            unpacked = [unpack(slices.index, output) for output in outputs]
            with cgutils.for_range(b, rows) as row:
                record = b.gep(records, [b.mul(row.index, I64(RECORD))])
                for output, groups in zip(outputs, unpacked, strict=True):
                    place = b.bitcast(b.gep(sums, [b.add(b.mul(row.index, I64(STRIP)), output)]), FLOATS.as_pointer())
                    b.store(_add_slice(b, groups, record, b.load(place, align=4)), place, align=4)


def _add_slice(b: Builder, groups: list[_Group], record: Value, result: Value) -> Value:
    def in_all_lanes(offset: int, element: Any) -> Value:
        return broadcast(b, b.load(b.bitcast(b.gep(record, [I64(offset)]), element.as_pointer()), align=4), element)

    def add(left: Value, right: Value, term: Value | None) -> Value:
        return b.fmul(left, right) if term is None else multiply_add(b, left, right, term)

    steps = STEPS // len(groups)
    term = None
    for number, group in enumerate(groups):
        fours = [b.bitcast(in_all_lanes(4 * (number * steps + step), I32), BYTES) for step in range(steps)]
        exact = b.sitofp(dot(b, group.weights, fours), FLOATS)
        activations = in_all_lanes(SUM if len(groups) == 1 else HALF_SUMS + 4 * number, F32)
        if group.zero_point is not None:  # still exact: all these integers are below 2**24
            exact = multiply_add(b, activations, b.fneg(group.zero_point), exact)
        if group.minimum is not None:
            term = add(activations, group.minimum, term)
        term = add(exact, group.scale, term)
    return multiply_add(b, term, in_all_lanes(SCALE, F32), result)


def _prefetch_next_strip(b: Builder, reader: StripReader, strip: Value, index: Value) -> None:
    """One slice's share of it. Memory serves several streams faster than one."""
    long_row = 256 * SLICE
    share = strip_bytes(reader.scheme, long_row) * SLICE // long_row // STREAMS
    apart = b.udiv(reader.nbytes, I64(STREAMS))
    ahead = b.gep(strip, [b.add(reader.nbytes, b.mul(index, I64(share)))])
    for stream in range(STREAMS):
        for offset in range(0, share, CACHE_LINE):
            place = b.gep(ahead, [b.add(b.mul(apart, I64(stream)), I64(offset))])
            call(b, "llvm.prefetch.p0", ir.VoidType(), place, I32(0), I32(2), I32(1))


def multiply_rounded(sums: Ptr, x: Ptr, _x_stride: int, rows: int, strip: Ptr, depth: int, _decoder: int) -> None:
    for at in range(0, rows * STRIP, LANES):
        store(sums + at, splat(0.0))
    _add_products(strip, depth, x, rows, sums)


@_for_scheme
def _decode(b: Builder, scheme: Scheme, strip: Value, depth: Value, first: Value, count: Value, out: Value) -> None:
    reader = StripReader(b, scheme, strip, depth)
    steps = STEPS // reader.groups
    with (
        cgutils.for_range(b, count) as slices,
        cgutils.for_range_slice(b, I64(0), I64(STRIP), I64(REGISTER_LANES)) as (output, _),
    ):
        index = b.add(first, slices.index)
        start = b.gep(out, [b.add(b.mul(slices.index, I64(SLICE * STRIP)), output)])
        values = reader.values(index, output)
        for group in range(reader.groups):
            scale = reader.scale(index, group, output)
            zero_point = reader.zero_point(index, group, output)
            minimum = reader.minimum(index, group, output)
            for step in range(group * steps, (group + 1) * steps):
                for byte, column in enumerate(STEP_COLUMNS[step]):
                    on_top = b.shl(b.bitcast(values[step], WORDS), WORDS(24 - 8 * byte))
                    weights = b.sitofp(b.ashr(on_top, WORDS(24)), FLOATS)
                    weights = b.fmul(weights if zero_point is None else b.fsub(weights, zero_point), scale)
                    weights = weights if minimum is None else b.fadd(weights, minimum)
                    b.store(weights, b.bitcast(b.gep(start, [I64(column * STRIP)]), FLOATS.as_pointer()), align=4)


def decode(strip: Ptr, depth: int, start: int, columns: int, out: Ptr) -> None:
    """out[columns, STRIP] = the weights from column `start` on, exactly as `unpack` gives them, in whole slices."""
    _decode(strip, depth, start // SLICE, (columns + SLICE - 1) // SLICE, out)


def multiply_unrounded(sums: Ptr, x: Ptr, x_stride: int, rows: int, strip: Ptr, depth: int, decoder: int) -> None:
    """It gives the bits that the unpacked matrix would. `decoder` is the address of `decode` for the strip's scheme."""
    decoded = sums + rows * STRIP
    for start in range(0, depth, DECODED_DEPTH):
        columns = min(DECODED_DEPTH, depth - start)
        call_address(decoder, strip, depth, start, columns, decoded)
        multiply(sums, STRIP, x + start, x_stride, decoded, STRIP, PANEL, rows, 2, columns, start > 0, decoded)


@Kernel
def embed(
    row: int, decoded: Ptr, tokens: Ptr, tokens_stride: int, slots: Ptr, positions: Ptr, table: Ptr,
    strip_stride: int, decoder: int, out: Ptr, width: int, scale: float,
) -> None:  # fmt: skip
    token = tokens[slots[row] * tokens_stride + positions[row]]
    for start in range(0, width, DECODED_DEPTH):
        columns = min(DECODED_DEPTH, width - start)
        call_address(decoder, table + token // STRIP * strip_stride, width, start, columns, decoded)
        for column in range(columns):
            out[row * width + start + column] = decoded[column * STRIP + token % STRIP] * scale
