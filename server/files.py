"""Text files as editors and shells save them: in UTF-8 or UTF-16, with or without a BOM, with LF or CRLF."""

import codecs
import json
from pathlib import Path

from ..protocol.errors import ConfigError


def decode_text(data: bytes, origin: str, errors: str = "strict") -> str:
    try:
        return data.decode(json.detect_encoding(data), errors).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise ConfigError(f"{origin} is not UTF-8 text (at byte {error.start}); save it as UTF-8") from None


def read_text(path: str | Path, errors: str = "strict") -> str:
    try:
        return decode_text(Path(path).read_bytes(), str(path), errors)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None


def read_lines(path: str | Path) -> list[tuple[int, bytes]]:
    """The lines that are not blank, in UTF-8, each with its number. An invalid byte spoils only its line."""
    data = read_text(path, "surrogateescape").encode("utf-8", "surrogateescape")
    # Files that were joined together have a BOM in the middle.
    lines = (line.removeprefix(codecs.BOM_UTF8).strip() for line in data.splitlines())
    return [(number, line) for number, line in enumerate(lines, 1) if line]
