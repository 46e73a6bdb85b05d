"""The reference kernels' recurrences, in plain torch and a row at a time."""

from collections.abc import Callable
from typing import assert_never

import torch
from torch import Tensor
from torch.nn import functional

from .recurrences import Convolution, Scan, UpdateRule
from .states import StateRuns, StateUnits


def convolve(x: Tensor, convolution: Convolution, runs: StateRuns, units: StateUnits, out: Tensor) -> None:
    count = len(units)
    weights = convolution.weights.unflatten(1, (count, -1)).transpose(0, 1)

    def advance(history: Tensor, row: int) -> Tensor:
        window = torch.cat([history, x[row].view(count, 1, -1)], dim=1)
        result = (window * weights).sum(1).flatten() + convolution.bias
        out[row] = functional.silu(result) if convolution.silu else result
        return window[:, 1:]

    _walk(advance, runs, units, (convolution.width - 1, x.shape[1] // count))


def scan(qkv: Tensor, gates: Tensor, recurrence: Scan, runs: StateRuns, units: StateUnits, out: Tensor) -> None:
    heads = recurrence.heads
    key_size = recurrence.key_heads * recurrence.key_dim

    def for_each_head(vectors: Tensor) -> Tensor:
        return vectors.view(recurrence.key_heads, -1, 1).repeat_interleave(heads // recurrence.key_heads, dim=0)

    def advance(state: Tensor, row: int) -> Tensor:
        query = for_each_head(qkv[row, :key_size])
        key = for_each_head(qkv[row, key_size : 2 * key_size])
        value = qkv[row, 2 * key_size :].view(heads, -1)
        step = functional.softplus(gates[row, :heads] + recurrence.step_biases).clamp(*recurrence.step_limits)
        state = state * torch.exp(-recurrence.decay_rates * step)[:, None, None]
        match recurrence.rule:
            case UpdateRule.DELTA:
                written = gates[row, heads:, None].sigmoid() * (value - (key * state).sum(1))
            case UpdateRule.MAMBA2:
                written = step[:, None] * value
            case _:
                assert_never(recurrence.rule)
        state = state + key * written[:, None]
        out[row] = ((query * state).sum(1) + recurrence.skips[:, None] * value).flatten()
        return state

    _walk(advance, runs, units, (recurrence.key_dim, recurrence.value_dim))


def _walk(advance: Callable[[Tensor, int], Tensor], runs: StateRuns, units: StateUnits, shape: tuple[int, int]) -> None:
    """`advance` takes all the units, each of this shape, past one row."""
    size = shape[0] * shape[1]

    def in_pool(state: int) -> list[Tensor]:
        places = units.places.tolist()
        return [units.pages[units.tables[state, page], at : at + size].view(shape) for page, at in places]

    for first, count, source in runs.runs.tolist():
        if not count:
            continue
        state = torch.stack(in_pool(source)) if source >= 0 else torch.zeros(len(units), *shape)
        for row in range(first, first + count):
            state = advance(state, row)
            if (target := int(runs.stores[row])) >= 0:
                for stored, unit in zip(in_pool(target), state, strict=True):
                    stored.copy_(unit)
