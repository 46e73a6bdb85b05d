"""Exact sums of products of bytes, with the instructions that this CPU has.

Each int32 lane of a vector belongs to one output, and holds four of its weights. One step multiplies them by four
activations, which are the same in all lanes.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import cycle, product

from llvmlite import ir

from .simd import I8, I16, I32, Builder, Value, call, lanes_of, shuffle
from .target import ARM, BYTE_DOT, REGISTER_LANES, X86

BYTES = ir.VectorType(I8, 4 * REGISTER_LANES)
SHORTS = ir.VectorType(I16, 2 * REGISTER_LANES)
WORDS = lanes_of(I32)
LARGEST_ACTIVATION = 127
NEON_LANES = 4


class Dots:
    """Writes the code that sums products over so many steps, with weights from `lowest` to `highest`.

    Without VNNI, x86 adds pairs of products in int16, with pmaddubsw. Weights that would saturate it are split into two
    digits of four bits. Several steps are added in int16 too, and widened only when they could overflow.
    """

    def __init__(self, b: Builder, lowest: int, highest: int, zero_point: int, steps: int) -> None:
        self.b = b
        self.steps = steps
        # x86 multiplies unsigned bytes by signed ones, so the weights have to come with this added.
        self.bias = -lowest if X86 else 0
        # The sums are of the weights less their zero point, but for this many times the activations' sum.
        self.excess = zero_point + self.bias
        self.digits = 1
        self._by_pairs = X86 and not BYTE_DOT
        self._run = _steps_to_a_short(highest + self.bias) if self._by_pairs else steps
        self._start_factor = 0
        if self._run == 0:
            self.digits = 2
            self._run = _steps_to_a_short(15)
        elif self._run < steps <= _steps_to_a_short(max(zero_point - lowest, highest - zero_point)):
            # Without the excess the sums do fit int16. If they start that much lower, they wrap around and back.
            self._start_factor = -self.excess
            self._run = steps
            self.excess = 0

    @property
    def registers_to_a_sum(self) -> int:
        return 1 if self.digits == 1 and self._run >= self.steps else 2

    def digit(self, weights: Value, number: int) -> Value:
        return weights if self.digits == 1 else (low_halves, high_halves)[number](self.b, weights)

    def sums(
        self,
        weights: Callable[[int, int], list[Value]],
        activations: Callable[[int], list[Value]],
        pair_sums: list[Value],
    ) -> list[Value]:
        """The int32 sums for each vector of `weights(step, digit)`, and within that each row of `activations(step)`.

        A row's `pair_sums` are two int16 in every lane: the sums of its steps' first two activations, and last two.
        """
        b = self.b
        accumulate = _by_pairs if self._by_pairs else _plainly if not BYTE_DOT else _by_vnni if X86 else _by_sdot
        starts = [b.mul(each, SHORTS(self._start_factor)) if self._by_pairs else WORDS(None) for each in pair_sums]
        totals: list[Value] = []
        for digit, first in product(range(self.digits), range(0, self.steps, self._run)):
            sums: Iterable[Value] = cycle(starts)
            for step in range(first, min(first + self._run, self.steps)):
                operands = product(weights(step, digit), activations(step))
                sums = [accumulate(b, total, *both) for both, total in zip(operands, sums, strict=False)]
            run = [_widen_pairs(b, each, 16**digit) if self._by_pairs else each for each in sums]
            totals = list(map(b.add, totals, run)) if totals else run
        return totals


def _steps_to_a_short(largest: int) -> int:
    return (2**15 - 1) // (2 * largest * LARGEST_ACTIVATION)


def _by_pairs(b: Builder, total: Value, step: Value, four: Value) -> Value:
    pmaddubsw = "llvm.x86.avx512.pmaddubs.w.512" if REGISTER_LANES == 16 else "llvm.x86.avx2.pmadd.ub.sw"
    return _in_this_order(b, b.add(total, call(b, pmaddubsw, SHORTS, step, four)))


def _in_this_order(b: Builder, vector: Value) -> Value:
    """No instruction. It keeps LLVM from reordering the steps, for which it would run out of registers."""
    return b.asm(ir.FunctionType(vector.type, [vector.type]), "", "=v,0", [vector], side_effect=True)


def _widen_pairs(b: Builder, shorts: Value, times: int) -> Value:
    pmaddwd = "llvm.x86.avx512.pmaddw.d.512" if REGISTER_LANES == 16 else "llvm.x86.avx2.pmadd.wd"
    return call(b, pmaddwd, WORDS, shorts, SHORTS(times))


def _by_vnni(b: Builder, total: Value, step: Value, four: Value) -> Value:
    return _in_this_order(b, call(b, f"llvm.x86.avx512.vpdpbusd.{32 * REGISTER_LANES}", WORDS, total, step, four))


def _by_sdot(b: Builder, total: Value, step: Value, four: Value) -> Value:
    registers = zip(_halves(b, total), _halves(b, step), _halves(b, four), strict=True)
    words = ir.VectorType(I32, NEON_LANES)
    return _joined(b, [call(b, "llvm.aarch64.neon.sdot.v4i32.v16i8", words, *operands) for operands in registers])


def _plainly(b: Builder, total: Value, step: Value, four: Value) -> Value:
    shorts = ir.VectorType(I16, BYTES.count)
    products = b.mul(b.sext(step, shorts), b.sext(four, shorts))
    pairs = b.add(*_even_and_odd(b, products))  # at most 2 * 128 * 127
    return b.add(total, b.add(*(b.sext(each, WORDS) for each in _even_and_odd(b, pairs))))


def look_up(b: Builder, table: Sequence[int], indices: Value) -> Value:
    """Bytes from a table of sixteen."""
    if X86:
        pshufb = "llvm.x86.avx512.pshuf.b.512" if REGISTER_LANES == 16 else "llvm.x86.avx2.pshuf.b"
        return call(b, pshufb, BYTES, BYTES([*table] * (BYTES.count // 16)), indices)
    if ARM:
        entries = ir.VectorType(I8, 16)([*table])
        tbl = "llvm.aarch64.neon.tbl1.v16i8"
        return _joined(b, [call(b, tbl, entries.type, entries, half) for half in _halves(b, indices)])
    found = BYTES(None)
    for index, entry in enumerate(table):
        found = b.select(b.icmp_unsigned("==", indices, BYTES(index)), BYTES(entry), found)
    return found


def low_halves(b: Builder, vector: Value) -> Value:
    return b.and_(vector, BYTES(15))


def high_halves(b: Builder, vector: Value) -> Value:
    return b.lshr(vector, BYTES(4))


def _even_and_odd(b: Builder, vector: Value) -> list[Value]:
    return [shuffle(b, vector, vector, list(range(first, vector.type.count, 2))) for first in (0, 1)]


def _halves(b: Builder, vector: Value) -> list[Value]:
    half = vector.type.count // 2
    return [shuffle(b, vector, vector, list(range(first, first + half))) for first in (0, half)]


def _joined(b: Builder, halves: list[Value]) -> Value:
    return shuffle(b, halves[0], halves[1], list(range(2 * halves[0].type.count)))
