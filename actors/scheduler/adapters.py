"""Which waiting sequences may start, when a runner has slots for only so many LoRA adapters."""

from collections.abc import Callable, Iterable, Iterator

from ...protocol.adapters import Adapter
from ...protocol.marks import Mark
from .sequence import Sequence


class AdapterPolicy:
    def __init__(self, slots: int, mark: Callable[[Mark], None]) -> None:
        self._slots = slots
        self._mark = mark

    def admissible(self, waiting: Iterable[Sequence], running: Iterable[Sequence]) -> Iterator[Sequence]:
        """Those whose adapters fit beside the running ones'. Both are given in order of rank.

        Others may pass a sequence that finds no slot. So that they cannot starve it, one adapter takes no more
        sequences meanwhile: the one whose last sequence has the best rank. Its slot therefore comes free.
        """
        last_ranks = {sequence.adapter: sequence.rank for sequence in running if sequence.adapter}
        in_use = set(last_ranks)
        draining: Adapter | None = None
        for sequence in waiting:
            adapter = sequence.adapter
            if not adapter:
                yield sequence
            elif adapter == draining:
                self._mark(Mark.ADAPTER_DRAINED)
            elif adapter in in_use or len(in_use) < self._slots:
                in_use.add(adapter)
                yield sequence
            else:
                self._mark(Mark.WAITED_FOR_AN_ADAPTER_SLOT)
                draining = min(last_ranks, key=last_ranks.__getitem__, default=None)

    def has_slot_for(self, sequence: Sequence, running: Iterable[Sequence]) -> bool:
        return any(self.admissible([sequence], running))
