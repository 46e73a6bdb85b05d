"""Text as people's editors and shells save it."""

import codecs
from pathlib import Path

from ..protocol.errors import ConfigError

UTF16_MARKS = codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE


def decode_text(data: bytes, origin: str) -> str:
    utf16 = data.startswith(UTF16_MARKS)
    try:
        return data.decode("utf-16" if utf16 else "utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise ConfigError(f"{origin} is not UTF-8 text (at byte {error.start}); save it as UTF-8") from None


def read_text(path: str | Path) -> str:
    return decode_text(_read_bytes(path), str(path))


def read_lines(path: str | Path) -> list[tuple[int, bytes]]:
    """Those that are not blank, each with its number. One that is not UTF-8 spoils no other."""
    data = _read_bytes(path)
    data = decode_text(data, str(path)).encode() if data.startswith(UTF16_MARKS) else data
    lines = (line.removeprefix(codecs.BOM_UTF8).strip() for line in data.splitlines())
    return [(number, line) for number, line in enumerate(lines, 1) if line]


def _read_bytes(path: str | Path) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
