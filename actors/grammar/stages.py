"""A reply in stages: a thought, free text, the head of a call, its arguments. Back ends govern only some of them.

A token never spans two stages. Each stage answers a token with the stage that holds after it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from .backend import GrammarError, Matcher
from .lexicon import Bits, Lexicon

Sequel = Callable[[], "Stage"]


@dataclass(frozen=True)
class Stage(ABC):
    lexicon: Lexicon

    @abstractmethod
    def after(self, token: int) -> "Stage":
        """This stage may not be used again, unless it was copied."""

    @abstractmethod
    def allowed(self) -> Bits: ...

    @abstractmethod
    def is_complete(self) -> bool: ...

    def copy(self) -> "Stage":
        return self


class Free(Stage):
    def after(self, token: int) -> Stage:
        return self

    def allowed(self) -> Bits:
        return np.full(self.lexicon.size, 0xFF, np.uint8)

    def is_complete(self) -> bool:
        return True


@dataclass(frozen=True)
class Until(Stage):
    """Free text up to a marker, which is forced once the budget of tokens is spent."""

    marker: bytes
    then: Sequel
    may_end: bool
    budget: int | None = None
    seen: bytes = b""  # the end of the text, as far as it could begin the marker

    def after(self, token: int) -> Stage:
        text = self.seen + self.lexicon.tokens[token]
        if text.endswith(self.marker):
            return self.then()
        begun = max(size for size in range(len(self.marker)) if text.endswith(self.marker[:size]))
        return replace(self, seen=self.marker[:begun], budget=self.budget and self.budget - 1)

    def allowed(self) -> Bits:
        if self.budget == 0:
            return self.lexicon.beginning([self.marker[len(self.seen) :]])
        return self.lexicon.not_overrunning(self.seen, self.marker)

    def is_complete(self) -> bool:
        return self.may_end and self.budget != 0


@dataclass(frozen=True)
class OneOf(Stage):
    """One of these texts, none of which begins another. What begins with none of them is left to `otherwise`."""

    ways: Mapping[bytes, Sequel]
    otherwise: Stage | None = None

    def after(self, token: int) -> Stage:
        data = self.lexicon.tokens[token]
        other = self.otherwise
        ways = {text[len(data) :]: then for text, then in self.ways.items() if text.startswith(data)}
        if b"" in ways:
            return ways[b""]()
        other = other.after(token) if other and other.allowed()[token // 8] >> token % 8 & 1 else None
        if ways:
            return OneOf(self.lexicon, ways, other)
        if not other:
            raise GrammarError(f"token {token} does not fit")
        return other

    def allowed(self) -> Bits:
        own = self.lexicon.beginning(self.ways)
        return own | self.otherwise.allowed() & ~self.lexicon.running_past(self.ways) if self.otherwise else own

    def is_complete(self) -> bool:
        return bool(self.otherwise and self.otherwise.is_complete())

    def copy(self) -> Stage:
        return replace(self, otherwise=self.otherwise and self.otherwise.copy())


@dataclass(frozen=True)
class Governed(Stage):
    """By a back end's matcher. If that is complete and the text ends in `exit`, another stage follows."""

    matcher: Matcher
    exit: bytes = b""
    then: Sequel | None = None
    tail: bytes = b""

    def after(self, token: int) -> Stage:
        self.matcher.consume(token)
        if not self.then:
            return self
        tail = (self.tail + self.lexicon.tokens[token])[-len(self.exit) :]
        return self.then() if tail == self.exit and self.matcher.is_complete() else replace(self, tail=tail)

    def allowed(self) -> Bits:
        return self.matcher.allowed()[: self.lexicon.size]

    def is_complete(self) -> bool:
        return self.matcher.is_complete()

    def copy(self) -> Stage:
        return replace(self, matcher=self.matcher.copy())


class StagedMatcher:
    def __init__(self, stage: Stage) -> None:
        self._stage = stage

    def copy(self) -> "StagedMatcher":
        return StagedMatcher(self._stage.copy())

    def consume(self, token: int) -> None:
        self._stage = self._stage.after(token)

    def allowed(self) -> Bits:
        return self._stage.allowed()

    def is_complete(self) -> bool:
        return self._stage.is_complete()
