"""Where each running sequence's recurrent state stands, and so which positions a step has to walk."""

from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from ...protocol.sampling import Sampling


class Walk(NamedTuple):
    """The positions from `first` to `start` are replayed, and those from there to `end` are the step's own rows."""

    first: int
    start: int
    end: int
    from_zeros: bool  # nothing has been stored for the sequence yet
    stored: int  # the state is left at this position; the rows from here on are kept for a replay


class StatePositions:
    """A state is at position p if it has taken in the tokens before p. A drafter's is `lookahead` further on."""

    def __init__(self, lookahead: int) -> None:
        self._lookahead = lookahead
        self._states: dict[int, tuple[int, bool]] = {}  # by slot: the position, and whether it is still empty

    def add_sequence(self, slot: int) -> None:
        self._states.pop(slot, None)

    def walk(self, slot: int, start: int, end: int, settled: int) -> Walk:
        """The state takes in the tokens before `settled`. A sequence's first walk starts at its snapshot, if any."""
        first, is_empty = self._states.get(slot, (start, start <= self._lookahead))
        stored = max(first, settled)
        self._states[slot] = stored, is_empty and stored == first
        return Walk(first, start, end, is_empty, stored)


def before_a_stop(drafts: Sequence[int], sampling: Sampling) -> tuple[int, ...]:
    """If a stop token were accepted as a draft, the state would go past the reply's end, and serve no next turn."""
    return tuple(takewhile(lambda draft: draft not in sampling.stop_tokens, drafts))
