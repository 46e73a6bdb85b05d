"""How much a JSON text holds, found before it is decoded.

A decoder turns the three bytes of `[],` into sixty, so a limit on bytes alone does not bound memory.
"""

from typing import NamedTuple

from ..protocol.errors import RequestError
from .abandoning import stop_if_abandoned

MAX_ELEMENTS = 2**19
BYTES_AT_ONCE = 2**18


class JsonSize(NamedTuple):
    containers: int  # lists and objects
    separators: int  # commas and colons
    has_strings: bool

    @property
    def elements(self) -> int:
        """Keys and values, with each list and object counted twice."""
        return 2 * self.containers + self.separators


def measure(data: bytes | memoryview) -> JsonSize:
    containers = separators = 0
    in_string = has_strings = False
    unfinished_escape = b""
    for start in range(0, len(data), BYTES_AT_ONCE):
        stop_if_abandoned()
        piece = unfinished_escape + data[start : start + BYTES_AT_ONCE]
        piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
        unfinished_escape = b"\\" if piece.endswith(b"\\") else b""
        between_quotes = piece.split(b'"')
        structure = b"".join(between_quotes[in_string::2])
        has_strings |= len(between_quotes) > 1
        in_string ^= len(between_quotes) % 2 == 0
        containers += structure.count(b"[") + structure.count(b"{")
        separators += structure.count(b",") + structure.count(b":")
    return JsonSize(containers, separators, has_strings)


def check_elements(count: int, name: str, param: str | None = None, limit: int = MAX_ELEMENTS) -> None:
    if count > limit:
        raise RequestError(f"{name} has {count} JSON elements; the limit is {limit}", param or name)
