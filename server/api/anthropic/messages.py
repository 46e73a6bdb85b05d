"""POST /v1/messages and /v1/messages/count_tokens: Anthropic's API."""

import json
import re
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Annotated, Literal

from msgspec import Meta, Raw, Struct, field

from ....protocol.errors import EngineError, RequestError
from ...engine.guided import PARAM, GuidedDecodingParams
from ..bodies import HARMLESS, MAX_MESSAGES, Json, TemplateBody, ThinkingOptions, naming, split_fields
from ..chat.turns import UNSEEN, Call, ChatMessage, Function, Part, Turn
from ..content import ContentBlock
from ..encoding import Pieces
from ..errors import anthropic_error
from ..fields import LACKING_IN_GENERATION, RequestFields
from ..images.sources import ImageSource
from ..reply import BlockReply, Reply
from ..service import ApiService, Job

NAMES = {PARAM: "output_config", "prompt": "messages", "stop": "stop_sequences", "reasoning_effort": "output_config"}
BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")  # differs in every request, and would defeat the cache
LINE_BREAK = re.compile(r"\n\s*")  # in JSON, never within a string
SIGNATURE = "unsigned"  # clients send a thought back only if it has one
DELTAS = {
    "thought": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class InputBlock(Struct, tag_field="type"):
    pass


class TextBlock(InputBlock, tag="text"):
    text: str


class ThinkingBlock(InputBlock, tag="thinking"):
    thinking: str


class RedactedThinkingBlock(InputBlock, tag="redacted_thinking"):
    pass


class ToolUse(InputBlock, tag="tool_use"):
    id: str
    name: str
    input: Json


class ImageBlockSource(Struct):
    type: Literal["base64", "url", "file"] = "base64"
    data: str = ""
    url: str = ""
    file_id: str = ""


class ImageBlock(InputBlock, tag="image"):
    source: ImageBlockSource = field(default_factory=ImageBlockSource)

    def read(self) -> ImageSource:
        source = self.source
        if source.type == "file":
            return ImageSource("file_id", source.file_id)
        return ImageSource(source.type, source.url if source.type == "url" else source.data)


class DocumentSource(Struct):
    type: str = ""
    data: str = ""
    content: str | list[TextBlock | ImageBlock] = ""


class DocumentBlock(InputBlock, tag="document"):
    source: DocumentSource = field(default_factory=DocumentSource)
    title: str | None = None
    context: str | None = None
    citations: Json | None = None

    @property
    def is_text(self) -> bool:
        return self.source.type in ("text", "content")

    def read(self) -> list[Part]:
        if not self.is_text:
            return [UNSEEN]
        parts = _parts(self.source.data if self.source.type == "text" else self.source.content)
        return _under_headings(parts, Title=self.title, Context=self.context)


class SearchResultBlock(InputBlock, tag="search_result"):
    source: str
    title: str
    content: list[TextBlock]
    citations: Json | None = None

    def read(self) -> list[Part]:
        return _under_headings(_parts(self.content), Title=self.title, Source=self.source)


def _under_headings(parts: list[Part], **headings: str | None) -> list[Part]:
    """With an empty line after it, which sets it apart from the next block."""
    return [*(f"{name}: {value}" for name, value in headings.items() if value), *parts, ""]


class ToolReference(InputBlock, tag="tool_reference"):
    """Announces a deferred tool. Here the model sees all of them from the start."""


class ToolResult(InputBlock, tag="tool_result"):
    tool_use_id: str
    content: str | list[TextBlock | ImageBlock | DocumentBlock | SearchResultBlock | ToolReference] | None = None
    is_error: bool | None = False


class ServerToolUse(InputBlock, tag="server_tool_use"):
    pass


class WebSearchResult(InputBlock, tag="web_search_tool_result"):
    pass


class ToolSearchResult(InputBlock, tag="tool_search_tool_result"):
    pass


AssistantBlock = ThinkingBlock | RedactedThinkingBlock | ToolUse
SourceBlock = DocumentBlock | SearchResultBlock
HostedBlock = ServerToolUse | WebSearchResult | ToolSearchResult | ToolReference  # in a history that began elsewhere


def _parts(content: str | Iterable[InputBlock] | None) -> list[Part]:
    if isinstance(content, str):
        return [content]
    parts: list[Part] = []
    for block in content or ():
        match block:
            case TextBlock(text):
                parts.append(text)
            case DocumentBlock() | SearchResultBlock():
                parts += block.read()
            case ImageBlock():
                parts.append(block.read())
    return parts


def _system_text(system: str | list[TextBlock] | None) -> str:
    texts = [system] if isinstance(system, str) else [block.text for block in system or ()]
    return "\n".join(filter(None, (BILLING_LINE.sub("", text) for text in texts)))


class AnthropicMessage(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[TextBlock | ImageBlock | AssistantBlock | ToolResult | SourceBlock | HostedBlock]

    def __post_init__(self) -> None:
        if any(isinstance(block, DocumentBlock) and not block.is_text for block in self.blocks):
            raise ValueError("a document's source must have the type `text` or `content`; PDFs are not supported")

    @property
    def blocks(self) -> Sequence[InputBlock]:
        return self.content if isinstance(self.content, list) else ()

    @property
    def asks_for_citations(self) -> bool:
        results = [block.content for block in self.blocks if isinstance(block, ToolResult)]
        blocks = chain(self.blocks, *(content for content in results if isinstance(content, list)))
        return any(isinstance(block, SourceBlock) and (block.citations or {}).get("enabled") for block in blocks)

    def read(self) -> list[ChatMessage]:
        message = ChatMessage.of_parts(self.role, _parts(self.content))
        results = []
        for block in self.blocks:
            match block:
                case ThinkingBlock(text):
                    message.thought += text
                case ToolUse(id, name, arguments):
                    message.calls.append(Call(id, name, json.dumps(arguments, ensure_ascii=False)))
                case ToolResult(id, content, is_error):
                    results.append(ChatMessage.of_parts("tool", _parts(content), call_id=id))
                    results[-1].text = "Error: " * bool(is_error) + results[-1].text
        return [*results, message] if message.text or not results else results


class AnthropicTool(Struct):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None


class AnthropicToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = False


class OutputFormat(Struct, forbid_unknown_fields=True):
    type: Literal["json_schema"]
    schema: Json


class OutputOptions(Struct, forbid_unknown_fields=True):
    format: OutputFormat | None = None
    effort: str | None = None
    task_budget: Json | None = None


class ContextManagement(Struct):
    edits: list[Json] = []

    def __post_init__(self) -> None:
        if any(edit.get("keep") not in ("all", {"type": "all"}) for edit in self.edits):
            raise ValueError("the history is never edited here; only `keep: all` is supported")


class MessagesBody(TemplateBody, kw_only=True):
    messages: Annotated[list[AnthropicMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]
    system: str | list[TextBlock] | None = None
    stop_sequences: list[str] | None = None
    tools: list[AnthropicTool] = []
    tool_choice: AnthropicToolChoice = field(default_factory=AnthropicToolChoice)
    thinking: ThinkingOptions | None = None
    output_config: OutputOptions = field(default_factory=OutputOptions)
    output_format: OutputFormat | None = None  # its earlier place
    context_management: ContextManagement | None = None

    def turn(self, service: ApiService) -> Turn:
        system = [ChatMessage("system", text)] if (text := _system_text(self.system)) else []
        messages = system + [message for given in self.messages for message in given.read()]
        tools = [tool for tool in self.tools if tool.type in (None, "custom")]
        if len(tools) < len(self.tools):
            service.notices.ignore("a hosted tool")
        if self.output_config.task_budget:
            service.notices.ignore("a task budget")
        if any(message.asks_for_citations for message in self.messages):
            service.notices.ignore("citations")
        choice = self.tool_choice
        last = messages[-1]
        return Turn(
            messages,
            [Function(tool.name, tool.description, tool.input_schema, tool.strict) for tool in tools],
            choice="required" if choice.type == "any" or choice.type == "tool" else choice.type,
            only=[choice.name] if choice.type == "tool" else None,
            parallel=not choice.disable_parallel_tool_use and choice.type != "tool",
            thinking=self.thinking.type != "disabled" if self.thinking else None,
            thinking_budget=self.thinking.budget_tokens if self.thinking else None,
            effort=self.output_config.effort,
            continues=last.role == "assistant" and bool(last.text) and not last.calls,
        )


FIELDS = RequestFields(
    "MessagesRequest",
    (MessagesBody,),
    samples=True,
    hints=("cache_control", "inference_geo", "speed", "diagnostics"),
    harmless=HARMLESS | {"n": 1, "mcp_servers": [], "thread": None},
    lacking=LACKING_IN_GENERATION,
)


class MessagesReply(BlockReply):
    ID_PREFIX = "msg_"

    def __init__(self, service: ApiService, job: Job) -> None:
        super().__init__(service, job, NAMES)
        self._head = {"id": self.id, "type": "message", "role": "assistant", "model": job.model or service.name}

    async def body(self) -> Json:
        content = [self._render_block(block, block.text) for block in self.choices[0].blocks]
        return self._head | {
            "content": content,
            **self._stop(),
            "usage": self._usage(),
            **self.choices[0].version_field,
        }

    def opening(self) -> Iterable[Json]:
        unfinished: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": self._usage()}
        yield {"type": "message_start", "message": self._head | unfinished}

    def begin(self, block: ContentBlock) -> Iterable[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": self._render_block(block, "")}

    def extend(self, block: ContentBlock, text: str) -> Iterable[Json]:
        kind, name = DELTAS[block.kind]
        yield {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, name: text}}

    def end(self, block: ContentBlock) -> Iterable[Json]:
        if block.kind == "thought":
            delta = {"type": "signature_delta", "signature": SIGNATURE}
            yield {"type": "content_block_delta", "index": block.index, "delta": delta}
        yield {"type": "content_block_stop", "index": block.index}

    def closing(self) -> Pieces:
        last = {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        return self.frame(last | self.choices[0].version_field) + self.frame({"type": "message_stop"})

    def failure(self, error: EngineError) -> Pieces:
        return self.frame(anthropic_error(error))

    def keep_alive(self) -> Pieces:
        return self.frame({"type": "ping"})

    def _render_block(self, block: ContentBlock, text: str) -> Json:
        if block.kind == "thought":
            return {"type": "thinking", "thinking": text, "signature": text and SIGNATURE}
        if block.kind == "text":
            return {"type": "text", "text": text}
        arguments = Raw(LINE_BREAK.sub("", text).encode()) if text and block.closed else {}
        return {"type": "tool_use", "id": self.call_id(self.choices[0], block), "name": block.name, "input": arguments}

    def _stop(self) -> Json:
        (choice,) = self.choices
        if choice.finish_reason == "stop" and isinstance(choice.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": choice.stop_reason}
        is_full = len(choice.request.prompt) + len(choice.tokens) == self.service.runtime.input_processor.max_seq_len
        reasons = {"stop": "end_turn", "tool_calls": "tool_use"}
        reason = reasons.get(choice.finish_reason or "", "model_context_window_exceeded" if is_full else "max_tokens")
        return {"stop_reason": reason, "stop_sequence": None}

    def _usage(self) -> Json:
        return {
            "input_tokens": self.usage.prompt - self.usage.cached,
            "cache_read_input_tokens": self.usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.usage.generated,
        }


def _read(service: ApiService, data: bytes) -> tuple[Json, MessagesBody]:
    try:
        return split_fields(service.read(data, FIELDS), MessagesBody)
    except RequestError as error:
        if error.param == "thread":  # on this code, the client sends the whole history instead
            error.code = "thread_unsupported_request"
        raise


def read_messages(service: ApiService, data: bytes) -> Reply:
    sampling, body = _read(service, data)
    if body.stop_sequences:
        sampling["stop"] = body.stop_sequences
    form = body.output_config.format or body.output_format
    guided = GuidedDecodingParams(json=form.schema) if form else None
    with naming(NAMES):
        job = service.answer(body.turn(service), body, sampling, guided)
    return MessagesReply(service, job)


def count_tokens(service: ApiService, data: bytes) -> Json:
    _, body = _read(service, data)
    service.runtime.input_processor.check_generates()
    with naming(NAMES):
        prompt = service.chat.prompt(body.turn(service), body)
        windows = service.chat.tokenize(prompt, add_special_tokens=False, salt=body.cache_salt)
        return {"input_tokens": sum(map(len, windows))}
