"""Fitting a conversation into the context, by leaving out its beginning."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace

from .turns import ChatMessage, Turn


def shortened(turn: Turn, fits: Callable[[Turn], bool]) -> Turn:
    """The longest form of the turn that fits, or else the shortest. No call is parted from its result."""
    cuts = _places_to_cut(turn.messages)

    def cut_at(start: int) -> Turn:
        return replace(turn, messages=_kept(turn.messages, start))

    if not cuts or fits(turn):
        return turn
    return cut_at(cuts[bisect_left(cuts, True, hi=len(cuts) - 1, key=lambda start: fits(cut_at(start)))])


def _places_to_cut(messages: list[ChatMessage]) -> list[int]:
    """Before each question, and then between the rounds of calls that followed the last one."""
    questions = [index for index, message in enumerate(messages) if message.role == "user"]
    later = range(questions[-1] + 1 if questions else 0, len(messages))
    return questions + [index for index in later if messages[index].calls]


def _kept(messages: list[ChatMessage], start: int) -> list[ChatMessage]:
    """System messages always stay, and so does the last question."""
    last_question = max((index for index, message in enumerate(messages) if message.role == "user"), default=None)
    return [
        message
        for index, message in enumerate(messages)
        if index >= start or index == last_question or message.role == "system"
    ]
