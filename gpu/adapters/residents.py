"""Which adapter is in each of the runner's slots."""

from collections import Counter

from ...protocol.adapters import Adapter


class ResidentAdapters:
    """An adapter stays after its last sequence has left, until another needs its slot.

    The scheduler never lets more adapters run at once than there are slots.
    """

    def __init__(self, slots: int) -> None:
        self._count = slots
        self.slots: dict[Adapter, int] = {}  # the least recently joined first
        self._sequences = Counter[Adapter]()

    def join(self, adapter: Adapter) -> bool:
        """Returns whether the adapter is new in its slot, and so has to be loaded."""
        is_new = adapter not in self.slots
        self.slots[adapter] = self._take_a_slot() if is_new else self.slots.pop(adapter)
        self._sequences[adapter] += 1
        return is_new

    def leave(self, adapter: Adapter) -> None:
        self._sequences[adapter] -= 1

    def _take_a_slot(self) -> int:
        if len(self.slots) < self._count:
            return len(self.slots)
        idle = [adapter for adapter in self.slots if not self._sequences[adapter]]
        assert idle, "more adapters run than there are slots"
        del self._sequences[idle[0]]
        return self.slots.pop(idle[0])
