"""POST /v1/chat/completions"""

import json
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from ....protocol.errors import RequestError
from ....protocol.messages import Delta
from ...engine.guided import PARAM
from ...engine.params import TopCount
from ..bodies import MAX_MESSAGES, Json, TemplateBody, naming, split_fields
from ..chat.turns import UNSEEN, Call, ChatMessage, Function, Turn
from ..content import Additions, ContentBlock
from ..decoding import read_fields
from ..logprobs import ChatLogprobs
from ..reply import Choice, Reply
from ..service import ApiService, Job
from .chunks import ChunkedReply, StreamOptions
from .response_format import GuidedFields
from .token_fields import TokenFields

FIELDS = {"thought": "reasoning_content", "text": "content"}
HARMLESS = {"echo": False, "modalities": ["text"], "functions": [], "function_call": "none"}


class ContentPart(Struct):
    type: Literal["text", "refusal", "image_url", "input_audio", "file"]
    text: str = ""
    refusal: str = ""

    @property
    def is_text(self) -> bool:
        return self.type in ("text", "refusal")

    def read(self) -> str:
        return self.text or self.refusal if self.is_text else UNSEEN


class CalledFunction(Struct):
    name: str
    arguments: str | Json | None = None


class EarlierCall(Struct):
    function: CalledFunction
    id: str | None = None

    def read(self) -> Call:
        given = self.function.arguments or {}
        return Call(self.id or "", self.function.name, given if isinstance(given, str) else json.dumps(given))


class OpenAiMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[EarlierCall] | None = None
    tool_call_id: str | None = None
    function_call: None = None
    audio: None = None

    def __post_init__(self) -> None:
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs `content`")
        if self.role != "tool" and isinstance(self.content, list) and not all(part.is_text for part in self.content):
            raise ValueError("only text is supported, not images, audio or files")

    def read(self) -> ChatMessage:
        content = self.content or ""
        return ChatMessage(
            "system" if self.role == "developer" else self.role,
            content if isinstance(content, str) else "\n".join(part.read() for part in content),
            self.reasoning_content or self.reasoning or "",
            [call.read() for call in self.tool_calls or ()],
            self.tool_call_id,
            self.name,
        )


class ChatTool(Struct):
    function: Function
    type: Literal["function"] = "function"


class AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: list[ChatTool]


class ChatToolChoice(Struct, forbid_unknown_fields=True):
    type: Literal["function", "allowed_tools"] = "function"
    function: Function | None = None
    allowed_tools: AllowedTools | None = None

    def __post_init__(self) -> None:
        if getattr(self, self.type) is None:
            raise ValueError(f"it lacks `{self.type}`")


class ChatBody(TemplateBody, kw_only=True):
    messages: Annotated[list[OpenAiMessage], Meta(max_length=MAX_MESSAGES)] = []
    prompt_token_ids: list[int] | None = None
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    stream_options: StreamOptions = field(default_factory=StreamOptions)
    tools: list[ChatTool] = []
    tool_choice: Literal["none", "auto", "required"] | ChatToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    verbosity: str | None = None
    web_search_options: Any = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    documents: list[Json] | None = None

    def turn(self) -> Turn:
        if not self.messages and (self.prompt_token_ids is None or self.continue_final_message):
            raise RequestError("messages must hold at least one message", "messages")
        if self.continue_final_message and self.add_generation_prompt:
            raise RequestError("continue_final_message rules out add_generation_prompt", "add_generation_prompt")
        options = {"documents": self.documents, "add_generation_prompt": self.add_generation_prompt}
        turn = Turn(
            [message.read() for message in self.messages],
            [tool.function for tool in self.tools],
            parallel=self.parallel_tool_calls,
            thinking=False if self.reasoning_effort == "none" else None,
            effort=self.reasoning_effort,
            continues=self.continue_final_message,
            template_options={name: value for name, value in options.items() if value is not None},
        )
        match self.tool_choice:
            case ChatToolChoice("allowed_tools", _, AllowedTools(mode, tools)):
                turn.choice = mode
                turn.only = [tool.function.name for tool in tools]
            case ChatToolChoice(_, Function(name)):
                turn.choice = "required"
                turn.only = [name]
                turn.parallel = False
            case str():
                turn.choice = self.tool_choice
        return turn


class ChatReply(ChunkedReply):
    ID_PREFIX = "chatcmpl-"
    WHOLE = "chat.completion"
    CHUNK = "chat.completion.chunk"

    def __init__(
        self, service: ApiService, job: Job, names: dict[str, str | None], body: ChatBody, tokens: TokenFields
    ) -> None:
        super().__init__(service, job, names, body.stream_options, tokens)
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
            message |= {"content": None, "tool_calls": calls}
        message |= {FIELDS[block.kind]: block.text for block in blocks if block.kind != "call"}
        return {"message": message, "logprobs": choice.logprobs and choice.logprobs.take()}

    def choice_chunk(self, choice: Choice, delta: Delta, additions: Additions) -> Json:
        fields: Json = {}
        calls: dict[int, Json] = {}
        for block, text in additions:
            if block.kind != "call":
                fields[FIELDS[block.kind]] = fields.get(FIELDS[block.kind], "") + text
                continue
            index = sum(earlier.kind == "call" for earlier in choice.blocks[: block.index])
            call = {"function": {"arguments": ""}} if text else self._call(choice, block, "")
            calls.setdefault(index, {"index": index, **call})["function"]["arguments"] += text
            fields["tool_calls"] = list(calls.values())
        has_calls = any(block.kind == "call" for block in choice.blocks)
        if not fields and (not self.job.may_call or (delta.ending and not has_calls)):
            fields["content"] = ""
        return {"delta": fields, "logprobs": choice.logprobs and choice.logprobs.take()}

    def _call(self, choice: Choice, block: ContentBlock, arguments: str) -> Json:
        function = {"name": block.name, "arguments": arguments}
        return {"id": self.call_id(choice, block), "type": "function", "function": function}


def read_chat(service: ApiService, data: bytes) -> Reply:
    fields = read_fields(data, harmless=HARMLESS)
    source, guided = GuidedFields.take_from(fields)
    tokens = TokenFields.take_from(fields)
    sampling, body = split_fields(fields, ChatBody)
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
    if body.verbosity:
        service.ignore("a level of verbosity")
    if body.web_search_options is not None:
        service.ignore("a hosted tool")
    sampling["max_tokens"] = body.max_completion_tokens or sampling["max_tokens"]
    sampling["logprobs"] = body.top_logprobs if body.logprobs else None
    sampling["prompt_logprobs"] = tokens.prompt_logprobs
    names = {PARAM: source, "logprobs": "top_logprobs"}
    names |= {"prompt": "messages" if body.prompt_token_ids is None else "prompt_token_ids"}
    with naming(names):
        job = service.answer(body.turn(), body, sampling, guided, body.prompt_token_ids)
    return ChatReply(service, job, names, body, tokens)
