"""Hands out pages as blocks, and evicts the blocks that nobody holds. The device and the host tier each have a pool."""

from collections import OrderedDict

from ...protocol.layout import KvLayout
from .blocks import DEVICE, HOST, Block


class BlockPool:
    """A page is in exactly one place: a held block, an unsaved block, an evictable block, or the free list.

    A block that nobody holds stays in memory if it is in the index. With a tier below, it is `unsaved` until that
    tier has had its chance at it. Both queues are in the order of last use.
    """

    def __init__(self, layout: KvLayout, tier: int) -> None:
        self.layout = layout
        self.tier = tier
        self.size = layout.host_pages if tier == HOST else layout.pages
        self._block_sizes = layout.block_sizes
        self.held = [0] * len(self._block_sizes)  # pages, by group
        self.unsaved: OrderedDict[Block, None] = OrderedDict()
        self.evictable: OrderedDict[Block, None] = OrderedDict()
        self.free: list[int] = []
        self.untouched = 0  # the first page that was never used; used ones go first, as they are already in memory
        self.available = self.size  # pages that can be had at once: free or evictable
        self.evictions = 0
        self._has_tier_below = tier == DEVICE and layout.host_pages > 0

    def allocate(self, group: int) -> Block:
        count = self._block_sizes[group]
        assert count <= self.available
        self.available -= count
        self.held[group] += count
        return Block(self.tier, group, tuple([self._take_page() for _ in range(count)]))

    def hold(self, block: Block) -> None:
        if not block.holders:
            self.held[block.group] += len(block.pages)
            if block in self.unsaved:
                del self.unsaved[block]
            else:
                del self.evictable[block]
                self.available -= len(block.pages)
        block.holders += 1

    def drop(self, block: Block, *, saved: bool = False) -> None:
        block.holders -= 1
        assert block.holders >= 0
        if block.holders:
            return
        self.held[block.group] -= len(block.pages)
        if block.node and self._has_tier_below and not saved:
            self.unsaved[block] = None
            return
        self.available += len(block.pages)
        if block.node:
            self.evictable[block] = None
        else:
            self.free += block.pages

    def touch(self, block: Block) -> None:
        self.hold(block)
        self.drop(block)

    def discard(self, blocks: list[Block]) -> None:
        """Take those that nobody holds out of the index, and free them."""
        for block in blocks:
            if block.node and not block.holders:
                self.hold(block)
                block.node.remove(block)
                self.drop(block)

    def _take_page(self) -> int:
        if not self.free and self.untouched < self.size:
            self.untouched += 1
            return self.untouched - 1
        if not self.free:
            oldest, _ = self.evictable.popitem(last=False)
            assert oldest.node
            oldest.node.remove(oldest)
            self.free += oldest.pages
            self.evictions += 1
        return self.free.pop()
