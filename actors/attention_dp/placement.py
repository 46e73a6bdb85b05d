"""Which rank gets a new sequence: the one that has its prefix, or else the one with the most room.

The choice changes no token. A sequence stays on its rank until it ends.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import islice
from typing import NamedTuple

from ...protocol import messages as m
from ...protocol.config.engine import EngineConfig
from ...protocol.marks import Mark
from .rank import AttentionRank

# A prefix draws sequences to a rank only while that has at most twice as many as the emptiest, and this many more.
# Otherwise a common system prompt would bring them all to one rank.
SPARE_SEQUENCES = 4


class Load(NamedTuple):
    """The less, the more room."""

    queued: int  # how many would be beyond `max_batch_size`, with the new one
    tokens: int
    sequences: int


class Placement:
    def __init__(self, ranks: Sequence[AttentionRank], config: EngineConfig, mark: Callable[[Mark], None]) -> None:
        self._ranks = ranks
        self._max_batch_size = config.max_batch_size
        self._reuses_blocks = config.kv_cache_config.enable_block_reuse
        self._mark = mark

    def choose(self, submit: m.Submit) -> AttentionRank:
        for rank in self._ranks:
            if _has_a_sibling(rank, submit):
                return rank
        prompt = submit.prompt.followed_by(submit.generated)
        loads = {rank: self._load(rank) for rank in self._ranks}
        by_room = sorted(loads, key=loads.__getitem__)
        roomiest = by_room[0]
        fewest = min(load.sequences for load in loads.values())

        def is_crowded(rank: AttentionRank) -> bool:
            load = loads[rank]
            return (
                load.queued > loads[roomiest].queued
                or load.sequences > 2 * fewest + SPARE_SEQUENCES
                or load.tokens + len(prompt) > rank.cache.pool.layout.tokens
            )

        blocks = {rank: self._shared_blocks(rank, prompt) for rank in by_room}
        chosen = max((rank for rank in by_room if rank is roomiest or not is_crowded(rank)), key=blocks.__getitem__)
        if chosen is not roomiest:
            self._mark(Mark.PLACED_BY_PREFIX)
        if blocks[chosen] < max(blocks.values()):
            self._mark(Mark.PREFIX_ON_A_CROWDED_RANK)
        return chosen

    def _load(self, rank: AttentionRank) -> Load:
        """Only a batch of sequences is measured, so that the cost does not grow with the queue."""
        present = rank.scheduler.sequences.values()
        arriving = _arriving(rank)
        sequences = len(present) + len(arriving)
        tokens = sum([s.prompt_length + len(s.generated) for s in islice(present, self._max_batch_size)])
        tokens += sum(len(submit.prompt) for submit in arriving)
        return Load(max(sequences + 1 - self._max_batch_size, 0), tokens, sequences)

    def _shared_blocks(self, rank: AttentionRank, prompt: m.Prompt) -> int:
        """That the rank has cached, or will have once its newest sequence has been prefilled."""
        size = rank.cache.pool.layout.tokens_per_block
        cached = rank.cache.index.find(prompt, len(prompt) - 1).length // size
        newest = _newest(rank)
        if not (newest and self._reuses_blocks):
            return cached
        ends = range((cached + 1) * size, len(prompt), size)

        def has_departed(end: int) -> bool:
            return not newest.prompt.starts_like(prompt, end)

        return cached if not ends or has_departed(ends[0]) else cached + bisect_left(ends, True, key=has_departed)


def _has_a_sibling(rank: AttentionRank, submit: m.Submit) -> bool:
    """The probes of a search arrive together, and share their blocks. A request's choices share one pull."""
    newest = _newest(rank)
    shares_a_pull = bool(submit.source and newest and newest.source == submit.source)
    return shares_a_pull or any(other.prompt is submit.prompt for other in _arriving(rank))


def _newest(rank: AttentionRank) -> m.Submit | None:
    return next((sequence.submit for sequence in reversed(rank.scheduler.sequences.values())), None)


def _arriving(rank: AttentionRank) -> list[m.Submit]:
    return [message for message in rank.unread if isinstance(message, m.Submit)]
