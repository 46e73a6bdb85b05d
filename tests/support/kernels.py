"""What the tests of single kernels share."""

import os
from functools import cache

import pytest
import torch
from hypothesis import Phase, settings

from actors_engine.gpu.kernels import load_kernels
from actors_engine.gpu.kernels.interface import QUERY_TILE, Rows
from actors_engine.gpu.weights.quantised import FP4, Quantised

from .shuttle import Shuttle

FP8 = torch.float8_e4m3fn
TESTED = os.environ.get("TESTED_KERNELS", "cpu")
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
HEAVY = pytest.mark.heavy_when_interpreted


@cache
def both(dtype):
    ops = load_kernels(TESTED, dtype, 3)
    return Shuttle(ops) if TESTED == "cuda" else ops, load_kernels("reference", dtype, 1)


def examples(count):
    """Triton compiles for most new shapes, and its interpreter is slower still."""
    return (
        settings(max_examples=count)
        if TESTED == "cpu"
        else settings(max_examples=3, phases=[Phase.explicit, Phase.generate])
    )


def attention_tolerance(ops):
    """Tensor cores take the queries and the softmax's weights in the model's dtype."""
    return max(2e-5, 4 * torch.finfo(ops.dtype).eps if TESTED == "cuda" else 0)


def chunk_sizes(length, *sizes):
    """The interpreter is spared hundreds of steps."""
    return [size for size in sizes if TESTED == "cpu" or not INTERPRETED or length <= 40 * size]


def integers(values):
    return torch.tensor(values, dtype=torch.int32)


def assert_close(ours, expected, tolerance=2e-5):
    rounding = 0 if ours.dtype == torch.float32 else torch.finfo(ours.dtype).eps / 2  # of storing the result
    torch.testing.assert_close(ours.float(), expected, atol=tolerance, rtol=tolerance + rounding)


def scattered_tables(blocks):
    """Slot 1 has its blocks somewhere among two more pages than it needs."""
    table = torch.randperm(blocks + 2, generator=torch.Generator().manual_seed(0))[:blocks].int()
    return torch.stack([table * 0, table])


def in_chunks(length, cuts):
    """The steps of slot 1's sequence: which of its rows each has, and their description."""
    for start, end in zip([0, *cuts], [*cuts, length], strict=True):
        tiles = [(at, min(QUERY_TILE, end - start - at)) for at in range(0, end - start, QUERY_TILE)]
        yield slice(start, end), Rows(integers([1] * (end - start)), integers(range(start, end)), integers(tiles))


def made_up(scheme, outputs, inputs):
    """A quantised matrix with every code but NaN."""
    codes = torch.randint(256, (outputs, inputs // scheme.per_byte), dtype=torch.uint8)
    if scheme.codes == FP8:
        codes[codes & 127 == 127] = 0
    scales = (torch.rand(outputs, -(-inputs // scheme.group)) * 4).to(scheme.scales)
    factors = (1 + torch.rand(outputs)) * inputs**-0.5 / (10 if scheme.codes == FP4 else 300)
    return Quantised(scheme, codes.view(scheme.codes), scales, factors)
