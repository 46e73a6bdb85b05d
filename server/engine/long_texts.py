"""Tokenising takes hundreds of bytes for each byte of text, and cannot be stopped. So a long text goes in windows.

Neighbouring windows overlap, and are joined in the middle of the overlap, where both must have the same tokens.
"""

from bisect import bisect_left
from collections.abc import Iterator
from typing import Any

from ...protocol.errors import RequestError
from .cancellation import check_cancelled

# In characters.
WINDOW = 2**17
OVERLAP = 2**12
COMPARED = 2**8  # on each side of a seam
MAX_SHIFTS = 8


class TextWindow:
    def __init__(self, backend: Any, text: str, start: int) -> None:
        """`backend` is a `tokenizers.Tokenizer`."""
        check_cancelled()
        self._start = start
        self.end = start + WINDOW
        # The batch form lets go of the GIL.
        (self._encoding,) = backend.encode_batch([text[start : self.end]], add_special_tokens=False)
        self.tokens: list[int] = self._encoding.ids

    def first_token_from(self, position: int) -> int:
        return bisect_left(range(len(self.tokens)), position, key=self.position_of)

    def position_of(self, index: int) -> int:
        return self._start + int(self._encoding.token_to_chars(index)[0])

    def around(self, seam: int) -> list[tuple[int, int]]:
        """The tokens near a position, each with the position at which it begins."""
        near = range(self.first_token_from(seam - COMPARED), self.first_token_from(seam + COMPARED))
        return [(self.tokens[index], self.position_of(index)) for index in near]


def encode_in_windows(backend: Any, text: str) -> Iterator[list[int]]:
    """Joined, these are the tokens of the whole text, without any that a post-processor would add."""
    window = TextWindow(backend, text, 0)
    first = 0
    while window.end < len(text):
        seam = window.end - OVERLAP // 2
        yield window.tokens[first : window.first_token_from(seam)]
        window = _next_window(backend, text, window, seam)
        first = window.first_token_from(seam)
    yield window.tokens[first:]


def _next_window(backend: Any, text: str, previous: TextWindow, seam: int) -> TextWindow:
    """In a long run of digits, or of one character, the tokens depend on where the run seems to begin."""
    start = previous.end - OVERLAP
    boundary = previous.first_token_from(start)
    if boundary < previous.first_token_from(seam - COMPARED):
        start = previous.position_of(boundary)
    for shift in range(MAX_SHIFTS):
        window = TextWindow(backend, text, start + shift)
        if window.around(seam) == previous.around(seam):
            return window
    raise RequestError(f"the prompt cannot be tokenised in parts near character {seam}; send its token ids", "prompt")
