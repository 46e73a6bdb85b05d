"""Matrix products. Each output is one chain of tensor-core steps, in the order of the depth: the depth is never split.

The weights are the left operand. That puts the rows on the side of the instruction whose length is free, so one row
and a thousand go through the same kind of instruction, and a single row wastes little of it.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor


@triton.jit
def load_weights(weight: tensor, outputs: tensor, inputs: tensor, depth: tensor, mask: tensor) -> tensor:
    """weight[outputs, inputs]. No other kernel knows how a matrix is stored."""
    return tl.load(weight + outputs.to(tl.int64) * depth + inputs, mask, other=0.0)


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
    x: tensor, x_stride: tensor, rows: tensor, batches: tensor, weight: tensor, bias: tensor, outputs: tensor,
    depth: tensor, out: tensor, out_stride: tensor,
    ACTIVATION: constexpr, ADD: constexpr, OUTPUTS: constexpr, ROWS: constexpr, DEPTH: constexpr,
) -> None:  # fmt: skip
    """The grid is (tile of rows, or expert's run; tile of outputs; head). A gated matrix's ups follow its gates."""
    head = tl.program_id(2)
    if batches is None:
        matrix, first = head, tl.program_id(0) * ROWS
        end = tl.minimum(first + ROWS, rows)
    else:
        batch = batches + 3 * tl.program_id(0)
        matrix, first = tl.load(batch), tl.load(batch + 1)
        end = first + tl.load(batch + 2)
    columns = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    lines = matrix * outputs * (1 if ACTIVATION is None else 2) + columns
    for start in range(first, end, ROWS):
        own = (start + tl.arange(0, ROWS)[None, :]).to(tl.int64)
        sums, ups = tl.zeros([OUTPUTS, ROWS], tl.float32), tl.zeros([OUTPUTS, ROWS], tl.float32)
        for at in range(0, depth, DEPTH):
            inputs = at + tl.arange(0, DEPTH)
            down, across = inputs[:, None], inputs[None, :]
            values = tl.load(x + own * x_stride + head * depth + down, (own < end) & (down < depth), other=0.0)
            inside = (columns < outputs) & (across < depth)
            sums = tl.dot(load_weights(weight, lines, across, depth, inside), values, sums, "ieee")
            if ACTIVATION is not None:
                ups = tl.dot(load_weights(weight, lines + outputs, across, depth, inside), values, ups, "ieee")
        places = out + own * out_stride + head * outputs + columns
        _finish(sums, ups, bias, columns, outputs, places, (own < end) & (columns < outputs), ACTIVATION, ADD)


@triton.jit
def finish(
    products: tensor, bias: tensor, outputs: tensor, out: tensor, out_stride: tensor,
    ACTIVATION: constexpr, ADD: constexpr, CHUNK: constexpr,
) -> None:  # fmt: skip
    """What `multiply` does with its sums, for those that cuBLAS has made."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    own, inside = products + row * outputs * (1 if ACTIVATION is None else 2) + columns, columns < outputs
    sums = tl.load(own, inside).to(tl.float32)
    ups = sums if ACTIVATION is None else tl.load(own + outputs, inside).to(tl.float32)
    _finish(sums, ups, bias, columns, outputs, out + row * out_stride + columns, inside, ACTIVATION, ADD)


@triton.jit(do_not_specialize=["seats", "positions"])
def embed(
    tokens: tensor, tokens_stride: tensor, seats: tensor, positions: tensor, table: tensor, width: tensor,
    scale: tensor, out: tensor, out_stride: tensor, CHUNK: constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    token = tl.load(tokens + tl.load(seats + row).to(tl.int64) * tokens_stride + tl.load(positions + row))
    values = load_weights(table, token, columns, width, columns < width).to(tl.float32) * scale
    tl.store(out + row * out_stride + columns, values, columns < width)
