"""Arguments that each stand between tags, as in `<parameter=city>Oslo</parameter>`.

A string has no quotes and no escapes there, so only the tool's schema tells it from a value of another type.
"""

import json
import re
from dataclasses import dataclass
from typing import Any

from ..constraints import ToolSchema
from .argument_types import ArgumentType, argument_type, type_of
from .arguments import ArgumentsReader, inside_json_string, partial_match_start, to_json
from .literal_arguments import PYTHON, PYTHON_WORDS, LiteralReader

_QUOTED = r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'"""


@dataclass(frozen=True)
class TaggedNotation:
    before_name: str
    after_name: str
    after_value: str  # no string can hold this text
    line_end: str  # follows each argument
    closing: str  # follows the last one
    has_python_words: bool = False  # an argument may be True, False or None, as well as JSON's words
    has_python_containers: bool = False  # an object or an array may be a Python literal, as well as JSON

    def write(self, arguments: dict[str, Any]) -> str:
        lines = (
            self.before_name + name + self.after_name + self.write_value(value) + self.after_value + self.line_end
            for name, value in arguments.items()
        )
        return "".join(lines) + self.closing

    def write_value(self, value: Any) -> str:
        return value if isinstance(value, str) else to_json(value)

    def reader(self, tool: ToolSchema) -> ArgumentsReader:
        return TaggedReader(self, json.loads(tool.schema))


class TaggedReader(ArgumentsReader):
    """An argument that can only be a string is passed on as it arrives. Any other is held back until it is whole.

    Each step takes a position in the text, and returns a later one, or the same one to wait for more text.
    """

    def __init__(self, notation: TaggedNotation, schema: Any) -> None:
        self._notation = notation
        self._schema = schema
        # Within an object or an array, a quoted string may hold the closing tag.
        self._up_to_end_tag = re.compile(f"""(?:{_QUOTED}|(?!{re.escape(notation.after_value)})[^"'])*+""")
        self._has_begun = False
        self._open: ArgumentType | None = None  # of the argument whose value is being read
        self._json: list[str] = []

    def read(self, text: str) -> tuple[str, str]:
        self._json = []
        position = 0
        while position < len(text) and not self.is_done:
            if not self._open:
                reached = self._read_name(text, position)
            elif self._open.types == {"string"}:
                reached = self._read_string(text, position)
            else:
                reached = self._read_value(text, position, self._open)
            if reached == position:
                break
            position = reached
        return "".join(self._json), text[position:]

    def _read_name(self, text: str, position: int) -> int:
        notation = self._notation
        if text[position] == notation.line_end:
            return position + 1
        if text.startswith(notation.closing, position):
            self._json.append("}" if self._has_begun else "{}")
            self.is_done = True
            return position + len(notation.closing)
        start = position + len(notation.before_name)
        end = text.find(notation.after_name, start)
        if end < 0:
            return position
        name = text[start:end]
        self._open = argument_type(self._schema, name)
        self._json += [", " if self._has_begun else "{", to_json(name), ": "]
        if self._open.types == {"string"}:
            self._json.append('"')
        self._has_begun = True
        return end + len(notation.after_name)

    def _read_string(self, text: str, position: int) -> int:
        end_tag = self._notation.after_value
        end = text.find(end_tag, position)
        if end < 0:
            end = max(partial_match_start(text, end_tag), position)
            self._json.append(inside_json_string(text[position:end]))
            return end
        self._json += [inside_json_string(text[position:end]), '"']
        self._open = None
        return end + len(end_tag)

    def _read_value(self, text: str, position: int, expected: ArgumentType) -> int:
        end_tag = self._notation.after_value
        end = text.find(end_tag, position)
        if end >= 0 and "string" not in expected.types:
            value = self._up_to_end_tag.match(text, position)
            assert value
            end = value.end() if text.startswith(end_tag, value.end()) else -1
        if end < 0:
            return position
        self._json.append(self._as_json(text[position:end], expected))
        self._open = None
        return end + len(end_tag)

    def _as_json(self, text: str, expected: ArgumentType) -> str:
        """Text that spells a value of another type which the schema allows is that value. Any other is a string."""
        may_be_string = "string" in expected.types
        if may_be_string and (text in expected.listed_strings or text != text.strip()):
            return to_json(text)
        spelled = text.strip()
        if self._notation.has_python_words:
            spelled = PYTHON_WORDS.get(spelled, spelled)
        if self._notation.has_python_containers and spelled.startswith(("{", "[")):
            converted, rest = LiteralReader(PYTHON).read(spelled)
            spelled = spelled if rest else converted
        kind = _type_of_json(spelled)
        if kind in (None, "string") or (may_be_string and kind not in expected.types):
            return to_json(text)
        return spelled


def _type_of_json(text: str) -> str | None:
    def refuse(word: str) -> None:
        raise ValueError(f"{word} is not JSON")

    try:
        # Only the type matters, and Python refuses to convert an integer of thousands of digits.
        return type_of(json.loads(text, parse_int=len, parse_constant=refuse))
    except (ValueError, RecursionError):
        return None
