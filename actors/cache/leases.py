"""Blocks on their way between servers. A context server lends them, and a generation server pulls them.

On both sides a lease holds the blocks, whatever becomes of their sequence, until the runner is done with them.
What a pull brings enters the prefix index, and the sequence then finds it there like any other hit.
"""

import itertools
from dataclasses import dataclass

from ...protocol import messages as m
from .blocks import DEVICE, Block
from .index import BlockKey, PrefixIndex
from .pool import BlockPool
from .table import BlockTable


@dataclass
class Lease:
    blocks: dict[BlockKey, Block]  # that it holds, in order
    pulled_for: m.Admission | None = None  # None if the blocks are lent to another server
    recalled: bool = False


class Leases:
    def __init__(self, pool: BlockPool, index: PrefixIndex, epoch: int) -> None:
        self.pool = pool
        self.layout = pool.layout
        self.index = index
        self._epoch = epoch
        self.open: dict[str, Lease] = {}
        self.tried: set[int] = set()  # waiting sequences that have had their one pull
        self._numbers = itertools.count()

    def lend(self, table: BlockTable) -> m.Lend:
        """The blocks come from the table, since the index may lack some, or hold duplicates in their place."""
        name = table.admission.lease
        assert name
        keys = self.index.keys_to_transfer(len(table.admission.prompt))
        blocks = {(index, group): table.block_to_lend(index, group) for index, group in keys}
        for block in blocks.values():
            self.pool.hold(block)
        self.open[name] = Lease(blocks)
        return m.Lend(self._epoch, name, _pages_of(blocks))

    def look_up(self, admission: m.Admission) -> tuple[dict[BlockKey, Block], list[BlockKey]]:
        """Of the blocks that its source has, those that are on the device, and those that are nowhere here."""
        assert admission.source
        found = self.index.look_up(admission.prompt, admission.source.length)
        present = {key: block for key, block in found.items() if block and block.tier == DEVICE}
        missing = [key for key, block in found.items() if not block]
        return present, missing

    def pages_for(self, present: dict[BlockKey, Block], missing: list[BlockKey]) -> int:
        """How many of the available pages a pull would take."""
        idle = sum(len(block.pages) for block in present.values() if block in self.pool.evictable)
        sizes = self.layout.block_sizes
        return idle + sum(sizes[group] for _, group in missing)

    def pull(self, admission: m.Admission, present: dict[BlockKey, Block], missing: list[BlockKey]) -> m.Pull:
        """With nothing missing, the pull only ends the lease on the other server."""
        assert admission.source
        for block in present.values():
            self.pool.hold(block)
        new = {(index, group): self.pool.allocate(group) for index, group in missing}
        name = f"{self._epoch}/{admission.sequence}/{next(self._numbers)}"  # several caches may share a runner
        if new:
            self.open[name] = Lease(dict(sorted((present | new).items())), admission)
        self.tried.add(admission.sequence)
        return m.Pull(self._epoch, name, admission.source, _pages_of(new))

    def is_being_pulled(self, admission: m.Admission, missing: list[BlockKey]) -> bool:
        """Whether a pull is under way for the first block that this sequence lacks."""
        assert admission.source
        first_missing, _ = missing[0]
        end = min((first_missing + 1) * self.layout.tokens_per_block, admission.source.length)
        return any(other.prompt.starts_like(admission.prompt, end) for _, other in self.pulls())

    def pulls(self) -> list[tuple[str, m.Admission]]:
        return [(name, lease.pulled_for) for name, lease in self.open.items() if lease.pulled_for]

    def recall(self, name: str) -> bool:
        """Returns whether the runner must be told."""
        lease = self.open.get(name)
        if not lease or lease.recalled:
            return False
        lease.recalled = True
        return True

    def finish(self, done: m.Transferred) -> None:
        if not (lease := self.open.pop(done.name, None)):
            return
        if lease.pulled_for and not done.failure:
            assert lease.pulled_for.source
            self.index.insert(lease.pulled_for.prompt, lease.pulled_for.source.length, lease.blocks)
        for block in reversed(lease.blocks.values()):  # so that the end is evicted first
            self.pool.drop(block)


def _pages_of(blocks: dict[BlockKey, Block]) -> tuple[m.BlockPages, ...]:
    return tuple(m.BlockPages(index, group, block.pages) for (index, group), block in blocks.items())
