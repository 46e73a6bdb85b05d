"""What a grammar back end provides."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ...protocol.constraints import Grammar

MAX_WHITESPACE = 20  # characters between two tokens of JSON; without a limit, small models write nothing else


class GrammarError(Exception):
    """The grammar cannot be used, or cannot go on. The message is for the user."""

    def __init__(self, message: str, param: str | None = None) -> None:
        """`param` names the request's field that is at fault, if that is not the answer's grammar."""
        super().__init__(message)
        self.param = param


class Matcher(Protocol):
    def copy(self) -> "Matcher": ...

    def consume(self, token: int) -> None: ...

    def allowed(self) -> NDArray[np.uint8]:
        """Returns a bit for each token, least significant first, in at least as many 32-bit words as that takes."""

    def is_complete(self) -> bool:
        """Whether the output may end here."""


class Backend(Protocol):
    def compile(self, grammar: Grammar) -> str:
        """Does all that may be slow or may fail. Returns what `load` needs, which runs in another process."""

    def load(self, compiled: str) -> Matcher: ...
