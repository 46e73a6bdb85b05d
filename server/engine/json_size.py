"""How much a JSON text holds, found before it is decoded.

A decoder turns the three bytes of `[],` into sixty, so a limit on bytes alone does not bound memory.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from ...protocol.errors import RequestError
from .cancellation import check_cancelled

MAX_ELEMENTS = 2**19
MAX_DIGITS = 400  # more than any float has; Python takes quadratic time to read or write an integer
BYTES_AT_ONCE = 2**18
DIGITS_TO_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)


class JsonSize(NamedTuple):
    containers: int  # lists and objects
    separators: int  # commas and colons
    has_strings: bool
    has_huge_number: bool

    @property
    def elements(self) -> int:
        """Keys and values, with each list and object counted twice."""
        return 2 * self.containers + self.separators


def measure(data: bytes | memoryview) -> JsonSize:
    containers = separators = 0
    in_string = has_strings = has_huge_number = False
    unfinished_escape = b""
    for start in range(0, len(data), BYTES_AT_ONCE):
        check_cancelled()
        piece = unfinished_escape + data[start : start + BYTES_AT_ONCE]
        piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
        unfinished_escape = b"\\" if piece.endswith(b"\\") else b""
        between_quotes = piece.split(b'"')
        structure = b"".join(between_quotes[in_string::2])
        has_strings |= len(between_quotes) > 1
        in_string ^= len(between_quotes) % 2 == 0
        has_huge_number |= b"0" * (MAX_DIGITS + 1) in structure.translate(DIGITS_TO_ZEROS)
        containers += structure.count(b"[") + structure.count(b"{")
        separators += structure.count(b",") + structure.count(b":")
    return JsonSize(containers, separators, has_strings, has_huge_number)


def check_size(size: JsonSize, name: str, param: str | None = None) -> None:
    check_elements(size.elements, name, param)
    if size.has_huge_number:
        raise RequestError(f"{name} holds a number of more than {MAX_DIGITS} digits", param or name)


def levels(value: Any) -> Iterator[int]:
    """How many values a decoded one has at each depth."""
    level = [value]
    while level:
        yield len(level)
        nested = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        level = [inner for items in nested for inner in items]


def is_deeper_than(limit: int, value: Any) -> bool:
    return any(islice(levels(value), limit, None))


def check_elements(count: int, name: str, param: str | None = None, limit: int = MAX_ELEMENTS) -> None:
    if count > limit:
        raise RequestError(f"{name} has {count} JSON elements; the limit is {limit}", param or name)
