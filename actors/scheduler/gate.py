"""Which sequences may run while the engine is paused, asleep or taking new weights, and which weights those are."""

from collections.abc import Iterable, Mapping

from ...protocol.messages import Address, Ending, Hold, WeightsVersion
from .sequence import Sequence

OTHER_WEIGHTS = Ending("error", "the weights that began it have been replaced", elsewhere=True)


class Gate:
    def __init__(self) -> None:
        self.version: WeightsVersion | None = None  # of the runner's weights, if they can be updated
        self.is_frozen = False  # no step may be planned
        self.is_awaited = False  # the control actor waits to hear that nothing runs
        self._inside: set[int] | None = None  # while it is closed, the sequences that came before

    def close(self, hold: Hold, sequences: Mapping[int, Sequence]) -> None:
        if self._inside is None:
            self._inside = set(sequences)
        self.is_frozen = hold.mode == "keep"
        self.is_awaited = hold.wants_answer

    def open(self) -> None:
        self._inside = None
        self.is_frozen = False

    def passed(self, sequences: Iterable[Sequence]) -> Iterable[Sequence]:
        """Probes always pass. Their actor has a gate of its own, for whole searches."""
        inside = self._inside
        if inside is None:
            return sequences
        return (sequence for sequence in sequences if sequence.id in inside or sequence.submit.reader is Address.BEAMS)

    def lets_none_run(self, sequences: Mapping[int, Sequence]) -> bool:
        return self.is_frozen or (self._inside is not None and self._inside.isdisjoint(sequences))

    def of_other_weights(self, sequences: Iterable[Sequence]) -> list[Sequence]:
        """Those that another server has begun, and that would go on here under different weights."""
        ours = self.version and self.version.digest
        return [sequence for sequence in self.passed(sequences) if sequence.submit.weights_digest not in (None, ours)]
