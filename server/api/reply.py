"""One exchange's answer, streamed or whole. Both come from the same events, so they always agree."""

import time
import uuid
from abc import abstractmethod
from array import array
from collections.abc import AsyncIterator, Iterable, Mapping
from typing import ClassVar

import trio
from msgspec import structs

from ...protocol.errors import EngineError, GenerationError, RequestError
from ...protocol.messages import Delta, Ending, Submit
from ...protocol.reply_events import ContentDelta
from ...protocol.sampling import Scored
from ..engine.guided import PARAM
from ..engine.requests import Request
from .base_reply import BaseReply
from .bodies import Json
from .content import Additions, ContentBlock, add_events
from .encoding import Pieces, encode_in_pieces, writes
from .logprobs import LogprobWriter
from .service import ApiService, Job

MAX_REPLY_BYTES = 256 * 2**20  # of memory, for what a reply keeps until its end
BYTES_PER_VALUE = 4  # a token, or a character
MAX_UNREAD_VALUES = 2**20
SCORES_AT_ONCE = 64


class Choice:
    """All that one sequence has said so far."""

    def __init__(self, index: int, request: Request) -> None:
        self.index = index
        self.request = request
        self.blocks: list[ContentBlock] = []
        self.tokens = array("I")
        self.thought_tokens = 0
        self.logprobs: LogprobWriter | None = None
        self.prompt_writers: list[LogprobWriter] = []  # those that get the prompt's logprobs
        self.version: str | None = None  # of the weights, if they can be updated
        self.accepted = 0
        self.ending: Ending | None = None

    def take(self, delta: Delta) -> Additions:
        self.tokens.extend(delta.tokens)
        self.thought_tokens = delta.thought_tokens
        self.accepted += delta.accepted
        self.ending = delta.ending
        if delta.version:
            self.version = delta.version.name
        return add_events(self.blocks, delta.events)

    @property
    def version_field(self) -> Json:
        return {"weight_version": self.version} if self.version else {}

    @property
    def stop_reason(self) -> str | int | None:
        """The stop string, or the stop token if the caller named it."""
        return None if not self.ending or self.ending.cause in self.request.end_tokens else self.ending.cause

    @property
    def finish_reason(self) -> str | None:
        reason = self.ending.reason if self.ending else None
        return "tool_calls" if reason == "stop" and self.blocks and self.blocks[-1].closed else reason


class Reply(BaseReply):
    ID_PREFIX: ClassVar[str]
    TAKES_REQUEST_ID: ClassVar[bool] = False  # whether its id is made of the body's `request_id`

    def __init__(self, service: ApiService, job: Job, names: Mapping[str, str | None]) -> None:
        """`names` maps the fields that errors speak of to what this API calls them."""
        self._unique = uuid.uuid4().hex
        id = self.ID_PREFIX + ((self.TAKES_REQUEST_ID and job.request_id) or self._unique)
        super().__init__(service, id, job.request_id, sum(len(request.prompt) for request in job.requests))
        self.job = job
        self._names = names
        self.created = int(time.time())
        owners = [request for request in job.requests for _ in request.submits]
        self.choices = [Choice(index, request) for index, request in enumerate(owners)]
        self.thought_tokens = 0
        self._token_gaps = service.metrics.token_gaps()
        self._nbytes = 0

    # What each API says.

    def opening(self) -> Iterable[Json]:
        return ()

    @abstractmethod
    def update(self, choice: Choice, delta: Delta, additions: Additions) -> Iterable[Json]: ...

    @abstractmethod
    def closing(self) -> Pieces: ...

    @abstractmethod
    def failure(self, error: EngineError) -> Pieces: ...

    @abstractmethod
    def keep_alive(self) -> Pieces: ...

    @abstractmethod
    async def body(self) -> Json: ...

    def frame(self, event: Json) -> Pieces:
        return [b"event: %s\ndata: " % event["type"].encode(), *encode_in_pieces(event), b"\n\n"]

    def frame_all(self, events: Iterable[Json]) -> Pieces:
        return [piece for event in events for piece in self.frame(event)]

    # The exchange.

    def submits(self) -> Iterable[Submit]:
        return (submit for request in self.job.requests for submit in request.submits)

    def endings(self) -> list[str]:
        return [choice.ending.reason if choice.ending else "cancelled" for choice in self.choices]

    async def start(self, request_id: str, in_turn: bool = False) -> None:
        await super().start(request_id, in_turn)
        assert self._stream
        self._stream.max_unread = MAX_UNREAD_VALUES
        try:
            if self.job.requests[0].submits[0].grammar:
                await self._stream.wait_until_accepted()
        except RequestError as error:
            raise self._grammar_refusal(str(error), error.param) from None

    async def whole(self) -> Pieces:
        assert self._stream
        async for deltas in self._stream:
            for index, delta in deltas:
                await self._take(index, delta)
        return encode_in_pieces(await self.body())

    async def frames(self, keep_alive_interval: float) -> AsyncIterator[bytes]:
        """All that has gathered goes into one write. After so many seconds without any, a keep-alive does."""
        assert self._stream
        frames = self.frame_all(self.opening())
        due = trio.current_time() + keep_alive_interval
        try:
            while True:
                if frames or trio.current_time() >= due:
                    for data in writes(frames or self.keep_alive()):
                        yield data
                    frames = []
                    due = trio.current_time() + keep_alive_interval
                deltas: list[tuple[int, Delta]] | None = []
                with trio.move_on_at(due):
                    deltas = await anext(self._stream, None)
                if deltas is None:
                    break
                for index, delta in deltas:
                    frames += self.frame_all(self.update(*await self._take(index, delta)))
        except (GenerationError, RequestError) as error:
            self.error = error
            frames += self.failure(error)
        else:
            frames += self.closing()
        for data in writes(frames):
            yield data

    def keep(self, nbytes: int) -> None:
        self._nbytes += nbytes
        if self._nbytes > MAX_REPLY_BYTES:
            raise RequestError(
                f"the reply would take more than {MAX_REPLY_BYTES // 2**20} MiB; "
                "ask for fewer choices, tokens or logprobs, or stream the logprobs",
                code="reply_too_large",
            )

    async def _take(self, index: int, delta: Delta) -> tuple[Choice, Delta, Additions]:
        choice = self.choices[index]
        if delta.ending and delta.ending.reason == "error":
            choice.ending = delta.ending
            cause = str(delta.ending.cause)
            raise self._grammar_refusal(cause, delta.ending.param) if delta.ending.refused else GenerationError(cause)
        if not self.job.generates and delta.tokens:
            ending = delta.ending and Ending("length")
            delta = structs.replace(delta, tokens=(), logprobs=(), events=(), thought_tokens=0, ending=ending)
        self.usage.count(delta, first_choice=index % len(choice.request.submits) == 0)
        if self._token_gaps and delta.tokens:
            self._token_gaps.add(index, len(delta.tokens))
        characters = sum([len(event.text) for event in delta.events if isinstance(event, ContentDelta)])
        self.keep(BYTES_PER_VALUE * (len(delta.tokens) + characters))
        for writer in choice.prompt_writers:
            await self._write_logprobs(writer, delta.prompt_logprobs)
        if choice.logprobs:
            await self._write_logprobs(choice.logprobs, delta.logprobs)
        if len(self.choices) > 1:
            await self.let_others_run()
        self.thought_tokens += delta.thought_tokens - choice.thought_tokens
        return choice, delta, choice.take(delta)

    async def _write_logprobs(self, writer: LogprobWriter, scores: tuple[Scored, ...]) -> None:
        for start in range(0, len(scores), SCORES_AT_ONCE):
            before = writer.nbytes
            writer.add(scores[start : start + SCORES_AT_ONCE])
            if not self.job.streamed:
                self.keep(writer.nbytes - before)
            await self.let_others_run()

    def _grammar_refusal(self, cause: str, param: str | None) -> RequestError:
        if param in (None, PARAM):  # the answer's grammar is at fault, or the tools are if it has none
            param = self._names.get(PARAM) or "tools"
        return RequestError(cause, param)

    def call_id(self, choice: Choice, block: ContentBlock) -> str:
        return f"call_{self._unique[-24:]}_{choice.index}_{block.index}"


class BlockReply(Reply):
    """For the APIs that have one choice, and announce where each of its blocks begins and ends."""

    _open: ContentBlock | None = None

    @abstractmethod
    def begin(self, block: ContentBlock) -> Iterable[Json]: ...

    @abstractmethod
    def extend(self, block: ContentBlock, text: str) -> Iterable[Json]: ...

    @abstractmethod
    def end(self, block: ContentBlock) -> Iterable[Json]: ...

    def update(self, choice: Choice, delta: Delta, additions: Additions) -> Iterable[Json]:
        for block, text in additions:
            if block is not self._open:
                yield from self.end(self._open) if self._open else ()
                self._open = block
                yield from self.begin(block)
            if text:
                yield from self.extend(block, text)
        if delta.ending and self._open:
            yield from self.end(self._open)
