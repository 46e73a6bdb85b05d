"""Drafts without a model: what followed the last few tokens when they came before, in the prompt or the output."""

from collections.abc import Sequence

from ...protocol.config.speculation import SpeculativeConfig
from ..step.batch import Seated, Share
from .interface import Bench, Drafter


class NGramDrafter(Drafter):
    def __init__(self, config: SpeculativeConfig, bench: Bench) -> None:
        self._longest = config.max_matching_ngram_size
        self._tokens = bench.ops.device.writer(bench.state.tokens)
        self._texts: dict[int, str] = {}  # by seat, a character for each token: strings can be searched at C's speed

    def seat(self, seated: Seated) -> None:
        self._texts[seated.seat] = "".join(map(chr, seated.join.tokens))

    def collect(self, run: int, share: Share, tokens: Sequence[int]) -> tuple[int, ...]:
        seat = share.seated.seat
        text = self._texts[seat] = self._texts[seat] + "".join(chr(max(token, 0)) for token in tokens)
        drafts = tuple(map(ord, continuation(text, share.proposals, self._longest)))
        self._tokens[seat, len(text) : len(text) + len(drafts)] = drafts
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
