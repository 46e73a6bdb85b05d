"""What the tools' ways of declaring a quantisation have in common."""

import fnmatch
import re
from collections.abc import Iterable
from typing import NamedTuple

from ....protocol.quantization import SMALLEST_GROUP, IntegerScheme, Quantization

LARGEST_GROUP = 2**20  # more than any row has


class Declared(NamedTuple):
    quantization: Quantization | None
    ignored_keys: list[str]


class UnsupportedQuantization(Exception):
    """Its text continues the sentence "The model is quantised"."""


def integer_scheme(method: str, bits: int, group_size: int | None, symmetric: bool) -> IntegerScheme:
    if bits not in (4, 8):
        raise UnsupportedQuantization(f"by {method} to {bits} bits")
    if group_size is None or group_size == -1:
        return IntegerScheme(bits, None, symmetric)
    if not SMALLEST_GROUP <= group_size <= LARGEST_GROUP or group_size.bit_count() != 1:
        raise UnsupportedQuantization(
            f"by {method} with group_size {group_size} "
            f"(it must be -1, or a power of two from {SMALLEST_GROUP} to {LARGEST_GROUP})"
        )
    return IntegerScheme(bits, group_size, symmetric)


def module_patterns(*lists: Iterable[str] | None) -> tuple[str, ...]:
    """Each entry is a module with all that is in it, a glob, or after `re:` a regular expression."""
    return tuple(_pattern(entry) for entries in lists for entry in entries or ())


def _pattern(entry: str) -> str:
    if not entry.startswith("re:"):
        return f"{fnmatch.translate(entry)}|{fnmatch.translate(entry + '.*')}"
    try:
        return re.compile(entry[3:]).pattern
    except re.error as error:
        raise UnsupportedQuantization(f"with a broken pattern, {entry!r} ({error})") from None
