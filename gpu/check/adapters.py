"""The case of LoRA adapters: two of different ranks and scales, among rows that have none."""

from collections.abc import Callable
from itertools import accumulate

import torch
from torch import Tensor

from ..kernels.interface import Kernels
from ..kernels.low_rank import ADAPTER_TILE, AdapterRows, LowRank, as_panels
from .comparison import tolerance
from .inputs import Inputs, to_device
from .rowwise import DISTINCT_ROWS, RowwiseCase

SCALES = 2.0, -0.5  # by slot


def low_rank_case(ops: Kernels, reference: Kernels, size: int, max_rank: int) -> RowwiseCase:
    inputs = Inputs(ops.dtype)
    ranks = max_rank, max(max_rank // 3, 1)
    factors = []
    for rank in ranks:
        factors.append((inputs.normal(rank, size) / size**0.5).to(ops.dtype))
        factors.append((inputs.normal(size, rank) / rank**0.5).to(ops.dtype))
    x = inputs.activations(DISTINCT_ROWS, size)
    products = inputs.normal(DISTINCT_ROWS, size) / 2  # of the base model

    def prepare(kernels: Kernels) -> Callable[[Tensor], Tensor]:
        device = kernels.device
        panels = [as_panels(factor, kernels.factor_panel) for factor in factors]
        starts = [0, *accumulate(map(len, panels))]
        low_rank = LowRank(
            factors=to_device(device, torch.cat(panels)),
            starts=to_device(device, torch.tensor(starts[:-1:2])),  # those of each slot's first factor
            ranks=to_device(device, torch.tensor(ranks), torch.int32),
            scales=to_device(device, torch.tensor(SCALES)),
            max_rank=max_rank,
        )
        device_x = device.put(x)
        device_products = device.put(products)

        def run(rows: Tensor) -> Tensor:
            operand = to_device(device, device_x[rows], kernels.operand_dtype)
            out = to_device(device, device_products[rows])
            kernels.add_low_rank(operand, low_rank, _by_adapter(kernels, rows.tolist()), out)
            return out

        return run

    expected = prepare(reference)(torch.arange(DISTINCT_ROWS))
    return RowwiseCase(prepare(ops), expected, 2 * tolerance(ops), size)


def _by_adapter(ops: Kernels, distinct_rows: list[int]) -> AdapterRows:
    """The distinct rows take the slots in turn, and every third has no adapter."""
    order: list[int] = []
    tiles = []
    for slot in range(len(SCALES)):
        rows = [row for row, distinct in enumerate(distinct_rows) if distinct % 3 == slot]
        for at in range(0, len(rows), ADAPTER_TILE):
            tiles.append((slot, len(order) + at, min(ADAPTER_TILE, len(rows) - at)))
        order += rows
    # As in a step, both end in padding.
    order.append(0)
    tiles.append((0, 0, 0))
    return AdapterRows(*(to_device(ops.device, torch.tensor(values), torch.int32) for values in (order, tiles)))
