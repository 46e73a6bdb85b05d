"""Blocks on their way between servers: leases on a context server, and pulls on a generation server.

Each holds its blocks by itself, whatever becomes of its sequence, until the runner says that it is done with them.
What a pull brings enters the prefix index, and the sequence then finds it there like any other hit.
"""

import itertools
from dataclasses import dataclass

from ...protocol import messages as m
from .index import PrefixIndex
from .pool import DEVICE, Block, Pool
from .table import Table

Place = tuple[int, int]  # a block's index in its sequence, and its group


@dataclass
class Loan:
    blocks: dict[Place, Block]  # that it holds, in order
    borrower: m.Newcomer | None = None  # None for a lease
    recalled: bool = False


class Loans:
    def __init__(self, pool: Pool, index: PrefixIndex, epoch: int) -> None:
        self.pool = pool
        self.layout = pool.layout
        self.index = index
        self._epoch = epoch
        self.open: dict[str, Loan] = {}
        self.settled: set[int] = set()  # waiting sequences that have had their one try
        self._numbers = itertools.count()

    def lend(self, table: Table) -> m.Lend:
        """The table's own blocks: the index may lack some, or hold another's in their place."""
        lease = table.newcomer.lease
        length = len(table.newcomer.tokens)
        assert lease
        blocks = {(index, group): table.blocks[group][index - table.end_block] for index, group in self._places(length)}
        for block in blocks.values():
            self.pool.hold(block)
        self.open[lease] = Loan(blocks)
        return m.Lend(self._epoch, lease, _listed(blocks))

    def survey(self, newcomer: m.Newcomer) -> tuple[dict[Place, Block], list[Place]]:
        """Of the blocks that its source has, those that are on the device, and those that are nowhere here."""
        assert newcomer.source
        nodes = self.index.walk(newcomer.salt, newcomer.tokens[: newcomer.source.length])
        found = {
            (at, group): nodes[at].block(group) if at < len(nodes) else None
            for at, group in self._places(newcomer.source.length)
        }
        present = {place: block for place, block in found.items() if block and block.tier == DEVICE}
        return present, [place for place, block in found.items() if not block]

    def pages_for(self, present: dict[Place, Block], missing: list[Place]) -> int:
        idle = sum(len(block.pages) for block in present.values() if block in self.pool.evictable)
        return idle + sum(self.layout.groups[group].pages_per_block for _, group in missing)

    def pull(self, newcomer: m.Newcomer, present: dict[Place, Block], missing: list[Place]) -> m.Pull:
        """With nothing missing, it only ends the lease."""
        assert newcomer.source
        for block in present.values():
            self.pool.hold(block)
        new = {place: self.pool.allocate(place[1]) for place in missing}
        name = f"{self._epoch}/{next(self._numbers)}"
        if new:
            self.open[name] = Loan(dict(sorted((present | new).items())), newcomer)
        self.settled.add(newcomer.sequence)
        return m.Pull(self._epoch, name, newcomer.source, _listed(new))

    def is_bringing(self, newcomer: m.Newcomer, missing: list[Place]) -> bool:
        """Whether a pull is under way for this sequence, or for the first block that it lacks."""
        assert newcomer.source
        end = min((missing[0][0] + 1) * self.layout.tokens_per_block, newcomer.source.length)
        return any(
            other.salt == newcomer.salt and other.tokens[:end] == newcomer.tokens[:end] for _, other in self.pulls()
        )

    def pulls(self) -> list[tuple[str, m.Newcomer]]:
        return [(name, loan.borrower) for name, loan in self.open.items() if loan.borrower]

    def recall(self, name: str) -> bool:
        """Returns whether the runner must be told."""
        if is_news := name in self.open and not self.open[name].recalled:
            self.open[name].recalled = True
        return is_news

    def finish(self, done: m.Transferred) -> None:
        if not (loan := self.open.pop(done.name, None)):
            return
        if loan.borrower and not done.failure:
            assert loan.borrower.source
            tokens = loan.borrower.tokens[: loan.borrower.source.length]
            size = self.layout.tokens_per_block
            node = self.index.root(loan.borrower.salt)
            for at in range(self.layout.blocks(len(tokens))):
                node = node.grow(tokens[at * size : (at + 1) * size])
                for group in range(len(self.layout.groups)):
                    if (block := loan.blocks.get((at, group))) and not block.node:
                        node.place(block)
            node.prune()
        for block in reversed(loan.blocks.values()):  # so that the end is evicted first
            self.pool.drop(block)

    def _places(self, length: int) -> list[Place]:
        """All that the last of so many tokens sees: it may have to be computed again."""
        firsts = [group.kind.first_needed_block(self.layout.paging, length - 1) for group in self.layout.groups]
        places = itertools.product(range(min(firsts), self.layout.blocks(length)), range(len(firsts)))
        return [(at, group) for at, group in places if at >= firsts[group]]


def _listed(blocks: dict[Place, Block]) -> tuple[m.BlockPages, ...]:
    return tuple(m.BlockPages(*place, block.pages) for place, block in blocks.items())
