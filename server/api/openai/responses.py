"""POST /v1/responses, and fetching and deleting a response."""

import itertools
from collections.abc import Iterable, Mapping

import msgspec

from ....protocol.errors import EngineError, PromptTooLongError, RequestError
from ...engine.guided import PARAM
from ...engine.validation import take_fields
from ..bodies import HARMLESS, Json, naming, split_fields
from ..chat.truncation import shortened
from ..chat.turns import Turn
from ..content import ContentBlock
from ..encoding import JsonValue, Pieces, encode_in_pieces
from ..errors import StatusError
from ..fields import LACKING_IN_GENERATION, RequestFields
from ..reply import BlockReply, Reply
from ..response_store import StoredResponse
from ..service import ApiService, Job
from . import custom_tools
from .responses_history import RESPONSE_PREFIX, HistoryFields, recall
from .responses_input import OfferedTool, ResponsesBody

FIELDS = RequestFields(
    "ResponsesRequest",
    (ResponsesBody, HistoryFields),
    samples=True,
    hints=("stream_options", "max_tool_calls"),
    harmless=HARMLESS
    | {"background": False, "top_logprobs": 0, "n": 1, "context_management": [], "conversation": None},
    lacking=LACKING_IN_GENERATION | {"prompt": "send the template's text in instructions"},
)
NAMES = {PARAM: "text", "prompt": "input", "messages": "input", "reasoning_effort": "reasoning"}
ECHOED: Json = {
    **dict.fromkeys(["instructions", "max_output_tokens", "reasoning", "previous_response_id"]),
    "temperature": 1.0,
    "top_p": 1.0,
    "text": {"format": {"type": "text"}},
    "tools": [],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "truncation": "disabled",
}
ITEM_PREFIXES = {"thought": "rs", "text": "msg", "call": "fc"}
ITEM_HEADS: dict[str, Json] = {
    "text": {"type": "message", "role": "assistant"},
    "thought": {"type": "reasoning", "summary": []},
}
CONTENT_TYPES = {"text": "output_text", "thought": "reasoning_text"}


class ResponsesReply(BlockReply):
    ID_PREFIX = RESPONSE_PREFIX

    def __init__(
        self, service: ApiService, job: Job, fields: Json, offered: list[OfferedTool], inputs: list[bytes] | None = None
    ) -> None:
        """With `inputs`, the response is stored once it is finished."""
        super().__init__(service, job, NAMES)
        self._inputs = inputs
        self._offered = {tool.function.name: tool for tool in offered}
        self._numbers = itertools.count()
        self._head: Json = {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": job.model or service.name,
        }
        self._head |= {name: JsonValue(fields.get(name, default)) for name, default in ECHOED.items()}
        self._head["store"] = inputs is not None

    async def body(self) -> Json:
        return self._finished()

    def _finished(self) -> Json:
        (choice,) = self.choices
        usage = self.usage
        is_whole = choice.finish_reason in ("stop", "tool_calls")
        response: Json = self._response("completed" if is_whole else "incomplete") | {
            "incomplete_details": None if is_whole else {"reason": "max_output_tokens"},
            "output": [self._item(block, done=True) for block in choice.blocks],
            **choice.version_field,
            "usage": {
                "input_tokens": usage.prompt,
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                "output_tokens": usage.generated,
                "output_tokens_details": {"reasoning_tokens": choice.thought_tokens},
                "total_tokens": usage.prompt + usage.generated,
            },
        }
        if self._inputs is not None:  # before the client can have heard of its end
            outputs = list(map(msgspec.json.encode, response["output"]))
            self.service.responses.add(self.id, StoredResponse(encode_in_pieces(response), self._inputs, outputs))
        return response

    def opening(self) -> Iterable[Json]:
        return [self._event(name, response=self._response("in_progress")) for name in ("created", "in_progress")]

    def begin(self, block: ContentBlock) -> Iterable[Json]:
        yield self._event("output_item.added", output_index=block.index, item=self._item(block, done=False))
        if block.kind != "call":
            yield self._block_event(block, "content_part.added", part=_content(block, ""))

    def extend(self, block: ContentBlock, text: str) -> Iterable[Json]:
        if block.kind != "call":
            yield self._block_event(block, f"{CONTENT_TYPES[block.kind]}.delta", delta=text, logprobs=[])
        elif not self._offered[block.name].is_custom:
            yield self._block_event(block, "function_call_arguments.delta", delta=text)

    def end(self, block: ContentBlock) -> Iterable[Json]:
        item = self._item(block, done=True)
        if block.kind != "call":
            yield self._block_event(block, f"{CONTENT_TYPES[block.kind]}.done", text=block.text, logprobs=[])
            yield self._block_event(block, "content_part.done", part=_content(block, block.text))
        elif self._offered[block.name].is_custom:
            yield self._block_event(block, "custom_tool_call_input.delta", delta=item["input"])
            yield self._block_event(block, "custom_tool_call_input.done", input=item["input"])
        else:
            yield self._block_event(block, "function_call_arguments.done", name=item["name"], arguments=block.text)
        yield self._event("output_item.done", output_index=block.index, item=item)

    def closing(self) -> Pieces:
        response = self._finished()
        return self.frame(self._event(response["status"], response=response))

    def failure(self, error: EngineError) -> Pieces:
        code = (error.code or "invalid_prompt") if isinstance(error, RequestError) else "server_error"
        response = self._response("failed") | {"error": {"code": code, "message": str(error)}}
        return self.frame(self._event("failed", response=response))

    def keep_alive(self) -> Pieces:
        """An event, since clients' idle timers do not see comments."""
        return self.frame(self._event("in_progress", response=self._response("in_progress")))

    def _response(self, status: str) -> Json:
        return self._head | {"status": status, "error": None, "incomplete_details": None, "output": [], "usage": None}

    def _item(self, block: ContentBlock, done: bool) -> Json:
        choice = self.choices[0]
        is_cut = block is choice.blocks[-1] and choice.finish_reason not in (None, "stop", "tool_calls")
        status = "incomplete" if is_cut and not block.closed else "completed"
        item: Json = {"id": self._item_id(block), "status": status if done else "in_progress"}
        if block.kind != "call":
            return item | ITEM_HEADS[block.kind] | {"content": [_content(block, block.text)] if done else []}
        tool = self._offered[block.name]
        text = block.text if done else ""
        item |= {"call_id": self.call_id(choice, block), "name": tool.name}
        item |= {"namespace": tool.namespace} if tool.namespace else {}
        if tool.is_custom:
            return item | {"type": "custom_tool_call", "input": custom_tools.as_input(text)}
        return item | {"type": "function_call", "arguments": text}

    def _item_id(self, block: ContentBlock) -> str:
        return f"{ITEM_PREFIXES[block.kind]}_{self.id[-32:]}_{block.index}"

    def _block_event(self, block: ContentBlock, kind: str, /, **fields: object) -> Json:
        where = {"item_id": self._item_id(block), "output_index": block.index}
        return self._event(kind, **where, **({} if block.kind == "call" else {"content_index": 0}), **fields)

    def _event(self, kind: str, /, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}


class StreamedRefusal(Exception):
    """A refusal that a streaming client expects as an event."""

    def __init__(self, error: RequestError, frames: Pieces) -> None:
        self.error = error
        self.frames = frames


def _content(block: ContentBlock, text: str) -> Json:
    return {"type": CONTENT_TYPES[block.kind], "text": text} | ({"annotations": []} if block.kind == "text" else {})


def read_response(service: ApiService, data: bytes) -> Reply:
    fields = service.read(data, FIELDS)
    history = take_fields(fields, HistoryFields)
    history.store &= service.responses.capacity > 0
    items, inputs = recall(service.responses, history, fields.get("input", []))
    sampling, body = split_fields(fields | {"input": items}, ResponsesBody)
    if "message.output_text.logprobs" in body.include:
        raise RequestError("logprobs are not supported here; use /v1/chat/completions", "include")
    if body.text.verbosity:
        service.notices.ignore("a level of verbosity")
    sampling["max_tokens"] = body.max_output_tokens or sampling["max_tokens"]
    offered = body.offered(service)
    fields |= (
        service.sampling_defaults
        | sampling
        | {"max_output_tokens": body.max_output_tokens, "parallel_tool_calls": body.parallel_tool_calls}
    )
    fields["previous_response_id"] = history.previous_response_id
    try:
        with naming(NAMES):
            turn = body.turn(offered)
            if body.truncation == "auto":
                turn = _truncated(service, turn, body, sampling)
            job = service.answer(turn, body, sampling, body.guided())
    except PromptTooLongError as error:
        if not body.stream:
            raise
        reply = ResponsesReply(service, Job([], streamed=True), fields, offered)
        raise StreamedRefusal(error, reply.frame_all(reply.opening()) + reply.failure(error)) from None
    return ResponsesReply(service, job, fields, offered, inputs if history.store else None)


def _truncated(service: ApiService, turn: Turn, body: ResponsesBody, sampling: Json) -> Turn:
    """It leaves room for the answer: what the request asks for, up to half of the context, or else a quarter."""
    context = service.runtime.input_processor.max_seq_len
    room = min(sampling["max_tokens"] or context // 4, context // 2)

    def fits(turn: Turn) -> bool:
        if 0 < service.runtime.input_processor.images.most < len(turn.images):
            return False
        try:
            (request,) = service.answer(turn, body, sampling | {"seed": 0}, None).requests  # so it draws none
        except PromptTooLongError:
            return False
        return len(request.prompt) + room <= context

    return shortened(turn, fits)


def fetch_response(service: ApiService, id: str, query: Mapping[str, str]) -> Pieces:
    if query.get("stream", "false").lower() != "false":
        raise RequestError("a stored response cannot be streamed; leave out stream", "stream")
    if not (response := service.responses.get(id)):
        raise StatusError(404, service.responses.why_missing(id), "response_not_found")
    return response.body


def delete_response(service: ApiService, id: str) -> Json:
    if not service.responses.delete(id):
        raise StatusError(404, service.responses.why_missing(id), "response_not_found")
    return {"id": id, "object": "response", "deleted": True}
