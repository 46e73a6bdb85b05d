"""Thoughts: their markers, whether a prompt leaves one open, their grammar, and how many tokens they take."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto

from ..constraints import Thought
from .rules import OneOf, Rule, TextUntil


class ThinkingState(Enum):
    """Where a reply starts."""

    IN_THOUGHT = auto()
    MAY_THINK = auto()  # the model may begin a thought with its first tokens
    IN_ANSWER = auto()


@dataclass(frozen=True)
class ThinkingSyntax:
    begin: str
    end: str
    padding: str = ""  # follows `begin`, any number of times, and is not part of the thought
    separator: str = ""  # between `end` and the rest of the reply
    is_separator_optional: bool = False  # the grammar also takes a part of it, or none

    @property
    def tokens(self) -> tuple[str, str] | None:
        """The tokens that open and close a thought and nothing else, if the format has such tokens."""
        return self.begin, self.end

    def state_after_prompt(self, prompt: str, usual_prompt: Callable[[], str], thinks_unasked: bool) -> ThinkingState:
        """`usual_prompt` renders a chat that ends in a user's turn. `thinks_unasked` is true of DeepSeek-R1."""
        prompt = prompt.rstrip()
        if prompt.endswith(self.end):
            return ThinkingState.IN_ANSWER
        if prompt.endswith(self.begin):
            return ThinkingState.IN_THOUGHT
        # DeepSeek's templates write their marker after a user's turn, but none after a tool's result.
        usual = usual_prompt().rstrip()
        if usual.endswith(self.end):
            return ThinkingState.IN_ANSWER
        if thinks_unasked and not usual.endswith(self.begin):
            return ThinkingState.IN_THOUGHT
        return ThinkingState.MAY_THINK

    def state_in_message(self, prompt: str, message: str) -> ThinkingState:
        """For a prompt that ends in an assistant's message, which the model continues."""
        is_open = message.rfind(self.begin) > message.rfind(self.end) and not prompt.rstrip().endswith(self.end)
        return ThinkingState.IN_THOUGHT if is_open else ThinkingState.IN_ANSWER

    def switch_off(self, prompt: str, state: ThinkingState, template: str) -> str:
        """Ends the prompt with an empty thought, if the model would otherwise think."""
        # A model whose template knows no thoughts has none, even if its vocabulary has the markers.
        if state is ThinkingState.IN_ANSWER or (state is ThinkingState.MAY_THINK and self.end not in template):
            return prompt
        if not prompt.rstrip().endswith(self.begin):
            prompt += self.begin + self.padding
        return prompt + self.padding + self.end + self.separator

    def rule(self, thought: Thought, rest: Rule, rest_is_free: bool) -> Rule:
        """Returns the grammar of a thought that is followed by `rest`."""
        after = rest if rest_is_free or not self.separator else self._separator_rule(rest)
        thinking = TextUntil(self.end, after, may_end=rest_is_free, budget=thought.budget)
        return thinking if thought.begun else OneOf({self.begin: thinking}, otherwise=rest)

    def _separator_rule(self, rest: Rule) -> Rule:
        if not self.is_separator_optional:
            return OneOf({self.separator: rest})
        return OneOf({self.separator[: length + 1]: rest for length in range(len(self.separator))}, otherwise=rest)


THINK_TAGS = ThinkingSyntax("<think>", "</think>", padding="\n", separator="\n\n")
LOOSE_THINK_TAGS = replace(THINK_TAGS, is_separator_optional=True)  # for families that differ in their line breaks


class ThoughtTokenCounter:
    """Counts a reply's tokens up to the one that ends its thought.

    It reads bytes, because the parser gets text late or, if the request wants only token ids, not at all.
    """

    def __init__(self, syntax: ThinkingSyntax) -> None:
        self.count = 0
        self._end = syntax.end.encode()
        self._tail = b""

    def add(self, token_bytes: bytes) -> None:
        if self._end not in self._tail:
            self._tail = self._tail[-len(self._end) :] + token_bytes
            self.count += 1
