"""Which beams go on, and which are kept. The rules are those of transformers' `generate`."""

import heapq
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from ...protocol.messages import Ending, Generate, Submit
from ...protocol.sampling import Scored
from ..output.output import TokenBytes


class Beam(NamedTuple):
    tokens: tuple[int, ...] = ()
    logprobs: tuple[Scored, ...] = ()
    logprob: float = 0.0  # their sum
    tail: bytes = b""  # as much of its text as a stop string could go on from
    ending: Ending | None = None


class Candidate(NamedTuple):
    """A beam, and a token that could come next."""

    logprob: float  # of both together
    parent: Beam
    top: tuple[tuple[int, float], ...]  # the parent's best next tokens
    place: int  # of the token among those


class Search:
    def __init__(self, submit: Submit, token_bytes: TokenBytes) -> None:
        assert isinstance(submit.task, Generate) and submit.task.beams
        self.running = [Beam()]  # the best first; none once the search is over
        self.finished: list[Beam] = []  # likewise
        self._task = submit.task
        self._options = submit.task.beams
        self._text = submit.text
        self._token_bytes = token_bytes
        # No stop string counts within a tool call, and only the output actor knows where those are.
        may_call = bool(submit.text.reply and submit.text.reply.calls)
        self._stops = {} if may_call else {stop.encode(): stop for stop in submit.text.stop}
        self._tail_length = max(map(len, self._stops), default=0)

    def advance(self, next_tokens: Sequence[Scored | None]) -> None:
        """Takes each running beam's best next tokens, or None if its grammar is complete and allows no more."""
        width = self._options.width
        candidates = []
        for beam, scored in zip(self.running, next_tokens, strict=True):
            if scored:
                candidates.append(_candidates(beam, scored))
            else:
                self.finished.append(beam._replace(ending=Ending("stop")))
        in_order = heapq.merge(*candidates, key=lambda candidate: candidate.logprob, reverse=True)
        self.running = []
        for place, beam in enumerate(map(self._extend, in_order)):
            if not beam.ending:
                self.running.append(beam)
            elif place < width:  # the later ones are only there to fill up the running beams
                self.finished.append(beam)
            if len(self.running) == width or (place + 1 >= width and len(beam.tokens) == self._task.max_tokens):
                break
        self.finished.sort(key=self._score, reverse=True)
        del self.finished[width:]
        if self.running and len(self.finished) == width and not self._may_improve():
            self.running = []

    def _score(self, beam: Beam) -> float:
        return self._normalised(beam.logprob, len(beam.tokens))

    def _normalised(self, logprob: float, length: int) -> float:
        return logprob / float(max(length, 1) ** self._options.length_penalty)

    def _may_improve(self) -> bool:
        """Whether a running beam could still displace a finished one."""
        options = self._options
        if options.early_stopping == "when full":
            return False
        best = self.running[0]
        gains_by_length = options.early_stopping == "when certain" and options.length_penalty > 0
        length = self._task.max_tokens if gains_by_length else len(best.tokens)
        return self._normalised(best.logprob, length) > self._score(self.finished[-1])

    def _extend(self, candidate: Candidate) -> Beam:
        parent = candidate.parent
        token, logprob = candidate.top[candidate.place]
        rank = 1 + sum(other > logprob for _, other in islice(candidate.top, candidate.place))
        scored = Scored(token, logprob, rank, candidate.top[: self._task.sampling.logprobs or 0])
        tokens = (*parent.tokens, token)
        ending = self._task.ending_at(token, len(tokens))
        tail = b""
        if self._stops and token not in self._task.sampling.stop_tokens:
            text = parent.tail + self._token_bytes(token, self._text.skip_special_tokens)
            tail = text[-self._tail_length :]
            if len(tokens) >= self._task.sampling.min_tokens:
                ending = self._stop_string(text, len(parent.tail)) or ending
        return Beam(tokens, (*parent.logprobs, scored), candidate.logprob, tail, ending)

    def _stop_string(self, text: bytes, known: int) -> Ending | None:
        """One that ends beyond the first `known` bytes."""
        for encoded, stop in self._stops.items():
            if encoded in text[max(known + 1 - len(encoded), 0) :]:
                return Ending("stop", stop)
        return None


def _candidates(beam: Beam, scored: Scored) -> Iterator[Candidate]:
    for place, (_, logprob) in enumerate(scored.top):
        yield Candidate(beam.logprob + logprob, beam, scored.top, place)
