"""The one logger of the front process, and the two forms of a server's lines."""

import json
import logging
import re
from collections.abc import Callable, Mapping
from datetime import UTC, datetime

log = logging.getLogger("actors_engine")

NEEDS_NO_QUOTES = re.compile(r"[\w.,:/@+-]+", re.ASCII)


def with_fields(fields: Mapping[str, object]) -> dict[str, object]:
    """The `extra` of a line that has named values beside its message. Clients' text belongs only in those."""
    return {"fields": fields}


def add_field(name: str, value: object) -> Callable[[logging.LogRecord], bool]:
    """A filter that gives every line one more named value."""

    def add(record: logging.LogRecord) -> bool:
        record.fields = {**_fields(record), name: value}
        return True

    return add


class TextLines(logging.Formatter):
    """`time LEVEL message name=value ...`"""

    def format(self, record: logging.LogRecord) -> str:
        pairs = [f"{name}={_quoted(value)}" for name, value in _fields(record).items()]
        return " ".join([_time(record), record.levelname, super().format(record), *pairs])


class JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {"time": _time(record), "level": record.levelname, "message": super().format(record)}
        return json.dumps({**line, **_fields(record)})


def _fields(record: logging.LogRecord) -> Mapping[str, object]:
    return getattr(record, "fields", {})


def _time(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _quoted(value: object) -> str:
    """So that no value can begin a line or a field of its own, or send a terminal an escape sequence."""
    return value if isinstance(value, str) and NEEDS_NO_QUOTES.fullmatch(value) else json.dumps(value)
