"""Masks for what xgrammar lets through: invalid UTF-8, and control characters in JSON strings of bounded length.

A filter is a small automaton over bytes. Its state is some bytes, empty at the start.
"""

import codecs
from collections.abc import Callable
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

# One of these completes any character that has begun validly.
ENDINGS = (b"", b"\x80", b"\x80\x80", b"\xa0\x80", b"\x80\x80\x80", b"\x90\x80\x80")
QUOTE, BACKSLASH = b'"\\'


def valid_utf8(begun: bytes, data: bytes) -> bytes | None:
    """The state is the unfinished character."""
    if begun and data[:1] < b"\x80":  # the common case, quickly
        return None
    data = begun + data
    if not any((data + ending).decode(errors="ignore").encode() == data + ending for ending in ENDINGS):
        return None
    return data[codecs.utf_8_decode(data, "strict", False)[1] :]


def clean_json_strings(opened: bytes, data: bytes) -> bytes | None:
    """The state is an open quote, followed by a backslash within an escape."""
    for byte in data:
        if not opened:
            opened = b'"' if byte == QUOTE else b""
        elif byte < 0x20:
            return None
        elif len(opened) == 2:
            opened = b'"'
        elif byte in (QUOTE, BACKSLASH):
            opened = b"" if byte == QUOTE else b'"\\'
    return opened


class ByteFilter:
    def __init__(self, tokens: list[bytes], step: Callable[[bytes, bytes], bytes | None], *usual: bytes) -> None:
        self._tokens = tokens
        self._step = step
        self.allowed = lru_cache(1024)(self._allowed)
        for state in usual:
            self.allowed(state)

    def after(self, state: bytes, token: int) -> bytes:
        return self._step(state, self._tokens[token]) or b""

    def _allowed(self, state: bytes) -> NDArray[np.uint8]:
        allowed = [self._step(state, data) is not None for data in self._tokens]
        return np.packbits(allowed + [False] * (-len(allowed) % 32), bitorder="little")
