"""The stage that has the logits. It samples, checks drafts and makes new ones, and reads the results only once."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from ..protocol.messages import Delta, StepDone
from ..protocol.sampling import Scored
from .batch import Seated, Shape, Share
from .buffers import Buffers
from .drafters import Bench, DraftModel, make_drafter
from .models.decoder import Decoder
from .stage import Computed, Setting, Stage
from .verifier import Verdict, Verifier

SCORED_AT_ONCE = 48  # prompt positions whose logits exist at one time


class Executor(Stage):
    def __init__(self, model: Decoder, draft_model: DraftModel | None, setting: Setting) -> None:
        super().__init__(model, setting)
        buckets, state, vocab_size = self._buckets, self._sampler.state, model.spec.vocab_size
        self._logit_buffers = Buffers(self.ops.device, max(buckets.most_picks, SCORED_AT_ONCE))
        self._verifier = Verifier(self.ops, state, vocab_size, buckets, setting.config.speculative_config)
        hidden, caches = self._hidden(buckets.most_rows), self.pool.draft_layers
        bench = Bench(self.ops, buckets, state, vocab_size, hidden, self._verifier.accepted, caches)
        self.drafter = make_drafter(setting.config.speculative_config, draft_model, bench)

    def sample(self, computed: Computed, masks: Mapping[int, Sequence[bytes]]) -> StepDone:
        step, shares, sampled, shape = computed
        self._verifier.launch(sampled, shape, masks)
        if self.drafter and shares:
            self.drafter.launch(shares, shape)
        self.ops.device.wait()  # also if nothing is sampled: once a step has reported, its pages may be copied
        verdicts = self._verifier.collect(sampled, shape)
        self._move_on(sampled, verdicts)

        deltas, broken, unmasked, upcoming = [], [], [], iter(verdicts)
        for share in shares:
            join, (tokens, scores) = share.seated.join, next(upcoming) if share.sampled else ((), ())
            prompt_scores = self._score_prompt(share) if share.start < join.prompt_length else ()
            if tokens and join.guided and join.sequence not in masks:
                unmasked.append(join.sequence)
            elif prompt_scores is None or -1 in tokens:
                broken.append(join.sequence)
            elif tokens or prompt_scores:
                delta = Delta(
                    join.sequence, tokens, scores, prompt_scores, drafted=len(share.drafts), accepted=len(tokens[1:]),
                    proposed=share.seated.drafts if join.guided or self._pipeline else (),
                )  # fmt: skip
                deltas.append(delta)
        return StepDone(step, tuple(deltas), tuple(broken), tuple(unmasked), shape.runs if shape.bucket else 0)

    def _seat(self, seated: Seated) -> None:
        super()._seat(seated)
        self._verifier.follow(seated, seated.join.tokens)
        if self.drafter:
            self.drafter.seat(seated)

    def _run(self, sampled: list[Share], shape: Shape) -> None:
        self._verifier.lay_out(sampled, shape)
        super()._run(sampled, shape)

    def _forward_pass(self, rows: int, tiles: int, picks: int) -> None:
        """On to the logits of the rows that are sampled."""
        super()._forward_pass(rows, tiles, picks)
        for layer, states in self._relayed(rows, self._layers.start).items():
            self.ops.copy(states, self._taps(rows)[layer])
        if picks:
            picked = self._logit_buffers("picked", picks, self.model.spec.hidden_size)
            self.ops.gather(self._hidden(rows), self._verifier.rows[:picks], picked)
            self.model.logits(picked, self._verifier.logits[:picks], self._logit_buffers)

    def _taps(self, rows: int) -> Mapping[int, Tensor]:
        return self.drafter.taps(rows) if self.drafter else {}

    def _move_on(self, sampled: list[Share], verdicts: list[Verdict]) -> None:
        for run, (share, (tokens, _)) in enumerate(zip(sampled, verdicts, strict=True)):
            share.seated.length += len(tokens)
            if self.drafter:
                self._verifier.follow(share.seated, tokens)
                share.seated.drafts = self.drafter.collect(run, share, tokens)

    def _score_prompt(self, share: Share) -> tuple[Scored, ...] | None:
        """The logprobs of the prompt tokens that these rows predict. None if any logits were not finite."""
        join = share.seated.join
        end = min(share.end + 1, join.prompt_length)
        scores: list[Scored] = []
        for position in range(max(share.start + 1, join.score_from), end, SCORED_AT_ONCE):
            tokens = join.tokens[position : min(position + SCORED_AT_ONCE, end)]
            row = share.first_row + position - 1 - share.start
            logits = self._logit_buffers("logits", len(tokens), self.model.spec.vocab_size)
            self.model.logits(self._hidden(row + len(tokens))[row:], logits, self._logit_buffers)
            if (scored := self._sampler.score(logits, tokens, join.sampling.prompt_logprobs or 0)) is None:
                return None
            scores += scored
        return tuple(scores)
