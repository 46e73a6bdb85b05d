"""Checks RoPE and attention: one sequence is computed in several ways, which must all give the same rows."""

from collections.abc import Iterator
from itertools import cycle

import torch
from torch import Tensor

from ..kernels.interface import Kernels
from .comparison import Comparison, tolerance
from .effort import Effort
from .paged import CHECKED_SLOT, PagedLayer, RandomSequence, Span
from .shapes import Heads

CHUNKS = (3, 100, 1, 37, 2, 256, 7, 16, 300)
NEIGHBOUR_LENGTH = 300
NEIGHBOUR_CHUNK = 21
PADDING = 3


def check_attention(
    ops: Kernels, reference: Kernels, heads: Heads, cache_dtype: torch.dtype, block: int, windowed: bool, effort: Effort
) -> Comparison:
    device = ops.device
    length = effort.context
    sequence = RandomSequence(heads, length, cache_dtype)
    positions = _positions_to_compare(effort)
    neighbour_length = min(NEIGHBOUR_LENGTH, length)

    def empty_layer(kernels: Kernels, neighbours: int = 0) -> PagedLayer:
        lengths = [length] + [neighbour_length] * neighbours
        return PagedLayer(kernels, sequence, lengths, block, effort.window if windowed else None)

    # Besides the result, the queries and the softmax's weights are rounded.
    comparison = Comparison(2 * tolerance(ops))
    expected = device.put(_decode(empty_layer(reference), positions, []))
    compared = device.put(torch.tensor(positions))

    whole = empty_layer(ops).run([Span(CHECKED_SLOT, 0, length)])
    comparison.against_reference(device, whole[compared], expected)

    layer = empty_layer(ops)
    chunked = torch.cat([layer.run([span]) for span in _chunks(length)])
    comparison.against_reference(device, chunked[compared], expected)
    comparison.against_itself(device, chunked, whole, "prefilled in chunks")

    slots = range(CHECKED_SLOT + 1, CHECKED_SLOT + 1 + effort.neighbours)
    ends = [neighbour_length - 3 * slot % neighbour_length for slot in slots]
    decoding = [Span(slot, end - 1, end) for slot, end in zip(slots, ends, strict=True)]
    prefilling = [Span(slots[0], neighbour_length - NEIGHBOUR_CHUNK, neighbour_length)]
    batches: dict[str, list[Span]] = {"alone": [], "beside other decodes": decoding, "beside a prefill": prefilling}
    for how, others in batches.items():
        decoded = _decode(empty_layer(ops, len(others)), positions, others)
        comparison.against_reference(device, decoded, expected)
        comparison.against_itself(device, decoded, whole[compared], f"decoded {how}")
    return comparison


def _positions_to_compare(effort: Effort) -> list[int]:
    """The reference is slow, so it computes only these: both sides of each likely boundary, and some in between."""
    edges = (1, 16, 64, 256, 512, 4096, effort.window, effort.context)
    beside_edges = {position for edge in edges for position in (edge - 1, edge)}
    evenly_spaced = set(range(0, effort.context, effort.context // 12 + 1))
    return sorted(position for position in beside_edges | evenly_spaced if position < effort.context)


def _chunks(length: int) -> Iterator[Span]:
    start = 0
    sizes = cycle(CHUNKS)
    while start < length:
        end = min(start + next(sizes), length)
        yield Span(CHECKED_SLOT, start, end)
        start = end


def _decode(layer: PagedLayer, positions: list[int], others: list[Span]) -> Tensor:
    """A step for each of these positions, in which it follows the `others`. What lies between is only stored."""
    for other in others:
        layer.store([other._replace(start=0)])
    row = sum(other.end - other.start for other in others)
    results = []
    stored = 0
    for position in positions:
        if stored < position:
            layer.store([Span(CHECKED_SLOT, stored, position)])
        out = layer.run([*others, Span(CHECKED_SLOT, position, position + 1)], PADDING if others else 0)
        results.append(out[row].clone())
        stored = position + 1
    return torch.stack(results)
