"""The `quantization` option: rounding a checkpoint's weights as they load.

No step adds up floats, so every machine rounds alike.
"""

import re
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from .quantised import INT4, INT8, Quantised, Scheme, join

VOCABULARY = re.compile(r"embed_tokens|embeddings|lm_head")
WEIGHTS_AT_ONCE = 2**18  # in float32 they stay in the cache
TINY = 1e-30  # is divided by in place of zero


def rounding_for(option: str | None, name: str, inputs: int) -> Scheme | None:
    """The scheme that the option gives a matrix. The vocabulary's matrices are too sensitive for four bits."""
    if option is None:
        return None
    four_bits = option == "int4" and not VOCABULARY.search(name) and inputs % INT4.codes.alignment == 0
    return INT4 if four_bits else INT8


def quantise(weight: Tensor, scheme: Scheme) -> Quantised:
    """To the nearest. `scheme` is one that `rounding_for` gave."""
    method: Callable[[Tensor], Quantised] = {INT8: _to_int8, INT4: _to_int4}[scheme]
    joined = join([method(rows.float()) for rows in weight.split(max(WEIGHTS_AT_ONCE // weight.shape[1], 1))])
    assert isinstance(joined, Quantised)
    return joined


def _to_int8(weight: Tensor) -> Quantised:
    """Each group's largest weight is at 127."""
    groups = _in_runs(weight, INT8.group)
    scales = groups.abs().amax(-1) / 127
    codes = (groups / scales[..., None].clamp(min=TINY)).round_().to(torch.int8).flatten(1)
    return Quantised(INT8, codes[:, : weight.shape[1]], scales, scales.new_ones(len(weight), 1))


def _to_int4(weight: Tensor) -> Quantised:
    """The sixteen levels run from each group's smallest weight to its largest."""
    groups = _in_runs(weight, INT4.group)
    minimums, minimum_factors, lowest = _in_two_levels(groups.amin(-1))
    scales, factors, steps = _in_two_levels((groups.amax(-1) - lowest).clamp_(min=0) / 15)
    levels = (groups - lowest[..., None]).div_(steps[..., None].clamp(min=TINY)).round_().clamp_(0, 15)
    pairs = levels.to(torch.uint8).flatten(1)[:, : weight.shape[1]].view(torch.int16)
    codes = (pairs | pairs >> 4).to(torch.uint8)
    return Quantised(INT4, codes, scales, factors, minimums=minimums, minimum_factors=minimum_factors)


def _in_two_levels(by_group: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """An int8 for each group and a factor for each block, and the numbers that those stand for."""
    blocks = _in_runs(by_group, INT4.block // INT4.group)
    factors = (blocks.abs().amax(-1) / 127).bfloat16()
    exact_factors = factors.float()[..., None]
    multiples = (blocks / exact_factors.clamp(min=TINY)).round_().clamp_(-127, 127)
    count = by_group.shape[1]
    return multiples.to(torch.int8).flatten(1)[:, :count], factors, (multiples * exact_factors).flatten(1)[:, :count]


def _in_runs(rows: Tensor, length: int) -> Tensor:
    """[rows, runs, length], padded with zeros."""
    if missing := -rows.shape[1] % length:
        rows = functional.pad(rows, (0, missing))
    return torch.unflatten(rows, 1, (-1, length))
