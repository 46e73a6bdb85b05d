"""What the tests of single kernels share."""

import os
from functools import cache

import pytest
import torch
from hypothesis import Phase, settings

from actors_engine.gpu.kernels import load_kernels
from actors_engine.gpu.kernels.interface import QUERY_TILE, Rows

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


def rounded_for(ops, scheme, x):
    """The activations as these kernels multiply them by a matrix of this scheme, in float32."""
    if not (ops.rounds_to_int8 and scheme and scheme.codes.is_integer):
        return x.float()
    slices = torch.nn.functional.pad(x.float(), (0, -x.shape[1] % 32)).unflatten(1, (-1, 32))
    scales = (slices.abs().amax(-1, keepdim=True) / 127).clamp(min=1e-30)
    return ((slices / scales).round() * scales).flatten(1)[:, : x.shape[1]]
