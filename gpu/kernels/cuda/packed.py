"""Reading the packed form of `gpu/weights/quantised.py`, a block of LINES by DEPTH weights at a time.

CODES is the value of the scheme's `Codes`. GROUP and BLOCK are how many columns share a scale and a factor. With
EXPONENTS, the scales are powers of two. Beyond a matrix's last line or column, all results are finite.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from ...weights.codes import TABLES, Codes
from .chaining import await_earlier_kernels
from .formats import read_block, widen, widen_fp4

# The sixteen levels, a byte each, in two words.
_IQ4_LEVELS = bytes(level % 256 for level in TABLES[Codes.IQ4])
IQ4_FIRST_HALF = constexpr(int.from_bytes(_IQ4_LEVELS[:8], "little", signed=True))
IQ4_SECOND_HALF = constexpr(int.from_bytes(_IQ4_LEVELS[8:], "little", signed=True))


class PackedFields(NamedTuple):
    """The tensors of a `Quantised` besides its codes. Those that its scheme lacks are None."""

    scales: tensor = None
    factors: tensor = None
    high_bits: tensor = None
    zero_points: tensor = None
    minimums: tensor = None
    minimum_factors: tensor = None


@triton.jit
def _read_field(
    field: tensor, first: tensor, end: tensor, at: tensor, depth: tensor,
    LINES: constexpr, DEPTH: constexpr, COLUMNS: constexpr,
) -> tensor:  # fmt: skip
    """The block's part of a tensor that has an element for so many COLUMNS."""
    width = tl.cdiv(depth, COLUMNS)
    return read_block(field, width, first, end, at // COLUMNS, width, LINES, (DEPTH + COLUMNS - 1) // COLUMNS, False)


@triton.jit
def _repeat(x: tensor, WIDTH: constexpr) -> tensor:
    """Each column as often as it takes to make WIDTH of them."""
    LINES: constexpr = x.shape[0]
    COUNT: constexpr = x.shape[1]
    return tl.broadcast_to(x[:, :, None], (LINES, COUNT, WIDTH // COUNT)).reshape(LINES, WIDTH)


@triton.jit
def _read_high_bits(
    high_bits: tensor, first: tensor, end: tensor, at: tensor, depth: tensor,
    LINES: constexpr, DEPTH: constexpr, BITS: constexpr,
) -> tensor:  # fmt: skip
    PER_WORD: constexpr = 32 // BITS
    words = _read_field(high_bits, first, end, at, depth, LINES, DEPTH, PER_WORD)
    columns = tl.arange(0, PER_WORD)
    shifts = columns % 8 // 2 * 8 + (columns // 8 * 2 + columns % 2) * BITS
    return (words[:, :, None] >> shifts[None, None, :] & (1 << BITS) - 1).reshape(LINES, DEPTH).to(tl.uint16)


@triton.jit
def read_codes(
    codes: tensor, fields: PackedFields, first: tensor, end: tensor, at: tensor, depth: tensor,
    LINES: constexpr, DEPTH: constexpr, CODES: constexpr, GROUP: constexpr, BULK: constexpr,
) -> tensor:  # fmt: skip
    """Their values, less their zero points. `widen` makes either 16-bit type of them, exactly."""
    if CODES == "fp8" or CODES == "int8":
        values = read_block(codes, depth, first, end, at, depth, LINES, DEPTH, BULK)
    else:
        pairs = read_block(codes, depth // 2, first, end, at // 2, depth // 2, LINES, DEPTH // 2, BULK)
        low = tl.interleave(pairs & 15, pairs >> 4).to(tl.uint16)
        if CODES == "fp4":
            values = widen_fp4(low)
        elif CODES == "iq4":
            levels = tl.where(low < 8, IQ4_FIRST_HALF, IQ4_SECOND_HALF)
            values = (levels >> (low & 7).to(tl.int64) * 8).to(tl.int8)
        else:
            HIGH_BITS: constexpr = 0 if CODES == "uint4" else 1 if CODES == "uint5" else 2
            if HIGH_BITS:
                low |= _read_high_bits(fields.high_bits, first, end, at, depth, LINES, DEPTH, HIGH_BITS) << 4
            CENTRE: constexpr = 8 << HIGH_BITS if fields.zero_points is None and fields.minimums is None else 0
            # These are the bits of 1024 plus the code, which is quicker than to convert an integer.
            values = (low | 0x6400).to(tl.float16, bitcast=True) - (1024.0 + CENTRE)
    if fields.zero_points is not None:
        zero_points = _read_field(fields.zero_points, first, end, at, depth, LINES, DEPTH, GROUP)
        values = values.to(tl.float16) - _repeat(zero_points.to(tl.float16), DEPTH)
    return values


@triton.jit
def read_nvfp4(
    codes: tensor, fields: PackedFields, first: tensor, end: tensor, at: tensor, depth: tensor,
    LINES: constexpr, DEPTH: constexpr, GROUP: constexpr, BULK: constexpr,
) -> tensor:  # fmt: skip
    """Codes times their fp8 scales, without the factors. Such a product has six bits, so it is exact."""
    scales = widen(_read_field(fields.scales, first, end, at, depth, LINES, DEPTH, GROUP), tl.float16)
    return read_codes(codes, fields, first, end, at, depth, LINES, DEPTH, "fp4", GROUP, BULK) * _repeat(scales, DEPTH)


@triton.jit
def _read_scales(
    scales: tensor, factors: tensor, first: tensor, end: tensor, at: tensor, depth: tensor,
    LINES: constexpr, DEPTH: constexpr, GROUP: constexpr, BLOCK: constexpr, EXPONENTS: constexpr,
) -> tensor:  # fmt: skip
    """Or minimums. There is one for each weight, with its factor applied."""
    stored = _read_field(scales, first, end, at, depth, LINES, DEPTH, GROUP)
    if EXPONENTS:  # the smallest is not a normal float
        by_group = tl.maximum(stored.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    else:
        by_group = widen(stored, tl.float32)
    if factors is not None:
        by_block = _read_field(factors, first, end, at, depth, LINES, DEPTH, BLOCK).to(tl.float32)
        by_group *= _repeat(by_block, by_group.shape[1])
    return _repeat(by_group, DEPTH)


@triton.jit
def read_weights(
    codes: tensor, fields: PackedFields, first: tensor, end: tensor, at: tensor, depth: tensor,
    LINES: constexpr, DEPTH: constexpr, CODES: constexpr, GROUP: constexpr, BLOCK: constexpr, EXPONENTS: constexpr,
    BULK: constexpr,
) -> tensor:  # fmt: skip
    """In float32, as `unpack` gives them."""
    weights = widen(read_codes(codes, fields, first, end, at, depth, LINES, DEPTH, CODES, GROUP, BULK), tl.float32)
    weights *= _read_scales(fields.scales, fields.factors, first, end, at, depth, LINES, DEPTH, GROUP, BLOCK, EXPONENTS)
    if fields.minimums is not None:
        weights += _read_scales(
            fields.minimums, fields.minimum_factors, first, end, at, depth, LINES, DEPTH, GROUP, BLOCK, False
        )
    return weights


@triton.jit(do_not_specialize=["slots", "positions"])
def embed(
    tokens: tensor, tokens_stride: tensor, slots: tensor, positions: tensor, table: tensor, fields: PackedFields,
    width: tensor, scale: tensor, out: tensor, out_stride: tensor,
    CODES: constexpr, GROUP: constexpr, BLOCK: constexpr, EXPONENTS: constexpr, CHUNK: constexpr, CHAINED: constexpr,
) -> None:  # fmt: skip
    """The grid is (row, chunk of its columns). The table is plain if CODES is None."""
    await_earlier_kernels(CHAINED)
    row = tl.program_id(0).to(tl.int64)
    at = tl.program_id(1) * CHUNK
    token = tl.load(tokens + tl.load(slots + row).to(tl.int64) * tokens_stride + tl.load(positions + row))
    if CODES is None:
        values = read_block(table, width, token, token + 1, at, width, 1, CHUNK, False).to(tl.float32)
    else:
        values = read_weights(
            table, fields, token, token + 1, at, width, 1, CHUNK, CODES, GROUP, BLOCK, EXPONENTS, False
        )
    columns = at + tl.arange(0, CHUNK)[None, :]
    tl.store(out + row * out_stride + columns, values * scale, columns < width)
