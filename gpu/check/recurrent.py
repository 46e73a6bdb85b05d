"""Checks the convolution and the scan: one sequence is computed in several ways, which must all give the same rows."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate, cycle, pairwise, takewhile
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..kernels.interface import Kernels
from ..kernels.recurrences import Convolution, Scan, UpdateRule
from ..kernels.states import StateRuns, StateUnits
from .comparison import FLOAT32_TOLERANCE, Comparison
from .inputs import Inputs, to_device, unwritten

LENGTH = 170
CHUNKS = (1, 2, 37, 1, 1, 16, 3, 100)
PADDING = 3  # rows, and runs
ZEROS = -1  # as a run's source
UNITS_TO_A_PAGE = 3
UNIT_ALIGNMENT = 16  # floats, as in the pool


class ConvolvedChannels(NamedTuple):
    units: int
    unit_channels: int
    width: int
    silu: bool

    def __str__(self) -> str:
        return f"convolve, {self.units * self.unit_channels} channels over {self.width} rows"


class ScannedHeads(NamedTuple):
    rule: UpdateRule
    heads: int
    key_heads: int
    key_dim: int
    value_dim: int

    def __str__(self) -> str:
        return f"scan, {self.rule}, {self.heads} heads of {self.key_dim} by {self.value_dim}"


class RecurrentCase(NamedTuple):
    compute: Callable[[Kernels, Tensor, StateRuns, StateUnits, Tensor], None]  # from the inputs to the outputs
    inputs: Tensor  # of one sequence, on the host
    outputs: int
    units: int
    unit_size: int


class Run(NamedTuple):
    """Some of the sequence's rows, and the states into which to store after some of them."""

    start: int
    end: int
    source: int
    stores: dict[int, int]  # by the number of rows that the state has then taken in


def convolution_case(shape: ConvolvedChannels, length: int) -> RecurrentCase:
    inputs = Inputs(torch.float32)
    channels = shape.units * shape.unit_channels
    weights = inputs.normal(shape.width, channels)
    bias = inputs.normal(channels)

    def compute(ops: Kernels, x: Tensor, runs: StateRuns, units: StateUnits, out: Tensor) -> None:
        convolution = Convolution(ops.device.put(weights), ops.device.put(bias), shape.silu)
        ops.convolve(x, convolution, runs, units, out)

    unit_size = (shape.width - 1) * shape.unit_channels
    return RecurrentCase(compute, inputs.normal(length, channels), channels, shape.units, unit_size)


def scan_case(shape: ScannedHeads, length: int) -> RecurrentCase:
    """Some heads forget within a few rows, and others remember all of the sequence."""
    inputs = Inputs(torch.float32)
    heads = shape.heads
    queries_and_keys = functional.normalize(inputs.normal(length, 2 * shape.key_heads, shape.key_dim), dim=2).flatten(1)
    values = inputs.normal(length, heads * shape.value_dim)
    gates = 2 * inputs.normal(length, 2 * heads if shape.rule is UpdateRule.DELTA else heads)
    decay_rates = torch.logspace(-3, 0, heads)
    step_biases = inputs.normal(heads)
    skips = inputs.normal(heads) / 10

    def compute(ops: Kernels, x: Tensor, runs: StateRuns, units: StateUnits, out: Tensor) -> None:
        put = ops.device.put
        scan = Scan(
            rule=shape.rule,
            key_heads=shape.key_heads,
            key_dim=shape.key_dim,
            value_dim=shape.value_dim,
            decay_rates=put(decay_rates),
            step_biases=put(step_biases),
            skips=put(skips),
            step_limits=(0.05, 3.0),
        )
        qkv = to_device(ops.device, x[:, : -gates.shape[1]])
        ops.scan(qkv, x[:, -gates.shape[1] :], scan, runs, units, out)

    rows = torch.cat([queries_and_keys, values, gates], dim=1)
    return RecurrentCase(compute, rows, values.shape[1], heads, shape.key_dim * shape.value_dim)


class StatePool:
    """One layer's states, scattered over pages that start out as NaN."""

    def __init__(self, ops: Kernels, case: RecurrentCase, states: int) -> None:
        self._ops = ops
        self._case = case
        stride = -(-case.unit_size // UNIT_ALIGNMENT) * UNIT_ALIGNMENT
        pages_per_state = -(-case.units // UNITS_TO_A_PAGE)
        numbers = torch.arange(case.units)
        places = torch.stack([numbers // UNITS_TO_A_PAGE, numbers % UNITS_TO_A_PAGE * stride], dim=1)
        tables = Inputs(torch.float32).permutation(states * pages_per_state).view(states, -1)
        self.units = StateUnits(
            pages=unwritten(ops.device, [tables.numel(), UNITS_TO_A_PAGE * stride], torch.float32),
            tables=to_device(ops.device, tables, torch.int32),
            places=to_device(ops.device, places, torch.int32),
        )

    def step(self, runs: Sequence[Run], padding: int = 0) -> Tensor:
        """Returns the last run's outputs."""
        device = self._ops.device
        inputs = [self._case.inputs[run.start : run.end] for run in runs]
        firsts = list(accumulate(map(len, inputs), initial=0))
        table = [(first, run.end - run.start, run.source) for first, run in zip(firsts, runs, strict=False)]
        stores = [run.stores.get(row + 1, -1) for run in runs for row in range(run.start, run.end)]
        state_runs = StateRuns(
            runs=to_device(device, torch.tensor(table + [(0, 0, 0)] * padding), torch.int32),
            stores=to_device(device, torch.tensor(stores + [-1] * padding), torch.int32),
        )
        x = to_device(device, functional.pad(torch.cat(inputs), (0, 0, 0, padding), value=math.nan))
        out = unwritten(device, [len(x), self._case.outputs], torch.float32)
        self._case.compute(self._ops, x, state_runs, self.units, out)
        return out[firsts[-2] : firsts[-1]]


def check_recurrence(ops: Kernels, reference: Kernels, shape: ConvolvedChannels | ScannedHeads) -> Comparison:
    device = ops.device
    case = scan_case(shape, LENGTH) if isinstance(shape, ScannedHeads) else convolution_case(shape, LENGTH)
    comparison = Comparison(FLOAT32_TOLERANCE)
    expected = device.put(StatePool(reference, case, 1).step([Run(0, LENGTH, ZEROS, {})]))

    # State 0 is the sequence's own, 1 is a snapshot, and the others are those of its neighbours.
    pool = StatePool(ops, case, 4)
    middle = LENGTH // 2
    whole = pool.step([Run(0, LENGTH, ZEROS, {middle: 1})])
    comparison.against_reference(device, whole, expected)

    resumed = pool.step([Run(middle, LENGTH, 1, {})])
    comparison.against_itself(device, resumed, whole[middle:], "resumed from a snapshot")

    cuts = [0, *takewhile(lambda cut: cut < LENGTH, accumulate(cycle(CHUNKS))), LENGTH]
    chunks = [Run(start, end, 0 if start else ZEROS, {end: 0}) for start, end in pairwise(cuts)]
    chunked = torch.cat([pool.step([chunk]) for chunk in chunks])
    comparison.against_itself(device, chunked, whole, "prefilled in chunks")

    neighbours = [Run(3, 8, ZEROS, {8: 2}), Run(9, 10, ZEROS, {10: 3})]
    decoded = pool.step([*neighbours, Run(middle, middle + 1, 1, {middle + 1: 1})], PADDING)
    comparison.against_itself(device, decoded, whole[middle : middle + 1], "decoded beside other sequences")
    return comparison
