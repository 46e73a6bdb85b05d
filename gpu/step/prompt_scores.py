"""The logprobs of a prompt's own tokens. They are computed outside the recordings, and the host waits for them."""

from torch import Tensor

from ...protocol.sampling import Scored
from ..buffers import Buffers
from ..models.interface import Model
from .batch import SequenceRows
from .logits import with_logits
from .sampler import Sampler

SCORED_AT_ONCE = 48  # prompt positions whose logits exist at one time

PromptScores = tuple[Scored, ...] | None  # None if any logits were not finite


class PromptScorer:
    def __init__(self, model: Model, sampler: Sampler, buffers: Buffers, sends_logits: bool) -> None:
        self._model = model
        self._sampler = sampler
        self._buffers = buffers
        self._sends_logits = sends_logits

    def score(self, sequence: SequenceRows, hidden: Tensor) -> PromptScores:
        """Of the prompt tokens that the sequence's rows in this step predict. `hidden` has all of the step's rows."""
        sampling = sequence.sampling
        positions = sequence.slot.join.scored_positions(sequence.start, sequence.end)
        scores: list[Scored] = []
        for position in positions[::SCORED_AT_ONCE]:
            tokens = sequence.prompt.tokens[position : min(position + SCORED_AT_ONCE, positions.stop)]
            row = sequence.first_row + position - 1 - sequence.start
            logits = self._buffers("logits", len(tokens), self._model.vocab_size)
            self._model.logits(hidden[row : row + len(tokens)], logits, self._buffers)
            scored = self._sampler.score(logits, tokens, sampling.prompt_logprobs or 0)
            if scored is None:
                return None
            if sampling.context_logits and self._sends_logits:
                scored = with_logits(scored, self._model.ops.device.read(logits))
            scores += scored
        return tuple(scores)
