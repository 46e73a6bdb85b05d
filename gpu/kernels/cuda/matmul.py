"""Matrix products. Each output is one chain of tensor-core steps, in the order of the depth: the depth is never split.

The weights are the left operand. That puts the rows on the side of the instruction whose length is free, so one row
and a thousand go through the same kind of instruction, and a single row wastes little of it.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from .chaining import await_earlier_kernels
from .formats import widen, widen_fp4


@triton.jit
def _step(
    sums: tensor, values: tensor, value_scales: tensor, weight: tensor, scales: tensor, lines: tensor, real: tensor,
    at: tensor, depth: tensor, GROUP: constexpr, FP4: constexpr,
) -> tensor:  # fmt: skip
    """Add the products of these lines of the matrix, from `at` on. Codes reach the tensor cores exactly."""
    DEPTH: constexpr = values.shape[0]
    if FP4:  # a code times its fp8 scale has six bits
        pairs, groups = (
            (at // 2 + tl.arange(0, DEPTH // 2))[None, :],
            (at // GROUP + tl.arange(0, DEPTH // GROUP))[None, :],
        )
        codes = widen_fp4(tl.load(weight + lines * (depth // 2) + pairs, real & (pairs < depth // 2), other=0))
        own = tl.load(scales + lines * tl.cdiv(depth, GROUP) + groups, real & (groups * GROUP < depth), other=0.0)
        scaled = codes.reshape(lines.shape[0], DEPTH // GROUP, GROUP) * widen(own, tl.float16)[:, :, None]
        sums = tl.dot(scaled.reshape(lines.shape[0], DEPTH).to(values.dtype), values, sums, "ieee")
    else:
        inputs = at + tl.arange(0, DEPTH)[None, :]
        codes = tl.load(weight + lines * depth + inputs, real & (inputs < depth), other=0.0)
        if GROUP is None:
            sums = tl.dot(codes, values, sums, "ieee")
        else:
            own = tl.load(scales + lines * tl.cdiv(depth, GROUP) + at // GROUP, real, other=0.0)
            products = tl.dot(widen(codes, values.dtype), values, input_precision="ieee")
            sums += products * (own if value_scales is None else own * value_scales)
    return sums


@triton.jit
def _activate(gate: tensor, ACTIVATION: constexpr) -> tensor:
    steepness = gate
    if ACTIVATION == "gelu_tanh":  # as (1 + tanh(x)) / 2 is sigmoid(2x)
        steepness = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)
    return gate / (1 + tl.exp(-steepness))


@triton.jit
def _finish(
    sums: tensor, ups: tensor, bias: tensor, columns: tensor, outputs: tensor, places: tensor, mask: tensor,
    ACTIVATION: constexpr, ADD: constexpr,
) -> None:  # fmt: skip
    if bias is not None:
        sums += tl.load(bias + columns, columns < outputs)
        if ACTIVATION is not None:
            ups += tl.load(bias + outputs + columns, columns < outputs)
    if ACTIVATION is not None:
        sums = _activate(sums, ACTIVATION) * ups
    if ADD:
        sums += tl.load(places, mask)
    tl.store(places, sums.to(places.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["rows"])
def multiply(
    x: tensor, x_stride: tensor, x_scales: tensor, rows: tensor, batches: tensor, weight: tensor, scales: tensor,
    factors: tensor, bias: tensor, outputs: tensor, depth: tensor, out: tensor, out_stride: tensor,
    ACTIVATION: constexpr, ADD: constexpr, GROUP: constexpr, FP4: constexpr, OUTPUTS: constexpr, ROWS: constexpr,
    DEPTH: constexpr, CHAINED: constexpr,
) -> None:  # fmt: skip
    """The grid is (tile of rows, or expert's run; tile of outputs; head). A gated matrix's ups follow its gates.

    `scales`, `factors` and GROUP are a `Quantised`'s, or None. With `x_scales`, `x` is fp8.
    """
    await_earlier_kernels(CHAINED)
    head = tl.program_id(2)
    if batches is None:
        matrix, first = head, tl.program_id(0) * ROWS
        end = tl.minimum(first + ROWS, rows)
    else:
        batch = batches + 3 * tl.program_id(0)
        matrix, first = tl.load(batch), tl.load(batch + 1)
        end = first + tl.load(batch + 2)
    columns = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    lines, real = (matrix * outputs * (1 if ACTIVATION is None else 2) + columns).to(tl.int64), columns < outputs
    for start in range(first, end, ROWS):
        own = (start + tl.arange(0, ROWS)[None, :]).to(tl.int64)
        sums, ups = tl.zeros([OUTPUTS, ROWS], tl.float32), tl.zeros([OUTPUTS, ROWS], tl.float32)
        for at in range(0, depth, DEPTH):
            down, value_scales = at + tl.arange(0, DEPTH)[:, None], x_scales
            values = tl.load(x + own * x_stride + head * depth + down, (own < end) & (down < depth), other=0.0)
            if x_scales is not None:
                value_scales = tl.load(x_scales + own * tl.cdiv(depth, DEPTH) + at // DEPTH, own < end, other=0.0)
            sums = _step(sums, values, value_scales, weight, scales, lines, real, at, depth, GROUP, FP4)
            if ACTIVATION is not None:
                ups = _step(ups, values, value_scales, weight, scales, lines + outputs, real, at, depth, GROUP, FP4)
        if factors is not None:
            sums *= tl.load(factors + lines, real)
            if ACTIVATION is not None:
                ups *= tl.load(factors + lines + outputs, real)
        places = out + own * out_stride + head * outputs + columns
        _finish(sums, ups, bias, columns, outputs, places, (own < end) & real, ACTIVATION, ADD)


@triton.jit
def finish(
    products: tensor, bias: tensor, outputs: tensor, out: tensor, out_stride: tensor,
    ACTIVATION: constexpr, ADD: constexpr, CHUNK: constexpr, CHAINED: constexpr,
) -> None:  # fmt: skip
    """What `multiply` does with its sums, for those that cuBLAS has made."""
    await_earlier_kernels(CHAINED)
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    own, inside = products + row * outputs * (1 if ACTIVATION is None else 2) + columns, columns < outputs
    sums = tl.load(own, inside).to(tl.float32)
    ups = sums if ACTIVATION is None else tl.load(own + outputs, inside).to(tl.float32)
    _finish(sums, ups, bias, columns, outputs, out + row * out_stride + columns, inside, ACTIVATION, ADD)


@triton.jit(do_not_specialize=["seats", "positions"])
def embed(
    tokens: tensor, tokens_stride: tensor, seats: tensor, positions: tensor, table: tensor, width: tensor,
    scale: tensor, out: tensor, out_stride: tensor, CHUNK: constexpr, CHAINED: constexpr,
) -> None:  # fmt: skip
    await_earlier_kernels(CHAINED)
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    token = tl.load(tokens + tl.load(seats + row).to(tl.int64) * tokens_stride + tl.load(positions + row))
    values = tl.load(table + token.to(tl.int64) * width + columns, columns < width).to(tl.float32) * scale
    tl.store(out + row * out_stride + columns, values, columns < width)
