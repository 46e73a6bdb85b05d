"""What the OpenAI routes share: reading a body, starting its requests, and answering streamed or whole."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import Any, ClassVar

import msgspec
import quart
from msgspec import Struct

from ...actors.clients import Stream, merge
from ...protocol.errors import EngineError, GenerationError, OverloadedError, RequestError, UnavailableError
from ...protocol.messages import Delta
from ..params import Handling, SamplingParams
from ..requests import Prompt, Request, convert
from ..runtime import Runtime
from .exchanges import CLEANUP
from .formats import Guidance

Json = dict[str, Any]
SAMPLING_FIELDS = set(SamplingParams.__struct_fields__) - {"logprobs", "prompt_logprobs", "end_id", "guided_decoding"}
HINTS = ("model", "user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key")
# Fields of features that we lack, with the values that ask for nothing. Clients send those by default.
NO_EFFECT: dict[str, list[Any]] = {
    "echo": [False],
    "best_of": [1],
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "parallel_tool_calls": [False, True],
}


class StreamOptions(Struct, forbid_unknown_fields=True):
    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False


class Body(Guidance, kw_only=True, forbid_unknown_fields=True):
    """The fields that are not sampling parameters."""

    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    priority: float = 0.5
    timeout: float | None = None
    cache_salt: str | None = None

    @property
    def handling(self) -> Handling:
        return Handling(self.priority, self.timeout, self.cache_salt)


def admit(runtime: Runtime, body: Body, prompts: Sequence[Prompt], sampling: Json) -> list[Request]:
    params = convert(sampling, SamplingParams)
    if len(prompts) * params.n > (limit := runtime.config.max_open_sequences):
        raise RequestError(f"{len(prompts)} prompts with n={params.n} exceed the queue's {limit} sequences", "prompt")
    params.guided_decoding = body.constraint()[1]
    with body.blaming_its_field():
        return [runtime.gate.admit(prompt, params, body.handling) for prompt in prompts]


def split_body(data: bytes) -> tuple[Json, Json]:
    """A body's sampling parameters, and its other fields. A null is the same as leaving a field out."""
    try:
        fields = msgspec.json.decode(data.removeprefix(b"\xef\xbb\xbf"), type=Json)
    except (ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise RequestError(f"the body is not a JSON object: {cause}") from None
    given = {
        name: value
        for name, value in fields.items()
        if name not in HINTS and value not in (None, *NO_EFFECT.get(name, ()))
    }
    sampling = {name: given.pop(name) for name in SAMPLING_FIELDS if name in given}
    return {"max_tokens": None, "temperature": 1.0} | sampling, given


class Reply(ABC):
    """One exchange's answer. A whole reply is the stream, folded."""

    ID_PREFIX: ClassVar[str]
    WHOLE: ClassVar[str]
    CHUNK: ClassVar[str]

    def __init__(self, runtime: Runtime, model: str, body: Body, requests: Sequence[Request]) -> None:
        self.runtime, self.body, self.requests = runtime, body, requests
        self._request_of = [request for request in requests for _ in request.submits]
        self._head = {"id": f"{self.ID_PREFIX}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._generated = self._cached = 0

    @abstractmethod
    def choices(self, index: int, delta: Delta) -> Iterable[Json]:
        """The API's own fields, for each chunk that this delta makes."""

    async def send(self) -> quart.Response:
        stream = self.runtime.submit([submit for request in self.requests for submit in request.submits])
        quart.request.scope[CLEANUP].callback(stream.abort)  # type: ignore[literal-required]
        if self.requests[0].submits[0].grammar:
            with self.body.blaming_its_field():
                await stream.wait_until_accepted()
        if self.body.stream:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return quart.Response(self._events(stream), content_type="text/event-stream", headers=headers)
        deltas: list[list[Delta]] = [[] for _ in self._request_of]
        async for news in stream:
            for index, delta in news:
                deltas[index].append(self._count(index, delta))
        choices = [choice for index, own in enumerate(deltas) for choice in self._finish(index, merge(own))]
        return json_response(self._head | {"object": self.WHOLE, "choices": choices, "usage": self._usage()})

    async def _events(self, stream: Stream) -> AsyncIterator[bytes]:
        options, head = self.body.stream_options, self._head | {"object": self.CHUNK}
        try:
            async for news in stream:
                choices = [choice for index, delta in news for choice in self._finish(index, self._count(index, delta))]
                usage = {"usage": self._usage()} if options.continuous_usage_stats else {}
                if choices:
                    yield b"".join(_event(head | {"choices": [choice]} | usage) for choice in choices)
            last = _event(head | {"choices": [], "usage": self._usage()}) if options.include_usage else b""
        except GenerationError as error:
            last = _event(describe_error(error)[1])
        yield last + b"data: [DONE]\n\n"

    def _count(self, index: int, delta: Delta) -> Delta:
        if delta.ending and delta.ending.reason == "error":
            raise GenerationError(delta.ending.cause)
        self._generated += len(delta.tokens)
        if index % len(self.requests[0].submits) == 0:  # a prompt counts once, however many choices it has
            self._cached += delta.cached_tokens
        return delta

    def _finish(self, index: int, delta: Delta) -> list[Json]:
        choices = [{"index": index, **fields, "finish_reason": None} for fields in self.choices(index, delta)]
        if ending := delta.ending:
            cause = None if ending.cause in self._request_of[index].end_tokens else ending.cause
            choices[-1] |= {"finish_reason": ending.reason, "stop_reason": cause}
        return choices

    def _usage(self) -> Json:
        prompt = sum(len(request.prompt) for request in self.requests)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self._generated,
            "total_tokens": prompt + self._generated,
            "prompt_tokens_details": {"cached_tokens": self._cached},
        }


def _event(content: Json) -> bytes:
    return b"data: " + msgspec.json.encode(content) + b"\n\n"


def json_response(content: Json, status: int = 200) -> quart.Response:
    return quart.Response(msgspec.json.encode(content), status, content_type="application/json")


def error_body(status: int, message: str, param: str | None = None, code: str | None = None) -> Json:
    kind = "rate_limit_error" if status == 429 else "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def describe_error(error: EngineError) -> tuple[int, Json]:
    if isinstance(error, RequestError):
        return 400, error_body(400, str(error), error.param, error.code)
    status = 429 if isinstance(error, OverloadedError) else 503 if isinstance(error, UnavailableError) else 500
    return status, error_body(status, str(error))
