"""One rank's scheduler and cache manager. They are the usual ones, and know of no other rank."""

from collections import deque
from collections.abc import Iterator

from ...protocol import messages as m
from ...protocol.config.engine import EngineConfig
from ...protocol.messages import Address
from ..cache import CacheManager
from ..scheduler.scheduler import Scheduler


class AttentionRank:
    """In a pipeline it stands for one rank of each stage."""

    def __init__(self, index: int, config: EngineConfig) -> None:
        self.index = index
        self.scheduler = Scheduler(config)
        self.cache = CacheManager(config)
        self.unread: list[m.Message] = []  # for the scheduler

    def run(self, now: float) -> Iterator[tuple[Address, m.Message]]:
        """Until the two have nothing more to say to each other. Yields what they say to others."""
        cores = {Address.SCHEDULER: self.scheduler, Address.CACHE: self.cache}
        messages = deque[tuple[Address, m.Message]]()
        if self.unread:
            messages.append((Address.SCHEDULER, m.Batch(tuple(self.unread))))
            self.unread.clear()
        while messages:
            address, message = messages.popleft()
            if address in cores:
                messages += cores[address].handle(message, now)
            else:
                yield address, message
