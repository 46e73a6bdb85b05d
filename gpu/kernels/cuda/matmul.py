"""Matrix products. Each output is one chain of tensor-core steps, in the order of the depth: the depth is never split.

The weights are the left operand. That puts the rows on the side of the instruction whose length is free, so one row
and a thousand go through the same kind of instruction, and a single row wastes little of it.

A line is a row of the weights. In a gated matrix, the lines of gates and of ups take turns, PAIRED at a time. A tensor
core then leaves an output's gate and its up in the same thread.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from .chaining import await_earlier_kernels
from .formats import Rounded, read_block, widen
from .packed import PackedFields, read_codes, read_nvfp4, read_weights

PAIRED = constexpr(8)
BAND = constexpr(2048)  # rows that go through all the weights together, and stay in the L2 cache meanwhile


@triton.jit
def _activate(gate: tensor, up: tensor, ACTIVATION: constexpr, ALPHA: constexpr, LIMIT: constexpr) -> tensor:
    steepness = gate
    if ACTIVATION == "clamped_swiglu":  # NaN stays NaN
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up)) + 1
        steepness = ALPHA * gate
    if ACTIVATION == "gelu_tanh":  # as (1 + tanh(x)) / 2 is sigmoid(2x)
        steepness = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)
    return gate / (1 + tl.exp(-steepness)) * up


@triton.jit
def _finish(
    sums: tensor, bias: tensor, first_line: tensor, outputs: tensor, out_rows: tensor, real_rows: tensor,
    ACTIVATION: constexpr, ALPHA: constexpr, LIMIT: constexpr, ADD: constexpr,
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
        sums = _activate(gates, ups, ACTIVATION, ALPHA, LIMIT).reshape(LINES // 2, ROWS)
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
    x: tensor, x_stride: tensor, rounded: Rounded, rows: tensor, batches: tensor, weight: tensor,
    weight_address: tensor, fields: PackedFields, bias: tensor, lines: tensor, outputs: tensor, depth: tensor,
    out: tensor, out_stride: tensor,
    ACTIVATION: constexpr, ALPHA: constexpr, LIMIT: constexpr, ADD: constexpr, SCALING: constexpr,
    PER_BYTE: constexpr, CODES: constexpr, GROUP: constexpr, BLOCK: constexpr, EXPONENTS: constexpr,
    LINES: constexpr, ROWS: constexpr, DEPTH: constexpr, BULK: constexpr, PREFETCH: constexpr, CHAINED: constexpr,
) -> None:  # fmt: skip
    """The grid is (tile, head), or with `batches`, (tile of lines, expert's run).

    `rounded` has the scales of `x`, if that is in fp8. SCALING says where the scales of packed weights are applied:

    - "sums": the codes are multiplied as they are, and each step's products are scaled. A step lies within a group.
    - "at the end": likewise, where fp8 meets fp8 with one scale for each line and each row.
    - "nvfp4": a code times its scale is exact in 16 bits, and the line's factor scales the products.
    - "weights": the weights are computed, and rounded to the type of `x`. This is for small groups.
    """
    if batches is None:
        matrix = tl.program_id(1)
        first_row, first_line = _place_in_bands(rows, lines, ROWS, LINES)
        end_row = tl.minimum(first_row + ROWS, rows)
        if CHAINED and PREFETCH:
            width = depth // PER_BYTE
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
        if bias is not None:
            bias += matrix * lines

    first, end = matrix * lines + first_line, (matrix + 1) * lines  # among the lines of the whole stack
    tile_lines = tl.minimum(first + tl.arange(0, LINES)[:, None], end - 1).to(tl.int64)
    for start in range(first_row, end_row, ROWS):
        tile_rows = (start + tl.arange(0, ROWS)[None, :]).to(tl.int64)
        real_rows = tile_rows < end_row
        sums = tl.zeros([LINES, ROWS], tl.float32)
        for at in range(0, depth, DEPTH):
            values = read_block(x, x_stride, start, end_row, at, depth, ROWS, DEPTH, BULK).T
            if SCALING is None or SCALING == "at the end":
                weights = read_block(weight, depth, first, end, at, depth, LINES, DEPTH, BULK)
                sums = tl.dot(weights, values, sums, "ieee")
            else:
                if SCALING == "sums":
                    weights = read_codes(weight, fields, first, end, at, depth, LINES, DEPTH, CODES, GROUP, BULK)
                    scale = tl.load(fields.scales + tile_lines * tl.cdiv(depth, GROUP) + at // GROUP).to(tl.float32)
                    if rounded is not None:
                        scale *= tl.load(rounded.scales + at // GROUP * rounded.scales_stride + tile_rows)
                elif SCALING == "nvfp4":
                    weights = read_nvfp4(weight, fields, first, end, at, depth, LINES, DEPTH, GROUP, BULK)
                    scale = tl.load(fields.factors + tile_lines)
                else:
                    weights = read_weights(
                        weight, fields, first, end, at, depth, LINES, DEPTH, CODES, GROUP, BLOCK, EXPONENTS, BULK
                    )
                    scale = tl.full([LINES, 1], 1, tl.float32)
                # Scaling each step's products, even by one, waits for them. Otherwise, on sm_90, ptxas lets the next
                # step's weights overwrite the registers that the tensor cores are still reading.
                products = tl.dot(widen(weights, values.dtype), values, input_precision="ieee")
                sums = tl.fma(products, tl.broadcast_to(scale, sums.shape), sums)
        if SCALING == "at the end":
            sums *= tl.load(rounded.scales + tile_rows)
            sums *= tl.load(fields.scales + tile_lines).to(tl.float32)
        if (SCALING == "at the end" or SCALING == "sums") and fields.factors is not None:
            sums *= tl.load(fields.factors + tile_lines).to(tl.float32)
        out_rows = out + tile_rows * out_stride
        _finish(sums, bias, first_line, outputs, out_rows, real_rows, ACTIVATION, ALPHA, LIMIT, ADD)


@triton.jit
def finish(
    products: tensor, bias: tensor, lines: tensor, outputs: tensor, out: tensor, out_stride: tensor,
    ACTIVATION: constexpr, ALPHA: constexpr, LIMIT: constexpr, ADD: constexpr, CHUNK: constexpr, CHAINED: constexpr,
) -> None:  # fmt: skip
    """What `multiply` does with its sums, for those that cuBLAS has made."""
    await_earlier_kernels(CHAINED)
    row = tl.program_id(0).to(tl.int64)
    first_line = tl.program_id(1) * CHUNK
    tile_lines = first_line + tl.arange(0, CHUNK)[:, None]
    sums = tl.load(products + row * lines + tile_lines, tile_lines < lines).to(tl.float32)
    _finish(sums, bias, first_line, outputs, out + row * out_stride, True, ACTIVATION, ALPHA, LIMIT, ADD)


@triton.jit
def gate(
    gates_and_ups: tensor, outputs: tensor, out: tensor, out_stride: tensor,
    ACTIVATION: constexpr, ALPHA: constexpr, LIMIT: constexpr, CHUNK: constexpr, CHAINED: constexpr,
) -> None:  # fmt: skip
    """The activation by itself, for rows that have all their gates before their ups."""
    await_earlier_kernels(CHAINED)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    inside = columns < outputs
    gates = gates_and_ups + row * 2 * outputs + columns
    gated = _activate(tl.load(gates, inside), tl.load(gates + outputs, inside), ACTIVATION, ALPHA, LIMIT)
    tl.store(out + row * out_stride + columns, gated.to(out.dtype.element_ty), inside)
