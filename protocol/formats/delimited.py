"""The grammar and the parser of formats that put fixed text around each call's name and its arguments."""

import json
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from ..constraints import Calls, ReplySpec, ToolSchema
from ..reply_events import ArgumentsDelta, CallEnd, CallStart, TextDelta
from .arguments import ArgumentsReader, JsonReader, parsed_arguments
from .base import ChatFormat, ValueRule
from .parser import ParserState, ReplyParser
from .rules import Answer, Arguments, OneOf, Rule, TextUntil


class DelimitedFormat(ChatFormat):
    """A subclass gives the pieces of this pattern. They must be cut where tokens end.

    opening header gap ARGUMENTS (separator next_opening header gap ARGUMENTS)* closing
    """

    trigger: str | None  # It ends free text, and begins every opening. Without one, calls can only start the reply.
    openings: tuple[str, ...]  # any of them is accepted, and the first is written
    header: str  # with NAME in place of the tool's name
    gap: str = ""
    separator: str
    may_end_after_separator: bool = False
    next_opening: str = ""
    closing: str

    def write_calls(self, calls: Sequence[tuple[str, str]]) -> str:
        if self.notation:
            calls = [(name, self.notation.write(parsed_arguments(arguments))) for name, arguments in calls]
        written = (self.header.replace("NAME", name) + self.gap + arguments for name, arguments in calls)
        return self.openings[0] + (self.separator + self.next_opening).join(written) + self.closing

    def call_pattern(self, name: str) -> re.Pattern[str]:
        # The templates of one family differ in white space, and in the order of a JSON object's keys.
        header = "{" if self.header.startswith("{") else self.header.partition("NAME")[0] + name
        spellings = ((opening + header).split() for opening in self.openings)
        return re.compile("|".join(r"\s*".join(map(re.escape, words)) for words in spellings))

    def calls_rule(self, calls: Calls, constrained: bool) -> Rule:
        next_call = OneOf({}, may_end=self.may_end_after_separator)
        then = next_call if calls.parallel else None
        arguments = {tool.name: Arguments(tool.name, self.separator, then) for tool in calls.tools}

        def branches(openings: tuple[str, ...], already_written: str = "") -> dict[str, Rule]:
            names = self.names_by_start(calls, openings)
            return {start.removeprefix(already_written): arguments[name] for start, name in names.items()}

        next_call.branches = branches((self.next_opening,))
        if calls.required:
            return OneOf(branches(self.openings))
        if not self.trigger:
            return OneOf(branches(self.openings), otherwise=Answer())
        after_trigger = OneOf(branches(self.openings, already_written=self.trigger))
        if constrained:
            return OneOf({self.trigger: after_trigger}, otherwise=Answer())
        return TextUntil(self.trigger, after_trigger, may_end=True)

    def arguments_grammar(self, schema: dict[str, Any], calls: Calls, value_rule: ValueRule) -> str:
        endings = [self.closing, self.separator] if calls.parallel or self.may_end_after_separator else [self.closing]
        any_ending = " | ".join(map(lark_literal, endings))
        return f"start: {self.gap_grammar} value ({any_ending})\nvalue: {value_rule(schema)}"

    @property
    def gap_grammar(self) -> str:
        return lark_literal(self.gap)

    def arguments_as_json(self, text: str, tool: ToolSchema) -> str:
        return self.notation.reader(tool).read(text)[0] if self.notation else text

    def parser(self, spec: ReplySpec, constrained: bool) -> ReplyParser:
        return DelimitedParser(self, spec, constrained)

    def names_by_start(self, calls: Calls, openings: tuple[str, ...]) -> dict[str, str]:
        """Maps each text with which a call can start, up to the end of its header, to the tool's name."""
        return _names_by_start(self.header, tuple([tool.name for tool in calls.tools]), openings)


@lru_cache(16)  # the choices of a request all need the same in one step
def _names_by_start(header: str, names: tuple[str, ...], openings: tuple[str, ...]) -> dict[str, str]:
    return {opening + header.replace("NAME", name): name for name in names for opening in openings}


def lark_literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


class DelimitedParser(ReplyParser):
    def __init__(self, chat_format: DelimitedFormat, spec: ReplySpec, constrained: bool) -> None:
        super().__init__(chat_format.thinking, spec, chat_format.lead)
        self._format = chat_format
        self._constrained = constrained  # then no call can follow the answer
        self._names_by_start: dict[str, str] = {}  # for the next call
        self._tool: ToolSchema | None = None  # of the open call, for a subclass that needs its schema
        self._arguments: ArgumentsReader | None = None  # of the open call

    def _state_for_calls(self, calls: Calls) -> ParserState:
        self._names_by_start = self._format.names_by_start(calls, self._format.openings)
        if calls.required:
            return self._read_header
        if self._format.trigger and not self._constrained:
            return self._read_text_then_calls
        return self._read_answer_or_calls

    def _read_text_then_calls(self) -> ParserState | None:
        assert self._format.trigger
        return self._read_header if self._emit_until(self._format.trigger, TextDelta) else None

    def _read_answer_or_calls(self) -> ParserState | None:
        starts = (self._format.trigger,) if self._format.trigger else tuple(self._names_by_start)
        if self._unread.startswith(starts):
            return self._read_header
        return None if any(map(self._could_become, starts)) else self._read_answer

    def _read_header(self) -> ParserState | None:
        assert self._spec.calls
        self.is_calling = True
        # One tool's name may begin another's.
        if any(start.startswith(self._unread) and start != self._unread for start in self._names_by_start):
            return None
        start = max(filter(self._unread.startswith, self._names_by_start), key=len, default=None)
        if start is None:
            return None
        self._skip(start)
        self._tool = next(tool for tool in self._spec.calls.tools if tool.name == self._names_by_start[start])
        notation = self._format.notation
        self._arguments = notation.reader(self._tool) if notation else JsonReader()
        self._events.append(CallStart(self._tool.name))
        return self._read_gap

    def _read_gap(self) -> ParserState | None:
        self._unread = self._unread.lstrip()
        return self._read_arguments if self._unread else None

    def _read_arguments(self) -> ParserState | None:
        assert self._arguments
        arguments, self._unread = self._arguments.read(self._unread)
        if arguments:
            self._events.append(ArgumentsDelta(arguments))
        if not self._arguments.is_done:
            return None
        self._events.append(CallEnd())
        return self._read_separator

    def _read_separator(self) -> ParserState | None:
        assert self._spec.calls
        _, separator, rest = self._unread.partition(self._format.separator)
        if not separator:
            return None
        self._unread = rest
        self._names_by_start = self._format.names_by_start(self._spec.calls, (self._format.next_opening,))
        return self._read_header
