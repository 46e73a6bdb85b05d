"""The body of OpenAI's Chat API, as a turn."""

import json
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from ....protocol.errors import RequestError
from ...engine.params import TopCount
from ..bodies import MAX_MESSAGES, Json, TemplateBody, ThinkingBudget, ThinkingOptions
from ..chat.turns import UNSEEN, Call, ChatMessage, Function, Part, Turn
from ..images.sources import ImageSource
from . import custom_tools
from .chunks import StreamOptions

UNREADABLE_PARTS = ("input_audio", "file")


class ImageUrl(Struct):
    url: str | None = None
    detail: str | None = None


class ContentPart(Struct):
    type: Literal["text", "refusal", "image_url", "image_pil", "input_audio", "file"]
    text: str = ""
    refusal: str = ""
    image_url: str | ImageUrl | None = None
    image_pil: Any = None  # from Python

    def __post_init__(self) -> None:
        if self.type == "image_pil" and not hasattr(self.image_pil, "getbands"):
            raise ValueError("`image_pil` must be an image of Pillow's, which only Python can pass")

    def read(self) -> Part:
        if self.type == "image_pil":
            return ImageSource("pillow", self.image_pil)
        if self.type == "image_url":
            link = self.image_url if isinstance(self.image_url, ImageUrl) else ImageUrl(self.image_url)
            return ImageSource("url", link.url, link.detail)
        return UNSEEN if self.type in UNREADABLE_PARTS else self.text or self.refusal


class CalledFunction(Struct):
    name: str
    arguments: str | Json | None = None

    def read(self, id: str) -> Call:
        given = self.arguments or {}
        return Call(id, self.name, given if isinstance(given, str) else json.dumps(given))


class CalledCustomTool(Struct):
    name: str
    input: str = ""

    def read(self, id: str) -> Call:
        return Call(id, self.name, custom_tools.as_arguments(self.input))


class EarlierCall(Struct):
    function: CalledFunction | None = None
    custom: CalledCustomTool | None = None
    id: str | None = None

    def __post_init__(self) -> None:
        if not (self.function or self.custom):
            raise ValueError("it lacks `function`")

    def read(self) -> Call:
        called = self.custom or self.function
        assert called
        return called.read(self.id or "")


class OpenAiMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[EarlierCall] | None = None
    tool_call_id: str | None = None
    function_call: CalledFunction | None = None
    audio: None = None

    def __post_init__(self) -> None:
        if self.content is None and self.role not in ("assistant", "function"):
            raise ValueError(f"a {self.role} message needs `content`")
        parts = self.content if isinstance(self.content, list) else ()
        if self.role != "tool" and any(part.type in UNREADABLE_PARTS for part in parts):
            raise ValueError("only text and images are supported, not audio or files")

    def read(self, index: int) -> ChatMessage:
        """A `function_call` has no id, so it is named after its place in the chat."""
        content = self.content or ""
        calls = [call.read() for call in self.tool_calls or ()]
        if self.function_call:
            calls.append(self.function_call.read(f"call_{index}"))
        return ChatMessage.of_parts(
            "system" if self.role == "developer" else "tool" if self.role == "function" else self.role,
            [content] if isinstance(content, str) else [part.read() for part in content],
            thought=self.reasoning_content or self.reasoning or "",
            calls=calls,
            call_id=f"call_{index - 1}" if self.role == "function" else self.tool_call_id,
            name=self.name,
        )


class CustomFormat(Struct):
    type: Literal["text", "grammar"] = "text"
    grammar: Json = {}


class CustomTool(Struct):
    name: str
    description: str | None = None
    format: CustomFormat | None = None

    @property
    def form(self) -> Json:
        return self.format.grammar | {"type": self.format.type} if self.format else {}


class ChatTool(Struct):
    type: Literal["function", "custom"] = "function"
    function: Function | None = None
    custom: CustomTool | None = None

    def __post_init__(self) -> None:
        if getattr(self, self.type) is None:
            raise ValueError(f"it lacks `{self.type}`")

    def read(self) -> Function:
        if self.custom:
            return Function(self.custom.name, self.custom.description, custom_tools.input_schema(self.custom.form))
        assert self.function
        return self.function


class AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: list[ChatTool]


class ChatToolChoice(Struct, forbid_unknown_fields=True):
    type: Literal["function", "custom", "allowed_tools"] = "function"
    function: Function | None = None
    custom: CustomTool | None = None
    allowed_tools: AllowedTools | None = None

    def __post_init__(self) -> None:
        if getattr(self, self.type) is None:
            raise ValueError(f"it lacks `{self.type}`")


class ChatReasoning(Struct):
    """As OpenRouter has it."""

    effort: str | None = None
    max_tokens: ThinkingBudget | None = None
    enabled: bool | None = None
    exclude: bool | None = False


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
    functions: list[Function] = []  # the earlier form of `tools`
    function_call: Literal["none", "auto"] | Function | None = None  # and of `tool_choice`
    reasoning_effort: str | None = None
    reasoning: ChatReasoning = field(default_factory=ChatReasoning)
    thinking: bool | ThinkingOptions | None = None
    include_reasoning: bool = True
    verbosity: str | None = None
    web_search_options: Any = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    documents: list[Json] | None = None

    @property
    def shows_thoughts(self) -> bool:
        return self.include_reasoning and not self.reasoning.exclude

    def turn(self) -> Turn:
        if not self.messages and (self.prompt_token_ids is None or self.continue_final_message):
            raise RequestError("messages must hold at least one message", "messages")
        if self.continue_final_message and self.add_generation_prompt:
            raise RequestError("continue_final_message rules out add_generation_prompt", "add_generation_prompt")
        if self.functions and self.tools:
            raise RequestError("functions is the earlier form of tools; give only one of them", "functions")
        options = {"documents": self.documents, "add_generation_prompt": self.add_generation_prompt}
        turn = Turn(
            [message.read(index) for index, message in enumerate(self.messages)],
            self.functions or [tool.read() for tool in self.tools],
            parallel=self.parallel_tool_calls and not self.functions,
            continues=self.continue_final_message,
            template_options={name: value for name, value in options.items() if value is not None},
        )
        self._set_choice(turn)
        self._set_thinking(turn)
        return turn

    def _set_choice(self, turn: Turn) -> None:
        match (self.functions and self.function_call) or self.tool_choice:
            case ChatToolChoice("allowed_tools", allowed_tools=AllowedTools(mode, tools)):
                turn.choice = mode
                turn.only = [tool.read().name for tool in tools]
            case Function(name) | ChatToolChoice(function=Function(name)) | ChatToolChoice(custom=CustomTool(name)):
                turn.choice = "required"
                turn.only = [name]
                turn.parallel = False
            case str() as choice:
                turn.choice = choice
        if isinstance(self.function_call, Function) and not self.functions:
            raise RequestError("function_call names a function, but there are no functions", "function_call")

    def _set_thinking(self, turn: Turn) -> None:
        turn.effort = self.reasoning_effort or self.reasoning.effort
        turn.thinking = False if turn.effort == "none" else self.reasoning.enabled
        turn.thinking_budget = self.reasoning.max_tokens
        if isinstance(self.thinking, ThinkingOptions):
            turn.thinking = self.thinking.type != "disabled"
            turn.thinking_budget = self.thinking.budget_tokens
        elif self.thinking is not None:
            turn.thinking = self.thinking
