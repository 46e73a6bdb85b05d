"""From a sequence's bytes to its text. Nothing is held back but half a character, or what may become a stop string."""

import codecs
from collections.abc import Callable

from ..protocol.messages import TextOptions


class TextCutter:
    def __init__(self, options: TextOptions, undecided: Callable[[str], int | None] = lambda _: 0) -> None:
        """No stop string counts within tool calls; `undecided` is the `PartReader`'s, which knows where they begin."""
        self._options, self._undecided = options, undecided
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held, self._searched = "", 0
        self.stopped_by: str | None = None

    def push(self, data: bytes, *, may_stop: bool = True, final: bool = False) -> str:
        """The text that is now certain. Of several stop strings, the one that ends first counts."""
        new = self._decoder.decode(data, final)
        text, self._held = self._held + new, ""
        if not self._options.stop or (undecided := self._undecided(new)) is None:
            return text
        free = text[: len(text) - undecided]
        matches = [
            (start + len(stop), start, stop)
            for stop in self._options.stop
            if may_stop and (start := free.find(stop, max(self._searched - len(stop) + 1, 0))) >= 0
        ]
        if matches:
            end, start, self.stopped_by = min(matches)
            return text[: end if self._options.include_stop else start]
        certain = len(text) if final else min(first_doubt(free, stop) for stop in self._options.stop)
        self._held, self._searched = text[certain:], len(free) - certain
        return text[:certain]


def first_doubt(text: str, stop: str) -> int:
    """Where the longest end of `text` that begins `stop` starts."""
    at = max(len(text) - len(stop) + 1, 0)
    while (at := text.find(stop[0], at)) >= 0:
        if stop.startswith(text[at:]):
            return at
        at += 1
    return len(text)
