"""The register tile, which all products go through: the matmuls, and both halves of attention.

Each output is one chain of float32 multiply-adds, in the order of the depth. The tile's shape only decides which
chains run side by side, so a row's bits cannot depend on the rows beside it.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from .jit import helper
from .simd import (
    F32,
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
from .target import LANES, TILE_ROWS

PANEL = 2 * LANES  # the columns of a tile
WIDE_TILE_ROWS = (TILE_ROWS - 1) // 2  # a tile this short has registers to spare, and takes two panels at once
CACHE_LINE = 64


class _BFloat(ir.Type):  # type: ignore[misc]
    """LLVM's bfloat, which llvmlite has no name for."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat)

    def __hash__(self) -> int:
        return hash(_BFloat)


def dot_pairs(b: Builder, left: Value, right: Value, addend: Value) -> Value:
    """Two links of the chain in one instruction: each word of the operands is a pair of bfloat16."""
    pairs = ir.VectorType(_BFloat(), 2 * LANES)
    return call(
        b, "llvm.x86.avx512bf16.dpbf16ps.512", addend.type, addend, b.bitcast(left, pairs), b.bitcast(right, pairs)
    )


def _element_bytes(pointer: Value) -> int:
    return {F32: 4, I32: 4, I8: 1}.get(pointer.type.pointee, 2)


def _load_panel(b: Builder, line: Value) -> list[Value]:
    """One step of a panel's depth, as two vectors.

    Plain bfloat16 comes as the even and the odd columns, since that takes one instruction each.
    """
    if line.type.pointee != I16:
        return [widen(b, b.load(vector_at(b, b.gep(line, [I64(at)])), align=1)) for at in (0, LANES)]
    words = b.load(b.bitcast(line, lanes_of(I32).as_pointer()), align=1)
    return [
        b.bitcast(half, lanes_of(F32)) for half in (b.shl(words, words.type(16)), b.and_(words, words.type(-65536)))
    ]


def _reorder(b: Builder, halves: list[Value], order: list[int]) -> list[Value]:
    return [shuffle(b, halves[0], halves[1], order[at : at + LANES]) for at in (0, LANES)]


_EVEN_THEN_ODD = [*range(0, PANEL, 2), *range(1, PANEL, 2)]
_IN_COLUMN_ORDER = [_EVEN_THEN_ODD.index(column) for column in range(PANEL)]


def _emit_tile(b: Builder, rows: int, panels: int, *arguments: Value) -> None:
    out, out_stride, left, left_stride, right, right_stride, panel_stride, depth, resume, fetch, fetch_step = arguments
    paired, split = right.type.pointee == I32, right.type.pointee == I16
    floats = lanes_of(F32)
    cells = [(row, panel) for row in range(rows) for panel in range(panels)]
    sums = {cell: [cgutils.alloca_once_value(b, floats(None)) for _ in range(2)] for cell in cells}

    def places(row: int, panel: int) -> list[Value]:
        start = b.gep(out, [b.mul(out_stride, I64(row))])
        return [vector_at(b, b.gep(start, [I64(panel * PANEL + at)])) for at in (0, LANES)]

    with b.if_then(resume):
        for cell in cells:
            halves = [b.load(place, align=4) for place in places(*cell)]
            for half, total in zip(_reorder(b, halves, _EVEN_THEN_ODD) if split else halves, sums[cell], strict=True):
                b.store(half, total)

    lefts = [b.gep(left, [b.mul(left_stride, I64(row))]) for row in range(rows)]
    if paired:
        lefts = [b.bitcast(start, I32.as_pointer()) for start in lefts]
    with cgutils.for_range(b, depth) as step:
        ahead = b.gep(b.bitcast(fetch, cgutils.voidptr_t), [b.mul(step.index, fetch_step)])
        for offset in range(0, panels * PANEL * _element_bytes(right), CACHE_LINE):
            call(b, "llvm.prefetch.p0", ir.VoidType(), b.gep(ahead, [I64(offset)]), I32(0), I32(2), I32(1))
        line = b.gep(right, [b.mul(step.index, right_stride)])
        columns = [_load_panel(b, b.gep(line, [b.mul(panel_stride, I64(panel))])) for panel in range(panels)]
        for row, panel in cells:
            scalar = widen(b, b.load(b.gep(lefts[row], [step.index]), align=2))
            factor = broadcast(b, scalar, scalar.type)
            for half, total in zip(columns[panel], sums[row, panel], strict=True):
                b.store((dot_pairs if paired else multiply_add)(b, half, factor, b.load(total)), total)

    for cell in cells:
        halves = [b.load(total) for total in sums[cell]]
        for half, place in zip(_reorder(b, halves, _IN_COLUMN_ORDER) if split else halves, places(*cell), strict=True):
            b.store(half, place, align=4)


def _tile_function(module: Any, rows: int, panels: int, argument_types: list[Any]) -> Value:
    """A tile needs every register. Inlined or unrolled, LLVM spills its sums, and it runs at half the speed."""
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), argument_types), module.get_unique_name("tile"))
    function.linkage = "internal"
    function.attributes.add("noinline")
    function.attributes.add("optsize")
    b = ir.IRBuilder(function.append_basic_block())
    _emit_tile(b, rows, panels, *function.args)
    b.ret_void()
    return function


@primitive(types.Integer, types.none)
def _tile(b: Builder, rows: Value, panels: Value, *arguments: Value) -> None:
    """Jump to the code for a tile of this shape."""
    done = b.append_basic_block("done")
    shapes = b.switch(b.add(b.mul(panels, I64(TILE_ROWS)), rows), done)
    for wide, tallest in ((1, TILE_ROWS), (2, WIDE_TILE_ROWS)):
        for tall in range(1, tallest + 1):
            block = b.append_basic_block(f"tile{tall}x{wide}")
            shapes.add_case(I64(wide * TILE_ROWS + tall), block)
            b.position_at_end(block)
            b.call(_tile_function(b.module, tall, wide, [argument.type for argument in arguments]), arguments)
            b.branch(done)
    b.position_at_end(done)


@primitive(Pointer, types.int64)
def _bytes_of(_: Builder, pointer: Value) -> Value:
    return I64(_element_bytes(pointer))


@helper
def multiply(
    out: Ptr, out_stride: int, left: Ptr, left_stride: int, right: Ptr, right_stride: int, panel_stride: int,
    rows: int, panels: int, depth: int, resume: bool, upcoming: Ptr,
) -> None:  # fmt: skip
    """out[rows, panels * PANEL] = left[rows, depth] @ right[depth, panels * PANEL], or with `resume`, += it.

    Resuming continues each chain, so a product may be cut anywhere along its depth. If `right` points to int32,
    each word holds two steps of the depth, which is then counted in words. Meanwhile as many bytes as `right` has
    are fetched from `upcoming`, at an even pace, so that the next product does not wait for memory.
    """
    wide = 2 if rows <= WIDE_TILE_ROWS and panels % 2 == 0 else 1
    stacked = (rows + TILE_ROWS - 1) // TILE_ROWS
    tall = (rows + stacked - 1) // stacked
    pace = (wide * PANEL + stacked - 1) // stacked
    for panel in range(0, panels, wide):
        fetch = upcoming + panel * PANEL * depth
        for row in range(0, rows, tall):
            _tile(
                min(tall, rows - row), wide, out + (row * out_stride + panel * PANEL), out_stride,
                left + row * left_stride, left_stride, right + panel * panel_stride, right_stride, panel_stride,
                depth, resume, fetch, pace * _bytes_of(right),
            )  # fmt: skip
            fetch = fetch + pace * depth
