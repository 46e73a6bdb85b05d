"""The reference's operations that are there for encoders and pooling."""

from typing import assert_never

import torch
from torch import Tensor
from torch.nn import functional

from ...protocol.pooling import PoolingMode
from .options import PlainActivation


def activated(x: Tensor, activation: PlainActivation) -> Tensor:
    match activation:
        case PlainActivation.GELU:
            return functional.gelu(x)
        case PlainActivation.GELU_TANH:
            return functional.gelu(x, approximate="tanh")
        case PlainActivation.SILU:
            return functional.silu(x)
        case PlainActivation.RELU:
            return x.relu()
        case PlainActivation.RELU_SQUARED:
            return x.relu().square()
        case PlainActivation.TANH:
            return x.tanh()
        case _:
            assert_never(activation)


def full_attention(qkv: Tensor, heads: int, scale: float, tiles: Tensor, out: Tensor) -> None:
    queries, keys, values = qkv.unflatten(1, (3, heads, -1)).unbind(1)
    for first_row, count, first_key, length in tiles.tolist():
        rows = slice(first_row, first_row + count)
        seen = slice(first_key, first_key + length)
        weights = (torch.einsum("qhd,khd->hqk", queries[rows], keys[seen]) * scale).softmax(-1)
        out[rows] = torch.einsum("hqk,khd->qhd", weights, values[seen]).flatten(1)


def pool(x: Tensor, mode: PoolingMode, runs: Tensor, totals: Tensor, out: Tensor) -> None:
    for run, (first_row, count, slot, start) in enumerate(runs.tolist()):
        rows = x[first_row : first_row + count]
        end = start + count
        if mode is PoolingMode.WEIGHTED_MEAN:
            rows = rows * torch.arange(start + 1, end + 1)[:, None]
        if start:
            rows = torch.cat([totals[slot, None], rows])
        match mode:
            case PoolingMode.CLS:
                total, divisor = rows[0], 1.0
            case PoolingMode.LAST_TOKEN:
                total, divisor = rows[-1], 1.0
            case PoolingMode.MAX:
                total, divisor = rows.amax(0), 1.0
            case PoolingMode.MEAN:
                total, divisor = rows.sum(0), end
            case PoolingMode.MEAN_SQRT_LEN:
                total, divisor = rows.sum(0), end**0.5
            case PoolingMode.WEIGHTED_MEAN:
                total, divisor = rows.sum(0), end * (end + 1) / 2
            case _:
                assert_never(mode)
        totals[slot] = total
        out[run] = total / divisor
