"""The host tier: blocks are saved there before the device evicts them, and fetched back on a hit.

The runner makes these copies beside its steps. Each holds both of its blocks until the runner reports it done.
"""

from typing import NamedTuple

from ...protocol.messages import PageCopy, Swap
from .blocks import DEVICE, HOST, Block
from .pool import BlockPool
from .table import BlockTable

MAX_SWAPS = 16  # in flight


class BlockCopy(NamedTuple):
    source: Block
    target: Block
    publish: bool  # false for the private copy of a partial block
    waiter: BlockTable | None = None  # that the block is fetched for; None if it is saved


class HostTier:
    def __init__(self, device: BlockPool, epoch: int) -> None:
        self.device = device
        self.pool = BlockPool(device.layout, HOST)
        self.swaps: dict[int, list[BlockCopy]] = {}
        self._epoch = epoch
        self._unsent: list[BlockCopy] = []
        self._saving = 0  # device pages that will be evictable once they are saved
        self._sent = 0

    @property
    def is_busy(self) -> bool:
        return len(self.swaps) >= MAX_SWAPS

    @property
    def will_free_pages(self) -> bool:
        return bool(self.swaps or self._unsent or self.device.unsaved)

    def save_until(self, pages: int) -> None:
        """Start saving the oldest blocks, so that this many of the device's pages will be available."""
        while self.device.unsaved and self.device.available + self._saving < pages:
            block = next(iter(self.device.unsaved))
            assert block.node
            if duplicate := block.node.blocks[HOST][block.group]:
                self.pool.touch(duplicate)
                self.device.hold(block)
                self.device.drop(block, saved=True)
            elif self.is_busy or self.pool.available < len(block.pages):
                return  # until a swap reports
            else:
                self.device.hold(block)
                self._saving += len(block.pages)
                self._unsent.append(BlockCopy(block, self.pool.allocate(block.group), publish=True))

    def fetch(self, source: Block, target: Block, publish: bool, waiter: BlockTable) -> None:
        self.pool.hold(source)
        self.device.hold(target)
        waiter.pending_fetches += 1
        self._unsent.append(BlockCopy(source, target, publish, waiter))

    def take_swap(self) -> Swap | None:
        """The copies that have been started since the last call, for the runner."""
        if not self._unsent:
            return None
        self._sent += 1
        copies = self.swaps[self._sent] = self._unsent
        self._unsent = []
        return Swap(self._epoch, self._sent, saves=_out_of(DEVICE, copies), fetches=_out_of(HOST, copies))

    def finish(self, swap: int) -> None:
        for source, target, publish, waiter in self.swaps.pop(swap):
            assert source.node
            if publish:
                source.node.place(target)
            if waiter:
                waiter.pending_fetches -= 1
                self.pool.drop(source)
                self.device.drop(target)
            else:
                self._saving -= len(source.pages)
                self.pool.drop(target)
                self.device.drop(source, saved=True)


def _out_of(tier: int, copies: list[BlockCopy]) -> tuple[PageCopy, ...]:
    return tuple(PageCopy(copy.source.pages, copy.target.pages) for copy in copies if copy.source.tier == tier)
