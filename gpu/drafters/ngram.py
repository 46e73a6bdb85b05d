"""Drafts without a model: what followed the last few tokens when they came before, in the prompt or the output."""

from collections.abc import Sequence

from ...protocol.config.speculation import SpeculativeConfig
from ..step.batch import SequenceRows, Slot
from .interface import Drafter, DrafterContext


class NGramDrafter(Drafter):
    def __init__(self, config: SpeculativeConfig, context: DrafterContext) -> None:
        self._longest = config.max_matching_ngram_size
        self._tokens = context.ops.device.writer(context.state.tokens)
        self._texts: dict[int, str] = {}  # by slot, a character for each token: strings can be searched at C's speed

    def add_sequence(self, slot: Slot) -> None:
        self._texts[slot.index] = "".join(map(chr, slot.join.tokens))

    def collect(self, run: int, sequence: SequenceRows, tokens: Sequence[int]) -> tuple[int, ...]:
        slot = sequence.slot.index
        text = self._texts[slot] = self._texts[slot] + "".join(chr(max(token, 0)) for token in tokens)
        drafts = tuple(map(ord, continuation(text, sequence.proposals, self._longest)))
        self._tokens[slot, len(text) : len(text) + len(drafts)] = drafts
        return drafts


def continuation(text: str, most: int, longest: int) -> str:
    """What follows the longest end of the text that also stands earlier in it, at its latest such place.

    The guess reaches as far ahead as the two places agree backwards: a chance match of one word is worth one draft,
    and a passage that is being copied is worth them all.
    """
    size = 0
    end = len(text) - 1
    while most and size < longest and (start := text.rfind(text[-size - 1 :], 0, end)) >= 0:
        size += 1
        end = start + size  # a longer match ends no later, so all these searches make one pass
    while 0 < size < min(most, end) and text[end - size - 1] == text[-size - 1]:
        size += 1
    count = min(size, most)
    return (text[end : end + count] * count)[:count]  # a guess that runs into the text's end repeats
