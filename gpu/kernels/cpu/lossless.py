"""bfloat16 panels in twelve bits a weight, without loss. Decoding is bound by memory, so it gets faster.

A weight's high byte is its sign and most of its exponent. A group of 64 weights has no more than sixteen different
ones, so a nibble picks each from a table, and all groups but one in a hundred can share the first table. A panel is:

    a word       its depth
    a byte       for each group: the number of its table
    each group   its nibbles, then its low bytes
    the tables

The first tile to pass over a panel decompresses it while it multiplies, and leaves it in the cache for those below.
"""

from collections.abc import Callable, Iterator

import torch
from llvmlite import ir
from numba.core import cgutils
from torch import Tensor

from .jit import Kernel, KernelCall, helper, inline
from .simd import I8, I16, I32, I64, Builder, Ptr, Value, as_pointer, call, lanes_of, shuffle
from .target import BF16_DOT, PANEL, REGISTER_LANES, TILE_ROWS, X86
from .tile import Tile, by_shape, even_and_odd, multiply

TAG = torch.uint32  # tells a kernel that a matrix is compressed
GROUP = 64  # weights
LINE = PANEL * (1 + BF16_DOT)  # weights in a line of the decompressed panel
NIBBLE_WORDS = 8
GROUP_WORDS = 24
TABLE_WORDS = 4
NOT_LISTED = 16
SAMPLES = 2**15  # by which the first table is chosen
# Tiles of these heights leave registers for decompressing.
TOP_ROWS = TILE_ROWS * 2 // 3
MAX_WIDE_ROWS = TILE_ROWS // 3
BYTES = ir.VectorType(I8, 32)

_as_words = as_pointer("int32")
_as_fours = as_pointer("int64")
_as_lines = as_pointer("int32" if BF16_DOT else "bfloat16")  # as a tile takes them


@inline
def _head_words(groups: int) -> int:
    return (4 + groups + 31) // 32 * 8


@inline
def _place_of(weight: int) -> int:
    """x86 interleaves bytes within each half of a vector, so of 32, the second and the third eight change places."""
    return weight & ~24 | weight >> 1 & 8 | weight << 1 & 16


# Compressing.


def compress(strips: Tensor, run: Callable[[KernelCall], None]) -> Tensor | None:
    """[strips, 2, depth, PANEL] of bfloat16, or of pairs. None if they would not get smaller."""
    count, _, depth, _ = strips.shape
    groups, rest = divmod(depth * LINE, GROUP)
    if not X86 or rest or groups < 8 or strips.element_size() * PANEL != 2 * LINE:
        return None
    first_lines = strips[:, :, : max(SAMPLES // (2 * count * LINE), 1)].contiguous()
    commonest = first_lines.view(torch.uint8).flatten()[1::2].bincount(minlength=256).topk(16).indices
    nibbles = torch.full([256], NOT_LISTED).index_put((commonest,), torch.arange(16)).int()

    def lines(tables: int) -> int:
        return -(-(body + tables * TABLE_WORDS) // PANEL)

    head: int = _head_words.py_func(groups)  # type: ignore[attr-defined]
    body = head + groups * GROUP_WORDS
    max_tables = min(groups // 2, 256)
    panels = torch.empty(2 * count, lines(max_tables) * PANEL, dtype=torch.int32)
    tables = torch.empty(2 * count).int()
    panels[:, :head] = 0
    panels[:, 0] = depth
    panels[:, body:] = 0
    panels[:, body : body + TABLE_WORDS] = commonest.to(torch.uint8).view(torch.int32)
    launch = _compress(
        strips, *strips.stride(), groups, nibbles, panels, panels.stride(0), max_tables, tables,
        tasks=len(panels), scratch=256 + GROUP // 2,
    )  # fmt: skip
    run(launch)
    most = int(tables.max())
    return panels.view(count, 2, -1, PANEL)[:, :, : lines(most)] if most <= max_tables else None


@Kernel
def _compress(
    panel: int, scratch: Ptr, strips: Ptr, strip_stride: int, panel_stride: int, line_stride: int, column_stride: int,
    groups: int, nibbles: Ptr, out: Ptr, out_stride: int, max_tables: int, tables: Ptr,
) -> None:  # fmt: skip
    source = strips + (panel // 2 * strip_stride + panel % 2 * panel_stride)
    head = out + panel * out_stride
    group_nibbles = _as_words(scratch)
    lines = _as_lines(scratch + 256)
    weights = _as_fours(scratch + 256)
    body = head + _head_words(groups)
    count = 1
    tables[panel] = max_tables + 1  # marks the panel as not fitting, until its last group is encoded
    for group in range(groups):
        for line in range(GROUP // LINE):
            for column in range(PANEL):
                lines[line * PANEL + column] = source[column * column_stride]
            source = source + line_stride
        target = body + group * GROUP_WORDS
        if not _encode(weights, nibbles, target):
            table = body + (groups * GROUP_WORDS + count * TABLE_WORDS)
            if count == max_tables or not _tabulate(weights, group_nibbles, table):
                return
            _encode(weights, group_nibbles, target)
            head[1 + (group >> 2)] |= count << 8 * (group & 3)
            count += 1
    tables[panel] = count


@inline
def _encode(fours: Ptr, nibbles: Ptr, out: Ptr) -> bool:
    """One group. Returns whether the table had all its high bytes."""
    seen = 0
    for word in range(NIBBLE_WORDS):
        both = 0
        for half in range(2):
            four = fours[8 * half + (_place_of(4 * word) >> 2)]
            lows = 0
            for byte in range(4):
                nibble = nibbles[four >> 16 * byte + 8 & 255]
                seen |= nibble
                both |= nibble << 8 * byte + 4 * half
                lows |= (four >> 16 * byte & 255) << 8 * byte
            out[NIBBLE_WORDS * (1 + half) + word] = lows
        out[word] = both
    return seen < NOT_LISTED


@helper
def _tabulate(fours: Ptr, nibbles: Ptr, table: Ptr) -> bool:
    """A table for one group. Returns whether there is one."""
    for high in range(256):
        nibbles[high] = NOT_LISTED
    listed = 0
    for weight in range(GROUP):
        high = fours[weight >> 2] >> 16 * (weight & 3) + 8 & 255
        if nibbles[high] == NOT_LISTED:
            if listed == 16:
                return False
            table[listed >> 2] |= high << 8 * (listed & 3)
            nibbles[high] = listed
            listed += 1
    return True


# Decompressing.


class _DecompressingTile(Tile):
    """Its `right` is where the lines go, a group every `right_stride`. More arguments say where they come from."""

    def _chain(self, first: Value, done: Value, count: Value) -> None:
        b = self.b
        heads, head_words, stride = self.more
        lines = GROUP // LINE
        groups = b.udiv(count, I64(lines))
        with cgutils.for_range(b, groups) as loop:
            self._prefetch(loop.index, groups, self.panels * GROUP_WORDS * 4)
            for panel in range(self.panels):
                head = b.gep(heads, [b.mul(stride, I64(panel))])
                vectors = _decompress(b, head, b.gep(head, [head_words]), groups, loop.index)
                targets = b.bitcast(self._line(loop.index, panel), lanes_of(I32).as_pointer())
                for line in range(lines):
                    words = [next(vectors) for _ in range(LINE // PANEL)]
                    for at, vector in enumerate(words, line * len(words)):
                        if self.panels == 1:  # a wide tile has none below it
                            b.store(vector, b.gep(targets, [I64(at)]), align=1)
                    columns = even_and_odd(b, words[0]) if self.kind == I16 else words
                    self._multiply_step({panel: columns}, b.add(b.mul(loop.index, I64(lines)), I64(line)))


def _decompress(b: Builder, head: Value, body: Value, groups: Value, group: Value) -> Iterator[Value]:
    """A group as vectors of words. Lazily, so that the code decompresses a half only when the one before is spent."""

    def load(words: Value, kind: Value, index: Value) -> Value:
        return b.load(b.gep(b.bitcast(words, kind.as_pointer()), [index]), align=1)

    encoded = b.gep(body, [b.mul(group, I64(GROUP_WORDS))])
    tables = b.gep(body, [b.mul(groups, I64(GROUP_WORDS))])
    table = load(tables, ir.VectorType(I8, 16), b.zext(load(head, I8, b.add(group, I64(4))), I64))
    table = shuffle(b, table, table, [*range(16)] * 2)
    both = load(encoded, BYTES, I64(0))
    for half in (0, 1):
        nibbles = b.lshr(both, BYTES(4)) if half else b.and_(both, BYTES(15))
        lows = load(encoded, BYTES, I64(1 + half))
        highs = call(b, "llvm.x86.avx2.pshuf.b", BYTES, table, nibbles)
        for start in range(0, 32, 2 * REGISTER_LANES):
            places = map(_place_of.py_func, range(start, start + 2 * REGISTER_LANES))  # type: ignore[attr-defined]
            yield b.bitcast(shuffle(b, lows, highs, [at + plane for at in places for plane in (0, 32)]), lanes_of(I32))


_decompressing_tile = by_shape(_DecompressingTile, TILE_ROWS, MAX_WIDE_ROWS)


@helper
def multiply_strip(sums: Ptr, left: Ptr, left_stride: int, rows: int, strip: Ptr, lines: int) -> None:
    """sums[rows, 2 * PANEL] = left @ two panels of so many lines each. One is decompressed behind the sums."""
    panels = _as_words(strip)
    size = lines * PANEL
    decompressed = _as_lines(sums + rows * 2 * PANEL)
    depth = panels[0]
    top = rows if rows <= TILE_ROWS else TOP_ROWS
    wide = 2 if rows <= MAX_WIDE_ROWS else 1
    step = GROUP // LINE * PANEL if top < rows else 0  # lines that nobody will read may all go to one place
    prefetch_step = wide * (GROUP_WORDS * 4 + 2)
    for panel in range(0, 2, wide):
        out = sums + panel * PANEL
        head = panels + panel * size
        _decompressing_tile(
            top, wide, out, 2 * PANEL, left, left_stride, decompressed, step, 0, depth, False,
            head + 2 * size, prefetch_step, head, _head_words(depth * LINE // GROUP), size,
        )  # fmt: skip
        if top < rows:
            multiply(
                out + top * 2 * PANEL, 2 * PANEL, left + top * left_stride, left_stride, decompressed, PANEL, 0,
                rows - top, 1, depth, False, _as_lines(head + 3 * size),
            )  # fmt: skip


@helper
def read_column(panel: Ptr, column: int, out: Ptr, scale: float) -> None:
    head = _as_words(panel)
    packing = LINE // PANEL
    groups = head[0] * LINE // GROUP
    body = head + _head_words(groups)
    for step in range(head[0] * packing):
        place = _place_of(step // packing * LINE + column * packing + step % packing)
        group = body + (place >> 6) * GROUP_WORDS
        half = place >> 5 & 1
        table = body + (groups * GROUP_WORDS + _byte(head + 1, place >> 6) * TABLE_WORDS)
        high = _byte(table, _byte(group, place & 31) >> 4 * half & 15)
        _as_words(out)[step] = high << 24 | _byte(group + NIBBLE_WORDS, place & 63) << 16
        out[step] *= scale


@inline
def _byte(words: Ptr, index: int) -> int:
    return int(words[index >> 2] >> 8 * (index & 3) & 255)
