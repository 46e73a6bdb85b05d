"""The body of OpenAI's Responses API, as a turn."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from ....protocol.errors import RequestError
from ...engine.guided import GuidedDecodingParams
from ..bodies import MAX_MESSAGES, Json, TemplateBody
from ..chat.turns import UNSEEN, Call, ChatMessage, Function, Part, Turn
from ..images.sources import ImageSource
from ..service import ApiService
from . import custom_tools
from .chat_input import ImageUrl

NAMESPACE_SEPARATOR = "__"


class TextPart(Struct):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal"]
    text: str = ""
    refusal: str = ""


class InputPart(Struct):
    type: Literal[
        "input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal", "input_image", "input_file"
    ]
    text: str = ""
    refusal: str = ""
    image_url: str | ImageUrl | None = None
    file_id: str | None = None
    detail: str | None = None

    def read(self) -> Part:
        if self.type != "input_image":
            return UNSEEN if self.type == "input_file" else self.text or self.refusal
        if self.file_id and not self.image_url:
            return ImageSource("file_id", self.file_id)
        link = self.image_url if isinstance(self.image_url, ImageUrl) else ImageUrl(self.image_url, self.detail)
        return ImageSource("url", link.url, link.detail)


def _parts(content: str | list[InputPart]) -> list[Part]:
    return [content] if isinstance(content, str) else [part.read() for part in content]


def _text(content: list[TextPart] | None) -> str:
    return "\n".join(part.text or part.refusal for part in content or ())


def _full_name(namespace: str | None, name: str) -> str:
    return f"{namespace}{NAMESPACE_SEPARATOR}{name}" if namespace else name


class InputItem(Struct, tag_field="type"):
    pass


class MessageItem(InputItem, tag="message"):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[InputPart]

    def __post_init__(self) -> None:
        if isinstance(self.content, list) and any(part.type == "input_file" for part in self.content):
            raise ValueError("only text and images are supported, not `input_file`")


class ReasoningItem(InputItem, tag="reasoning"):
    content: list[TextPart] | None = None
    summary: list[TextPart] | None = None


class FunctionCallItem(InputItem, tag="function_call"):
    call_id: str
    name: str
    arguments: str
    namespace: str | None = None


class CustomCallItem(InputItem, tag="custom_tool_call"):
    call_id: str
    name: str
    input: str
    namespace: str | None = None


class FunctionOutputItem(InputItem, tag="function_call_output"):
    call_id: str
    output: str | list[InputPart]


class CustomOutputItem(FunctionOutputItem, tag="custom_tool_call_output"):
    pass


class ResponsesTool(Struct):
    type: str
    name: str | None = None
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: Json | None = None  # of a custom tool's input
    tools: "list[ResponsesTool] | None" = None  # of a namespace

    def __post_init__(self) -> None:
        if self.name is None and self.type in ("function", "custom", "namespace"):
            raise ValueError(f"a {self.type} tool needs a `name`")


class AdditionalToolsItem(InputItem, tag="additional_tools"):
    tools: list[ResponsesTool]


class ToolSearchOutputItem(AdditionalToolsItem, tag="tool_search_output"):
    pass


class ToolSearchCallItem(InputItem, tag="tool_search_call"):
    pass


class WebSearchCallItem(InputItem, tag="web_search_call"):
    """A hosted tool's trace, in a history that began elsewhere. It holds no result."""


class ItemReference(InputItem, tag="item_reference"):
    """Stands for an item of a stored response's output."""

    id: str


ConversationItem = (
    MessageItem | ReasoningItem | FunctionCallItem | CustomCallItem | FunctionOutputItem | CustomOutputItem
)
ToolingItem = AdditionalToolsItem | ToolSearchOutputItem | ToolSearchCallItem | WebSearchCallItem


class ResponsesToolChoice(Struct):
    type: Literal["function", "custom", "allowed_tools"]
    name: str = ""
    namespace: str | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: list[ResponsesTool] = []


class TextFormat(Struct, forbid_unknown_fields=True):
    type: Literal["text", "json_object", "json_schema"]
    schema: Json | None = None
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class ResponsesTextOptions(Struct, forbid_unknown_fields=True):
    format: TextFormat | None = None
    verbosity: str | None = None


class ReasoningOptions(Struct):
    effort: str | None = None


@dataclass
class OfferedTool:
    """A tool as the client knows it."""

    function: Function
    name: str
    namespace: str | None
    is_custom: bool


class ResponsesBody(TemplateBody, kw_only=True):
    input: str | Annotated[list[ConversationItem | ToolingItem | ItemReference], Meta(max_length=MAX_MESSAGES)] = []
    instructions: str | None = None
    max_output_tokens: Annotated[int, Meta(ge=1)] | None = None
    tools: list[ResponsesTool] = []
    tool_choice: Literal["none", "auto", "required"] | ResponsesToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: ResponsesTextOptions = field(default_factory=ResponsesTextOptions)
    reasoning: ReasoningOptions = field(default_factory=ReasoningOptions)
    include: list[str] = []
    truncation: Literal["disabled", "auto"] = "disabled"

    def guided(self) -> GuidedDecodingParams | None:
        text_format = self.text.format
        if not text_format or text_format.type == "text":
            return None
        if text_format.schema is None:
            return GuidedDecodingParams(json_object=True)
        return GuidedDecodingParams(json=text_format.schema)

    def offered(self, service: ApiService) -> list[OfferedTool]:
        """A tool that an item brings replaces one of the same name."""
        brought = [tool for item in self.input if isinstance(item, AdditionalToolsItem) for tool in item.tools]
        later = {tool.function.name: tool for tool in _offer(service, brought)}
        return [later.pop(tool.function.name, tool) for tool in _offer(service, self.tools)] + list(later.values())

    def turn(self, offered: list[OfferedTool]) -> Turn:
        turn = Turn(self._messages(), [tool.function for tool in offered], parallel=self.parallel_tool_calls)
        turn.thinking = False if self.reasoning.effort == "none" else None
        turn.effort = self.reasoning.effort
        match self.tool_choice:
            case ResponsesToolChoice("allowed_tools", mode=mode, tools=tools):
                turn.choice = mode
                turn.only = [tool.name for tool in tools if tool.name]
            case ResponsesToolChoice(_, name, namespace):
                turn.choice = "required"
                turn.only = [_full_name(namespace, name)]
                turn.parallel = False
            case str():
                turn.choice = self.tool_choice
        return turn

    def _messages(self) -> list[ChatMessage]:
        messages = [ChatMessage("system", self.instructions)] if self.instructions else []

        def assistant_message(*, unless: Any = lambda _: False) -> ChatMessage:
            """The items of one turn make one message."""
            if not messages or messages[-1].role != "assistant" or unless(messages[-1]):
                messages.append(ChatMessage("assistant"))
            return messages[-1]

        for item in self.input:
            match item:
                case MessageItem("assistant", content):
                    text = ChatMessage.of_parts("assistant", _parts(content)).text
                    assistant_message(unless=lambda last: last.text).text = text
                case MessageItem(role, content):
                    messages.append(ChatMessage.of_parts("user" if role == "user" else "system", _parts(content)))
                case ReasoningItem(content, summary):
                    assistant_message(unless=lambda last: last.text or last.calls).thought += _text(content or summary)
                case FunctionCallItem(id, name, arguments, namespace):
                    assistant_message().calls.append(Call(id, _full_name(namespace, name), arguments))
                case CustomCallItem(id, name, text, namespace):
                    arguments = custom_tools.as_arguments(text)
                    assistant_message().calls.append(Call(id, _full_name(namespace, name), arguments))
                case FunctionOutputItem(id, output):
                    messages.append(ChatMessage.of_parts("tool", _parts(output), call_id=id))
        if not messages:
            raise RequestError("input must hold at least one message", "input")
        return messages


def _offer(service: ApiService, tools: list[ResponsesTool], namespace: str | None = None) -> list[OfferedTool]:
    """Models know only functions, under one name each. A custom tool is a function of one string."""
    offered = []
    for tool in tools:
        name = tool.name or ""
        function = Function(_full_name(namespace, name), tool.description, tool.parameters, tool.strict)
        if tool.type == "namespace":
            offered += _offer(service, tool.tools or [], _full_name(namespace, name))
        elif tool.type in ("function", "custom"):
            if tool.type == "custom":
                function.parameters = custom_tools.input_schema(tool.format or {})
                if custom_tools.has_unenforced_grammar(tool.format or {}):
                    service.notices.ignore(custom_tools.UNENFORCED_GRAMMAR)
            offered.append(OfferedTool(function, name, namespace, tool.type == "custom"))
        else:
            service.notices.ignore("a hosted tool")
    return offered
