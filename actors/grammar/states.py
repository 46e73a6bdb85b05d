"""The states that a reply goes through under a chat format's rules. There is one kind of state for each kind of rule.

A token never spans two states. Each state answers a token with the state that holds after it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from .backend import GrammarError, Matcher
from .token_masks import Bits, TokenMasks

NextState = Callable[[], "ReplyState"]


@dataclass(frozen=True)
class ReplyState(ABC):
    masks: TokenMasks

    @abstractmethod
    def after(self, token: int) -> "ReplyState":
        """This state may not be used again afterwards, unless it was copied."""

    @abstractmethod
    def allowed(self) -> Bits: ...

    @abstractmethod
    def is_complete(self) -> bool: ...

    def copy(self) -> "ReplyState":
        return self


class FreeTextState(ReplyState):
    def after(self, token: int) -> ReplyState:
        return self

    def allowed(self) -> Bits:
        return np.full(self.masks.size, 0xFF, np.uint8)

    def is_complete(self) -> bool:
        return True


@dataclass(frozen=True)
class TextUntilState(ReplyState):
    """Free text up to a marker, which is forced once the budget of tokens is spent."""

    marker: bytes
    then: NextState
    may_end: bool
    budget: int | None = None
    matched: bytes = b""  # the end of the text, as far as it could begin the marker

    def after(self, token: int) -> ReplyState:
        text = self.matched + self.masks.tokens[token]
        if text.endswith(self.marker):
            return self.then()
        length = max(length for length in range(len(self.marker)) if text.endswith(self.marker[:length]))
        return replace(self, matched=self.marker[:length], budget=self.budget and self.budget - 1)

    def allowed(self) -> Bits:
        if self.budget == 0:
            return self.masks.prefixes_of([self.marker[len(self.matched) :]])
        return self.masks.not_overrunning(self.matched, self.marker)

    def is_complete(self) -> bool:
        return self.may_end and self.budget != 0


@dataclass(frozen=True)
class OneOfState(ReplyState):
    """The longest of these texts that is written. What begins with none of them is left to `otherwise`."""

    branches: Mapping[bytes, NextState]  # by what is still to be written
    otherwise: ReplyState | None = None
    may_end: bool = False  # before the first token

    def after(self, token: int) -> ReplyState:
        data = self.masks.tokens[token]
        branches = {text[len(data) :]: then for text, then in self.branches.items() if text.startswith(data)}
        if b"" in branches:
            following = branches.pop(b"")()
            return OneOfState(self.masks, branches, following) if branches else following
        otherwise = None
        if self.otherwise and self.otherwise.allowed()[token // 8] >> token % 8 & 1:
            otherwise = self.otherwise.after(token)
        if branches:
            return OneOfState(self.masks, branches, otherwise)
        if not otherwise:
            raise GrammarError(f"token {token} does not fit")
        return otherwise

    def allowed(self) -> Bits:
        into_branches = self.masks.prefixes_of(self.branches)
        if not self.otherwise:
            return into_branches
        return into_branches | (self.otherwise.allowed() & ~self.masks.extensions_of(self.branches))

    def is_complete(self) -> bool:
        return self.may_end or bool(self.otherwise and self.otherwise.is_complete())

    def copy(self) -> ReplyState:
        return replace(self, otherwise=self.otherwise and self.otherwise.copy())


@dataclass(frozen=True)
class MatcherState(ReplyState):
    """A back end's matcher decides. If it is complete and the text ends in `separator`, another state follows."""

    matcher: Matcher
    separator: bytes = b""
    then: NextState | None = None
    tail: bytes = b""  # the end of the text, as long as the separator

    def after(self, token: int) -> ReplyState:
        self.matcher.consume(token)
        if not self.then:
            return self
        tail = (self.tail + self.masks.tokens[token])[-len(self.separator) :]
        if tail == self.separator and self.matcher.is_complete():
            return self.then()
        return replace(self, tail=tail)

    def allowed(self) -> Bits:
        return self.matcher.allowed()[: self.masks.size]

    def is_complete(self) -> bool:
        return self.matcher.is_complete()

    def copy(self) -> ReplyState:
        return replace(self, matcher=self.matcher.copy())


class ReplyMatcher:
    """Gives a chain of states the interface of a back end's matcher."""

    def __init__(self, state: ReplyState) -> None:
        self._state = state

    def copy(self) -> "ReplyMatcher":
        return ReplyMatcher(self._state.copy())

    def consume(self, token: int) -> None:
        self._state = self._state.after(token)

    def allowed(self) -> Bits:
        return self._state.allowed()

    def is_complete(self) -> bool:
        return self._state.is_complete()
