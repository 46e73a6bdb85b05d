"""The format of Kimi K2 and K2.5. A call's id holds the tool's name, and counts the calls of the whole chat.

<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:0<|tool_call_argument_begin|>{"city": "Oslo"}
<|tool_call_end|><|tool_calls_section_end|>
"""

from collections.abc import Sequence
from itertools import count

from ..constraints import ReplySpec, ToolSchema
from .base import TemplateMessage
from .delimited import DelimitedFormat, DelimitedParser, lark_literal
from .parser import ParserState, ReplyParser
from .template_traits import TemplateTraits
from .thinking import ThinkingSyntax

CALLS_BEGIN = "<|tool_calls_section_begin|>"
CALL_BEGIN = "<|tool_call_begin|>"
ARGUMENTS_BEGIN = "<|tool_call_argument_begin|>"
CALL_END = "<|tool_call_end|>"
CALLS_END = "<|tool_calls_section_end|>"


class KimiK2Format(DelimitedFormat):
    name = "kimi_k2"
    reasoning_names = ("kimi_k2", "kimi_k25")
    thinking = ThinkingSyntax("<think>", "</think>")
    call_markers = (CALLS_BEGIN, CALL_BEGIN, ARGUMENTS_BEGIN, CALL_END, CALLS_END)
    template_traits = TemplateTraits()

    trigger = CALLS_BEGIN
    openings = (CALLS_BEGIN + CALL_BEGIN,)
    header = "functions.NAME:"
    separator = CALL_END + CALL_BEGIN
    closing = CALL_END + CALLS_END

    def matches(self, template: str) -> bool:
        return CALLS_BEGIN in template

    def write_calls(self, calls: Sequence[tuple[str, str]]) -> str:
        numbered = [(name, f"{number}{ARGUMENTS_BEGIN}{arguments}") for number, (name, arguments) in enumerate(calls)]
        return super().write_calls(numbered)

    def for_template(self, messages: list[TemplateMessage]) -> list[TemplateMessage]:
        """The template shows an earlier call's tool only through its id, so each id gets the model's form."""
        numbers = count()
        new_ids: dict[str, str] = {}
        for message in messages:
            for call in message.get("tool_calls", ()):
                new_id = f"functions.{call['function']['name']}:{next(numbers)}"
                new_ids[call["id"]] = new_id
                call["id"] = new_id
            if message.get("tool_call_id") in new_ids:
                message["tool_call_id"] = new_ids[message["tool_call_id"]]
        return messages

    @property
    def gap_grammar(self) -> str:
        return f"/[0-9]{{1,6}}/ {lark_literal(ARGUMENTS_BEGIN)}"

    def arguments_as_json(self, text: str, tool: ToolSchema) -> str:
        return text.partition(ARGUMENTS_BEGIN)[2]

    def parser(self, spec: ReplySpec, constrained: bool) -> ReplyParser:
        return KimiK2Parser(self, spec, constrained)


class KimiK2Parser(DelimitedParser):
    def _read_gap(self) -> ParserState | None:
        _, marker, rest = self._unread.partition(ARGUMENTS_BEGIN)
        if not marker:
            return None
        self._unread = rest
        return self._read_arguments


FORMAT = KimiK2Format()
