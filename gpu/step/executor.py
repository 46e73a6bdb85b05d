"""The stage that has the logits. It samples, checks drafts and makes new ones, and reads the results only once."""

from collections.abc import Mapping

from torch import Tensor

from ...protocol.messages import RawLogits, StepDone
from ..buffers import Buffers
from ..drafters import DrafterContext, DraftModel, make_drafter
from ..models.interface import Model
from .batch import Extent, Recordings, SequenceRows, Shape, Slot
from .logits import LogitsAccess, logits_for_processors, needs_logits
from .prompt_scores import SCORED_AT_ONCE, PromptScorer
from .report import report_step
from .stage import Collect, LaunchedStep, Masks, Setting, Stage
from .states import StateRows
from .verifier import NewTokens, Verifier
from .walks import before_a_stop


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
        self._scores_raw_logits = setting.config.logprobs_mode == "raw_logprobs"
        # Of the ranks that have the same logits, only the last sends them.
        self._sends_logits = setting.shard.tensor.index == setting.shard.tensor.count - 1
        self._prompt_scorer = PromptScorer(model, self._sampler, self._logit_buffers, self._sends_logits)

    @property
    def launches_ahead(self) -> bool:
        """With drafts, the next step's rows depend on how many of them this one accepts."""
        return super().launches_ahead and not self.drafter

    def raw_logits(self, launched: LaunchedStep) -> RawLogits:
        if not self._sends_logits:
            return super().raw_logits(launched)
        return RawLogits(launched.step, logits_for_processors(self.ops.device, self._verifier.logits, launched.sampled))

    def sample(self, launched: LaunchedStep, masks: Masks, processed: Mapping[int, bytes] = {}) -> Collect:
        _, sequences, sampled, shape = launched
        access = LogitsAccess(self.ops.device, self._verifier.logits, sampled)
        access.edit(processed)
        self._verifier.launch(sampled, shape, masks)
        if self._scores_raw_logits and access.restore():
            self._verifier.score_again(shape)
        if self.drafter and shape.rows:
            self.drafter.launch(sequences, shape)
        download = self._verifier.download(sampled)
        for sequence in sampled:
            sequence.slot.length += 1  # whichever token it gets
        # This cannot be left to `collect`, since the next step would overwrite the hidden states.
        prompt_scores = {
            sequence.id: self._prompt_scorer.score(sequence, self._hidden(shape.rows))
            for sequence in sequences
            if sequence.sampling.prompt_logprobs is not None
        }

        def collect() -> StepDone:
            results = self._verifier.collect(sampled, shape, download)
            self._take_drafts(sampled, results)
            if self._sends_logits:
                results = access.with_returned_logits(sampled, results)
            in_pipeline = self._pipeline is not None
            return report_step(
                launched, results, prompt_scores, masked=masks, processed=processed, in_pipeline=in_pipeline
            )

        return collect

    def _add_sequence(self, slot: Slot) -> None:
        super()._add_sequence(slot)
        slot.needs_logits = needs_logits(slot.join.task.sampling)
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
                    sequence.slot.drafts = before_a_stop(sequence.slot.drafts, sequence.sampling)
