"""Cutting a reply's text into its parts: a thought, the answer, tool calls. How the text arrives makes no difference.

Calls are written under a grammar, so they have exactly the form that is read here.
"""

import io
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal

from ...protocol.constraints import (
    AFTER_THOUGHT,
    CALL_FORMATS,
    THOUGHT_BEGINS,
    THOUGHT_ENDS,
    CallFormat,
    Calls,
    Thought,
)

Kind = Literal["thought", "text", "call"]
State = Callable[[], "State | None"]  # takes what it can of the text; None means that it needs more
JSON_SIGN = re.compile(r'\\.?|["{}]', re.DOTALL)


@dataclass(eq=False)
class Part:
    index: int
    kind: Kind
    name: str = ""  # of the tool
    closed: bool = False  # a call's arguments are whole
    written: io.StringIO = field(default_factory=io.StringIO)

    @property
    def text(self) -> str:
        """Of a call, its arguments."""
        return self.written.getvalue()


class PartReader:
    def __init__(self, thought: Thought | None = None, calls: Calls | None = None, constrained: bool = False) -> None:
        """If the answer is `constrained`, no call can follow it."""
        self.parts: list[Part] = []
        self.has_thought = False
        self._thought = thought
        self._calls = calls
        self._constrained = constrained
        self._state: State = self._opening if thought else self._body
        self._held = ""
        self._final = False
        self._news: list[tuple[Part, str]] = []
        self._depth = 0
        self._in_string = False
        self._calls_are_due = bool(calls and calls.required)

    def feed(self, text: str, final: bool = False) -> list[tuple[Part, str]]:
        """What has been added to which part. A call begins with an empty addition."""
        self._held = self._held + text
        self._final = final
        self._news = []
        while state := self._state():
            self._state = state
        return self._news

    def undecided(self, text: str) -> int | None:
        """Feeds the text. Returns how many characters at the end may yet open a call, or None once one is due."""
        if not self._calls_are_due:
            self.feed(text)
        return None if self._calls_are_due else len(self._held)

    def _opening(self) -> State | None:
        if self._could_become(THOUGHT_BEGINS):
            return None
        self.has_thought = self._held.startswith(THOUGHT_BEGINS) or bool(self._thought and self._thought.begun)
        self._held = self._held.removeprefix(THOUGHT_BEGINS)
        return self._thinking if self.has_thought else self._body

    def _thinking(self) -> State | None:
        if not self.parts:
            self._held = self._held.lstrip("\n")
        if not self._take_until(THOUGHT_ENDS, "thought"):
            return None
        self._held = self._held.removeprefix(THOUGHT_ENDS)
        return self._after_thought

    def _after_thought(self) -> State | None:
        if self._could_become(AFTER_THOUGHT):
            return None
        self._held = self._held.removeprefix("\n").removeprefix("\n")
        return self._body

    def _body(self) -> State | None:
        if not self._calls:
            return self._answer
        self._form = CALL_FORMATS[self._calls.format]
        self._heads = self._spell_heads(*self._form.firsts)
        if self._calls.required:
            return self._head
        return self._text_or_calls if self._form.trigger and not self._constrained else self._answer_or_calls

    def _answer(self) -> None:
        self._take(len(self._held), "text")

    def _text_or_calls(self) -> State | None:
        return self._head if self._take_until(self._form.trigger or "", "text") else None

    def _answer_or_calls(self) -> State | None:
        signs = (self._form.trigger,) if self._form.trigger else tuple(self._heads)
        if self._held.startswith(signs):
            return self._head
        return None if any(map(self._could_become, signs)) else self._answer

    def _head(self) -> State | None:
        self._calls_are_due = True
        for head, name in self._heads.items():
            if self._held.startswith(head):
                self._held = self._held.removeprefix(head)
                self.parts.append(Part(len(self.parts), "call", name))
                self._news.append((self.parts[-1], ""))
                return self._arguments
        return None

    def _arguments(self) -> State | None:
        if not self.parts[-1].written.tell():
            self._held = self._held.lstrip()
        end = len(self._held)
        for sign in JSON_SIGN.finditer(self._held):
            if sign[0] == "\\" and not self._final:  # what it escapes is still to come
                end = sign.start()
            elif sign[0] == '"':
                self._in_string = not self._in_string
            elif sign[0] in "{}" and not self._in_string:
                self._depth += 1 if sign[0] == "{" else -1
                if not self._depth:
                    self._take(sign.end(), "call")
                    self.parts[-1].closed = True
                    return self._between_calls
        self._take(end, "call")
        return None

    def _between_calls(self) -> State | None:
        _, more, rest = self._held.partition(self._form.more)
        if not more:
            return None
        self._held, self._heads = rest, self._spell_heads(self._form.next)
        return self._head

    def _spell_heads(self, *before: str) -> dict[str, str]:
        assert self._calls
        return _names_by_head(self._form, tuple([tool.name for tool in self._calls.tools]), before)

    def _could_become(self, marker: str) -> bool:
        return not self._final and len(self._held) < len(marker) and marker.startswith(self._held)

    def _take_until(self, marker: str, kind: Kind) -> bool:
        """Returns whether the marker is next."""
        at = self._held.find(marker)
        self._take(at if at >= 0 else len(self._held) if self._final else _first_doubt(self._held, marker), kind)
        return at >= 0

    def _take(self, count: int, kind: Kind) -> None:
        text = self._held[:count]
        self._held = self._held[count:]
        if text:
            if not self.parts or self.parts[-1].kind != kind:
                self.parts.append(Part(len(self.parts), kind))
            self.parts[-1].written.write(text)
            self._news.append((self.parts[-1], text))


@lru_cache(16)  # the choices of a request all need the same in one step
def _names_by_head(form: CallFormat, names: tuple[str, ...], before: tuple[str, ...]) -> dict[str, str]:
    return {head: name for name in names for head in form.heads(name, before)}


def _first_doubt(text: str, marker: str) -> int:
    """Where the longest end of `text` that begins `marker` starts."""
    starts = range(max(len(text) - len(marker) + 1, 0), len(text))
    return next((start for start in starts if marker.startswith(text[start:])), len(text))
