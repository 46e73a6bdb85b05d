"""From a step's logits to its tokens, with or without drafts.

Every row is sampled as if it were the only one, and a draft is accepted if it is the token that was sampled in its
place. So speculation changes no token, at any temperature.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from ...protocol.config.speculation import SpeculativeConfig
from ...protocol.sampling import Scored
from ..device import Download
from ..kernels.interface import Kernels, SampleRows, SamplerState, SampleRuns
from .batch import PADDING_POSITION, Buckets, Recordings, SequenceRows, Shape, Slot
from .sampler import ScoreBuffer, as_scored

PICK_FIELDS = 7
RUN_FIELDS = 3
ROW, SLOT, POSITION, GUIDED, RELAXED, TOP, TOKEN = range(PICK_FIELDS)
FIRST, DRAFTS, ACCEPTED = range(RUN_FIELDS)


# The accepted drafts and then one more token, which is -1 if its logits were not finite; and their logprobs.
Verdict = tuple[tuple[int, ...], tuple[Scored, ...]]


class Verifier:
    def __init__(
        self, ops: Kernels, state: SamplerState, vocab_size: int, buckets: Buckets, config: SpeculativeConfig
    ) -> None:
        self._ops = ops
        self._state = state
        self._padding_slot = buckets.padding_slot
        self._relaxed = config if config.use_relaxed_acceptance_for_thinking else None
        self.logits = ops.device.zeros([buckets.most_sample_rows, vocab_size], torch.float32)
        self._picks_and_runs = ops.device.zeros([PICK_FIELDS + RUN_FIELDS, buckets.most_sample_rows], torch.int32)
        self._picks, self._runs = self._picks_and_runs.split(PICK_FIELDS)
        self._masks = ops.device.zeros([buckets.most_sample_rows, -(-vocab_size // 32)], torch.int32)
        self._scores = ScoreBuffer(ops.device, buckets.most_sample_rows)
        self._recordings = Recordings(ops, buckets, self._verify)
        self.rows = self._picks[ROW]  # of the step, whose logits are wanted
        self.accepted = self._runs[ACCEPTED]

    def lay_out(self, sampled: Sequence[SequenceRows], shape: Shape) -> None:
        picks: list[tuple[int, ...]] = []
        runs = []
        for sequence in sampled:
            slot = sequence.slot
            wanted = sequence.slot.join.sampling.logprobs
            runs.append((len(picks), len(sequence.drafts)))
            before = sequence.first_row - sequence.start - 1
            top = -1 if wanted is None else wanted
            for position in range(slot.length, sequence.end + 1):
                relaxed = self._tolerance(sequence, position - slot.length) if self._relaxed else 0
                picks.append((before + position, slot.index, position, 0, relaxed, top))
        runs += [(len(picks) + at, 0) for at in range(shape.sampled_sequences - len(runs))]
        picks += [(0, self._padding_slot, PADDING_POSITION, 0, 0, -1)] * (shape.sample_rows - len(picks))
        if picks:
            self._ops.device.writer(self._picks)[:TOKEN, : len(picks)] = list(zip(*picks, strict=True))
            self._ops.device.writer(self._runs)[:ACCEPTED, : len(runs)] = list(zip(*runs, strict=True))

    def launch(self, sampled: Sequence[SequenceRows], shape: Shape, masks: Mapping[int, Sequence[bytes]]) -> None:
        """A guided sequence without masks is sampled freely, and its tokens must be thrown away."""
        if masks:
            self._mask(sampled, masks)
        if sampled:
            self._recordings.replay(shape, shape.sample_rows, shape.sampled_sequences)

    def _mask(self, sampled: Sequence[SequenceRows], masks: Mapping[int, Sequence[bytes]]) -> None:
        first = 0
        drafts = []
        picks = list[int]()
        words = list[bytes]()
        for sequence in sampled:
            own = masks.get(sequence.slot.join.sequence, ())[: 1 + len(sequence.drafts)]
            drafts.append(len(own) - 1 if own else len(sequence.drafts))  # the grammar does not go on after the others
            picks += range(first, first + len(own))
            words += own
            first += 1 + len(sequence.drafts)
        writer = self._ops.device.writer
        width = self._masks.shape[1]
        writer(self._runs)[DRAFTS, : len(drafts)] = drafts
        if picks:
            writer(self._picks)[GUIDED, picks] = True
            writer(self._masks)[picks] = [np.frombuffer(bits, np.int32, width) for bits in words]

    def _verify(self, count: int, runs: int) -> None:
        columns = self._picks[:, :count]
        logits = self.logits[:count]
        delta = self._relaxed.relaxed_delta if self._relaxed else 0.0
        picks = SampleRows(
            columns[SLOT], columns[POSITION], columns[GUIDED], self._masks, columns[RELAXED], float(delta)
        )
        self._ops.sample(logits, picks, self._state, columns[TOKEN])
        self._ops.accept(columns[TOKEN], picks, SampleRuns(*self._runs[:, :runs]), self._state.tokens)
        self._ops.logprobs(logits, columns[TOKEN], columns[TOP], self._scores.tensors)

    def download(self, sampled: Sequence[SequenceRows]) -> Download:
        wants_scores = any(sequence.slot.join.sampling.logprobs is not None for sequence in sampled)
        scores = vars(self._scores.tensors).values() if wants_scores else ()
        return self._ops.device.download(self._picks_and_runs, *scores)

    def collect(self, sampled: Sequence[SequenceRows], shape: Shape, download: Download) -> list[Verdict]:
        """It waits even if nothing is sampled: once a step has reported, its pages may be copied."""
        picks_and_runs, *scored = download()
        tokens = picks_and_runs[TOKEN, : shape.sample_rows].tolist()
        firsts, _, accepted = picks_and_runs[PICK_FIELDS:, : len(sampled)].tolist()
        verdicts = []
        for sequence, first, count in zip(sampled, firsts, accepted, strict=True):
            own = tuple(tokens[first : first + count + 1])
            top = sequence.slot.join.sampling.logprobs
            scores = as_scored(scored, first, own, top) if top is not None and own[0] >= 0 else None
            verdicts.append((own, scores or ()))
        return verdicts

    # Relaxed acceptance. Whether a sequence is thinking follows from its tokens alone.

    def follow(self, slot: Slot, tokens: Sequence[int]) -> None:
        if self._relaxed:
            slot.thinking = is_thinking(self._relaxed, tokens, slot.thinking)

    def _tolerance(self, sequence: SequenceRows, draft: int) -> int:
        """Among how many of the best tokens this draft must be, to pass without having been sampled."""
        assert self._relaxed
        thinking = is_thinking(self._relaxed, sequence.drafts[:draft], sequence.slot.thinking)
        return self._relaxed.relaxed_topk if thinking and draft < len(sequence.drafts) else 0


def is_thinking(config: SpeculativeConfig, tokens: Sequence[int], before: bool) -> bool:
    """The last marker decides."""
    begin = config.begin_thinking_phase_token
    end = config.end_thinking_phase_token
    return next((token == begin for token in reversed(tokens) if token in (begin, end)), before)
