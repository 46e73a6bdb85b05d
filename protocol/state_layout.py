"""How the states of recurrent layers lie in the pool's pages.

One sequence's state, for all its recurrent layers, is a block like any other, though usually of many more pages. It is
made of units, none of which straddles a page. A rank spreads its own units evenly over its part of those pages.
"""

import heapq
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec import Struct

from .model_info import ModelInfo, RecurrentState
from .parallel import Cut, Shard

FLOAT_BYTES = 4
UNIT_ALIGNMENT = 64  # bytes


class StateGroup(Struct, frozen=True):
    """The recurrent layers."""

    number: int  # as a group of blocks; it comes after those of attention
    pages_per_state: int
    replayed_rows: int  # with speculation, the most that a step leaves for the next to add to a state; else 0

    def kept_rows(self, is_drafter: bool) -> int:
        """Of one sequence. A drafter has also gone on from the last of those rows, to make the next drafts."""
        return self.replayed_rows * (2 if is_drafter else 1)


class Unit(NamedTuple):
    layer: int  # among the model's `pool_layers`
    number: int  # within the whole layer
    size: int  # in bytes


class UnitPlace(NamedTuple):
    page: int  # of the state
    offset: int  # in bytes


def units_of(model: ModelInfo, shard: Shard) -> list[Unit]:
    """Those that a rank keeps, in the order in which its layers number them."""
    units = []
    for layer, state, cut in _states_of(model, shard):
        first = 0
        for part in state.parts:
            size = aligned(part.size * FLOAT_BYTES)
            units += [Unit(layer, first + at, size) for at in cut.within(part.shares).of(part.units)]
            first += part.units
    return units


def place_units(units: Sequence[Unit], pages: int) -> dict[Unit, UnitPlace]:
    """The largest go first, each into the emptiest page."""
    filled = [(0, page) for page in range(pages)]
    places = {}
    for unit in sorted(units, key=lambda unit: -unit.size):
        offset, page = filled[0]
        places[unit] = UnitPlace(page, offset)
        heapq.heapreplace(filled, (offset + unit.size, page))
    return places


def fullest_page(units: Sequence[Unit], pages: int) -> int:
    """In bytes."""
    return max((place.offset + unit.size for unit, place in place_units(units, pages).items()), default=0)


def pages_for(units: Sequence[Unit], page_bytes: int) -> int:
    counts = range(1, len(units) + 1)
    return counts[bisect_left(counts, True, key=lambda pages: fullest_page(units, pages) <= page_bytes)]


def replay_bytes(model: ModelInfo, group: StateGroup, shard: Shard) -> int:
    """About how much a rank keeps of one sequence's rows, in order to replay them."""
    return sum(
        group.kept_rows(is_drafter=layer >= len(model.cached_layers)) * state.input_width * FLOAT_BYTES // cut.count
        for layer, state, cut in _states_of(model, shard)
    )


def aligned(size: int) -> int:
    return -(-size // UNIT_ALIGNMENT) * UNIT_ALIGNMENT


def _states_of(model: ModelInfo, shard: Shard) -> Iterator[tuple[int, RecurrentState, Cut]]:
    layers = model.pool_layers
    for number, cut in shard.kept_layers(model).items():
        if isinstance(state := layers[number].content, RecurrentState):
            yield number, state, cut
