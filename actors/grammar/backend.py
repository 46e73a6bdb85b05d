"""What a grammar back end provides."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ...protocol.grammar import StartWorker
from ...protocol.messages import Grammar

MOST_WHITESPACE = 20  # characters between two tokens of JSON; without a limit, small models write nothing else


class GrammarError(Exception):
    """The grammar cannot be used, or cannot go on. The message is for the user."""


class Matcher(Protocol):
    def copy(self) -> "Matcher": ...

    def consume(self, token: int) -> None: ...

    def allowed(self) -> NDArray[np.uint8]:
        """A bit for each token, least significant first, in whole 32-bit words."""

    def is_complete(self) -> bool:
        """Whether the output may end here."""


class Backend(Protocol):
    def compile(self, grammar: Grammar) -> str:
        """All that may be slow or may fail. Returns what `load` needs, in another process."""

    def load(self, compiled: str) -> Matcher: ...


def load_backend(start: StartWorker) -> Backend:
    if start.backend == "xgrammar":
        from .xgrammar_backend import XGrammar

        return XGrammar(start.vocabulary)
    from .llguidance_backend import LlGuidance

    return LlGuidance(start.vocabulary)
