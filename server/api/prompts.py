"""From a turn to a prompt. Templates differ in what they can say, so we try each, and say the rest in plain text."""

import contextlib
import hashlib
import json
import re
from dataclasses import replace
from functools import cached_property
from itertools import groupby, product
from typing import Any, NamedTuple

from ...protocol.constraints import CALL_FORMATS
from ...protocol.errors import RequestError
from ..tokenizer import Tokenizer
from .bodies import Json
from .turns import Call, Function, Message, Turn

PROBE = Function("probe_tool", "", {"type": "object", "properties": {"x": {"type": "string", "description": ""}}})
PROBE_CHAT = [
    Message("user", "a"),
    Message("assistant", calls=[Call("abcdefghi", PROBE.name, '{"probe_argument": 1}')]),
    Message("tool", "probe_result", call_id="abcdefghi"),
]
SHORT_ID = re.compile(r"[a-zA-Z0-9]{9}")  # Mistral's templates take no other


class CallStyle(NamedTuple):
    """How a template wants an earlier call."""

    parsed: bool  # its arguments as a dict, and not as text
    no_text: str | None


def detect_call_format(template: str) -> str:
    if (CALL_FORMATS["deepseek_v3"].trigger or "") in template:
        return "deepseek_v3" if "```json" in template else "deepseek_v31"
    if "[TOOL_CALLS]" in template:
        return "mistral_v11" if "[ARGS]" in template else "mistral"
    return "llama3" if "<|start_header_id|>" in template and "<tool_call>" not in template else "hermes"


class Prompter:
    def __init__(self, tokenizer: Tokenizer, parser: str, template: str | None = None) -> None:
        self._tokenizer, self._template = tokenizer, template
        detected = detect_call_format(template or tokenizer.chat_template or "")
        self.call_format = {"auto": detected, "qwen3": "hermes"}.get(parser, parser)
        self._short_ids = detected.startswith("mistral")

    def render(self, turn: Turn, variables: Json) -> str:
        messages, tools = turn.messages, [] if turn.choice == "none" else turn.tools
        if any(message.role == "system" for message in messages[1:]) and not self._keeps_system_in_place:
            messages = _with_one_system_message(messages)
        if tools and not self._lists_tools:
            messages, tools = self._with_tools_described(messages, tools), []
        options = {"add_generation_prompt": not turn.continues, "continue_final_message": turn.continues}
        options |= turn.template_options
        if not any(message.calls or message.role == "tool" for message in messages):
            return self._apply(messages, tools, CallStyle(True, ""), variables, **options)
        if style := self._call_style:
            with contextlib.suppress(RequestError):  # Llama's, for one, refuses parallel calls
                return self._apply(messages, tools, style, variables, **options)
        return self._apply(self._with_calls_written(messages), tools, CallStyle(True, ""), variables, **options)

    def _apply(self, chat: list[Message], tools: list[Function], style: CallStyle, variables: Json, **more: Any) -> str:
        names = {call.id: call.name for message in chat for call in message.calls}
        messages = [self._for_template(message, style, names) for message in chat]
        described = [tool.for_template() for tool in tools] or None
        return self._tokenizer.render_chat(messages, variables, tools=described, chat_template=self._template, **more)

    def _for_template(self, message: Message, style: CallStyle, names: dict[str, str]) -> Json:
        calls = [
            {"id": self._id(id), "type": "function", "function": {"name": name, "arguments": _arguments(text, style)}}
            for id, name, text in message.calls
        ]
        optional = {
            "name": message.name or names.get(message.call_id or ""),
            "reasoning_content": message.thought,
            "tool_calls": calls,
            "tool_call_id": message.call_id and self._id(message.call_id),
        }
        content = message.text or (style.no_text if calls else "")
        return {"role": message.role, "content": content} | {name: value for name, value in optional.items() if value}

    def _id(self, given: str) -> str:
        fits = not self._short_ids or SHORT_ID.fullmatch(given)
        return given if fits else hashlib.sha256(given.encode()).hexdigest()[:9]

    # What the template can say.

    def _probe(self, chat: list[Message], tools: list[Function], style: CallStyle | None = None) -> str:
        with contextlib.suppress(RequestError):
            return self._apply(chat, tools, style or CallStyle(True, ""), {})
        return ""

    @cached_property
    def _lists_tools(self) -> bool:
        return PROBE.name in self._probe(PROBE_CHAT[:1], [PROBE])

    @cached_property
    def _call_style(self) -> CallStyle | None:
        for style in (CallStyle(*fields) for fields in product((True, False), ("", None))):
            text = self._probe(PROBE_CHAT, [PROBE], style)
            if '"probe_argument"' in text and "probe_result" in text:
                return style
        return None

    @cached_property
    def _keeps_system_in_place(self) -> bool:
        chat = [
            Message("user", "a"),
            Message("assistant", "probe_1"),
            Message("system", "probe_2"),
            Message("user", "b"),
        ]
        return re.findall(r"probe_\d", self._probe(chat, [])) == ["probe_1", "probe_2"]

    # And what we say for it.

    def _with_tools_described(self, messages: list[Message], tools: list[Function]) -> list[Message]:
        listed = "\n".join(json.dumps(tool.for_template()["function"], ensure_ascii=False) for tool in tools)
        example = CALL_FORMATS[self.call_format].write([("tool_name", '{"parameter": "value"}')])
        text = f"You can call these tools:\n{listed}\n\nTo call one, write:\n{example}"
        if messages[0].role == "system":
            return [_joined([messages[0], Message("system", text)]), *messages[1:]]
        return [Message("system", text), *messages]

    def _with_calls_written(self, messages: list[Message]) -> list[Message]:
        def written(message: Message) -> Message:
            if message.role == "tool":
                return Message("user", f"<tool_response>\n{message.text}\n</tool_response>")
            calls = [(call.name, call.arguments) for call in message.calls]
            text = message.text + CALL_FORMATS[self.call_format].write(calls) if calls else message.text
            return replace(message, text=text, calls=[])

        return _join_runs("user", list(map(written, messages)))


def _arguments(text: str, style: CallStyle) -> Any:
    with contextlib.suppress(ValueError, RecursionError):  # a call that was cut short stays text
        return json.loads(text or "{}") if style.parsed else text
    return text


def _with_one_system_message(messages: list[Message]) -> list[Message]:
    """Later ones become the user's. Moved to the front, they would change the prefix with every turn."""
    first, *rest = _join_runs("system", messages)
    return _join_runs("user", [first, *(replace(m, role="user") if m.role == "system" else m for m in rest)])


def _join_runs(role: str, messages: list[Message]) -> list[Message]:
    runs = ((own, list(run)) for own, run in groupby(messages, lambda message: message.role))
    return [message for own, run in runs for message in ([_joined(run)] if own == role else run)]


def _joined(run: list[Message]) -> Message:
    return replace(run[0], text="\n\n".join(message.text for message in run))
