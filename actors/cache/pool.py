"""Pages, and the blocks that are made of them."""

from dataclasses import dataclass

from ...protocol.layout import KvLayout


@dataclass(eq=False, slots=True)
class Block:
    group: int
    pages: tuple[int, ...]
    holders: int = 1


class Pool:
    def __init__(self, layout: KvLayout) -> None:
        self.layout = layout
        self.held = [0] * len(layout.groups)  # pages, by group
        self.free: list[int] = []
        self.untouched = 0  # the first page that was never used; used ones go first, as they are already in memory

    @property
    def available(self) -> int:
        return self.layout.pages - sum(self.held)

    def allocate(self, group: int) -> Block:
        count = self.layout.groups[group].pages_per_block
        assert count <= self.available
        self.held[group] += count
        return Block(group, tuple(self._take_page() for _ in range(count)))

    def drop(self, block: Block) -> None:
        block.holders -= 1
        assert block.holders >= 0
        if not block.holders:
            self.held[block.group] -= len(block.pages)
            self.free += block.pages

    def _take_page(self) -> int:
        if self.free:
            return self.free.pop()
        self.untouched += 1
        return self.untouched - 1
