"""The matcher's process: follows each guided sequence's tokens, and says which may come next."""

import contextlib
import threading
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...protocol.errors import first_line
from ...protocol.messages import Ending
from ...protocol.messages import grammar as g
from ..workers.wire import ParentConnection
from ..workers.worker import connect_to_parent, limit_memory, or_die
from .backend import Backend, GrammarError, Matcher
from .loading import load_backend

MAX_BYTES = 8 * 2**30


class SequenceMatcher(NamedTuple):
    matcher: Matcher
    stop_tokens: tuple[int, ...]


class Matchers:
    def __init__(self, backend: Backend, vocabulary: g.Vocabulary) -> None:
        self._backend = backend
        real = np.arange(-(-vocabulary.size // 32) * 32) < vocabulary.size
        real[list(vocabulary.end_tokens)] = False
        self._text_tokens = np.packbits(real, bitorder="little")
        self._by_grammar: dict[int, Matcher] = {}  # at the start, and only ever copied
        self._by_sequence: dict[int, SequenceMatcher] = {}

    def load(self, compiled: g.Compiled) -> g.Loaded:
        self._by_grammar[compiled.id] = self._backend.load(compiled.compiled)
        return g.Loaded(compiled.id)

    def advance(self, advance: g.Advance) -> g.Masks:
        for sequence in advance.closed:
            del self._by_sequence[sequence]
        for grammar in advance.forgotten:
            del self._by_grammar[grammar]
        return g.Masks(tuple(map(self._mask, advance.feeds)))

    def _mask(self, feed: g.Feed) -> g.Mask:
        if feed.opening:
            self._by_sequence[feed.sequence] = SequenceMatcher(
                self._by_grammar[feed.opening.grammar].copy(), feed.opening.stop_tokens
            )
        matcher, stop_tokens = self._by_sequence[feed.sequence]
        try:
            for token in feed.tokens:
                matcher.consume(token)
            if bits := self._allowed(matcher, stop_tokens):
                return g.Mask(feed.sequence, (bits, *self._after_drafts(feed, bits)))
            if matcher.is_complete():
                return g.Mask(feed.sequence, ending=Ending("stop"))
            if self._allowed(matcher, ()):
                raise GrammarError("it needs one of stop_token_ids", param="stop_token_ids")
            raise GrammarError("it allows no token here")
        except GrammarError as error:
            cause = f"the grammar cannot go on: {first_line(error)}"
            return g.Mask(feed.sequence, ending=Ending("error", cause, refused=True, param=error.param))

    def _after_drafts(self, feed: g.Feed, bits: bytes) -> Iterator[bytes]:
        """Where the sequence would end, the masks just stop: if it does get there, the next feed will say so."""
        matcher, stop_tokens = self._by_sequence[feed.sequence]
        with contextlib.suppress(GrammarError):
            for at, draft in enumerate(feed.drafts):
                if draft in stop_tokens or not bits[draft // 8] >> draft % 8 & 1:
                    return
                matcher = matcher if at else matcher.copy()
                matcher.consume(draft)
                if not (bits := self._allowed(matcher, stop_tokens)):
                    return
                yield bits

    def _allowed(self, matcher: Matcher, stop_tokens: tuple[int, ...]) -> bytes:
        """Returns the mask, or no bytes if no token is allowed."""
        bits = matcher.allowed()[: len(self._text_tokens)] & self._text_tokens
        complete = matcher.is_complete()
        # The grammar governs every stop token: they are allowed exactly where the output may end.
        for token in stop_tokens:
            bit = 1 << token % 8
            bits[token // 8] = bits[token // 8] | bit if complete else bits[token // 8] & (0xFF ^ bit)
        return bits.tobytes() if bits.any() else b""


def run(parent: ParentConnection) -> None:
    start = parent.receive()
    matchers = Matchers(load_backend(start), start.vocabulary)
    limit_memory(MAX_BYTES)
    while True:
        message = parent.receive()
        if isinstance(message, g.Compiled):  # beside the masks: the back ends let go of the GIL
            load = or_die(lambda compiled: parent.send(matchers.load(compiled)))
            threading.Thread(target=load, args=[message], daemon=True).start()
        else:
            parent.send(matchers.advance(message))


if __name__ == "__main__":
    with contextlib.suppress(ConnectionError):
        run(connect_to_parent(g.ToMatcher))
