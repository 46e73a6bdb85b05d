"""From a step's logits to its tokens, with or without drafts.

Every row is sampled as if it were the only one, and a draft is accepted if it is the token that was sampled in its
place. So speculation changes no token, at any temperature.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ..protocol.sampling import Scored
from ..protocol.speculation import SpeculativeConfig
from .batch import PADDING_POSITION, Buckets, Recordings, Seated, Shape, Share
from .kernels.interface import Kernels, Picks, Runs, SamplerState
from .memory import lazy_zeros
from .sampler import ScoreBuffer

ROW, SEAT, POSITION, GUIDED, RELAXED, TOP, TOKEN = range(7)  # of each pick
FIRST, DRAFTS, ACCEPTED = range(3)  # of each run


class Verdict(NamedTuple):
    tokens: tuple[int, ...]  # the accepted drafts, then one more: -1 if its logits were not finite
    logprobs: tuple[Scored, ...]


class Verifier:
    def __init__(
        self, ops: Kernels, state: SamplerState, vocab_size: int, buckets: Buckets, config: SpeculativeConfig
    ) -> None:
        self._ops, self._state, self._padding_seat = ops, state, buckets.padding_seat
        self._relaxed = config if config.use_relaxed_acceptance_for_thinking else None
        self.logits = lazy_zeros([buckets.most_picks, vocab_size], torch.float32)
        self._picks = lazy_zeros([TOKEN + 1, buckets.most_picks], torch.int32)
        self._runs = lazy_zeros([ACCEPTED + 1, buckets.most_picks], torch.int32)
        self._masks = lazy_zeros([buckets.most_picks, -(-vocab_size // 32)], torch.int32)
        self._scores = ScoreBuffer(buckets.most_picks)
        self._recordings = Recordings(ops, self._verify)
        self.rows = self._picks[ROW]  # of the step, whose logits are wanted
        self.accepted = self._runs[ACCEPTED]

    def lay_out(self, sampled: Sequence[Share], shape: Shape) -> None:
        picks: list[tuple[int, ...]] = []
        runs = []
        for share in sampled:
            seated, drafts, top = share.seated, len(share.drafts), share.seated.join.sampling.logprobs
            row, top = share.first_row + seated.length - 1 - share.start, -1 if top is None else top
            runs.append((len(picks), drafts))
            for at, relaxed in enumerate([*self._tolerances(share), 0]):
                picks.append((row + at, seated.seat, seated.length + at, False, relaxed, top))
        runs += [(len(picks) + at, 0) for at in range(shape.runs - len(runs))]
        picks += [(row, self._padding_seat, PADDING_POSITION, False, 0, -1) for row in range(len(picks), shape.picks)]
        if picks:
            self._picks.numpy().T[: len(picks), :TOKEN] = picks
            self._runs.numpy().T[: len(runs), :ACCEPTED] = runs

    def launch(self, sampled: Sequence[Share], shape: Shape, masks: Mapping[int, Sequence[bytes]]) -> None:
        """A guided sequence without masks is sampled freely, and its tokens must be thrown away."""
        picks, runs, words = self._picks.numpy(), self._runs.numpy(), self._masks.numpy()
        for run, share in enumerate(sampled if masks else ()):
            if own := masks.get(share.seated.join.sequence, ())[: 1 + len(share.drafts)]:
                runs[DRAFTS, run] = len(own) - 1  # the grammar does not go on after the others
                for pick, bits in enumerate(own, runs[FIRST, run]):
                    picks[GUIDED, pick], words[pick] = True, np.frombuffer(bits, np.int32, words.shape[1])
        if sampled:
            self._recordings.replay(shape, shape.picks, shape.runs)

    def _verify(self, count: int, runs: int) -> None:
        columns, logits = self._picks[:, :count], self.logits[:count]
        delta = self._relaxed.relaxed_delta if self._relaxed else 0.0
        picks = Picks(columns[SEAT], columns[POSITION], columns[GUIDED], self._masks, columns[RELAXED], float(delta))
        self._ops.sample(logits, picks, self._state, columns[TOKEN])
        self._ops.accept(columns[TOKEN], picks, Runs(*self._runs[:, :runs]), self._state.tokens)
        self._ops.logprobs(logits, columns[TOKEN], columns[TOP], self._scores.tensors)

    def collect(self, sampled: Sequence[Share], shape: Shape) -> list[Verdict]:
        tops, tokens = self._picks.numpy()[TOP:, : shape.picks].tolist()
        verdicts = []
        for first, _, accepted in self._runs.numpy().T[: len(sampled)].tolist():
            own = tuple(tokens[first : first + accepted + 1])
            scores = self._scores.read(first, own, tops[first]) if tops[first] >= 0 and own[0] >= 0 else None
            verdicts.append(Verdict(own, scores or ()))
        return verdicts

    # Relaxed acceptance. Whether a sequence is thinking follows from its tokens alone.

    def follow(self, seated: Seated, tokens: Sequence[int]) -> None:
        if self._relaxed:
            seated.thinking = is_thinking(self._relaxed, tokens, seated.thinking)

    def _tolerances(self, share: Share) -> list[int]:
        """For each draft, among how many of the best tokens it must be to pass without having been sampled."""
        if not (config := self._relaxed):
            return [0] * len(share.drafts)
        before = (share.drafts[:at] for at in range(len(share.drafts)))
        return [config.relaxed_topk * is_thinking(config, drafts, share.seated.thinking) for drafts in before]


def is_thinking(config: SpeculativeConfig, tokens: Sequence[int], before: bool) -> bool:
    """The last marker decides."""
    begin, end = config.begin_thinking_phase_token, config.end_thinking_phase_token
    return next((token == begin for token in reversed(tokens) if token in (begin, end)), before)
