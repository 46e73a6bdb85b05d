"""Carries out the scheduler's plans on a model. It holds nothing that the scheduler could not send again.

The host writes a step's rows to buffers, the kernels replay recordings, and the results are read once, at the end.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from ..protocol.config import EngineConfig
from ..protocol.layout import KvLayout
from ..protocol.messages import Delta, Grant, Step, StepDone
from ..protocol.sampling import Scored
from .batch import Buckets, Recordings, RowBuffer, Seated, Shape, Share
from .buffers import Buffers
from .drafters import Bench, DraftModel, make_drafter
from .models.decoder import Decoder
from .pool import KvPool
from .sampler import Sampler
from .verifier import Verdict, Verifier

SCORED_AT_ONCE = 48  # prompt positions whose logits exist at one time


class Computed(NamedTuple):
    """A step between its forward pass and its sampling."""

    step: int
    shares: list[Share]
    sampled: list[Share]
    shape: Shape


class Executor:
    def __init__(self, model: Decoder, draft_model: DraftModel | None, config: EngineConfig, layout: KvLayout) -> None:
        self.model, self.ops, self.layout = model, model.ops, layout
        spec, device, buckets = model.spec, model.ops.device, Buckets(config)
        self.pool = KvPool(device, spec, layout, config)
        self._seated: dict[int, Seated] = {}
        self._free_seats = list(reversed(range(config.max_batch_size)))

        self._buckets = buckets
        self._rows = RowBuffer(device, buckets.most_rows, buckets.padding_seat)
        self._row_buffers = Buffers(device, buckets.most_rows)
        self._logit_buffers = Buffers(device, max(buckets.most_picks, SCORED_AT_ONCE))
        self._forward_passes = Recordings(self.ops, buckets, self._forward_pass, eager=spec.foreign)
        self._sampler = Sampler(self.ops, buckets.padding_seat + 1, layout.max_seq_len)
        self._verifier = Verifier(self.ops, self._sampler.state, spec.vocab_size, buckets, config.speculative_config)
        hidden, caches = self._hidden(buckets.most_rows), self.pool.draft_layers
        bench = Bench(self.ops, buckets, self._sampler.state, spec.vocab_size, hidden, self._verifier.accepted, caches)
        self.drafter = make_drafter(config.speculative_config, draft_model, bench)

    def forward(self, step: Step) -> Computed:
        self._apply_changes(step)
        shares = self._share_out(step.grants)
        sampled, shape = [share for share in shares if share.sampled], self._buckets.shape(shares)
        if shares:
            self._rows.fill(((share.seated.seat, share.start, share.end) for share in shares), shape)
            self._verifier.lay_out(sampled, shape)
            self._forward_passes.replay(shape, shape.rows, shape.tiles, shape.picks)
        return Computed(step.step, shares, sampled, shape)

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
                    proposed=share.seated.drafts if join.guided else (),
                )  # fmt: skip
                deltas.append(delta)
        return StepDone(step, tuple(deltas), tuple(broken), tuple(unmasked), shape.runs if shape.bucket else 0)

    def leave(self, sequence: int) -> None:
        self._free_seats.append(self._seated.pop(sequence).seat)

    def _apply_changes(self, step: Step) -> None:
        for sequence in step.leaves:
            self.leave(sequence)
        for join in step.joins:
            seated = self._seated[join.sequence] = Seated(self._free_seats.pop(), len(join.tokens), join)
            self._sampler.seat(seated.seat, join)
            self._verifier.follow(seated, join.tokens)
            if self.drafter:
                self.drafter.seat(seated)
        for grant in step.grants:
            for edit in grant.edits:
                self.pool.edit(self._seated[grant.sequence].seat, edit)
            for copy in grant.copies:
                self.pool.copy(copy)

    def _share_out(self, grants: Sequence[Grant]) -> list[Share]:
        shares, row = [], 0
        for grant in grants:
            seated = self._seated[grant.sequence]
            start, end = grant.known_rows(seated.length)
            if start < end:
                drafts, sampled = seated.drafts[: grant.drafts], end == seated.length
                shares.append(Share(seated, row, start, end + len(drafts), drafts, sampled, grant.proposals))
                row += end + len(drafts) - start
        return shares

    def _forward_pass(self, rows: int, tiles: int, picks: int) -> None:
        """From a step's tokens to the logits of the rows that are sampled."""
        hidden, batch, caches = self._hidden(rows), self._rows.view(rows, tiles), self.pool.layers
        taps = self.drafter.taps(rows) if self.drafter else {}
        self.model.forward(self._sampler.state.tokens, batch, caches, hidden, self._row_buffers, taps)
        if picks:
            picked = self._logit_buffers("picked", picks, hidden.shape[1])
            self.ops.gather(hidden, self._verifier.rows[:picks], picked)
            self.model.logits(picked, self._verifier.logits[:picks], self._logit_buffers)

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

    def _hidden(self, rows: int) -> Tensor:
        return self._row_buffers("hidden", rows, self.model.spec.hidden_size)
