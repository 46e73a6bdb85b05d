"""The host tier: blocks are saved there before the device evicts them, and fetched back on a hit.

The runner makes these copies beside its steps. Each holds both of its blocks until the runner reports it done.
"""

from typing import NamedTuple

from ...protocol.messages import PageCopy, Swap
from .pool import DEVICE, HOST, Block, Pool
from .table import Table

MOST_SWAPS = 16  # in flight


class Passage(NamedTuple):
    source: Block
    target: Block
    publish: bool  # false for the private copy of a partial block
    waiter: Table | None = None


class HostTier:
    def __init__(self, device: Pool, epoch: int) -> None:
        self.device = device
        self.pool = Pool(device.layout, HOST)
        self.swaps: dict[int, list[Passage]] = {}
        self._epoch = epoch
        self._unsent: list[Passage] = []
        self._saving = 0  # device pages that will be evictable once they are saved
        self._sent = 0

    @property
    def is_busy(self) -> bool:
        return len(self.swaps) >= MOST_SWAPS

    @property
    def will_free_pages(self) -> bool:
        return bool(self.swaps or self._unsent or self.device.unsaved)

    def save_until(self, pages: int) -> None:
        """Start saving the oldest blocks, so that this many of the device's pages will be available."""
        while self.device.unsaved and self.device.available + self._saving < pages:
            block = next(iter(self.device.unsaved))
            assert block.node
            if twin := block.node.blocks[HOST][block.group]:
                self.pool.touch(twin)
                self.device.hold(block)
                self.device.drop(block, saved=True)
            elif self.is_busy or self.pool.available < len(block.pages):
                return  # until a swap reports
            else:
                self.device.hold(block)
                self._saving += len(block.pages)
                self._unsent.append(Passage(block, self.pool.allocate(block.group), publish=True))

    def fetch(self, source: Block, target: Block, publish: bool, waiter: Table) -> None:
        self.pool.hold(source)
        self.device.hold(target)
        waiter.awaited += 1
        self._unsent.append(Passage(source, target, publish, waiter))

    def take_swap(self) -> Swap | None:
        """The copies that have been started since the last call, for the runner."""
        if not self._unsent:
            return None
        self._sent += 1
        passages = self.swaps[self._sent] = self._unsent
        self._unsent = []
        saves, fetches = (
            tuple(PageCopy(p.source.pages, p.target.pages) for p in passages if p.source.tier == tier)
            for tier in (DEVICE, HOST)
        )
        return Swap(self._epoch, self._sent, saves, fetches)

    def finish(self, swap: int) -> None:
        for source, target, publish, waiter in self.swaps.pop(swap):
            assert source.node
            if publish:
                source.node.place(target)
            if waiter:
                waiter.awaited -= 1
                self.pool.drop(source)
                self.device.drop(target)
            else:
                self._saving -= len(source.pages)
                self.pool.drop(target)
                self.device.drop(source, saved=True)
