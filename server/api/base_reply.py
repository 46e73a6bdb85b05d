"""What the answers of all routes have in common, whether they generate or pool."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable

import trio
from msgspec import structs

from ...actors.clients import Stream
from ...protocol.errors import EngineError
from ...protocol.messages import Submit
from ..engine.usage import Usage
from .encoding import Pieces
from .service import ApiService

TURN_SECONDS = 0.002  # after which a reply lets the other tasks run


class BaseReply(ABC):
    def __init__(self, service: ApiService, id: str, request_id: str | None, prompt_tokens: int) -> None:
        """`request_id` is the one in the request's body."""
        self.service = service
        self.id = id
        self.request_id = request_id
        self.usage = Usage(prompt=prompt_tokens)
        self.error: EngineError | None = None  # that ended it after its start
        self._stream: Stream | None = None
        self._turn_ends = 0.0

    @abstractmethod
    def submits(self) -> Iterable[Submit]: ...

    @abstractmethod
    def endings(self) -> list[str]:
        """How each of its sequences has ended, for the log and the metrics."""

    @abstractmethod
    async def whole(self) -> Pieces: ...

    async def start(self, request_id: str, in_turn: bool = False) -> None:
        """Raises what can be known before the first token. `close` must follow, whatever happens."""
        runtime = self.service.runtime
        submits = [structs.replace(submit, request_id=request_id) for submit in self.submits()]
        self.usage.submitted = self.usage.elapsed()
        self._stream = await runtime.submit_in_turn(submits) if in_turn else runtime.submit(submits)

    def close(self) -> None:
        self.usage.ended = self.usage.elapsed()
        if self._stream:
            self._stream.abort()
            self.usage.endings = self.endings()
            self.service.metrics.record(self.usage)

    async def let_others_run(self) -> None:
        if time.monotonic() > self._turn_ends:
            await trio.lowlevel.checkpoint()
            self._turn_ends = time.monotonic() + TURN_SECONDS
