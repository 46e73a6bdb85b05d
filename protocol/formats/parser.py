"""The base of every reply parser. It turns text into events, and how the text is cut makes no difference to them."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable

from ..constraints import Calls, ReplySpec
from ..reply_events import ContentDelta, ReplyEvent, TextDelta, ThoughtDelta
from .arguments import partial_match_start
from .thinking import ThinkingSyntax

# A method of the parser. It takes what it can of the unread text, and returns the next state, or None to wait for more.
ParserState = Callable[[], "ParserState | None"]


class ReplyParser(ABC):
    """Reads a thought and an answer. A subclass reads the calls, which the grammar has held to an exact form.

    `look_ahead` makes a shallow copy, so a subclass must replace its attributes, and never change them in place.
    """

    def __init__(self, thinking: ThinkingSyntax, spec: ReplySpec, lead: str = "") -> None:
        self.has_thought = False
        self.is_calling = bool(spec.calls and spec.calls.required)  # from here on, the reply must end in calls
        self._thinking = thinking
        self._spec = spec
        self._lead = lead
        self._state: ParserState = self._read_lead
        self._unread = ""
        self._is_final = False
        self._events: list[ReplyEvent] = []

    def feed(self, text: str, final: bool = False) -> list[ReplyEvent]:
        """Returns the events that are now certain. `final` says that no more text will come."""
        self._unread += text
        self._is_final = final
        self._events = []
        while state := self._state():
            self._state = state
        return self._events

    def look_ahead(self, text: str) -> int | None:
        """If this text came next, how many characters at its end might yet open a call? None if calls would be open."""
        if not self._spec.calls:
            return 0
        trial = copy.copy(self)
        trial._state = getattr(trial, self._state.__name__)
        trial.feed(text)
        return None if trial.is_calling else min(len(trial._unread), len(text))

    # States.

    def _read_lead(self) -> ParserState | None:
        if self._could_become(self._lead):
            return None
        self._skip(self._lead)
        return self._read_thought_start if self._spec.thought else self._read_body

    def _read_thought_start(self) -> ParserState | None:
        assert self._spec.thought
        if self._could_become(self._thinking.begin):
            return None
        self.has_thought = self._skip(self._thinking.begin) or self._spec.thought.begun
        return self._read_thought_padding if self.has_thought else self._read_body

    def _read_thought_padding(self) -> ParserState | None:
        self._unread = self._unread.lstrip(self._thinking.padding)
        return self._read_thought if self._unread else None

    def _read_thought(self) -> ParserState | None:
        if not self._emit_until(self._thinking.end, ThoughtDelta):
            return None
        self._skip(self._thinking.end)
        return self._read_thought_separator

    def _read_thought_separator(self) -> ParserState | None:
        if self._could_become(self._thinking.separator):
            return None
        for character in self._thinking.separator:  # without a grammar, the model may write only part of it
            self._skip(character)
        return self._read_body

    def _read_body(self) -> ParserState | None:
        return self._state_for_calls(self._spec.calls) if self._spec.calls else self._read_answer

    @abstractmethod
    def _state_for_calls(self, calls: Calls) -> ParserState:
        """Returns the state that follows the thought, if the request has tools. It sets `is_calling` when it knows."""

    def _read_answer(self) -> None:
        self._emit(len(self._unread), TextDelta)

    # What the states are made of.

    def _could_become(self, marker: str) -> bool:
        return not self._is_final and len(self._unread) < len(marker) and marker.startswith(self._unread)

    def _skip(self, text: str) -> bool:
        """Skips the text if it comes next, and returns whether it did."""
        is_next = self._unread.startswith(text)
        self._unread = self._unread.removeprefix(text)
        return is_next

    def _emit_until(self, marker: str, kind: type[ContentDelta]) -> bool:
        """Emits all that is surely before the marker, and returns whether the marker comes next."""
        position = self._unread.find(marker)
        if position >= 0:
            self._emit(position, kind)
            return True
        self._emit(len(self._unread) if self._is_final else partial_match_start(self._unread, marker), kind)
        return False

    def _emit(self, length: int, kind: type[ContentDelta]) -> None:
        if length:
            self._events.append(kind(self._unread[:length]))
            self._unread = self._unread[length:]
