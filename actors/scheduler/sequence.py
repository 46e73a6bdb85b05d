"""The scheduler's record of one sequence: all that is needed to run it again from nothing."""

import math
from typing import NamedTuple

from ...protocol.lifecycle import State
from ...protocol.messages import Address, Ending, Grant, Join, KvSource, Submit
from .draft_state import DraftState

# A priority is a head start in the queue: up to this many seconds. So nothing waits for ever behind later arrivals.
HEAD_START = 60.0
MAX_RECENTLY_ENDED = 8  # whose progress is kept for the live page


class Progress(NamedTuple):
    """How far a sequence has come, in tokens."""

    id: int
    prompt: int
    cached: int  # of the prompt
    computed: int  # of the prompt, the cached ones included
    generated: int


class Sequence:
    def __init__(self, submit: Submit, now: float, drafts: DraftState | None) -> None:
        self.id = submit.sequence
        self.submit = submit
        self.adapter = submit.prompt.adapter
        self.state = State.PREPARING if submit.grammar else State.WAITING
        self.is_running = False  # whether that is RUNNING: an enum is slow to look up, and each step asks often
        # The actors that have a say in each of its tokens, and how many of them it waits for while it is preparing.
        self.maskers = [Address.GUIDE] if submit.grammar else []
        if submit.processor:
            self.maskers.append(Address.PROCESSORS)
        self.awaited_masks = 1 if submit.grammar else 0
        self.followers = (submit.reader, *self.maskers)  # the actors that get its deltas
        self.rank = now - submit.priority * HEAD_START, self.id  # the lowest runs first, and is preempted last
        self.deadline = now + submit.timeout if submit.timeout else math.inf
        self.prompt_length = len(submit.prompt)
        self.max_length = self.prompt_length + max(submit.task.max_tokens, 1)  # a vector takes a token's place
        self.generated = list(submit.generated)
        self.prefill = self.submit.prompt.followed_by(self.generated)  # as of the last time that it had to wait
        # The first prompt position that still lacks its logprob.
        self.score_from = 1 if submit.task.scores_prompt else self.prompt_length
        self.cached = 0  # prompt tokens that the cache had when it first ran
        self.arrived = now
        self.queued = 0.0
        self.answered = False  # by any step
        self.runner_failures = 0  # runners lost to steps that held only this sequence, since its last token
        self.drafts = drafts

        # While it runs, and counting the steps in flight with all their drafts: planned <= known <= max_length.
        self.planned = 0
        self.known = 0
        self.joined_at = 0  # the step

    @property
    def wants_rows(self) -> bool:
        return self.planned < self.known < self.max_length

    @property
    def awaits_a_token(self) -> bool:
        return self.known > self.prompt_length + len(self.generated)

    @property
    def is_decoding(self) -> bool:
        """Whether it has generated a token since it last had to wait."""
        return self.prompt_length + len(self.generated) > len(self.prefill)

    @property
    def continues_a_beam(self) -> bool:
        return self.submit.reader is Address.BEAMS and bool(self.submit.generated)

    @property
    def reusable(self) -> int:
        """How many tokens may come from the cache: those before the first whose logits are needed."""
        return (self.score_from if self.score_from < self.prompt_length else len(self.prefill)) - 1

    @property
    def source(self) -> KvSource | None:
        """Its lease is spent by the time that it has run. Logprobs of the prompt need its logits, not its blocks."""
        return None if self.joined_at or self.reusable < len(self.prefill) - 1 else self.submit.source

    def join(self, step: int, cached: int, now: float) -> Join:
        if not self.joined_at:
            self.cached = cached
            self.queued = now - self.arrived
        self.planned = cached
        self.known = len(self.prefill)
        self.joined_at = step
        submit = self.submit
        return Join(self.id, submit.prompt, submit.task, tuple(self.generated), self.score_from, bool(submit.grammar))

    def plan(self, grant: Grant) -> bool:
        """Returns whether the runner will sample a token. It goes on from that before we learn which."""
        self.planned += grant.end - grant.start  # not `grant.end`: a step may have reported since it was asked for
        if samples := self.planned >= self.known:
            self.known = self.planned + 1
            if self.drafts:
                self.drafts.plan(grant)
        return samples

    def take_back(self, rows: int) -> None:
        """They were planned for drafts that did not come true."""
        self.planned -= rows
        self.known -= rows

    def is_in(self, step: int) -> bool:
        """Whether a step that it was given still counts: it has not ended or had to start over since."""
        return self.is_running and step >= self.joined_at

    def rewind(self) -> None:
        self.prefill = self.submit.prompt.followed_by(self.generated)
        if self.drafts:
            self.drafts.drop()

    def accept(self, token: int) -> Ending | None:
        self.generated.append(token)
        self.runner_failures = 0
        return self.submit.task.ending_at(token, len(self.generated))
