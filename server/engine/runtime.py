"""The interface through which Python, the command line and HTTP reach a running engine or router."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Sequence

import trio

from ...actors.clients import Stream
from ...actors.statistics import RouterStatistics, Statistics
from ...actors.system import ActorSystem
from ...protocol.config.server import ChatConfig
from ...protocol.errors import UnavailableError
from ...protocol.messages import Submit
from .requests import InputProcessor
from .tokenizer import Tokenizer

SUBMIT_SECONDS = 1.0


class Runtime(ABC):
    """`EngineRuntime` runs a model, and `RouterRuntime` forwards to servers that do."""

    # These are set once it is open.
    system: ActorSystem
    tokenizer: Tokenizer
    input_processor: InputProcessor

    def __init__(self, refusal: str) -> None:
        self.refusal: str | None = refusal  # why requests are not taken
        self.failure: str | None = None
        self.failed = trio.Event()
        self._turn = trio.StrictFIFOLock()

    @abstractmethod
    def open(self) -> contextlib.AbstractAsyncContextManager[None]:
        """Enters when requests can be taken. On leaving, nothing of it is left."""

    @abstractmethod
    def chat_options(self, given: ChatConfig) -> ChatConfig:
        """With those filled in that follow from the model, its name among them."""

    @abstractmethod
    def check_health(self) -> None:
        """Raises if requests could make no progress now."""

    @abstractmethod
    def describe(self) -> dict[str, object]:
        """For the summary at the start."""

    @abstractmethod
    def statistics(self) -> Statistics | RouterStatistics: ...

    def take_records(self) -> Sequence[Statistics | RouterStatistics]:
        return [self.statistics()]

    @property
    def has_opened(self) -> bool:
        return hasattr(self, "input_processor")

    def check_open(self) -> None:
        if self.refusal:
            raise UnavailableError(self.refusal)

    def check_has_opened(self) -> None:
        """A server that drains is still worth watching."""
        if not self.has_opened:
            self.check_open()

    def submit(self, submits: Sequence[Submit]) -> Stream:
        self.check_open()
        return self.system.clients.open(submits)

    async def wait_for_earlier_submits(self) -> None:
        """So that a pause applies to the requests that were started before it, unless they find the queue full."""
        await trio.lowlevel.checkpoint()
        with trio.move_on_after(SUBMIT_SECONDS):
            async with self._turn:
                pass

    async def submit_in_turn(self, submits: Sequence[Submit]) -> Stream:
        """If the queue is full, wait for room."""
        async with self._turn:
            await self.system.clients.wait_for_room(submits)
            return self.submit(submits)
