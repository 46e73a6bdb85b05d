"""The stage that has the logits. It samples, checks drafts and makes new ones, and reads the results only once."""

from collections.abc import Container, Mapping, Sequence

from torch import Tensor

from ...protocol.messages import Delta, RawLogits, StepDone
from ...protocol.sampling import Scored
from ..buffers import Buffers
from ..drafters import DrafterContext, DraftModel, make_drafter
from ..models.interface import Model
from .batch import Extent, Recordings, SequenceRows, Shape, Slot
from .logits import LogitsAccess, needs_logits, with_logits
from .stage import Collect, LaunchedStep, Setting, Stage
from .states import StateRows
from .verifier import NewTokens, Verifier
from .walks import before_a_stop

SCORED_AT_ONCE = 48  # prompt positions whose logits exist at one time


class Executor(Stage):
    def __init__(self, model: Model, draft_model: DraftModel | None, setting: Setting) -> None:
        super().__init__(model, setting)
        buckets = self._buckets
        state = self._sampler.state
        vocab_size = model.vocab_size
        self._logit_buffers = Buffers(self.ops.device, max(buckets.most_sample_rows, SCORED_AT_ONCE))
        self._logit_passes = Recordings(self.ops, buckets, self._logit_pass, eager=setting.info.foreign)
        self._verifier = Verifier(self.ops, state, vocab_size, buckets, setting.config)
        hidden = self._hidden(buckets.most_rows)
        states = StateRows(self.ops, self.pool, self.layout, buckets, is_drafter=True)
        context = DrafterContext(self.ops, buckets, state, vocab_size, hidden, self._verifier.accepted, states)
        self.drafter = make_drafter(setting.config.speculative_config, draft_model, context)
        self._needing_logits: set[int] = set()
        self._scores_raw_logits = setting.config.logprobs_mode == "raw_logprobs"
        # Of the ranks that have the same logits, only the last sends them.
        self._sends_logits = setting.shard.tensor.index == setting.shard.tensor.count - 1

    @property
    def launches_ahead(self) -> bool:
        """With drafts, the next step's rows depend on how many of them this one accepts."""
        return super().launches_ahead and not self.drafter

    def raw_logits(self, launched: LaunchedStep) -> RawLogits:
        return RawLogits(launched.step, self._access(launched).for_processors() if self._sends_logits else {})

    def _access(self, launched: LaunchedStep) -> LogitsAccess:
        return LogitsAccess(self.ops.device, self._verifier.logits, launched.sampled)

    def sample(self, launched: LaunchedStep, masks: Mapping[int, Sequence[bytes]]) -> Collect:
        _, sequences, sampled, shape, processed = launched
        access = self._access(launched) if self._needing_logits else None
        if access:
            access.edit(processed)
        self._verifier.launch(sampled, shape, masks)
        if access and self._scores_raw_logits and access.restore():
            self._verifier.score_again(shape)
        if self.drafter and shape.rows:
            self.drafter.launch(sequences, shape)
        download = self._verifier.download(sampled)
        for sequence in sampled:
            sequence.slot.length += 1  # whichever token it gets
        # This does wait, but only for a request that asks for it. The next step would overwrite the hidden states.
        prompt_scores = {
            sequence.first_row: self._score_prompt(sequence)
            for sequence in sequences
            if sequence.slot.join.task.sampling.prompt_logprobs is not None
        }

        def collect() -> StepDone:
            results = self._verifier.collect(sampled, shape, download)
            self._take_drafts(sampled, results)
            if access and self._sends_logits:
                results = access.with_returned_logits(sampled, results)
            return self._report(launched, results, prompt_scores, masks)

        return collect

    def _report(
        self,
        launched: LaunchedStep,
        results: list[NewTokens],
        prompt_scores: Mapping[int, tuple[Scored, ...] | None],
        masked: Container[int],
    ) -> StepDone:
        step, sequences, _, shape, processed = launched
        deltas = []
        broken = []
        unmasked = []
        upcoming = iter(results)
        for sequence in sequences:
            join = sequence.slot.join
            tokens, scores = next(upcoming) if sequence.sampled else ((), ())
            scored_prompt = prompt_scores.get(sequence.first_row, ())
            lacks_mask = join.guided and join.sequence not in masked
            lacks_logits = join.task.sampling.has_processors and join.sequence not in processed and -1 not in tokens
            if tokens and (lacks_mask or lacks_logits):
                unmasked.append(join.sequence)
            elif scored_prompt is None or -1 in tokens:
                broken.append(join.sequence)
            elif tokens or scored_prompt:
                delta = Delta(
                    join.sequence,
                    tokens,
                    scores,
                    scored_prompt,
                    drafted=len(sequence.drafts),
                    accepted=len(tokens[1:]),
                    proposed=sequence.slot.drafts if join.guided or self._pipeline else (),
                )
                deltas.append(delta)
        bucket = shape.sampled_sequences if shape.bucket else 0
        return StepDone(step, tuple(deltas), tuple(broken), tuple(unmasked), bucket)

    def leave(self, sequence: int) -> None:
        super().leave(sequence)
        self._needing_logits.discard(sequence)

    def _add_sequence(self, slot: Slot) -> None:
        super()._add_sequence(slot)
        if needs_logits(slot.join):
            self._needing_logits.add(slot.join.sequence)
        self._verifier.track_thinking(slot, slot.join.tokens)
        if self.drafter:
            self.drafter.add_sequence(slot)

    def _lay_out(self, launched: LaunchedStep) -> Extent:
        self._verifier.lay_out(launched.sampled, launched.shape)
        return super()._lay_out(launched)

    def _run(self, shape: Shape, extent: Extent) -> None:
        super()._run(shape, extent)
        if shape.sample_rows:
            self._logit_passes.replay(shape, shape.sample_rows)

    def _forward_pass(self, extent: Extent) -> None:
        super()._forward_pass(extent)
        for layer, states in self._captured_states(extent.rows, self._layers.start).items():
            self.ops.copy(states, self._taps(extent.rows)[layer])

    def _logit_pass(self, sample_rows: int) -> None:
        """For the rows that are sampled. It is recorded by itself, so that fewer shapes of the forward pass are."""
        gathered = self._logit_buffers("gathered", sample_rows, self.model.hidden_size)
        self.ops.gather(self._hidden(self._buckets.most_rows), self._verifier.rows[:sample_rows], gathered)
        self.model.logits(gathered, self._verifier.logits[:sample_rows], self._logit_buffers)

    def _taps(self, rows: int) -> Mapping[int, Tensor]:
        return self.drafter.taps(rows) if self.drafter else {}

    def _take_drafts(self, sampled: list[SequenceRows], results: list[NewTokens]) -> None:
        """Count the drafts that were accepted, and keep the new ones for the next step."""
        if not self.drafter:
            return
        with self.ops.device.one_upload():
            for run, (sequence, (tokens, _)) in enumerate(zip(sampled, results, strict=True)):
                sequence.slot.length += len(tokens) - 1
                self._verifier.track_thinking(sequence.slot, tokens)
                sequence.slot.drafts = self.drafter.collect(run, sequence, tokens)
                if self.layout.states:
                    sequence.slot.drafts = before_a_stop(sequence.slot.drafts, sequence.slot.join.task.sampling)

    def _score_prompt(self, sequence: SequenceRows) -> tuple[Scored, ...] | None:
        """The logprobs of the prompt tokens that these rows predict. None if any logits were not finite."""
        join = sequence.slot.join
        positions = join.scored_positions(sequence.start, sequence.end)
        scores: list[Scored] = []
        for position in positions[::SCORED_AT_ONCE]:
            tokens = join.prompt.tokens[position : min(position + SCORED_AT_ONCE, positions.stop)]
            row = sequence.first_row + position - 1 - sequence.start
            logits = self._logit_buffers("logits", len(tokens), self.model.vocab_size)
            self.model.logits(self._hidden(row + len(tokens))[row:], logits, self._logit_buffers)
            if (scored := self._sampler.score(logits, tokens, join.task.sampling.prompt_logprobs or 0)) is None:
                return None
            if join.task.sampling.context_logits and self._sends_logits:
                scored = with_logits(scored, self.ops.device.read(logits))
            scores += scored
        return tuple(scores)
