"""Panels of fp8 weights. Scales lie among the codes, so a matrix is read as one stream, and a panel describes itself:

    a line       two int32: the lines of codes in a group, and in the whole panel
    four lines   each column's factor
    each group   each column's scale, in four lines; then a line of codes for each step of the depth

A line is PANEL bytes.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from ...weights.quantised import Quantised
from .simd import F16, F32, FP8_OVER_HALF, I8, I16, Builder, Value, lanes_of
from .target import PANEL, REGISTER_LANES

FACTORS, GROUPS = 1, 5  # the lines at which they begin
SCALE_LINES = 4
TAG = torch.uint8  # tells a kernel that a matrix is in these panels. Plain fp8 is taken: it is a KV pool's.


def as_panels(weight: Quantised, as_strips: Callable[[Tensor], Tensor]) -> Tensor:
    """[strips, 2, lines, PANEL] bytes."""

    def laid_out(columns: Tensor) -> Tensor:
        words = columns.view(torch.uint8 if columns.element_size() == 1 else torch.int32)
        return as_strips(words).transpose(2, 3).contiguous().view(torch.uint8)

    assert weight.factors is not None
    lines = weight.codes.shape[1]
    groups = weight.scales.shape[1]
    group = min(weight.scheme.group, lines)
    missing = groups * group - lines
    codes = functional.pad(laid_out(weight.codes), (0, 0, 0, missing)).unflatten(2, (groups, group)).flatten(3)
    body = torch.cat([laid_out(weight.scales), codes], 3).flatten(2)
    factors = laid_out(weight.factors * FP8_OVER_HALF).flatten(2)
    sizes = functional.pad(torch.tensor([group, lines], dtype=torch.int32).view(torch.uint8), (0, PANEL - 8))
    panels = torch.cat([sizes.expand(len(body), 2, -1), factors, body[..., : body.shape[2] - missing * PANEL]], 2)
    return panels.view(len(panels), 2, -1, PANEL)


def decode(b: Builder, line: Value) -> list[Value]:
    """A line's codes, divided by FP8_OVER_HALF, as two vectors."""
    halves = lanes_of(I16)
    vectors = []
    for at in (0, REGISTER_LANES):
        codes = b.load(b.bitcast(b.gep(line, [I16(at)]), lanes_of(I8).as_pointer()), align=1)
        bits = b.and_(b.shl(b.sext(codes, halves), halves(7)), halves(~0x4000))
        vectors.append(b.fpext(b.bitcast(bits, lanes_of(F16)), lanes_of(F32)))
    return vectors
