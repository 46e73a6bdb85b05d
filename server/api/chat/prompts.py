"""From a turn to a prompt. Templates differ in what they can say, so we try each, and say the rest in plain text."""

import contextlib
import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby, product
from typing import Any, NamedTuple

from ....protocol.constraints import CALL_FORMATS
from ....protocol.errors import RequestError
from ...engine.control_tokens import ControlTokens
from ...engine.tokenizer import Tokenizer
from ..bodies import Json
from .turns import Call, Function, Message, Turn

PROBE = Function("probe_tool", "", {"type": "object", "properties": {"x": {"type": "string", "description": ""}}})
PROBE_CHAT = [
    Message("user", "probe_question"),
    Message("assistant", calls=[Call("abcdefghi", PROBE.name, '{"probe_argument": 1}')]),
    Message("tool", "probe_result", call_id="abcdefghi"),
]
SHORT_ID = re.compile(r"[a-zA-Z0-9]{9}")  # Mistral's templates take no other


class CallStyle(NamedTuple):
    """How a template wants an earlier call."""

    parsed: bool  # its arguments as a dict, and not as text
    no_text: str | None


CALL_STYLES = [CallStyle(*fields) for fields in product((True, False), ("", None))]
PLAIN = CALL_STYLES[0]


def detect_call_format(template: str) -> str:
    if (CALL_FORMATS["deepseek_v3"].trigger or "") in template:
        return "deepseek_v3" if "```json" in template else "deepseek_v31"
    if "[TOOL_CALLS]" in template:
        return "mistral_v11" if "[ARGS]" in template else "mistral"
    return "llama3" if "<|start_header_id|>" in template and "<tool_call>" not in template else "hermes"


class Prompter:
    def __init__(self, tokenizer: Tokenizer, parser: str, template: str | None = None) -> None:
        self._tokenizer = tokenizer
        self._template = template
        self.source = template or tokenizer.chat_template or ""
        detected = detect_call_format(self.source)
        self.call_format = {"auto": detected, "qwen3": "hermes"}.get(parser, parser)
        self._short_ids = detected.startswith("mistral")

    def render(self, turn: Turn, variables: Json) -> str:
        messages = turn.messages
        tools = [] if turn.choice == "none" else turn.tools
        if (documents := turn.template_options.get("documents")) and not self._shows(documents, variables):
            raise RequestError("the chat template has no place for documents; put them in a message", "documents")
        if any(message.role == "system" for message in messages[1:]) and not self._keeps_system_in_place:
            messages = _with_one_system_message(messages)
        in_our_words = bool(turn.tools) and self.has_other_call_format
        if tools and (in_our_words or not self._lists_tools):
            messages = self._with_tools_described(messages, tools)
            tools = []
        options: Json = {"add_generation_prompt": not turn.continues, "continue_final_message": turn.continues}
        options |= turn.template_options | {"variables": variables}
        for chat in self._wordings(messages, in_our_words):
            try:
                return self._apply(self._with_system_shown(chat), tools, self._call_style or PLAIN, **options)
            except RequestError as error:
                refusal = error
        raise refusal

    @cached_property
    def control_tokens(self) -> ControlTokens:
        return self._tokenizer.control_tokens(self.source)

    @cached_property
    def has_other_call_format(self) -> bool:
        """Whether the template would show the model calls that the grammar forbids, or tools with no way to call."""
        form = CALL_FORMATS[self.call_format]
        for style in CALL_STYLES:
            _, _, history = self._probe(PROBE_CHAT, [PROBE], style).partition(PROBE_CHAT[0].text)
            if "probe_argument" in history:
                return PROBE.name in history and not form.opening(PROBE.name).search(history)
        return self._lists_tools and not form.opening("").search(self._probe(PROBE_CHAT[:1], [PROBE]))

    def after_a_user(self, variables: Json) -> str:
        """The prompt of the simplest chat."""
        return self._probe(PROBE_CHAT[:1], variables=variables)

    def _wordings(self, messages: list[Message], in_our_words: bool) -> Iterator[list[Message]]:
        """The most faithful first. Llama's template refuses parallel calls, and Gemma's roles that do not alternate."""
        if any(message.calls or message.role == "tool" for message in messages):
            rounds = sum(bool(message.calls) for message in messages)
            if self._call_style and not in_our_words and (rounds < 2 or self._opens_every_round):
                for chat in _as_given_and_alternating(messages):
                    yield chat if self._keeps_text_beside_calls else _with_calls_apart(chat)
            messages = self._with_calls_written(messages)
        yield from _as_given_and_alternating(messages)

    def _apply(self, chat: list[Message], tools: Sequence[Function], style: CallStyle, **more: Any) -> str:
        names = {call.id: call.name for message in chat for call in message.calls}
        messages = [self._for_template(message, style, names) for message in chat]
        described = [tool.for_template() for tool in tools] or None
        # Of a checkpoint's several templates, transformers takes the one for tools only if there are any on offer.
        template = self.source if names else self._template
        return self._tokenizer.render_chat(messages, tools=described, chat_template=template, **more)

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

    def _probe(self, chat: list[Message], tools: Sequence[Function] = (), style: CallStyle = PLAIN, **more: Any) -> str:
        with contextlib.suppress(RequestError):
            return self._apply(chat, tools, style, **more)
        return ""

    def _shows(self, documents: list[Json], variables: Json) -> bool:
        return self._probe(PROBE_CHAT[:1], variables=variables, documents=documents) != self.after_a_user(variables)

    @cached_property
    def _lists_tools(self) -> bool:
        return PROBE.name in self._probe(PROBE_CHAT[:1], [PROBE])

    @cached_property
    def _call_style(self) -> CallStyle | None:
        for style in CALL_STYLES:
            text = self._probe(PROBE_CHAT, [PROBE], style)
            if '"probe_argument"' in text and "probe_result" in text:
                return style
        return None

    @cached_property
    def _opens_every_round(self) -> bool:
        """DeepSeek-R1's template writes a second round of calls as if it went on with the first."""
        opening = CALL_FORMATS[self.call_format].opening(PROBE.name)

        def openings(chat: list[Message]) -> int:
            _, _, history = self._probe(chat, [PROBE], self._call_style or PLAIN).partition(PROBE_CHAT[0].text)
            return len(opening.findall(history))

        return openings(PROBE_CHAT + PROBE_CHAT[1:]) == 2 * openings(PROBE_CHAT)

    @cached_property
    def _keeps_system_in_place(self) -> bool:
        chat = [
            Message("user", "a"),
            Message("assistant", "probe_1"),
            Message("system", "probe_2"),
            Message("user", "b"),
        ]
        return re.findall(r"probe_\d", self._probe(chat)) == ["probe_1", "probe_2"]

    @cached_property
    def _keeps_text_beside_calls(self) -> bool:
        asked, called, returned = PROBE_CHAT
        chat = [asked, replace(called, text="probe_text"), returned]
        return "probe_text" in self._probe(chat, [PROBE], self._call_style or PLAIN)

    @cached_property
    def _loses_system_after(self) -> set[str]:
        """The roles of a last message. Mistral Nemo's template shows the system message only if that is the user's."""
        asked = PROBE_CHAT[0]
        style = self._call_style or PLAIN
        chats = [asked], [asked, Message("assistant", "b")], PROBE_CHAT
        return {
            chat[-1].role
            for chat in chats
            if "probe_system" not in self._probe([Message("system", "probe_system"), *chat], style=style)
            and self._probe(chat, style=style)
        }

    # And what we say for it.

    def _with_system_shown(self, messages: list[Message]) -> list[Message]:
        """In a user's turn: the last, if that is where the template had it before, and else the first."""
        if len(messages) < 2 or messages[0].role != "system" or messages[-1].role not in self._loses_system_after:
            return messages
        system, *rest = messages
        if not (users := [at for at, message in enumerate(rest) if message.role == "user"]):
            return [replace(system, role="user"), *rest]
        at = users[0 if "user" in self._loses_system_after else -1]
        rest[at] = replace(rest[at], text=f"{system.text}\n\n{rest[at].text}")
        return rest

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


def _with_calls_apart(messages: list[Message]) -> list[Message]:
    def apart(message: Message) -> list[Message]:
        if not (message.calls and message.text.strip()):
            return [message]
        return [replace(message, calls=[]), Message("assistant", calls=message.calls)]

    return [own for message in messages for own in apart(message)]


def _as_given_and_alternating(messages: list[Message]) -> Iterator[list[Message]]:
    yield messages
    joined = _join_runs("assistant", _join_runs("user", messages))
    first = next((at for at, message in enumerate(joined) if message.role != "system"), None)
    if first is not None and joined[first].role == "assistant":
        joined.insert(first, Message("user"))
    if joined != messages:
        yield joined


def _join_runs(role: str, messages: list[Message]) -> list[Message]:
    runs = ((own, list(run)) for own, run in groupby(messages, lambda message: message.role))
    return [message for own, run in runs for message in ([_joined(run)] if own == role else run)]


def _joined(run: list[Message]) -> Message:
    text = "\n\n".join(message.text for message in run if message.text)
    thought = "\n\n".join(message.thought for message in run if message.thought)
    return replace(run[0], text=text, thought=thought, calls=[call for message in run for call in message.calls])
