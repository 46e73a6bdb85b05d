"""Arguments that are written much like JSON, but with other quotes, names and words: Python's, and Gemma 4's."""

import re
from dataclasses import dataclass
from typing import Any

from ..constraints import ToolSchema
from .arguments import ArgumentsReader, inside_json_string, partial_match_start, to_json

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
ESCAPE = r"""\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|["'\\/bfnrt])"""  # both Python and llguidance read this pattern

_ESCAPE = re.compile(ESCAPE)
_WORD = re.compile(r"[^,)\]}]+(?=[,)\]}])")


@dataclass(frozen=True)
class ObjectNotation:
    opening: str
    closing: str
    after_name: str
    bare_name: str | None  # a pattern for the names that stand without quotes

    def is_bare(self, name: str) -> bool:
        return bool(self.bare_name and re.fullmatch(self.bare_name, name))


@dataclass(frozen=True)
class LiteralNotation:
    arguments: ObjectNotation
    objects: ObjectNotation  # within an argument
    quotes: tuple[str, ...]  # any of them is accepted, and the first is written
    has_escapes: bool  # without them, a string cannot hold its own quote
    space: str  # may follow a comma or a colon
    writes_python_words: bool  # either kind of word for true, false and null is accepted

    def write(self, arguments: dict[str, Any]) -> str:
        return self._write_object(arguments, self.arguments)

    def write_value(self, value: Any) -> str:
        if isinstance(value, dict):
            return self._write_object(value, self.objects)
        if isinstance(value, list):
            return "[" + f",{self.space}".join(map(self.write_value, value)) + "]"
        if isinstance(value, str):
            return to_json(value) if self.has_escapes else self.quotes[0] + value + self.quotes[0]
        return repr(value) if self.writes_python_words else to_json(value)

    def _write_object(self, members: dict[str, Any], notation: ObjectNotation) -> str:
        after_name = notation.after_name + (self.space if notation.after_name == ":" else "")
        written = (
            (name if notation.is_bare(name) else self.write_value(name)) + after_name + self.write_value(value)
            for name, value in members.items()
        )
        return notation.opening + f",{self.space}".join(written) + notation.closing

    def reader(self, tool: ToolSchema) -> ArgumentsReader:
        return LiteralReader(self)


PYTHON = LiteralNotation(
    arguments=ObjectNotation("(", ")", "=", bare_name=r"""[^\s=:,"'()\[\]{}][^\s=,()]*"""),
    objects=ObjectNotation("{", "}", ":", bare_name=None),
    quotes=('"', "'"),
    has_escapes=True,
    space=" ",
    writes_python_words=True,
)


class LiteralReader(ArgumentsReader):
    """Each step takes a position in the text, and returns a later one, or the same one to wait for more text."""

    def __init__(self, notation: LiteralNotation) -> None:
        self._notation = notation
        self._closings: list[str] = []  # in JSON, of the objects and arrays that are open
        self._expects_name = False
        self._quote: str | None = None  # of the open string
        self._json: list[str] = []

    def read(self, text: str) -> tuple[str, str]:
        self._json = []
        position = 0
        while position < len(text) and not self.is_done:
            reached = self._read_string(text, position) if self._quote else self._read_token(text, position)
            if reached == position:
                break
            position = reached
        return "".join(self._json), text[position:]

    def _read_token(self, text: str, position: int) -> int:
        character = text[position]
        if character in "({[":
            self._expects_name = character != "["
            self._json.append("{" if self._expects_name else "[")
            self._closings.append("}" if self._expects_name else "]")
        elif character in ")}]" and self._closings:
            self._json.append(self._closings.pop())
            self.is_done = not self._closings
        elif character == ",":
            self._json.append(", ")
            self._expects_name = self._closings[-1:] == ["}"]
        elif character in ":=" and not self._expects_name:
            self._json.append(": ")
        elif any(quote[0] == character for quote in self._notation.quotes):
            return self._read_quote(text, position)
        elif character != " ":
            return self._read_name(text, position) if self._expects_name else self._read_word(text, position)
        return position + 1

    def _read_quote(self, text: str, position: int) -> int:
        self._quote = next((quote for quote in self._notation.quotes if text.startswith(quote, position)), None)
        if not self._quote:
            return position
        self._json.append('"')
        self._expects_name = False
        return position + len(self._quote)

    def _read_name(self, text: str, position: int) -> int:
        notation = self._notation.arguments if len(self._closings) == 1 else self._notation.objects
        end = text.find(notation.after_name, position)
        if end < 0:
            return position
        self._json.append(to_json(text[position:end]))
        self._expects_name = False
        return end

    def _read_word(self, text: str, position: int) -> int:
        word = _WORD.match(text, position)
        if not word:
            return position
        self._json.append(PYTHON_WORDS.get(word[0], word[0]))
        return word.end()

    def _read_string(self, text: str, position: int) -> int:
        assert self._quote
        if text.startswith(self._quote, position):
            position += len(self._quote)
            self._json.append('"')
            self._quote = None
            return position
        if self._notation.has_escapes and text[position] == "\\":
            return self._read_escape(text, position)
        end = text.find(self._quote, position)
        if end < 0:
            end = max(partial_match_start(text, self._quote), position)
        if self._notation.has_escapes and (backslash := text.find("\\", position, end)) >= 0:
            end = backslash
        self._json.append(inside_json_string(text[position:end]))
        return end

    def _read_escape(self, text: str, position: int) -> int:
        escape = _ESCAPE.match(text, position)
        if not escape:
            return position
        # JSON has all of them but these two.
        self._json.append("'" if escape[1] == "'" else escape[0].replace("\\x", "\\u00"))
        return escape.end()
