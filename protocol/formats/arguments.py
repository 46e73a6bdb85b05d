"""Reading a call's arguments as they arrive. Whatever notation they are written in, they come out as JSON."""

import json
import re
from abc import ABC, abstractmethod
from typing import Any

JSON_PUNCTUATION = re.compile(r'\\.?|["{}]', re.DOTALL)


class ArgumentsReader(ABC):
    """Reads the arguments of one call, which the grammar has held to their notation."""

    is_done = False

    @abstractmethod
    def read(self, text: str) -> tuple[str, str]:
        """Returns more of the JSON, and the unread end of the text, which the next text must begin with."""


class JsonReader(ArgumentsReader):
    """Passes a JSON object on as it is, and finds its end."""

    def __init__(self) -> None:
        self._depth = 0
        self._in_string = False

    def read(self, text: str) -> tuple[str, str]:
        for found in JSON_PUNCTUATION.finditer(text):
            if found[0] == "\\":  # what it escapes is still to come
                return text[: found.start()], found[0]
            if found[0] == '"':
                self._in_string = not self._in_string
            elif found[0] in "{}" and not self._in_string:
                self._depth += 1 if found[0] == "{" else -1
                if not self._depth:
                    self.is_done = True
                    return text[: found.end()], text[found.end() :]
        return text, ""


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def inside_json_string(text: str) -> str:
    return to_json(text)[1:-1]


def parsed_arguments(text: str) -> dict[str, Any]:
    """Of an earlier call. One that was cut short has none that could be written in another notation."""
    try:
        arguments = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return arguments if isinstance(arguments, dict) else {}


def partial_match_start(text: str, marker: str) -> int:
    """Returns where the longest end of `text` that begins `marker` starts."""
    starts = range(max(len(text) - len(marker) + 1, 0), len(text))
    return next((start for start in starts if marker.startswith(text[start:])), len(text))
