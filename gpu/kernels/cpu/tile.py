"""The register tile, which all products go through: the matmuls, and both halves of attention.

Each output is one chain of float32 multiply-adds, in the order of the depth. The tile's shape only decides which
chains run side by side, so a row's bits cannot depend on the rows beside it. With fp8 weights each group
of the depth is such a chain, and the groups' sums are scaled and added in their order.
"""

from collections.abc import Callable
from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from . import fp8_panels
from .jit import helper
from .simd import (
    F32,
    FP8_CODE,
    I8,
    I16,
    I32,
    I64,
    Builder,
    Pointer,
    Ptr,
    Value,
    broadcast,
    call,
    lanes_of,
    multiply_add,
    primitive,
    shuffle,
    vector_at,
    widen,
)
from .target import PANEL, REGISTER_LANES, TILE_ROWS

WIDE_TILE_ROWS = (TILE_ROWS - 1) // 2  # a tile this short has registers to spare, and takes two panels at once
CACHE_LINE = 64
STREAMS = 4


class _BFloat(ir.Type):  # type: ignore[misc]
    """LLVM's bfloat, which llvmlite has no name for."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat)

    def __hash__(self) -> int:
        return hash(_BFloat)


def dot_pairs(b: Builder, left: Value, right: Value, addend: Value) -> Value:
    """Two multiply-adds in one instruction: each word of the operands is a pair of bfloat16."""
    pairs = ir.VectorType(_BFloat(), 2 * REGISTER_LANES)
    return call(
        b, "llvm.x86.avx512bf16.dpbf16ps.512", addend.type, addend, b.bitcast(left, pairs), b.bitcast(right, pairs)
    )


def _element_bytes(pointer: Value) -> int:
    return 1 if pointer.type.pointee in (I8, FP8_CODE) else 4 if pointer.type.pointee in (F32, I32) else 2


def _load_panel(b: Builder, line: Value) -> list[Value]:
    """One step of a panel's depth, as two vectors.

    Plain bfloat16 comes as the even and the odd columns, since that takes one instruction each.
    """
    if line.type.pointee == FP8_CODE:
        return fp8_panels.decode(b, line)
    if line.type.pointee != I16:
        return [widen(b, b.load(vector_at(b, b.gep(line, [I64(at)])), align=1)) for at in (0, REGISTER_LANES)]
    return even_and_odd(b, b.load(b.bitcast(line, lanes_of(I32).as_pointer()), align=1))


def even_and_odd(b: Builder, words: Value) -> list[Value]:
    return [
        b.bitcast(half, lanes_of(F32)) for half in (b.shl(words, words.type(16)), b.and_(words, words.type(-65536)))
    ]


def _reorder(b: Builder, halves: list[Value], order: list[int]) -> list[Value]:
    return [shuffle(b, halves[0], halves[1], order[at : at + REGISTER_LANES]) for at in (0, REGISTER_LANES)]


_EVEN_THEN_ODD = [*range(0, PANEL, 2), *range(1, PANEL, 2)]
_IN_COLUMN_ORDER = [_EVEN_THEN_ODD.index(column) for column in range(PANEL)]


class Tile:
    """Writes the code for one shape of tile."""

    def __init__(self, b: Builder, rows: int, panels: int, *arguments: Value) -> None:
        self.b = b
        self.panels = panels
        self.out, self.out_stride, left, left_stride, self.right, self.right_stride, self.panel_stride = arguments[:7]
        self.depth, self.resume, self.fetch, self.fetch_step, *self.more = arguments[7:]
        self.kind = self.right.type.pointee
        cells = [(row, panel) for row in range(rows) for panel in range(panels)]
        self.sums = {cell: [cgutils.alloca_once_value(b, lanes_of(F32)(None)) for _ in range(2)] for cell in cells}
        self.lefts = [b.gep(left, [b.mul(left_stride, I64(row))]) for row in range(rows)]
        if self.kind == I32:
            self.lefts = [b.bitcast(start, I32.as_pointer()) for start in self.lefts]

    def plain(self) -> None:
        b = self.b
        split = self.kind == I16
        with b.if_then(self.resume):
            for cell, sums in self.sums.items():
                halves = [b.load(place, align=4) for place in self._places(*cell)]
                for half, total in zip(_reorder(b, halves, _EVEN_THEN_ODD) if split else halves, sums, strict=True):
                    b.store(half, total)
        self._chain(I64(0), I64(0), self.depth)
        for cell, sums in self.sums.items():
            halves = [b.load(total) for total in sums]
            halves = _reorder(b, halves, _IN_COLUMN_ORDER) if split else halves
            for half, place in zip(halves, self._places(*cell), strict=True):
                b.store(half, place, align=4)

    def scaled(self) -> None:
        """The registers hold one group's sums, and `out` those of the groups before."""
        b = self.b
        zeros = lanes_of(F32)(None)
        sizes = self.b.bitcast(self.right, I32.as_pointer())
        group, lines = (b.sext(b.load(b.gep(sizes, [I64(at)])), I64) for at in (0, 1))
        for cell in self.sums:
            for place in self._places(*cell):
                b.store(zeros, place, align=4)
        with cgutils.for_range_slice(b, I64(0), lines, group) as (done, number):
            head = b.add(b.add(done, b.mul(number, I64(fp8_panels.SCALE_LINES))), I64(fp8_panels.GROUPS))
            rest = b.sub(lines, done)
            count = b.select(b.icmp_signed("<", rest, group), rest, group)
            self._chain(b.add(head, I64(fp8_panels.SCALE_LINES)), done, count)
            for panel in range(self.panels):
                scales = _load_panel(b, b.bitcast(self._line(head, panel), F32.as_pointer()))
                factors = _load_panel(b, b.bitcast(self._line(I64(fp8_panels.FACTORS), panel), F32.as_pointer()))
                for half, scale in enumerate(map(b.fmul, scales, factors)):
                    for row in range(len(self.lefts)):
                        total = self.sums[row, panel][half]
                        place = self._places(row, panel)[half]
                        b.store(multiply_add(b, b.load(total), scale, b.load(place, align=4)), place, align=4)
                        b.store(zeros, total)

    def _chain(self, first: Value, done: Value, count: Value) -> None:
        """Through `count` lines of the panels from `first` on. So many lines' worth of the left are `done`."""
        b = self.b
        with cgutils.for_range(b, count) as loop:
            line = b.add(first, loop.index)
            self._prefetch(line, self.depth, self.panels * PANEL * _element_bytes(self.right))
            columns = {panel: _load_panel(b, self._line(line, panel)) for panel in range(self.panels)}
            self._multiply_step(columns, b.add(done, loop.index))

    def _prefetch(self, iteration: Value, iterations: Value, size: int) -> None:
        """One iteration's share of the next panels. Memory serves a wide tile faster as several streams."""
        b = self.b
        streams = STREAMS if self.panels == 2 else 1
        apart = b.udiv(b.mul(iterations, self.fetch_step), I64(streams))
        step = b.udiv(b.add(self.fetch_step, I64(streams - 1)), I64(streams))
        ahead = b.gep(b.bitcast(self.fetch, cgutils.voidptr_t), [b.mul(iteration, step)])
        for stream, offset in product(range(streams), range(0, size // streams, CACHE_LINE)):
            place = b.gep(ahead, [b.add(b.mul(apart, I64(stream)), I64(offset))])
            call(b, "llvm.prefetch.p0", ir.VoidType(), place, I32(0), I32(2), I32(1))

    def _multiply_step(self, columns: dict[int, list[Value]], at: Value) -> None:
        """One step of the depth, for every row and these panels."""
        b = self.b
        accumulate = dot_pairs if self.kind == I32 else multiply_add
        for row, left in enumerate(self.lefts):
            scalar = widen(b, b.load(b.gep(left, [at]), align=2))
            factor = broadcast(b, scalar, scalar.type)
            for panel, halves in columns.items():
                for half, total in zip(halves, self.sums[row, panel], strict=True):
                    b.store(accumulate(b, half, factor, b.load(total)), total)

    def _line(self, line: Value, panel: int) -> Value:
        b = self.b
        stride = I64(PANEL) if self.kind == FP8_CODE else self.right_stride
        return b.gep(b.gep(self.right, [b.mul(line, stride)]), [b.mul(self.panel_stride, I64(panel))])

    def _places(self, row: int, panel: int) -> list[Value]:
        start = self.b.gep(self.out, [self.b.mul(self.out_stride, I64(row))])
        return [vector_at(self.b, self.b.gep(start, [I64(panel * PANEL + at)])) for at in (0, REGISTER_LANES)]


def separate_function(module: Any, argument_types: list[Any]) -> tuple[Value, Builder]:
    """For a loop that needs every register. Inlined or unrolled, LLVM spills some, and it runs at half the speed."""
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), argument_types), module.get_unique_name("tile"))
    function.linkage = "internal"
    function.attributes.add("noinline")
    function.attributes.add("optsize")
    function.attributes.alignstack = CACHE_LINE
    return function, ir.IRBuilder(function.append_basic_block())


def _tile_function(kind: type[Tile], module: Any, rows: int, panels: int, argument_types: list[Any]) -> Value:
    function, b = separate_function(module, argument_types)
    tile = kind(b, rows, panels, *function.args)
    tile.scaled() if tile.kind == FP8_CODE else tile.plain()
    b.ret_void()
    return function


def by_shape(kind: type[Tile], most_rows: int, most_wide_rows: int) -> Callable[..., None]:
    """A function for kernels, which jumps to the code for a tile of so many rows and panels."""

    def jump(b: Builder, rows: Value, panels: Value, *arguments: Value) -> None:
        done = b.append_basic_block("done")
        shapes = b.switch(b.add(b.mul(panels, I64(TILE_ROWS)), rows), done)
        for wide, tallest in ((1, most_rows), (2, most_wide_rows)):
            for tall in range(1, tallest + 1):
                block = b.append_basic_block(f"tile{tall}x{wide}")
                shapes.add_case(I64(wide * TILE_ROWS + tall), block)
                b.position_at_end(block)
                b.call(_tile_function(kind, b.module, tall, wide, [value.type for value in arguments]), arguments)
                b.branch(done)
        b.position_at_end(done)

    return primitive(types.Integer, types.none)(jump)


_tile = by_shape(Tile, TILE_ROWS, WIDE_TILE_ROWS)


@primitive(Pointer, types.int64)
def _bytes_of(_: Builder, pointer: Value) -> Value:
    return I64(_element_bytes(pointer))


@helper
def multiply(
    out: Ptr, out_stride: int, left: Ptr, left_stride: int, right: Ptr, right_stride: int, panel_stride: int,
    rows: int, panels: int, depth: int, resume: bool, next_panels: Ptr,
) -> None:  # fmt: skip
    """out[rows, panels * PANEL] = left[rows, depth] @ right[depth, panels * PANEL], or with `resume`, += it.

    Resuming continues each chain, so a product may be cut anywhere along its depth. If `right` points to int32,
    each word holds two steps of the depth, which is then counted in words. Meanwhile as many bytes as `right` has
    are fetched from `next_panels`, at an even pace, so that the next product does not wait for memory.

    Panels of fp8 weights are counted in lines, and can be neither cut nor resumed.
    """
    wide = 2 if rows <= WIDE_TILE_ROWS and panels % 2 == 0 else 1
    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    # The rows are divided evenly, since a tile of few rows is bound by the latency of its multiply-adds.
    short, taller = rows // tiles, rows % tiles
    prefetch_step = (wide * PANEL + tiles - 1) // tiles
    for panel in range(0, panels, wide):
        row = 0
        fetch = next_panels + panel * PANEL * depth
        for number in range(tiles):
            tall = short + (number < taller)
            _tile(
                tall, wide, out + (row * out_stride + panel * PANEL), out_stride,
                left + row * left_stride, left_stride, right + panel * panel_stride, right_stride, panel_stride,
                depth, resume, fetch, prefetch_step * _bytes_of(right),
            )  # fmt: skip
            row = row + tall
            fetch = fetch + prefetch_step * depth
