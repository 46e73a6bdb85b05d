"""Checks the kernels of encoders and of pooling: a few sequences in one step, and each in a step of its own."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from ...protocol.pooling import PoolingMode
from ..kernels.interface import ENCODER_TILE, Kernels
from ..layers.full_attention import encoder_tiles
from .comparison import Comparison, tolerance
from .inputs import Inputs, to_device, unwritten
from .shapes import EncoderShapes

LENGTHS = 1, 37, ENCODER_TILE + 100, 16
NORM_EPS = 1e-2  # so large that it matters

Operation = Callable[[Kernels, Tensor, Sequence[int]], Tensor]  # from sequences of these lengths, on the device


def encoder_checks(ops: Kernels, reference: Kernels, encoder: EncoderShapes) -> dict[str, Callable[[], Comparison]]:
    size = encoder.heads * encoder.head_dim
    check = partial(_check, ops, reference)
    attention = f"full_attention, {encoder.heads} heads of {encoder.head_dim}"
    return {
        attention: partial(check, partial(_attend, encoder), 3 * size),
        f"layer_norm, rows of {encoder.hidden_size}": partial(check, _layer_norm, encoder.hidden_size),
        f"activate, {encoder.activation}": partial(check, partial(_activate, encoder), encoder.hidden_size),
    }


def check_pooling(ops: Kernels, reference: Kernels, mode: PoolingMode, hidden_size: int) -> Comparison:
    return _check(ops, reference, partial(_pool, mode), hidden_size)


def _check(ops: Kernels, reference: Kernels, operation: Operation, width: int) -> Comparison:
    device = ops.device
    x = Inputs(ops.dtype).activations(sum(LENGTHS), width)
    together = operation(ops, to_device(device, x), LENGTHS)
    alone = torch.cat([operation(ops, to_device(device, rows), [len(rows)]) for rows in x.split(list(LENGTHS))])
    comparison = Comparison(2 * tolerance(ops))
    comparison.against_reference(device, together, device.put(operation(reference, x, LENGTHS)))
    comparison.against_itself(device, together, alone, "beside other sequences")
    return comparison


def _pool(mode: PoolingMode, ops: Kernels, x: Tensor, lengths: Sequence[int]) -> Tensor:
    firsts = [0, *accumulate(lengths)]
    runs = torch.tensor([(firsts[slot], length, slot, 0) for slot, length in enumerate(lengths)], dtype=torch.int32)
    totals, out = (unwritten(ops.device, [len(lengths), x.shape[1]], torch.float32) for _ in range(2))
    ops.pool(x, mode, to_device(ops.device, runs), totals, out)
    return out


def _attend(encoder: EncoderShapes, ops: Kernels, qkv: Tensor, lengths: Sequence[int]) -> Tensor:
    tiles = to_device(ops.device, torch.tensor(encoder_tiles(lengths), dtype=torch.int32))
    out = unwritten(ops.device, [len(qkv), qkv.shape[1] // 3], ops.operand_dtype)
    ops.full_attention(qkv, encoder.heads, encoder.head_dim**-0.5, tiles, out)
    return out


def _layer_norm(ops: Kernels, x: Tensor, _: Sequence[int]) -> Tensor:
    weight, bias = (to_device(ops.device, row) for row in Inputs(torch.float32).normal(2, x.shape[1]))
    out = unwritten(ops.device, x.shape, torch.float32)
    ops.layer_norm(x, weight, bias, NORM_EPS, out)
    return out


def _activate(encoder: EncoderShapes, ops: Kernels, x: Tensor, _: Sequence[int]) -> Tensor:
    out = unwritten(ops.device, x.shape, ops.operand_dtype)
    ops.activate(x, encoder.activation, out)
    return out
