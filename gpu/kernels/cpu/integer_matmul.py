"""Products with strips of integer codes.

With rounded activations, each group's products are summed exactly within a slice, so every CPU gets the same sum.
The slices are then scaled and added in their order, in float32:

    term   = (sum of products - zero point * sum of activations) * scale + minimum * sum of activations
    result = result + term * activations' scale

A slice's weights are unpacked once, and all the rows pass by.
"""

from collections.abc import Callable
from itertools import count, product
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ...weights.quantised import Scheme
from .dot_products import BYTES, SHORTS, WORDS, Dots
from .integer_strips import CACHE_LINE, FLOATS, SLICE, STEP_COLUMNS, STEPS, StripReader, strip_bytes, value_range
from .jit import Kernel, call_address
from .rounded_rows import HALF_SUMS, PAIR_SUMS, RECORD, SCALE, SUM
from .simd import F32, I32, I64, Builder, Ptr, Value, broadcast, call, multiply_add, splat, store, vector_at
from .target import LANES, PANEL, REGISTER_LANES, STRIP
from .tile import multiply, separate_function

DECODED_DEPTH = 4 * SLICE  # that is held as floats at a time
SCRATCH_FLOATS = DECODED_DEPTH * STRIP
STREAMS = 4
OUTPUTS = [I64(first) for first in range(0, STRIP, REGISTER_LANES)]  # where each vector of a strip begins
SUM_REGISTERS = REGISTER_LANES  # half of all; NEON takes two registers for each of these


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


class _Scaling(NamedTuple):
    scale: Value
    zero_point: Value | None
    minimum: Value | None


class _Slice:
    """Writes the code that unpacks one slice of a strip. Its methods give a value for each vector of outputs."""

    def __init__(self, reader: StripReader, dots: Dots, index: Value) -> None:
        self.reader = reader
        self.dots = dots
        self.index = index

    def weights(self, step: int, digit: int) -> list[Value]:
        values = [self.reader.values(self.index, step, output, self.dots.bias) for output in OUTPUTS]
        return [self.dots.digit(each, digit) for each in values]

    def scaling(self, group: int, vector: int) -> _Scaling:
        place = self.index, group, OUTPUTS[vector]
        return _Scaling(
            self.reader.scale(*place), self.reader.zero_point(*place, self.dots.excess), self.reader.minimum(*place)
        )


class _UnpackedSlice(_Slice):
    """It is unpacked once, to `scratch`, from where any number of rows can read it."""

    def __init__(self, packed: _Slice, scratch: Value) -> None:
        super().__init__(packed.reader, packed.dots, packed.index)
        b = self.reader.b
        lines = (b.gep(scratch, [I64(line * REGISTER_LANES)]) for line in count())

        def keep(value: Value | None) -> Callable[[], Value]:
            if value is None or isinstance(value, ir.Constant):
                return lambda: value
            place = b.bitcast(next(lines), value.type.as_pointer())
            b.store(value, place, align=4)
            return lambda: b.load(place, align=4)

        digits = product(range(STEPS), range(self.dots.digits))
        self._weights = {key: list(map(keep, packed.weights(*key))) for key in digits}
        groups = product(range(self.reader.groups), range(len(OUTPUTS)))
        self._scalings = {key: list(map(keep, packed.scaling(*key))) for key in groups}

    def weights(self, step: int, digit: int) -> list[Value]:
        return [reload() for reload in self._weights[step, digit]]

    def scaling(self, group: int, vector: int) -> _Scaling:
        return _Scaling(*(reload() for reload in self._scalings[group, vector]))


@_for_scheme
def _add_products(b: Builder, scheme: Scheme, strip: Value, depth: Value, x: Value, rows: Value, sums: Value) -> None:
    reader = StripReader(b, scheme, strip, depth)
    dots = Dots(b, *value_range(scheme.codes), scheme.implied_zero_point, STEPS // reader.groups)
    registers_to_a_row = len(OUTPUTS) * (dots.registers_to_a_sum + reader.groups - 1)
    tile_rows = max(SUM_REGISTERS // registers_to_a_row, 1)
    scratch = b.gep(sums, [b.mul(rows, I64(STRIP))])
    in_whole_tiles = b.mul(b.udiv(rows, I64(tile_rows)), I64(tile_rows))

    with cgutils.for_range(b, reader.slices) as slices:
        _prefetch_next_strip(b, reader, strip, slices.index)
        packed = _Slice(reader, dots, slices.index)
        records = b.gep(x, [b.mul(b.mul(slices.index, rows), I64(RECORD))])

        def add_rows(weights: _Slice, start: Value, stop: Value, height: int) -> None:
            with cgutils.for_range_slice(b, start, stop, I64(height)) as (row, _):
                first_record = b.gep(records, [b.mul(row, I64(RECORD))])
                _add_tile(b, weights, height, first_record, b.gep(sums, [b.mul(row, I64(STRIP))]))

        with b.if_else(b.icmp_signed("==", rows, I64(1))) as (one_row, several_rows):
            with one_row:
                _add_tile(b, packed, 1, records, sums)
            with several_rows:
                unpacked = _UnpackedSlice(packed, scratch)
                add_rows(unpacked, I64(0), in_whole_tiles, tile_rows)
                if tile_rows > 1:
                    add_rows(unpacked, in_whole_tiles, rows, 1)


def _add_tile(b: Builder, weights: _Slice, rows: int, records: Value, sums: Value) -> None:
    """sums[rows, STRIP] += the slice's products with so many rows."""
    groups = weights.reader.groups

    def from_each_row(offset: int, element: Any) -> list[Value]:
        places = [b.gep(records, [I64(row * RECORD + offset)]) for row in range(rows)]
        return [broadcast(b, b.load(b.bitcast(place, element.as_pointer()), align=4), element) for place in places]

    def exact_sums(group: int) -> list[Value]:
        first = group * weights.dots.steps
        halves = [[b.bitcast(each, SHORTS) for each in from_each_row(PAIR_SUMS + 4 * half, I32)] for half in (0, 1)]
        return weights.dots.sums(
            lambda step, digit: weights.weights(first + step, digit),
            lambda step: [b.bitcast(four, BYTES) for four in from_each_row(4 * (first + step), I32)],
            halves[group] if groups == 2 else list(map(b.add, *halves)),
        )

    def add(left: Value, right: Value, term: Value | None) -> Value:
        return b.fmul(left, right) if term is None else multiply_add(b, left, right, term)

    terms: dict[tuple[int, int], Value] = {}
    for group in range(groups):
        integers = iter(exact_sums(group))
        activations = from_each_row(SUM if groups == 1 else HALF_SUMS + 4 * group, F32)
        row_scales = from_each_row(SCALE, F32)
        for vector, output in enumerate(OUTPUTS):
            scale, zero_point, minimum = weights.scaling(group, vector)
            for row in range(rows):
                exact = b.sitofp(next(integers), FLOATS)
                if zero_point is not None:  # still exact: all these integers are below 2**24
                    exact = multiply_add(b, activations[row], b.fneg(zero_point), exact)
                term = terms.get((row, vector))
                if minimum is not None:
                    term = add(activations[row], minimum, term)
                terms[row, vector] = add(exact, scale, term)
                if group == groups - 1:
                    place = vector_at(b, b.gep(sums, [b.add(I64(row * STRIP), output)]))
                    result = multiply_add(b, terms[row, vector], row_scales[row], b.load(place, align=4))
                    b.store(result, place, align=4)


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
def _decode(b: Builder, scheme: Scheme, strip: Value, depth: Value, first: Value, number: Value, out: Value) -> None:
    reader = StripReader(b, scheme, strip, depth)
    steps = STEPS // reader.groups
    with (
        cgutils.for_range(b, number) as slices,
        cgutils.for_range_slice(b, I64(0), I64(STRIP), I64(REGISTER_LANES)) as (output, _),
    ):
        index = b.add(first, slices.index)
        start = b.gep(out, [b.add(b.mul(slices.index, I64(SLICE * STRIP)), output)])
        for group in range(reader.groups):
            scale = reader.scale(index, group, output)
            zero_point = reader.zero_point(index, group, output, scheme.implied_zero_point)
            minimum = reader.minimum(index, group, output)
            for step in range(group * steps, (group + 1) * steps):
                values = b.bitcast(reader.values(index, step, output), WORDS)
                for byte, column in enumerate(STEP_COLUMNS[step]):
                    on_top = b.shl(values, WORDS(24 - 8 * byte))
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
