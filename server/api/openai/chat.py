"""POST /v1/chat/completions"""

from collections.abc import Iterable

from ....protocol.errors import RequestError
from ....protocol.messages import Delta
from ...engine.guided import PARAM
from ..bodies import HARMLESS, Json, naming, split_fields
from ..content import Additions, ContentBlock
from ..fields import LACKING_IN_GENERATION, RequestFields
from ..logprobs import ChatLogprobs
from ..reply import Choice, Reply
from ..service import ApiService, Job
from . import custom_tools
from .chat_input import ChatBody
from .chunks import ChunkedReply
from .response_format import GuidedFields
from .token_fields import TokenFields

FIELDS = RequestFields(
    "ChatRequest",
    (ChatBody, GuidedFields, TokenFields),
    samples=True,
    harmless=HARMLESS | {"echo": False, "modalities": ["text"]},
    lacking=LACKING_IN_GENERATION,
)


class ChatReply(ChunkedReply):
    ID_PREFIX = "chatcmpl-"
    WHOLE = "chat.completion"
    CHUNK = "chat.completion.chunk"

    def __init__(
        self, service: ApiService, job: Job, names: dict[str, str | None], body: ChatBody, tokens: TokenFields
    ) -> None:
        super().__init__(service, job, names, body.stream_options, tokens)
        self._text_fields = {"text": "content"} | ({"thought": "reasoning_content"} if body.shows_thoughts else {})
        self._has_functions = bool(body.functions)
        self._custom_tools = {tool.custom.name for tool in body.tools if tool.custom}
        self._unsent: dict[int, list[ContentBlock]] = {}  # by choice: calls of custom tools, which are sent whole
        self.score_prompt(self.choices[:1])
        for choice in self.choices if body.logprobs else ():
            choice.logprobs = ChatLogprobs(service.runtime.tokenizer, tokens.return_tokens_as_token_ids)

    async def body(self) -> Json:
        return await super().body() | self.prompt_fields(self.choices[0])

    def opening(self) -> Iterable[Json]:
        delta = {"role": "assistant", "content": None if self.job.may_call else ""}
        for choice in self.choices:
            chunk = self.chunk({"index": choice.index, "delta": delta, "logprobs": None, "finish_reason": None})
            yield chunk if choice.index else chunk | self.prompt_fields(choice)

    def whole_choice(self, choice: Choice) -> Json:
        blocks = choice.blocks
        calls = [self._call(choice, block, block.text) for block in blocks if block.kind == "call"]
        message: Json = {"role": "assistant", "content": ""}
        if calls:
            message |= {"content": None} | self._call_fields(calls)
        message |= {self._text_fields[block.kind]: block.text for block in blocks if block.kind in self._text_fields}
        return {"message": message, "logprobs": choice.logprobs and choice.logprobs.take()}

    def choice_chunk(self, choice: Choice, delta: Delta, additions: Additions) -> Json:
        fields: Json = {}
        calls: dict[ContentBlock, Json] = {}
        unsent = self._unsent.setdefault(choice.index, [])
        for block, text in additions:
            if block.kind != "call":
                if name := self._text_fields.get(block.kind):
                    fields[name] = fields.get(name, "") + text
            elif block.name not in self._custom_tools:
                call = {"function": {"arguments": ""}} if text else self._call(choice, block, "")
                calls.setdefault(block, call)["function"]["arguments"] += text
            elif not text:
                unsent.append(block)
        while unsent and (unsent[0].closed or delta.ending):
            block = unsent.pop(0)
            calls[block] = self._call(choice, block, block.text)
        all_calls = [block for block in choice.blocks if block.kind == "call"]
        if calls:
            numbered = [{"index": index, **calls[block]} for index, block in enumerate(all_calls) if block in calls]
            fields |= self._call_fields(numbered)
        if not fields and (not self.job.may_call or (delta.ending and not all_calls)):
            fields["content"] = ""
        return {"delta": fields, "logprobs": choice.logprobs and choice.logprobs.take()}

    def finish_reason(self, choice: Choice) -> str | None:
        reason = choice.finish_reason
        return "function_call" if reason == "tool_calls" and self._has_functions else reason

    def _call(self, choice: Choice, block: ContentBlock, arguments: str) -> Json:
        id = self.call_id(choice, block)
        if block.name in self._custom_tools:
            custom = {"name": block.name, "input": custom_tools.as_input(arguments)}
            return {"id": id, "type": "custom", "custom": custom}
        return {"id": id, "type": "function", "function": {"name": block.name, "arguments": arguments}}

    def _call_fields(self, calls: list[Json]) -> Json:
        return {"function_call": calls[0]["function"]} if self._has_functions else {"tool_calls": calls}


def read_chat(service: ApiService, data: bytes) -> Reply:
    fields = service.read(data, FIELDS)
    source, guided = GuidedFields.take_from(fields)
    tokens = TokenFields.take_from(fields)
    sampling, body = split_fields(fields, ChatBody)
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
    if body.verbosity:
        service.notices.ignore("a level of verbosity")
    if body.web_search_options is not None:
        service.notices.ignore("a hosted tool")
    if any(tool.custom and custom_tools.has_unenforced_grammar(tool.custom.form) for tool in body.tools):
        service.notices.ignore(custom_tools.UNENFORCED_GRAMMAR)
    sampling["max_tokens"] = body.max_completion_tokens or sampling["max_tokens"]
    sampling["logprobs"] = body.top_logprobs if body.logprobs else None
    sampling["prompt_logprobs"] = tokens.prompt_logprobs
    names = {PARAM: source, "logprobs": "top_logprobs"}
    names |= {"prompt": "messages" if body.prompt_token_ids is None else "prompt_token_ids"}
    if body.functions:
        names |= {"tools": "functions", "tool_choice": "function_call"}
    with naming(names):
        job = service.answer(body.turn(), body, sampling, guided, body.prompt_token_ids)
    return ChatReply(service, job, names, body, tokens)
