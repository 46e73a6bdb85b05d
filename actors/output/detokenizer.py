"""From a sequence's bytes to its text. Nothing is held back but half a character, or what may become a stop string."""

import codecs
from bisect import bisect_left

from ...protocol.formats.parser import ReplyParser
from ...protocol.messages import TextOptions


class Detokenizer:
    """The work for a token does not grow with the amount of text that is held back."""

    def __init__(self, options: TextOptions, parser: ReplyParser | None = None) -> None:
        """No stop string counts within tool calls. `parser` knows where they begin, as it gets all that we return."""
        self._stops = tuple(sorted(options.stop))
        self._include_stop = options.include_stop
        self._parser = parser
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self._searched = 0  # no stop string that counts ends within so many of the held characters
        self.stopped_by: str | None = None

    def push(self, data: bytes, *, may_stop: bool = True, final: bool = False) -> str:
        """Returns the text that is now certain. Of several stop strings, the one that ends first counts."""
        text = self._held + self._decoder.decode(data, final)
        self._held = ""
        if not self._stops or (self._parser and self._parser.is_calling):
            return text

        outside_calls = text
        end = self._first_stop_end(text)
        if end is not None and self._parser:
            undecided = self._parser.look_ahead(text)
            if undecided is None:
                return text
            outside_calls = text[: len(text) - undecided]
        if end is not None and end <= len(outside_calls) and may_stop:
            self.stopped_by = max((stop for stop in self._stops if text.endswith(stop, 0, end)), key=len)
            return text[: end if self._include_stop else end - len(self.stopped_by)]

        certain = len(text) if final else self._partial_stop_start(outside_calls)
        self._held = text[certain:]
        self._searched = len(outside_calls) - certain
        return text[:certain]

    def _first_stop_end(self, text: str) -> int | None:
        for end in range(self._searched + 1, len(text) + 1):
            if text.endswith(self._stops, 0, end):
                return end
        return None

    def _partial_stop_start(self, text: str) -> int:
        """Returns where the longest end of the text starts that may yet grow into a stop string."""
        for start in range(len(text)):
            tail = text[start:]
            following = bisect_left(self._stops, tail + "\0")  # the first that is longer, if any begins with it
            if following < len(self._stops) and self._stops[following].startswith(tail):
                return start
        return len(text)
