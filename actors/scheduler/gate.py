"""Which sequences may run while the engine is paused, asleep or taking new weights, and which weights those are."""

from collections.abc import Iterable, Mapping

from ...protocol.messages import Ending, PauseMode, WeightsVersion
from .sequence import Sequence

OTHER_WEIGHTS = Ending("error", "the weights that began it have been replaced", elsewhere=True)


class Gate:
    def __init__(self) -> None:
        self.version: WeightsVersion | None = None  # of the runner's weights, if they can be updated
        self.is_frozen = False  # no step may be planned
        self.is_awaited = False  # the control actor waits to hear that nothing runs
        self._inside: set[int] | None = None  # while it is closed, the sequences that came before

    def close(self, mode: PauseMode, sequences: Mapping[int, Sequence]) -> None:
        if self._inside is None:
            self._inside = set(sequences)
        self.is_frozen = mode == "keep"
        self.is_awaited = True

    def open(self) -> None:
        self._inside = None
        self.is_frozen = False

    def passed(self, sequences: Iterable[Sequence]) -> Iterable[Sequence]:
        inside = self._inside
        return sequences if inside is None else (sequence for sequence in sequences if sequence.id in inside)

    def lets_none_run(self, sequences: Mapping[int, Sequence]) -> bool:
        return self.is_frozen or (self._inside is not None and self._inside.isdisjoint(sequences))

    def of_other_weights(self, sequences: Iterable[Sequence]) -> list[Sequence]:
        """Those that another server has begun, and that would go on here under different weights."""
        ours = self.version and self.version.digest
        return [sequence for sequence in self.passed(sequences) if sequence.submit.weights_digest not in (None, ours)]
