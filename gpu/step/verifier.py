"""From a step's logits to its tokens, with or without drafts.

Every row is sampled as if it were the only one, and a draft is accepted if it is the token that was sampled in its
place. So speculation changes no token, at any temperature.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from msgspec import structs

from ...protocol.config.engine import EngineConfig
from ...protocol.config.speculation import SpeculativeConfig
from ...protocol.sampling import Sampling, Scored, beam_candidates
from ..device import Download
from ..kernels.interface import BANNED, Kernels, SampleRows, SamplerState, SampleRuns
from .batch import PADDING_POSITION, Buckets, Recordings, SequenceRows, Shape, Slot
from .sampler import ScoreBuffer, as_scored

# One tensor describes the sampled rows and each sequence's run of them, so that one download brings all results.
# The host writes every field but the last of each kind, which the kernels fill in.
SAMPLE_FIELDS = 8
RUN_FIELDS = 3
ROW, SLOT, POSITION, GUIDED, RELAXED, TOP, PROCESSED_TOP, TOKEN = range(SAMPLE_FIELDS)
FIRST, DRAFTS, ACCEPTED = range(RUN_FIELDS)
NO_LOGPROBS = -1  # as a row's TOP; as its PROCESSED_TOP, they are raw
NOT_FINITE = -1  # as a row's TOKEN, if some of its logits were not

# The accepted drafts and then one more token, which may be NOT_FINITE; and their logprobs.
NewTokens = tuple[tuple[int, ...], tuple[Scored, ...]]


class Verifier:
    def __init__(
        self, ops: Kernels, state: SamplerState, vocab_size: int, buckets: Buckets, config: EngineConfig
    ) -> None:
        capacity = buckets.most_sample_rows
        self._ops = ops
        self._state = state
        self._padding = (0, buckets.padding_slot, PADDING_POSITION, 0, 0, NO_LOGPROBS, NO_LOGPROBS)
        speculation = config.speculative_config
        self._relaxed = speculation if speculation.use_relaxed_acceptance_for_thinking else None
        self._scores_processed_logits = config.logprobs_mode == "processed_logprobs"
        self.logits = ops.device.zeros([capacity, vocab_size], torch.float32)
        self._samples_and_runs = ops.device.zeros([SAMPLE_FIELDS + RUN_FIELDS, capacity], torch.int32)
        self._samples, self._runs = self._samples_and_runs.split(SAMPLE_FIELDS)
        self._masks = ops.device.zeros([capacity, -(-vocab_size // 32)], torch.int32)
        most_top = max(config.max_logprobs, beam_candidates(config.max_beam_width))
        self._scores = ScoreBuffer(ops.device, capacity, most_top)
        self._recordings = Recordings(ops, buckets, self._verify)
        self.rows = self._samples[ROW]  # of the step, whose logits are wanted
        self.accepted = self._runs[ACCEPTED]

    def lay_out(self, sampled: Sequence[SequenceRows], shape: Shape) -> None:
        samples: list[tuple[int, ...]] = []
        runs = []
        for sequence in sampled:
            slot = sequence.slot
            logprobs = sequence.sampling.logprobs
            top = NO_LOGPROBS if logprobs is None else logprobs
            processed_top = top if self._is_processed(sequence.sampling) else NO_LOGPROBS
            runs.append((len(samples), len(sequence.drafts)))
            row_offset = sequence.first_row - sequence.start - 1  # a token comes from the row before its position
            for position in range(slot.length, sequence.end + 1):
                relaxed = self._tolerance(sequence, position - slot.length) if self._relaxed else 0
                samples.append((row_offset + position, slot.index, position, 0, relaxed, top, processed_top))
        runs += [(len(samples) + at, 0) for at in range(shape.sampled_sequences - len(runs))]
        samples += [self._padding] * (shape.sample_rows - len(samples))
        if samples:
            self._ops.device.writer(self._samples)[:TOKEN, : len(samples)] = list(zip(*samples, strict=True))
            self._ops.device.writer(self._runs)[:ACCEPTED, : len(runs)] = list(zip(*runs, strict=True))

    def launch(self, sampled: Sequence[SequenceRows], shape: Shape, masks: Mapping[int, Sequence[bytes]]) -> None:
        """A guided sequence without masks is sampled freely, and its tokens must be thrown away."""
        if masks or any(sequence.sampling.allowed_tokens for sequence in sampled):
            self._write_masks(sampled, masks)
        if shape.sample_rows:
            processes = any(self._is_processed(sequence.sampling) for sequence in sampled)
            self._recordings.replay(shape, shape.sample_rows, shape.sampled_sequences, processes)

    def _is_processed(self, sampling: Sampling) -> bool:
        return self._scores_processed_logits or sampling.processed_logprobs

    def _write_masks(self, sampled: Sequence[SequenceRows], masks: Mapping[int, Sequence[bytes]]) -> None:
        first = 0
        drafts = []
        guided_rows: list[int] = []
        row_masks: list[bytes] = []
        for sequence in sampled:
            rows = 1 + len(sequence.drafts)
            given = masks.get(sequence.id, ())[:rows]
            drafts.append(len(given) - 1 if given else rows - 1)  # there are no masks after a forbidden draft
            if allowed := sequence.sampling.allowed_tokens:
                given = [_narrowed(mask, allowed) for mask in given] or [allowed] * rows
            guided_rows += range(first, first + len(given))
            row_masks += given
            first += rows
        writer = self._ops.device.writer
        width = self._masks.shape[1]
        writer(self._runs)[DRAFTS, : len(drafts)] = drafts
        if guided_rows:
            writer(self._samples)[GUIDED, guided_rows] = True
            writer(self._masks)[guided_rows] = [np.frombuffer(bits, np.int32, width) for bits in row_masks]

    def _verify(self, sample_rows: int, runs: int, processes: bool) -> None:
        fields = self._samples[:, :sample_rows]
        logits = self.logits[:sample_rows]
        delta = float(self._relaxed.relaxed_delta) if self._relaxed else 0.0
        samples = SampleRows(fields[SLOT], fields[POSITION], fields[GUIDED], self._masks, fields[RELAXED], delta)
        self._ops.sample(logits, samples, self._state, fields[TOKEN])
        self._ops.accept(fields[TOKEN], samples, SampleRuns(*self._runs[:, :runs]), self._state.tokens)
        if processes:
            self._ops.process_logits(logits, samples, self._state, fields[TOKEN], fields[PROCESSED_TOP])
        self._ops.logprobs(logits, fields[TOKEN], fields[TOP], self._scores.tensors)

    def score_again(self, shape: Shape) -> None:
        """After edited logits have been replaced by the model's own."""
        fields = self._samples[:, : shape.sample_rows]
        self._ops.logprobs(self.logits[: shape.sample_rows], fields[TOKEN], fields[TOP], self._scores.tensors)

    def download(self, sampled: Sequence[SequenceRows]) -> Download:
        wants_scores = any(sequence.sampling.logprobs is not None for sequence in sampled)
        scores = vars(self._scores.tensors).values() if wants_scores else ()
        return self._ops.device.download(self._samples_and_runs, *scores)

    def collect(self, sampled: Sequence[SequenceRows], shape: Shape, download: Download) -> list[NewTokens]:
        """It waits even if nothing is sampled: once a step has reported, its pages may be copied."""
        samples_and_runs, *scored = download()
        all_tokens = samples_and_runs[TOKEN, : shape.sample_rows].tolist()
        firsts, _, accepted = samples_and_runs[SAMPLE_FIELDS:, : len(sampled)].tolist()
        results = []
        for sequence, first, count in zip(sampled, firsts, accepted, strict=True):
            tokens = tuple(all_tokens[first : first + count + 1])
            top = sequence.sampling.logprobs
            scores = as_scored(scored, first, tokens, top) if top is not None and tokens[0] >= 0 else None
            if scores and self._is_processed(sequence.sampling):
                scores = tuple(map(_without_impossible_tokens, scores))
            results.append((tokens, scores or ()))
        return results

    # Relaxed acceptance. Whether a sequence is thinking follows from its tokens alone.

    def track_thinking(self, slot: Slot, tokens: Sequence[int]) -> None:
        if self._relaxed:
            slot.thinking = is_thinking(self._relaxed, tokens, slot.thinking)

    def _tolerance(self, sequence: SequenceRows, draft: int) -> int:
        """Among how many of the best tokens this draft must be, to pass without having been sampled."""
        assert self._relaxed
        thinking = is_thinking(self._relaxed, sequence.drafts[:draft], sequence.slot.thinking)
        return self._relaxed.relaxed_topk if thinking and draft < len(sequence.drafts) else 0


def _narrowed(mask: bytes, allowed: bytes) -> bytes:
    """A grammar's mask, without the tokens that the request does not allow. If none would be left, the grammar wins."""
    both = np.frombuffer(mask, np.uint8, len(allowed)) & np.frombuffer(allowed, np.uint8)
    return both.tobytes() if both.any() else mask


def _without_impossible_tokens(scored: Scored) -> Scored:
    return structs.replace(scored, top=tuple(entry for entry in scored.top if entry[1] > BANNED / 2))


def is_thinking(config: SpeculativeConfig, tokens: Sequence[int], before: bool) -> bool:
    """The last marker decides."""
    begin = config.begin_thinking_phase_token
    end = config.end_thinking_phase_token
    return next((token == begin for token in reversed(tokens) if token in (begin, end)), before)
