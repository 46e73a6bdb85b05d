"""Quantised panels. Scales lie among the codes, so a matrix is read as one stream, and a panel describes itself:

    a line       two int32: the lines of codes in a group, and in the whole panel
    four lines   each column's factor
    each group   each column's scale, in four lines or as fp8 in one; then a line of codes for each step of the depth

A line is PANEL bytes. One of fp4 holds two steps.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from ...weights.quantised import FP4, FP8, Quantised
from .simd import F16, F32, FP4_PAIR, FP8_OVER_HALF, I8, I16, INT8, Builder, Value, lanes_of
from .target import LANES, PANEL

FACTORS, GROUPS = 1, 5  # the lines at which they begin
# The dtype tells a kernel which codes a matrix has. Plain fp8 is taken: it is a KV pool's.
TAGS = {torch.int8: torch.int8, FP8: torch.uint8, FP4: torch.float4_e2m1fn_x2}
# Short floats are decoded by putting their bits into a float16, which gives their value divided by this.
UNITS = {torch.int8: 1.0, FP8: FP8_OVER_HALF, FP4: 2.0**14}


def as_panels(weight: Quantised, as_strips: Callable[[Tensor], Tensor]) -> Tensor:
    """[strips, 2, lines, PANEL] bytes."""

    def laid_out(columns: Tensor) -> Tensor:
        words = columns.view(torch.uint8 if columns.element_size() == 1 else torch.int32)
        return as_strips(words).transpose(2, 3).contiguous().view(torch.uint8)

    scheme = weight.scheme
    lines = weight.codes.shape[1]
    groups = weight.scales.shape[1]
    group = min(scheme.group // scheme.per_byte, lines)
    missing = groups * group - lines
    codes = functional.pad(laid_out(weight.codes), (0, 0, 0, missing)).unflatten(2, (groups, group)).flatten(3)
    body = torch.cat([laid_out(weight.scales), codes], 3).flatten(2)
    factors = laid_out(weight.factors[:, None] * UNITS[scheme.codes]).flatten(2)
    sizes = functional.pad(torch.tensor([group, lines], dtype=torch.int32).view(torch.uint8), (0, PANEL - 8))
    panels = torch.cat([sizes.expand(len(body), 2, -1), factors, body[..., : body.shape[2] - missing * PANEL]], 2)
    return panels.view(len(panels), 2, -1, PANEL)


def decode(b: Builder, line: Value, step: int) -> list[Value]:
    """A line's codes for one step, over their unit, as two vectors."""
    kind = line.type.pointee
    halves = lanes_of(I16)
    vectors = []
    for at in (0, LANES):
        codes = b.load(b.bitcast(b.gep(line, [I16(at)]), lanes_of(I8).as_pointer()), align=1)
        if kind == INT8:
            vectors.append(b.sitofp(codes, lanes_of(F32)))
            continue
        bits = b.sext(codes, halves)
        if kind == FP4_PAIR:
            bits = b.and_(b.ashr(b.shl(bits, halves(12 - 4 * step)), halves(3)), halves(0x8E00 - 2**16))
        else:
            bits = b.and_(b.shl(bits, halves(7)), halves(~0x4000))
        vectors.append(b.fpext(b.bitcast(bits, lanes_of(F16)), lanes_of(F32)))
    return vectors
