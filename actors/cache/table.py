"""One sequence's blocks."""

from collections import deque
from itertools import chain

from ...protocol.messages import TableEdit
from .pool import Block, Pool


class Table:
    """Held by its sequence and by each step in flight. The blocks go back when the last of them lets go."""

    def __init__(self, pool: Pool, claim: int) -> None:
        self.pool, self.layout = pool, pool.layout
        self.claim = claim
        self.holders = 1
        self.released = False  # by its sequence
        self.committed = 0  # positions written by steps that have reported
        self.reserved = 0  # and by steps in flight
        # For each group, the blocks from the oldest that is still seen to the one that `reserved` ends in.
        self.blocks: list[deque[Block]] = [deque() for _ in self.layout.groups]

    @property
    def reach(self) -> int:
        """How far it could be extended with the pages that are available."""
        affordable = self.pool.available // self.layout.pages_per_block
        return (self.layout.blocks(self.reserved) + affordable) * self.layout.tokens_per_block

    def extend(self, end: int) -> tuple[TableEdit, ...]:
        first, last = self.layout.blocks(self.reserved), self.layout.blocks(end)
        self.reserved = end
        if first == last:
            return ()
        edits = []
        for group, blocks in enumerate(self.blocks):
            new = [self.pool.allocate(group) for _ in range(first, last)]
            blocks += new
            edits.append(TableEdit(group, first, tuple(chain.from_iterable(block.pages for block in new))))
        return tuple(edits)

    def behind_window(self, position: int) -> list[int]:
        """How many of each group's blocks no token from this position on will see."""
        end = self.layout.blocks(self.reserved)
        return [
            self.layout.first_block(group, position) - (end - len(blocks))
            for group, blocks in zip(self.layout.groups, self.blocks, strict=True)
        ]

    def slide(self) -> bool:
        """Give back the blocks that have left their window. Steps still in flight start later, and never read them."""
        behind = self.behind_window(self.committed)
        for blocks, count in zip(self.blocks, behind, strict=True):
            for _ in range(count):
                self.pool.drop(blocks.popleft())
        return any(behind)

    def let_go(self) -> None:
        self.holders -= 1
        if not self.holders:
            for blocks in self.blocks:
                while blocks:
                    self.pool.drop(blocks.pop())
