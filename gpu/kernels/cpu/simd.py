"""Pointers and vectors for Numba, so that a kernel says exactly which operations run, and in which order.

A pointer knows its element type, and short floats are widened on load and rounded on store. One kernel's source
thus serves every dtype. Nothing here lets the compiler reorder or fuse floating-point operations.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

from .target import LANES, REGISTER_LANES

# What the names stand for inside a kernel; Numba infers the real types.
Ptr: TypeAlias = Any
Vec: TypeAlias = Any
# And while a kernel is being compiled.
Builder: TypeAlias = Any
Value: TypeAlias = Any
Emitter: TypeAlias = Callable[..., Value]

I1, I8, I16, I32, I64 = map(ir.IntType, (1, 8, 16, 32, 64))
F16 = ir.HalfType()
F32 = ir.FloatType()
# Bytes that are not a KV pool's fp8, under types that tell them apart.
OPAQUE_BYTE = ir.ArrayType(I8, 1)
FP8_CODE = ir.VectorType(I8, 1)  # of `fp8_panels`
ELEMENTS = {
    "float32": F32,
    "bfloat16": I16,
    "float16": F16,
    "float8_e4m3fn": I8,
    "int8": OPAQUE_BYTE,
    "uint8": FP8_CODE,
    "uint32": I32,
    "int32": I32,
    "int64": I64,
    "bool": I1,
}
FP8_MAX = 448.0
# fp8's exponent and mantissa, put into a float16, give its value divided by this. That holds for subnormals too.
FP8_OVER_HALF = 256.0


class Pointer(types.Type):  # type: ignore[misc]
    def __init__(self, element: str) -> None:
        self.element = element
        super().__init__(f"Pointer({element})")


class Vector(types.Type):  # type: ignore[misc]
    def __init__(self, element: str) -> None:
        self.element = element
        super().__init__(f"Vector({element})")


def lanes_of(element: Any) -> Any:
    """The type of a matmul's vectors."""
    return ir.VectorType(element, REGISTER_LANES)


def _vector_of(element: Any) -> Any:
    """The type of a kernel's `Vec`."""
    return ir.VectorType(element, LANES)


register_model(Pointer)(lambda manager, t: models.PrimitiveModel(manager, t, ELEMENTS[t.element].as_pointer()))
register_model(Vector)(lambda manager, t: models.PrimitiveModel(manager, t, _vector_of(ELEMENTS[t.element])))
FLOATS = Vector("float32")
WORDS = Vector("int32")
MASK = Vector("bool")


def define(function: Any, first: Any, result: Any, emit: Emitter) -> None:
    """Make `function` callable in kernels, when its first argument is a `first`.

    `emit` writes its LLVM code. Integers reach it as int64 and floats as float32. `result` is a Numba type, or a
    function of the first argument's type.
    """

    def plain(kind: Any) -> Any:
        kind = types.unliteral(kind)
        return types.int64 if isinstance(kind, types.Integer) else types.float32 if kind == types.float64 else kind

    class Template(AbstractTemplate):  # type: ignore[misc]
        key = staticmethod(function)

        def generic(self, arguments: Any, _: Any) -> Any:
            if not isinstance(arguments[0], first):
                return None
            returned = result if isinstance(result, types.Type) else result(arguments[0])
            return returned(*map(plain, arguments))

    def lower(context: Any, builder: Builder, _: Any, arguments: list[Value]) -> Value:
        value = emit(builder, *arguments)
        return context.get_dummy_value() if value is None else value

    infer_global(function, types.Function(Template))
    lower_builtin(function, first, types.VarArg(types.Any))(lower)


def primitive(first: Any, result: Any) -> Callable[[Emitter], Callable[..., Any]]:
    """Turn an emitter into a function for kernels, which call it without the builder."""

    def decorate(emit: Emitter) -> Emitter:
        define(emit, first, result, emit)
        return emit

    return decorate


def call(b: Builder, name: str, returns: Any, *arguments: Value) -> Value:
    signature = ir.FunctionType(returns, [argument.type for argument in arguments])
    return b.call(cgutils.get_or_insert_function(b.module, signature, name), arguments)


def like(value: Value, element: Any) -> Any:
    """The type with the shape of `value`, vector or scalar, and another element."""
    return ir.VectorType(element, value.type.count) if isinstance(value.type, ir.VectorType) else element


def shuffle(b: Builder, left: Value, right: Value, indices: list[int]) -> Value:
    return b.shuffle_vector(left, right, ir.Constant(ir.VectorType(I32, len(indices)), indices))


def broadcast(b: Builder, value: Value, element: Any = F32, lanes: int = REGISTER_LANES) -> Value:
    if isinstance(value.type, ir.VectorType):
        return value
    if value.type == I64:
        value = b.sitofp(value, F32) if element == F32 else b.trunc(value, element)
    single = b.insert_element(ir.VectorType(element, lanes)(ir.Undefined), value, I32(0))
    return shuffle(b, single, single, [0] * lanes)


def widen(b: Builder, stored: Value) -> Value:
    element = getattr(stored.type, "element", stored.type)
    if element == I16:
        words = like(stored, I32)
        return b.bitcast(b.shl(b.zext(stored, words), words(16)), like(stored, F32))
    if element == I8:
        halves = like(stored, I16)
        floats = like(stored, F32)
        bits = b.and_(b.shl(b.sext(stored, halves), halves(7)), halves(~0x4000))
        return b.fmul(b.fpext(b.bitcast(bits, like(stored, F16)), floats), floats(FP8_OVER_HALF))
    return b.fpext(stored, like(stored, F32)) if element == F16 else stored


def narrow(b: Builder, value: Value, element: Any) -> Value:
    if element == I16:  # to the nearest, ties to even
        words = like(value, I32)
        bits = b.bitcast(value, words)
        rounded = b.add(bits, b.add(b.and_(b.lshr(bits, words(16)), words(1)), words(0x7FFF)))
        rounded = b.select(b.fcmp_unordered("uno", value, value), words(0x7FC00000), rounded)
        return b.trunc(b.lshr(rounded, words(16)), like(value, I16))
    if element == I8:
        return _to_fp8(b, value)
    if element == F16:
        return b.fptrunc(value, like(value, element))
    if value.type == I64 and element != I64:
        return b.sitofp(value, F32) if element == F32 else b.trunc(value, element)
    return value


def _to_fp8(b: Builder, value: Value) -> Value:
    """To the nearest, ties to even. What is too large saturates, and so does NaN."""
    words = like(value, I32)
    floats = like(value, F32)
    halves = like(value, I16)
    bits = b.bitcast(value, words)
    size = b.bitcast(b.and_(bits, words(0x7FFFFFFF)), floats)
    size = b.select(b.fcmp_ordered("<", size, floats(FP8_MAX)), size, floats(FP8_MAX))
    normal = b.select(b.fcmp_ordered(">", size, floats(2.0**-6)), size, floats(2.0**-6))
    # Beside a number 2**20 times its own power of two, only three bits of the mantissa survive.
    large = b.bitcast(b.add(b.and_(b.bitcast(normal, words), words(0x7F800000)), words(20 << 23)), floats)
    rounded = b.fmul(b.fsub(b.fadd(size, large), large), floats(1 / FP8_OVER_HALF))
    magnitude = b.lshr(b.bitcast(b.fptrunc(rounded, like(value, F16)), halves), halves(7))
    sign = b.and_(b.lshr(bits, words(24)), words(0x80))
    return b.or_(b.trunc(magnitude, like(value, I8)), b.trunc(sign, like(value, I8)))


def vector_at(b: Builder, pointer: Value, lanes: int = REGISTER_LANES) -> Value:
    return b.bitcast(pointer, ir.VectorType(pointer.type.pointee, lanes).as_pointer())


# Pointers: p + n, p[i] and p[i] = x.


def _scalar_type(pointer: Pointer) -> Any:
    return getattr(types, pointer.element) if pointer.element.startswith("int") else types.float32


def _set_item(b: Builder, pointer: Value, index: Value, value: Value) -> None:
    b.store(narrow(b, value, pointer.type.pointee), b.gep(pointer, [index]))


define(operator.add, Pointer, lambda pointer: pointer, lambda b, pointer, count: b.gep(pointer, [count]))
define(operator.getitem, Pointer, _scalar_type, lambda b, pointer, index: widen(b, b.load(b.gep(pointer, [index]))))
define(operator.setitem, Pointer, types.none, _set_item)


def as_pointer(element: str) -> Callable[..., Ptr]:
    """A function for kernels, which takes a pointer for one to these elements."""
    return primitive(Pointer, Pointer(element))(lambda b, pointer: b.bitcast(pointer, ELEMENTS[element].as_pointer()))


@primitive(Pointer, FLOATS)
def load(b: Builder, pointer: Value, count: Value = None) -> Value:
    """A vector of floats. With `count`, at most that many are read and the other lanes are zero."""
    if count is None:
        return widen(b, b.load(vector_at(b, pointer, LANES), align=1))
    stored = cgutils.alloca_once(b, _vector_of(pointer.type.pointee))
    with b.if_else(b.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, part):
        with whole:
            b.store(b.load(vector_at(b, pointer, LANES), align=1), stored)
        with part:
            b.store(stored.type.pointee(None), stored)
            cgutils.memcpy(b, b.bitcast(stored, pointer.type), pointer, count)
    return widen(b, b.load(stored))


@primitive(Pointer, types.none)
def store(b: Builder, pointer: Value, vector: Value, count: Value = None) -> None:
    """With `count`, at most that many lanes are written. A short vector was computed exactly as a whole one is."""
    narrowed = narrow(b, vector, pointer.type.pointee)
    with b.if_else(I1(1) if count is None else b.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, part):
        with whole:
            b.store(narrowed, vector_at(b, pointer, LANES), align=1)
        with part, cgutils.for_range(b, I64(0) if count is None else count) as lane:
            b.store(b.extract_element(narrowed, lane.index), b.gep(pointer, [lane.index]))


# Vectors: the usual operators, lane by lane. The right operand may be a scalar.


def _lanewise(on_floats: str | None, on_words: str | None, *predicate: str) -> Emitter:
    def emit(b: Builder, left: Value, right: Value) -> Value:
        instruction = on_floats if left.type.element == F32 else on_words
        assert instruction, f"no such operation on {left.type}"
        return getattr(b, instruction)(*predicate, left, broadcast(b, right, left.type.element, LANES))

    return emit


for _function, _on_floats, _on_words in [
    (operator.add, "fadd", "add"),
    (operator.sub, "fsub", "sub"),
    (operator.mul, "fmul", "mul"),
    (operator.truediv, "fdiv", None),
    (operator.and_, None, "and_"),
    (operator.xor, None, "xor"),
    (operator.lshift, None, "shl"),
    (operator.rshift, None, "lshr"),
]:
    define(_function, Vector, lambda vector: vector, _lanewise(_on_floats, _on_words))
for _function, _symbol in [(operator.lt, "<"), (operator.gt, ">"), (operator.ge, ">="), (operator.eq, "==")]:
    define(_function, Vector, MASK, _lanewise("fcmp_ordered", "icmp_signed", _symbol))
define(operator.neg, Vector, FLOATS, lambda b, vector: b.fneg(vector))


@primitive(types.Number, FLOATS)
def splat(b: Builder, value: Value) -> Value:
    return broadcast(b, value, F32, LANES)


@primitive(types.Integer, WORDS)
def splat_word(b: Builder, value: Value) -> Value:
    return broadcast(b, value, I32, LANES)


@primitive(types.Integer, WORDS)
def count_from(b: Builder, first: Value) -> Value:
    return b.add(broadcast(b, first, I32, LANES), _vector_of(I32)(list(range(LANES))))


def multiply_add(b: Builder, left: Value, right: Value, addend: Value) -> Value:
    """left * right + addend, rounded once."""
    lanes = left.type.count
    operands = [broadcast(b, operand, F32, lanes) for operand in (left, right, addend)]
    return call(b, f"llvm.fma.v{lanes}f32", left.type, *operands)


fma = primitive(Vector, FLOATS)(multiply_add)


@primitive(Vector, FLOATS)
def where(b: Builder, mask: Value, chosen: Value, otherwise: Value) -> Value:
    return b.select(mask, broadcast(b, chosen, F32, LANES), broadcast(b, otherwise, F32, LANES))


def _larger(b: Builder, left: Value, right: Value) -> Value:
    right = broadcast(b, right, F32, LANES)
    return b.select(b.fcmp_ordered(">", left, right), left, right)


maximum = primitive(Vector, FLOATS)(_larger)


def _across_lanes(combine: Emitter) -> Emitter:
    def emit(b: Builder, vector: Value) -> Value:
        distance = LANES
        while distance := distance // 2:
            vector = combine(b, vector, shuffle(b, vector, vector, [lane ^ distance for lane in range(LANES)]))
        return b.extract_element(vector, I32(0))

    return emit


lane_sum = primitive(Vector, types.float32)(_across_lanes(lambda b, left, right: b.fadd(left, right)))
lane_max = primitive(Vector, types.float32)(_across_lanes(_larger))


@primitive(Vector, types.boolean)
def any_lane(b: Builder, mask: Value) -> Value:
    bits = b.bitcast(mask, ir.IntType(LANES))
    return b.icmp_unsigned("!=", bits, bits.type(0))


@primitive(Vector, WORDS)
def bits_of(b: Builder, floats: Value) -> Value:
    return b.bitcast(floats, _vector_of(I32))


@primitive(Vector, FLOATS)
def from_bits(b: Builder, words: Value) -> Value:
    return b.bitcast(words, _vector_of(F32))


@primitive(Vector, FLOATS)
def to_floats(b: Builder, words: Value) -> Value:
    return b.sitofp(words, _vector_of(F32))
