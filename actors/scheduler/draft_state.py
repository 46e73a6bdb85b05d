"""What the scheduler knows of one sequence's drafts."""

from ...protocol.messages import Delta, Grant

RECORD_DECAY = 0.9  # what is left of a sequence's record after a step that checks drafts
MISS_DECAY = 0.98  # and of its misses after one that checks none


class DraftState:
    """One sequence's drafts in flight, and its acceptance rate. The rate starts at 1, and recovers in a pause."""

    def __init__(self) -> None:
        self.proposals = 0  # the most that the runner will have for the next step
        self._rows: list[int] = []  # granted to drafts, in each step in flight that samples the sequence
        self._hits = 0.0
        self._misses = 0.0

    @property
    def chance(self) -> float:
        """That a draft is accepted, if the one before it is."""
        return (self._hits + 2) / (self._hits + 2 + self._misses)

    def plan(self, grant: Grant) -> None:
        self.proposals = grant.proposals
        self._rows.append(grant.drafts)

    def report(self, delta: Delta) -> int:
        """Returns how many of the step's rows were granted in vain."""
        if delta.drafted:
            self._hits = self._hits * RECORD_DECAY + delta.accepted
            self._misses = self._misses * RECORD_DECAY + (delta.accepted < delta.drafted)
        else:
            self._misses *= MISS_DECAY
        return self._rows.pop(0) - delta.accepted

    def drop(self) -> None:
        """The sequence starts over."""
        self.proposals = 0
        self._rows = []
