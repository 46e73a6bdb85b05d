"""An actor is a core and a shell.

The core is a plain class with no await, clock or randomness: it takes a message and the time, and returns the
messages to send. The shell is the same few lines of trio for all of them.
"""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping

import trio

from ..protocol.marks import Mark
from ..protocol.messages import Address, Batch, Message, Tick

Post = Callable[[Address, Message], Awaitable[None]]
Inbox = trio.MemoryReceiveChannel[Message]
Hosts = Mapping[Address, Callable[[Inbox, Post], Awaitable[None]]]  # of the workers


class Core(ABC):
    def __init__(self) -> None:
        self.marks: Counter[Mark] = Counter()
        self.now = 0.0
        self._outbox: list[tuple[Address, Message]] = []

    def handle(self, message: Message, now: float) -> list[tuple[Address, Message]]:
        self.now = now
        for part in message.messages if isinstance(message, Batch) else (message,):
            self.receive(part)
        self.act()
        sent = self._outbox
        self._outbox = []
        return sent

    @abstractmethod
    def receive(self, message: Message) -> None: ...

    def act(self) -> None:  # noqa: B027
        """After a message, or after all those of a batch."""

    @property
    def deadline(self) -> float:
        """When the core wants a `Tick`."""
        return math.inf

    def send(self, address: Address, message: Message) -> None:
        self._outbox.append((address, message))

    def mark(self, mark: Mark) -> None:
        self.marks[mark] += 1


async def serve(core: Core, inbox: Inbox, post: Post) -> None:
    while True:
        message: Message = Tick()
        with trio.move_on_at(core.deadline):
            message = await inbox.receive()
        for address, outgoing in core.handle(message, trio.current_time()):
            await post(address, outgoing)
