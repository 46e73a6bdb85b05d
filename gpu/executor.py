"""Carries out the scheduler's plans on a model. It holds nothing that the scheduler could not send again."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from ..protocol.config import EngineConfig
from ..protocol.layout import KvLayout
from ..protocol.messages import Delta, Grant, Join, Step, StepDone
from ..protocol.sampling import Scored
from .buffers import Buffers
from .kernels.interface import QUERY_TILE, Rows
from .memory import lazy_zeros
from .models.decoder import Decoder
from .pool import KvPool
from .sampler import Sampler

RECORDINGS = 64  # shapes of step that stay recorded
SCORED_AT_ONCE = 48  # prompt positions whose logits exist at one time


@dataclass
class Seated:
    seat: int
    length: int  # of the tokens known so far
    join: Join


@dataclass
class Computed:
    """A step between its forward pass and its sampling."""

    step: int
    grants: list[tuple[Grant, int]]  # each with its first row
    sampled: list[Seated]


class Executor:
    def __init__(self, model: Decoder, config: EngineConfig, layout: KvLayout) -> None:
        self.model, self.ops, self.layout = model, model.ops, layout
        seats, rows = config.max_batch_size, config.max_num_tokens
        self.pool = KvPool(model.spec, layout, config)
        self._sampler = Sampler(self.ops, seats, layout.max_seq_len, model.spec.vocab_size)
        self._seated: dict[int, Seated] = {}
        self._free_seats = list(reversed(range(seats)))

        self._row_buffers = Buffers(rows)
        self._logit_buffers = Buffers(max(seats, SCORED_AT_ONCE))
        self._rows = lazy_zeros([2, rows], torch.int32)  # seat, position
        self._tiles = lazy_zeros([rows, 2], torch.int32)
        self._picks = lazy_zeros([4, seats], torch.int32)  # of the rows that are sampled: row, seat, position, token
        self._forward_pass = lru_cache(RECORDINGS)(self._record_forward_pass)
        self._sampling = lru_cache(RECORDINGS)(self._record_sampling)

    def forward(self, step: Step) -> Computed:
        self._apply_changes(step)
        grants = [grant for grant in step.grants if grant.start < grant.end]
        if not grants:
            return Computed(step.step, [], [])
        first_rows, sampled, shape = self._lay_out(grants)
        self._forward_pass(*shape)()
        return Computed(step.step, list(zip(grants, first_rows, strict=True)), sampled)

    def sample(self, computed: Computed, masks: Mapping[int, bytes]) -> StepDone:
        guided = {seated.join.sequence: seated.seat for seated in computed.sampled if seated.join.guided}
        for sequence, seat in guided.items():
            self._sampler.mask(seat, masks.get(sequence))
        new = self._new_tokens(computed.sampled)
        deltas, broken, unmasked = [], [], []
        for grant, first_row in computed.grants:
            tokens, scores = new.get(grant.sequence, ((), ()))
            prompt_scores = self._score_prompt(grant, first_row)
            if grant.sequence in guided and grant.sequence not in masks:
                unmasked.append(grant.sequence)
            elif prompt_scores is None or -1 in tokens:
                broken.append(grant.sequence)
            elif tokens or prompt_scores:
                deltas.append(Delta(grant.sequence, tokens, scores, prompt_scores))
        return StepDone(computed.step, tuple(deltas), tuple(broken), tuple(unmasked))

    def _new_tokens(self, sampled: list[Seated]) -> dict[int, tuple[tuple[int, ...], tuple[Scored, ...]]]:
        if not sampled:
            return {}
        sample, logits = self._sampling(len(sampled))
        sample()
        tokens = self._picks.numpy()[3, : len(sampled)].tolist()
        scores = self._sampler.score(logits, tokens, [seated.join.sampling.logprobs for seated in sampled])
        return {
            seated.join.sequence: ((token,), (score,) if score else ())
            for seated, token, score in zip(sampled, tokens, scores, strict=True)
        }

    def leave(self, sequence: int) -> None:
        self._free_seats.append(self._seated.pop(sequence).seat)

    def _apply_changes(self, step: Step) -> None:
        for sequence in step.leaves:
            self.leave(sequence)
        for join in step.joins:
            seated = self._seated[join.sequence] = Seated(self._free_seats.pop(), len(join.tokens), join)
            self._sampler.seat(seated.seat, join)
        for grant in step.grants:
            for edit in grant.edits:
                self.pool.edit(self._seated[grant.sequence].seat, edit)
            for copy in grant.copies:
                self.pool.copy(copy)

    def _lay_out(self, grants: Sequence[Grant]) -> tuple[list[int], list[Seated], tuple[int, int, int]]:
        """Write the step's rows to the buffers. Returns each grant's first row, who is sampled, and the shape."""
        seats: list[int] = []
        positions: list[int] = []
        first_rows, tiles, sampled, picks = [], [], [], []
        for grant in grants:
            seated, first, count = self._seated[grant.sequence], len(seats), grant.end - grant.start
            first_rows.append(first)
            seats += [seated.seat] * count
            positions += range(grant.start, grant.end)
            tiles += [(first + at, min(QUERY_TILE, count - at)) for at in range(0, count, QUERY_TILE)]
            if grant.end == seated.length:
                sampled.append(seated)
                picks.append((first + count - 1, seated.seat, seated.length))
                seated.length += 1
        self._rows.numpy()[:, : len(seats)] = seats, positions
        self._tiles.numpy()[: len(tiles)] = tiles
        if picks:
            self._picks.numpy().T[: len(picks), :3] = picks
        return first_rows, sampled, (len(seats), len(tiles), len(picks))

    def _record_forward_pass(self, rows: int, tiles: int, samples: int) -> Callable[[], None]:
        """A step of this shape, from its tokens to the logits of the rows that are sampled."""
        batch = Rows(self._rows[0, :rows], self._rows[1, :rows], self._tiles[:tiles])
        hidden = self._hidden(rows)

        def operations() -> None:
            self.model.forward(self._sampler.state.tokens, batch, self.pool.layers, hidden, self._row_buffers)
            if samples:
                picked = self._logit_buffers("picked", samples, hidden.shape[1])
                self.ops.gather(hidden, self._picks[0, :samples], picked)
                self.model.logits(picked, self._logits(samples), self._logit_buffers)

        return self.ops.record(operations)

    def _record_sampling(self, samples: int) -> tuple[Callable[[], None], Tensor]:
        (_, seats, positions, tokens), logits = self._picks[:, :samples], self._logits(samples)
        return self.ops.record(lambda: self.ops.sample(logits, seats, positions, self._sampler.state, tokens)), logits

    def _score_prompt(self, grant: Grant, first_row: int) -> tuple[Scored, ...] | None:
        """The logprobs of the prompt tokens that this grant's rows predict. None if any logits were not finite."""
        join = self._seated[grant.sequence].join
        end = min(grant.end + 1, join.prompt_length)
        scores: list[Scored] = []
        for position in range(max(grant.start + 1, join.score_from), end, SCORED_AT_ONCE):
            tokens = join.tokens[position : min(position + SCORED_AT_ONCE, end)]
            row, logits = first_row + position - 1 - grant.start, self._logits(len(tokens))
            self.model.logits(self._hidden(row + len(tokens))[row:], logits, self._logit_buffers)
            for score in self._sampler.score(logits, tokens, [join.sampling.prompt_logprobs] * len(tokens)):
                if score is None:
                    return None
                scores.append(score)
        return tuple(scores)

    def _hidden(self, rows: int) -> Tensor:
        return self._row_buffers("hidden", rows, self.model.spec.hidden_size)

    def _logits(self, rows: int) -> Tensor:
        return self._logit_buffers("logits", rows, self.model.spec.vocab_size)
