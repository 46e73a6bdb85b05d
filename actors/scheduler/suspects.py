"""Finding the request that costs a runner its life, without failing those that shared its step."""

from collections.abc import Callable, Collection, Iterator
from operator import attrgetter

from sortedcontainers import SortedKeyList

from ...protocol.lifecycle import State
from ...protocol.marks import Mark
from .sequence import Sequence

MAX_RUNNER_FAILURES = 3


class Suspects:
    """The sequences that were in a step when its runner was lost. Each runs alone, until it has shown that it can."""

    def __init__(self, mark: Callable[[Mark], None]) -> None:
        self._mark = mark
        self._by_rank = SortedKeyList(key=attrgetter("rank"))

    def __len__(self) -> int:
        return len(self._by_rank)

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._by_rank)

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._by_rank

    @property
    def first(self) -> Sequence | None:
        return next(iter(self._by_rank), None)

    def accuse(self, failed: Collection[Sequence], is_shared: bool) -> list[Sequence]:
        """Returns those that have failed too often. `is_shared` says that other schedulers had rows in the step."""
        was_alone = len(failed) == 1 and not is_shared
        for sequence in failed:
            if sequence.state is State.WAITING and sequence not in self._by_rank:
                self._mark(Mark.RETRIED_ALONE)
                self._by_rank.add(sequence)
            if was_alone:
                sequence.runner_failures += 1
        return [sequence for sequence in failed if sequence.runner_failures == MAX_RUNNER_FAILURES]

    def discard(self, sequence: Sequence) -> None:
        self._by_rank.discard(sequence)
