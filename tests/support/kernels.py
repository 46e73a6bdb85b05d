"""What the tests of single kernels share."""

from functools import cache

import torch

from actors_engine.gpu.kernels import load_kernels
from actors_engine.gpu.kernels.interface import QUERY_TILE, Rows

FP8 = torch.float8_e4m3fn


@cache
def both(dtype):
    return load_kernels("cpu", dtype, 3), load_kernels("reference", dtype, 1)


def integers(values):
    return torch.tensor(values, dtype=torch.int32)


def assert_close(ours, expected, tolerance=2e-5):
    rounding = 2**-8 if ours.dtype == torch.bfloat16 else 0
    torch.testing.assert_close(ours.float(), expected, atol=tolerance, rtol=tolerance + rounding)


def scattered_tables(blocks):
    """Seat 1 has its blocks somewhere among two more pages than it needs."""
    table = torch.randperm(blocks + 2, generator=torch.Generator().manual_seed(0))[:blocks].int()
    return torch.stack([table * 0, table])


def in_chunks(length, cuts):
    """The steps of seat 1's sequence: which of its rows each has, and their description."""
    for start, end in zip([0, *cuts], [*cuts, length], strict=True):
        tiles = [(at, min(QUERY_TILE, end - start - at)) for at in range(0, end - start, QUERY_TILE)]
        yield slice(start, end), Rows(integers([1] * (end - start)), integers(range(start, end)), integers(tiles))
