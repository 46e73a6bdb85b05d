"""From a sequence's bytes to its text. Nothing is held back but half a character, or what may become a stop string."""

import codecs

from ..protocol.messages import TextOptions


class TextCutter:
    def __init__(self, options: TextOptions) -> None:
        self._options = options
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self.stopped_by: str | None = None

    def push(self, data: bytes, *, may_stop: bool = True, final: bool = False) -> str:
        """The text that is now certain. Of several stop strings, the one that ends first counts."""
        old = len(self._held)
        text = self._held + self._decoder.decode(data, final)
        matches = [
            (start + len(stop), start, stop)
            for stop in self._options.stop
            if may_stop and (start := text.find(stop, max(old - len(stop) + 1, 0))) >= 0
        ]
        if matches:
            end, start, self.stopped_by = min(matches)
            return text[: end if self._options.include_stop else start]
        certain = (
            len(text) if final else min((first_doubt(text, stop) for stop in self._options.stop), default=len(text))
        )
        self._held = text[certain:]
        return text[:certain]


def first_doubt(text: str, stop: str) -> int:
    """Where the longest end of `text` that begins `stop` starts."""
    at = max(len(text) - len(stop) + 1, 0)
    while (at := text.find(stop[0], at)) >= 0:
        if stop.startswith(text[at:]):
            return at
        at += 1
    return len(text)
