"""A chat template, and finding out what it can express by rendering small chats with it."""

import contextlib
import json
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import Any

from ....protocol.errors import RequestError
from ....protocol.formats import detect_format
from ....protocol.formats.base import ChatFormat
from ....protocol.formats.template_traits import CallStyle, TemplateTraits
from ...engine.tokenizer import Tokenizer
from ...engine.turn_end import find_turn_end
from ..bodies import Json
from .turns import IMAGE, Call, ChatMessage, Function

PROBE_TOOL = Function("probe_tool", "", {"type": "object", "properties": {"x": {"type": "string", "description": ""}}})
PROBE_QUESTION = ChatMessage("user", "probe_question")
PROBE_CALL = ChatMessage("assistant", calls=[Call("abcdefghi", PROBE_TOOL.name, '{"probe_argument": 1}')])
PROBE_RESULT = ChatMessage("tool", "probe_result", call_id="abcdefghi")
PROBE_CHAT = [PROBE_QUESTION, PROBE_CALL, PROBE_RESULT]

CALL_STYLES = [CallStyle(parsed, empty) for parsed, empty in product((True, False), ("", None))]


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, given: str | None = None) -> None:
        """`given` is a request's template. Without one, the tokenizer's is used."""
        self._tokenizer = tokenizer
        self._given = given
        self.source = given or tokenizer.chat_template or ""
        self.detected_format = detect_format(self.source)

    @cached_property
    def turn_end(self) -> int | None:
        return find_turn_end(self._tokenizer, self._given)

    def traits(self, chat_format: ChatFormat) -> "TemplateTraits | ProbedTraits":
        """Returns what the template can express if replies are in this format. It is probed only as a fallback."""
        if chat_format is self.detected_format and chat_format.template_traits:
            return chat_format.template_traits
        return ProbedTraits(self, chat_format)

    def render(
        self, chat: list[ChatMessage], tools: Sequence[Function] = (), style: CallStyle | None = None, **options: Any
    ) -> str:
        tool_names = {call.id: call.name for message in chat for call in message.calls}
        messages = [self._for_template(message, style or CallStyle(), tool_names) for message in chat]
        messages = self.detected_format.for_template(messages)
        for message in messages:
            text = message.get("content")
            if isinstance(text, str) and (IMAGE in text or self._needs_parts):
                message["content"] = _as_parts(text)
        described = [tool.for_template() for tool in tools] or None
        # Of a checkpoint's several templates, transformers takes the one for tools only if there are any on offer.
        template = self.source if tool_names else self._given
        return self._tokenizer.render_chat(messages, tools=described, chat_template=template, **options)

    def try_render(
        self, chat: list[ChatMessage], tools: Sequence[Function] = (), style: CallStyle | None = None, **options: Any
    ) -> str:
        """Returns an empty text if the template refuses the chat."""
        with contextlib.suppress(RequestError):
            return self.render(chat, tools, style, **options)
        return ""

    def simplest_prompt(self, variables: Json) -> str:
        """Returns the prompt of a chat that has one message, from a user."""
        return self.try_render([PROBE_QUESTION], variables=variables)

    def shows_documents(self, documents: list[Json], variables: Json) -> bool:
        with_documents = self.try_render([PROBE_QUESTION], variables=variables, documents=documents)
        return with_documents != self.simplest_prompt(variables)

    @cached_property
    def _needs_parts(self) -> bool:
        """Some templates that know images take only lists of parts, and make nothing of a plain text."""

        def is_shown(content: str | list[Json]) -> bool:
            with contextlib.suppress(RequestError):
                prompt = self._tokenizer.render_chat([{"role": "user", "content": content}], chat_template=self._given)
                return PROBE_QUESTION.text in prompt
            return False

        return "image" in self.source and not is_shown(PROBE_QUESTION.text) and is_shown(_as_parts(PROBE_QUESTION.text))

    def _for_template(self, message: ChatMessage, style: CallStyle, tool_names: dict[str, str]) -> Json:
        calls = [
            {
                "id": self.detected_format.call_id(call.id),
                "type": "function",
                "function": {"name": call.name, "arguments": _arguments(call.arguments, style)},
            }
            for call in message.calls
        ]
        optional = {
            "name": message.name or tool_names.get(message.call_id or ""),
            "reasoning_content": message.thought,
            "tool_calls": calls,
            "tool_call_id": message.call_id and self.detected_format.call_id(message.call_id),
        }
        content = message.text or (style.empty_content if calls else "")
        return {"role": message.role, "content": content} | {name: value for name, value in optional.items() if value}


def _as_parts(content: str) -> list[Json]:
    """As transformers' processors give them to a template."""
    parts: list[Json] = []
    for index, text in enumerate(content.split(IMAGE)):
        parts += [{"type": "image"}] if index else []
        parts += [{"type": "text", "text": text}] if text or not content else []
    return parts


def _arguments(text: str, style: CallStyle) -> Any:
    if style.parsed_arguments:
        with contextlib.suppress(ValueError, RecursionError):  # a call that was cut short stays text
            return json.loads(text or "{}")
    return text


class ProbedTraits:
    """The fields of `TemplateTraits`, each of which is probed when it is first needed."""

    def __init__(self, template: ChatTemplate, chat_format: ChatFormat) -> None:
        self._render = template.try_render
        self._format = chat_format

    @cached_property
    def lists_tools(self) -> bool:
        return PROBE_TOOL.name in self._render([PROBE_QUESTION], [PROBE_TOOL])

    @cached_property
    def call_style(self) -> CallStyle | None:
        for style in CALL_STYLES:
            prompt = self._render(PROBE_CHAT, [PROBE_TOOL], style)
            if '"probe_argument"' in prompt and PROBE_RESULT.text in prompt:
                return style
        return None

    @cached_property
    def has_other_call_format(self) -> bool:
        for style in CALL_STYLES:
            history = self._after_the_question(PROBE_CHAT, style)
            if "probe_argument" in history:
                return PROBE_TOOL.name in history and not self._format.call_pattern(PROBE_TOOL.name).search(history)
        # It shows no earlier call, but may still ask for the right format where it lists the tools.
        any_call = self._format.call_pattern("")
        return self.lists_tools and not any_call.search(self._render([PROBE_QUESTION], [PROBE_TOOL]))

    @cached_property
    def opens_every_round(self) -> bool:
        """DeepSeek-R1's template writes a second round of calls as if it went on with the first."""
        pattern = self._format.call_pattern(PROBE_TOOL.name)
        one_round = self._after_the_question(PROBE_CHAT, self.call_style)
        two_rounds = self._after_the_question([*PROBE_CHAT, PROBE_CALL, PROBE_RESULT], self.call_style)
        return len(pattern.findall(two_rounds)) == 2 * len(pattern.findall(one_round))

    @cached_property
    def keeps_text_beside_calls(self) -> bool:
        chat = [PROBE_QUESTION, replace(PROBE_CALL, text="probe_text"), PROBE_RESULT]
        return "probe_text" in self._render(chat, [PROBE_TOOL], self.call_style)

    @cached_property
    def keeps_system_in_place(self) -> bool:
        chat = [
            ChatMessage("user", "a"),
            ChatMessage("assistant", "probe_1"),
            ChatMessage("system", "probe_2"),
            ChatMessage("user", "b"),
        ]
        return re.findall(r"probe_\d", self._render(chat)) == ["probe_1", "probe_2"]

    @cached_property
    def loses_system_after(self) -> frozenset[str]:
        """Mistral Nemo's template shows the system message only if the last message is the user's."""
        system = ChatMessage("system", "probe_system")
        chats = [PROBE_QUESTION], [PROBE_QUESTION, ChatMessage("assistant", "b")], PROBE_CHAT
        return frozenset(
            chat[-1].role
            for chat in chats
            if system.text not in self._render([system, *chat], style=self.call_style)
            and self._render(chat, style=self.call_style)
        )

    def _after_the_question(self, chat: list[ChatMessage], style: CallStyle | None) -> str:
        _, _, history = self._render(chat, [PROBE_TOOL], style).partition(PROBE_QUESTION.text)
        return history
