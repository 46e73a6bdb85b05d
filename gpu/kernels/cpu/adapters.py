"""What LoRA adapters add to a product. A task takes one tile of rows through both factors of their adapter."""

from ..low_rank import ADAPTER_TILE, padded
from .jit import Kernel
from .simd import Ptr, fma, load, store
from .target import LANES, PANEL
from .tile import multiply

COLUMNS = 256  # of the outputs, that are computed at once


def scratch_floats(inputs: int, max_rank: int) -> int:
    return ADAPTER_TILE * (COLUMNS + padded(max_rank, PANEL) + inputs)


@Kernel
def add_low_rank(
    task: int, scratch: Ptr, x: Ptr, x_stride: int, inputs: int, order: Ptr, tiles: Ptr, factors: Ptr, starts: Ptr,
    ranks: Ptr, scales: Ptr, out: Ptr, out_stride: int, outputs: int,
) -> None:  # fmt: skip
    slot = tiles[3 * task]
    rows = order + tiles[3 * task + 1]
    count = tiles[3 * task + 2]
    rank = ranks[slot]
    if count == 0 or rank == 0:
        return
    width = (rank + PANEL - 1) // PANEL * PANEL
    sums = scratch
    reduced = sums + ADAPTER_TILE * COLUMNS
    gathered = reduced + ADAPTER_TILE * width
    for row in range(count):
        source = x + rows[row] * x_stride
        for at in range(0, inputs, LANES):
            store(gathered + (row * inputs + at), load(source + at, inputs - at), inputs - at)

    # An adapter's factors lie in the order in which a step reads them, so each product prefetches what lies ahead.
    a = factors + starts[slot]
    a_size = width * inputs
    multiply(
        reduced, width, gathered, inputs, a, PANEL, PANEL * inputs, count, width // PANEL, inputs, False, a + a_size
    )
    for first in range(0, outputs, COLUMNS):
        b = a + (a_size + first * rank)
        columns = min(COLUMNS, outputs - first)
        panels = (columns + PANEL - 1) // PANEL
        multiply(sums, COLUMNS, reduced, width, b, PANEL, PANEL * rank, count, panels, rank, False, b + a_size)
        for row in range(count):
            target = out + (rows[row] * out_stride + first)
            for at in range(0, columns, LANES):
                total = fma(load(sums + (row * COLUMNS + at)), scales[slot], load(target + at, columns - at))
                store(target + at, total, columns - at)
