"""Checks a kernel whose rows are independent.

The reference computes only a few distinct rows. Batches are random draws from those, so every row of every batch has
a reference to agree with, and a result of its own, computed alone, whose bits it must have.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.interface import Kernels
from .comparison import Comparison
from .effort import Effort
from .inputs import Inputs

DISTINCT_ROWS = 11
MAX_VALUES = 2**25  # in one batch, so rows as wide as a vocabulary get smaller batches


class RowwiseCase(NamedTuple):
    run: Callable[[Tensor], Tensor]  # from the numbers of a batch's rows to their results, both on the device
    expected: Tensor  # for each distinct row, on the host
    tolerance: float
    width: int  # of the widest buffer


def check_rows(ops: Kernels, case: RowwiseCase, effort: Effort) -> Comparison:
    device = ops.device
    comparison = Comparison(case.tolerance)
    expected = device.put(case.expected.float())
    alone = torch.cat([case.run(device.put(torch.tensor([row]))) for row in range(len(expected))])
    comparison.against_reference(device, alone, expected)

    inputs = Inputs(ops.dtype)
    for size in sorted({min(size, MAX_VALUES // case.width) for size in effort.batch_sizes}):
        rows = device.put(inputs.integers(len(expected), size))
        batch = case.run(rows)
        comparison.against_reference(device, batch, expected[rows])
        comparison.against_itself(device, batch, alone[rows], f"in a batch of {size}")
    return comparison
