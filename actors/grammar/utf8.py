"""Masks that keep an output valid UTF-8. xgrammar by itself lets overlong forms and surrogates through."""

import codecs
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

# One of these completes any character that has begun validly.
ENDINGS = (b"", b"\x80", b"\x80\x80", b"\xa0\x80", b"\x80\x80\x80", b"\x90\x80\x80")


class Utf8Masks:
    def __init__(self, tokens: list[bytes]) -> None:
        self._tokens = tokens
        self._continuing = [token for token, data in enumerate(tokens) if data and data[0] & 0xC0 == 0x80]
        self._between_characters = self._mask(b"", range(len(tokens)))
        self._within = lru_cache(1024)(lambda begun: self._mask(begun, self._continuing))

    def allowed(self, begun: bytes) -> NDArray[np.uint8]:
        """The tokens that may follow these bytes of an unfinished character."""
        return self._within(begun) if begun else self._between_characters

    def after(self, begun: bytes, token: int) -> bytes:
        data = begun + self._tokens[token]
        return data[codecs.utf_8_decode(data, "replace", False)[1] :]

    def _mask(self, begun: bytes, candidates: list[int] | range) -> NDArray[np.uint8]:
        allowed = np.zeros(-(-len(self._tokens) // 32) * 32, bool)
        allowed[[token for token in candidates if _can_be_completed(begun + self._tokens[token])]] = True
        return np.packbits(allowed, bitorder="little")


def _can_be_completed(data: bytes) -> bool:
    return any((data + ending).decode(errors="ignore").encode() == data + ending for ending in ENDINGS)
