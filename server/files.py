"""Text as people's editors and shells save it."""

import codecs
from pathlib import Path

from ..protocol.errors import ConfigError


def decode_text(data: bytes, origin: str) -> str:
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if utf16 else "utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise ConfigError(f"{origin} is not UTF-8 text (at byte {error.start}); save it as UTF-8") from None


def read_text(path: str | Path) -> str:
    try:
        return decode_text(Path(path).read_bytes(), str(path))
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
