"""What passes between the scheduler and the cache manager."""

from .base import Message, Part
from .request import Delta, KvSource, Prompt


class RowsWanted(Part, frozen=True):
    """A running sequence would like to compute up to the position `end`."""

    sequence: int
    end: int


class Admission(Part, frozen=True):
    """A waiting sequence asks to be admitted."""

    sequence: int
    prompt: Prompt  # all that it has to prefill, with any tokens that it has generated before
    claim: int  # admit it only if there will be room for this many positions
    reusable: int  # how many of its tokens may come from the cache: the logits of the others are needed
    may_chunk: bool = True  # its prefill may be spread over several steps
    lease: str | None = None
    source: KvSource | None = None


class DraftsWanted(Part, frozen=True):
    """What a sequence would like for speculation, if its rows get as far as `after`."""

    after: int
    drafts: int  # to check in this step, a row each
    proposals: int  # drafts to make for the next
    limit: int  # no row lies at this position or beyond


class Reserve(Message, frozen=True):
    """Share out a step's budget of tokens, in this order, and find blocks for them."""

    step: int
    budget: int
    running: tuple[RowsWanted, ...]
    waiting: tuple[Admission, ...]
    drafts: dict[int, DraftsWanted] | None = None  # by sequence


class TableEdit(Part, frozen=True):
    group: int
    first_block: int
    pages: tuple[int, ...]  # block after block


class PageCopy(Part, frozen=True):
    source: tuple[int, ...]
    target: tuple[int, ...]


class Snapshot(Part, frozen=True):
    """As it passes this position, a sequence's recurrent state is also to be stored in these pages."""

    position: int
    pages: tuple[int, ...]


class Grant(Part, frozen=True):
    """A sequence's rows in a step, and the blocks that are new in its table. It may have no rows on admission.

    Its positions are the latest possible: they hold if all drafts in the steps before it are accepted.
    """

    sequence: int
    start: int
    end: int
    edits: tuple[TableEdit, ...] = ()
    copies: tuple[PageCopy, ...] = ()  # to be made before the rows are computed
    drafts: int = 0  # so many of the rows, at their end, are there to check drafts
    proposals: int = 0  # the most drafts to make for the next step; the blocks reach that far beyond `end`
    snapshots: tuple[Snapshot, ...] = ()
    provisional: bool = False  # a recurrent state is to stop before the last known row, and not only before drafts

    def known_rows(self, length: int) -> tuple[int, int]:
        """Where the rows that hold no drafts really start and end, for a sequence that has this many tokens."""
        return min(self.start, length - 1), min(self.end - self.drafts, length)

    def settled(self, known_end: int) -> int:
        """Where the step leaves a recurrent state, if the rows that hold no drafts end here."""
        return known_end - self.provisional


class Reserved(Message, frozen=True):
    """If anything was granted, the step holds those sequences' blocks until it is settled."""

    step: int
    grants: tuple[Grant, ...]
    starved: int | None = None  # the sequence at which the pool ran out, unless waiting will bring blocks back


class Settle(Message, frozen=True):
    """The step has reported, or was never run."""

    step: int
    deltas: tuple[Delta, ...] = ()
    sequences: tuple[int, ...] = ()  # those whose grants went to the runner


class Discard(Message, frozen=True):
    """No later hit will end where these prompts do. What the cache keeps only for such a hit can go at once."""

    prompts: tuple[Prompt, ...]


class Release(Message, frozen=True):
    sequence: int
