"""Matrix products. Each output is one chain of tensor-core steps, in the order of the depth: the depth is never split.

The weights are the left operand. That puts the rows on the side of the instruction whose length is free, so one row
and a thousand go through the same kind of instruction, and a single row wastes little of it.

A line is a row of the weights. In a gated matrix, the lines of gates and of ups take turns, PAIRED at a time. A tensor
core then leaves an output's gate and its up in the same thread.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from .chaining import await_earlier_kernels
from .formats import widen, widen_fp4

PAIRED = constexpr(8)
BAND = constexpr(2048)  # rows that go through all the weights together, and stay in the L2 cache meanwhile


class Scales(NamedTuple):
    """All are None for plain weights."""

    groups: tensor  # of a `Quantised`
    factors: tensor
    rows: tensor  # of a `Rounded`, or None if the activations are not in fp8
    rows_stride: tensor


@triton.jit
def _read(
    source: tensor, stride: tensor, first: tensor, end: tensor, at: tensor, depth: tensor,
    COUNT: constexpr, DEPTH: constexpr, BULK: constexpr,
) -> tensor:  # fmt: skip
    """A block of a matrix, with zeros beyond its depth. With BULK, `source` is a descriptor for the copy engine."""
    if BULK:
        block = source.load([first, at])
    else:
        lines = first + tl.arange(0, COUNT)[:, None]
        columns = at + tl.arange(0, DEPTH)[None, :]
        block = tl.load(source + lines.to(tl.int64) * stride + columns, (lines < end) & (columns < depth), other=0.0)
    return block


@triton.jit
def _read_fp4(
    weight: tensor, scales: tensor, first: tensor, end: tensor, at: tensor, depth: tensor,
    LINES: constexpr, DEPTH: constexpr, GROUP: constexpr, BULK: constexpr,
) -> tensor:  # fmt: skip
    """Times their fp8 scales. Such a product has six bits, so it is exact."""
    pairs = _read(weight, depth // 2, first, end, at // 2, depth // 2, LINES, DEPTH // 2, BULK)
    groups = tl.cdiv(depth, GROUP)
    group_scales = _read(scales, groups, first, end, at // GROUP, groups, LINES, DEPTH // GROUP, False)
    scaled = widen_fp4(pairs).reshape(LINES, DEPTH // GROUP, GROUP) * widen(group_scales, tl.float16)[:, :, None]
    return scaled.reshape(LINES, DEPTH)


@triton.jit
def _add_scaled(sums: tensor, products: tensor, scale: tensor) -> tensor:
    return tl.fma(products, tl.broadcast_to(scale, sums.shape), sums)


@triton.jit
def _activate(gate: tensor, ACTIVATION: constexpr) -> tensor:
    steepness = gate
    if ACTIVATION == "gelu_tanh":  # as (1 + tanh(x)) / 2 is sigmoid(2x)
        steepness = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)
    return gate / (1 + tl.exp(-steepness))


@triton.jit
def _finish(
    sums: tensor, bias: tensor, first_line: tensor, outputs: tensor, out_rows: tensor, real_rows: tensor,
    ACTIVATION: constexpr, ADD: constexpr,
) -> None:  # fmt: skip
    """`sums` is [lines, rows]. `out_rows` points to each row's first output."""
    LINES: constexpr = sums.shape[0]
    ROWS: constexpr = sums.shape[1]
    columns = first_line + tl.arange(0, LINES)[:, None]
    if bias is not None:
        lines = outputs if ACTIVATION is None else 2 * PAIRED * tl.cdiv(outputs, PAIRED)
        sums += tl.load(bias + columns, columns < lines)
    if ACTIVATION is not None:
        gates, ups = sums.reshape(LINES // (2 * PAIRED), 2, PAIRED, ROWS).permute(0, 2, 3, 1).split()
        sums = (_activate(gates, ACTIVATION) * ups).reshape(LINES // 2, ROWS)
        columns = first_line // (2 * PAIRED) * PAIRED + tl.arange(0, LINES // 2)[:, None]
        columns = tl.max_contiguous(tl.multiple_of(columns, [LINES // 2, 1]), [LINES // 2, 1])
    places = out_rows + columns
    mask = real_rows & (columns < outputs)
    if ADD:  # no other program adds to these places, but this way nothing is loaded or waited for
        tl.atomic_add(places, sums, mask, sem="relaxed")
    else:
        tl.store(places, sums.to(places.dtype.element_ty), mask)


@triton.jit
def _place_in_bands(rows: tensor, lines: tensor, ROWS: constexpr, LINES: constexpr) -> tuple[tensor, tensor]:
    """This program's first row and first line. Neighbours have the same lines."""
    TALL: constexpr = BAND // ROWS
    per_band = TALL * tl.cdiv(lines, LINES)
    above = tl.program_id(0) // per_band * TALL
    within = tl.program_id(0) % per_band
    height = tl.minimum(tl.cdiv(rows, ROWS) - above, TALL)
    return (above + within % height) * ROWS, within // height * LINES


@triton.jit
def _prefetch(weight: tensor, first: tensor, end: tensor, width: tensor, LINES: constexpr, BYTES: constexpr) -> None:
    """Ask the L2 cache for the start of each line, so that memory is busy while earlier kernels end."""
    CACHE_LINE: constexpr = 128
    EACH: constexpr = 8 * CACHE_LINE // weight.dtype.element_ty.primitive_bitwidth
    lines = tl.minimum(first + tl.arange(0, LINES), end - 1).to(tl.int64)
    columns = tl.minimum(tl.arange(0, BYTES // CACHE_LINE) * EACH, width - 1)
    places = weight + lines[:, None] * width + columns[None, :]
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [places], tl.int32, False, 1)


@triton.jit(do_not_specialize=["rows"])
def multiply(
    x: tensor, x_stride: tensor, rows: tensor, batches: tensor, weight: tensor, weight_address: tensor, scales: Scales,
    bias: tensor, lines: tensor, outputs: tensor, depth: tensor, out: tensor, out_stride: tensor,
    ACTIVATION: constexpr, ADD: constexpr, GROUP: constexpr, FP4: constexpr,
    LINES: constexpr, ROWS: constexpr, DEPTH: constexpr, BULK: constexpr, PREFETCH: constexpr, CHAINED: constexpr,
) -> None:  # fmt: skip
    """The grid is (tile, head), or with `batches`, (tile of lines, expert's run).

    GROUP is how many columns share a scale. It is None if there are no scales, or if fp8 meets fp8 with one scale for
    each line and each row, which can be applied after the loop.
    """
    if batches is None:
        matrix = tl.program_id(1)
        first_row, first_line = _place_in_bands(rows, lines, ROWS, LINES)
        end_row = tl.minimum(first_row + ROWS, rows)
        if CHAINED and PREFETCH:
            width = depth // 2 if FP4 else depth
            _prefetch(weight_address, matrix * lines + first_line, (matrix + 1) * lines, width, LINES, PREFETCH)
        await_earlier_kernels(CHAINED)
        if not BULK:
            x += matrix * depth
        out += matrix * outputs
    else:
        await_earlier_kernels(CHAINED)
        batch = batches + 3 * tl.program_id(1)
        matrix = tl.load(batch)
        first_row = tl.load(batch + 1)
        first_line = tl.program_id(0) * LINES
        end_row = first_row + tl.load(batch + 2)

    first, end = matrix * lines + first_line, (matrix + 1) * lines  # among the lines of the whole stack
    tile_lines = tl.minimum(first + tl.arange(0, LINES)[:, None], end - 1).to(tl.int64)
    for start in range(first_row, end_row, ROWS):
        tile_rows = (start + tl.arange(0, ROWS)[None, :]).to(tl.int64)
        real_rows = tile_rows < end_row
        sums = tl.zeros([LINES, ROWS], tl.float32)
        for at in range(0, depth, DEPTH):
            values = _read(x, x_stride, start, end_row, at, depth, ROWS, DEPTH, BULK).T
            if GROUP is None:
                sums = tl.dot(_read(weight, depth, first, end, at, depth, LINES, DEPTH, BULK), values, sums, "ieee")
            elif FP4:
                codes = _read_fp4(weight, scales.groups, first, end, at, depth, LINES, DEPTH, GROUP, BULK)
                # Scaling each step's products waits for them. Otherwise, on sm_90, ptxas lets the next step's
                # weights overwrite the registers that the tensor cores are still reading.
                products = tl.dot(codes.to(values.dtype), values, input_precision="ieee")
                sums = _add_scaled(sums, products, tl.load(scales.factors + tile_lines))
            else:
                codes = _read(weight, depth, first, end, at, depth, LINES, DEPTH, BULK)
                scale = tl.load(scales.groups + tile_lines * tl.cdiv(depth, GROUP) + at // GROUP)
                if scales.rows is not None:
                    scale *= tl.load(scales.rows + at // GROUP * scales.rows_stride + tile_rows)
                sums = _add_scaled(sums, tl.dot(widen(codes, values.dtype), values, input_precision="ieee"), scale)
        if scales.factors is not None and not FP4:
            factors = tl.load(scales.factors + tile_lines)
            if GROUP is None:
                factors *= tl.load(scales.groups + tile_lines)
                sums *= tl.load(scales.rows + tile_rows)
            sums *= factors
        _finish(sums, bias, first_line, outputs, out + tile_rows * out_stride, real_rows, ACTIVATION, ADD)


@triton.jit
def finish(
    products: tensor, bias: tensor, lines: tensor, outputs: tensor, out: tensor, out_stride: tensor,
    ACTIVATION: constexpr, ADD: constexpr, CHUNK: constexpr, CHAINED: constexpr,
) -> None:  # fmt: skip
    """What `multiply` does with its sums, for those that cuBLAS has made."""
    await_earlier_kernels(CHAINED)
    row = tl.program_id(0).to(tl.int64)
    first_line = tl.program_id(1) * CHUNK
    tile_lines = first_line + tl.arange(0, CHUNK)[:, None]
    sums = tl.load(products + row * lines + tile_lines, tile_lines < lines).to(tl.float32)
    _finish(sums, bias, first_line, outputs, out + row * out_stride, True, ACTIVATION, ADD)
