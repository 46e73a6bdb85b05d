"""Masks that follow from the tokens' bytes alone, with no back end."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache
from itertools import takewhile

import numpy as np
from numpy.typing import NDArray

from ...protocol.formats import MARKERS

Bits = NDArray[np.uint8]


class TokenMasks:
    def __init__(self, tokens: list[bytes]) -> None:
        self.tokens = tokens
        self.size = -(-len(tokens) // 32) * 4  # of a mask, in bytes
        self.not_overrunning = lru_cache(256)(self._not_overrunning)
        self._ids: defaultdict[bytes, list[int]] = defaultdict(list)
        for token, data in enumerate(tokens):
            self._ids[data].append(token)
        self._markers = tuple(data for marker in MARKERS if (data := marker.encode()) in self._ids)

    def prefixes_of(self, texts: Iterable[bytes]) -> Bits:
        """Returns the tokens that one of these texts begins with. A marker that has a token is not spelled out."""
        prefixes = (prefix for text in texts for prefix in self._prefixes(text))
        return self._mask(token for prefix in prefixes for token in self._ids.get(prefix, ()))

    def extensions_of(self, texts: Iterable[bytes]) -> Bits:
        """Returns the tokens that begin with one of these texts, and go on."""
        return self._mask(token for text in texts for data in self._extensions(text) for token in self._ids[data])

    def _not_overrunning(self, matched: bytes, marker: bytes) -> Bits:
        """Returns the tokens that, after `matched`, do not finish the marker and then go on."""
        return ~self._mask(token for token, data in enumerate(self.tokens) if marker in matched + data[:-1])

    def _prefixes(self, text: bytes) -> list[bytes]:
        markers = [marker for marker in self._markers if text.startswith(marker)]
        return markers or [text[:end] for end in range(1, len(text) + 1)]

    def _extensions(self, text: bytes) -> Iterator[bytes]:
        first = bisect_left(self._sorted, text + b"\0")
        after = (self._sorted[index] for index in range(first, len(self._sorted)))
        return takewhile(lambda data: data.startswith(text), after)

    @cached_property
    def _sorted(self) -> list[bytes]:
        return sorted(self._ids)

    def _mask(self, tokens: Iterable[int]) -> Bits:
        chosen = np.zeros(8 * self.size, bool)
        chosen[list(tokens)] = True
        return np.packbits(chosen, bitorder="little")
