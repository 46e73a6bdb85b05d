"""Exact sums of products of bytes, with the instructions that this CPU has.

Each int32 lane of a vector belongs to one output, and holds four of its weights. One step multiplies them by four
activations, which are the same in all lanes.
"""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from llvmlite import ir

from .simd import I8, I16, I32, Builder, Value, call, lanes_of, shuffle
from .target import ARM, BYTE_DOT, REGISTER_LANES, X86

BYTES = ir.VectorType(I8, 4 * REGISTER_LANES)
SHORTS = ir.VectorType(I16, 2 * REGISTER_LANES)
WORDS = lanes_of(I32)
LARGEST_ACTIVATION = 127
NEON_LANES = 4


class Multiplicands(NamedTuple):
    """Some steps' weights, as the instructions take them."""

    digits: list[list[Value]]  # in base 16, the lowest first; for each, a vector for each step
    largest: int  # that a digit can be

    def steps(self, steps: slice) -> "Multiplicands":
        return Multiplicands([digit[steps] for digit in self.digits], self.largest)


def bias_for(lowest: int) -> int:
    """What to add to weights that go down to this. x86 multiplies unsigned bytes by signed ones."""
    return -lowest if X86 else 0


def is_split(largest: int) -> bool:
    """Whether weights up to this come as two digits, because they would saturate pmaddubsw."""
    return X86 and not BYTE_DOT and _steps_to_a_short(largest) == 0


def prepare(b: Builder, steps: list[Value], largest: int) -> Multiplicands:
    """The weights have their bias already, and go up to `largest`."""
    if not is_split(largest):
        return Multiplicands([steps], largest)
    return Multiplicands([[low_halves(b, step) for step in steps], [high_halves(b, step) for step in steps]], 15)


def dot(b: Builder, weights: Multiplicands, activations: Sequence[Value]) -> Value:
    """For each lane, the int32 sum over all steps."""
    if X86 and not BYTE_DOT:
        sums = [_by_pairs(b, steps, activations, weights.largest, 16**at) for at, steps in enumerate(weights.digits)]
        return reduce(b.add, sums)
    accumulate = _plainly if not BYTE_DOT else _by_vnni if X86 else _by_sdot
    total = WORDS(None)
    for step, four in zip(weights.digits[0], activations, strict=True):
        total = accumulate(b, total, step, four)
    return total


def _steps_to_a_short(largest: int) -> int:
    return (2**15 - 1) // (2 * largest * LARGEST_ACTIVATION)


def _by_pairs(b: Builder, steps: list[Value], activations: Sequence[Value], largest: int, times: int) -> Value:
    """pmaddubsw adds pairs of products in int16. As many of those as cannot overflow are added before widening."""
    wide = REGISTER_LANES == 16
    pmaddubsw = "llvm.x86.avx512.pmaddubs.w.512" if wide else "llvm.x86.avx2.pmadd.ub.sw"
    pmaddwd = "llvm.x86.avx512.pmaddw.d.512" if wide else "llvm.x86.avx2.pmadd.wd"
    pairs = [call(b, pmaddubsw, SHORTS, step, four) for step, four in zip(steps, activations, strict=True)]
    run = _steps_to_a_short(largest)
    shorts = [reduce(b.add, pairs[first : first + run]) for first in range(0, len(pairs), run)]
    return reduce(b.add, [call(b, pmaddwd, WORDS, each, SHORTS(times)) for each in shorts])


def _by_vnni(b: Builder, total: Value, step: Value, four: Value) -> Value:
    return call(b, f"llvm.x86.avx512.vpdpbusd.{32 * REGISTER_LANES}", WORDS, total, step, four)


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
