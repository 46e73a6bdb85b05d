"""From a sequence's bytes to its text. Nothing is held back but half a character, or what may become a stop string."""

import codecs
from bisect import bisect_left
from collections.abc import Callable

from ...protocol.messages import TextOptions


class TextCutter:
    """Each character is looked at once for a match, and given up once as a beginning, however much is held back."""

    def __init__(self, options: TextOptions, undecided: Callable[[str], int | None] = lambda _: 0) -> None:
        """No stop string counts within tool calls; `undecided` is the `PartReader`'s, which knows where they begin."""
        self._stops = tuple(sorted(options.stop))
        self._include_stop = options.include_stop
        self._undecided = undecided
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self._searched = 0  # no stop string that counts ends within so many of the held characters
        self.stopped_by: str | None = None

    def push(self, data: bytes, *, may_stop: bool = True, final: bool = False) -> str:
        """The text that is now certain. Of several stop strings, the one that ends first counts."""
        new = self._decoder.decode(data, final)
        text = self._held + new
        self._held = ""
        if not self._stops or (undecided := self._undecided(new)) is None:
            return text
        free = text[: len(text) - undecided]
        for end in range(self._searched + 1, len(free) + 1) if may_stop else ():
            if free.endswith(self._stops, 0, end):
                self.stopped_by = max((stop for stop in self._stops if free.endswith(stop, 0, end)), key=len)
                return text[: end if self._include_stop else end - len(self.stopped_by)]
        certain = len(text) if final else self._first_beginning(free)
        self._held = text[certain:]
        self._searched = len(free) - certain
        return text[:certain]

    def _first_beginning(self, text: str) -> int:
        """Where the longest end of the text starts that may yet grow into a stop string."""
        for start in range(len(text)):
            tail = text[start:]
            following = bisect_left(self._stops, tail + "\0")  # the first that is longer, if any begins with it
            if following < len(self._stops) and self._stops[following].startswith(tail):
                return start
        return len(text)
