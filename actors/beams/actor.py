"""The beams actor: runs each search as rounds of probes, which to the scheduler are sequences like any other.

A probe is a beam's tokens so far, and asks for one more with the logprobs of its rivals. It finds its parent's blocks
in the prefix cache, so it computes one row. Between two rounds a search holds no block and no slot.

    Submit ─▶ beams ─▶ Batch of probes ─▶ scheduler ─▶ Deltas ─▶ beams ─▶ … ─▶ Deltas ─▶ output

A request's choice `k` is the search's `k`-th best beam. The choices that are here together share one search.
"""

import itertools
import math
from dataclasses import dataclass, field
from operator import attrgetter

from msgspec import structs
from sortedcontainers import SortedKeyList

from ...protocol import messages as m
from ...protocol.config.engine import EngineConfig
from ...protocol.marks import Mark
from ...protocol.messages import Address, Ending
from ...protocol.sampling import Scored
from ..core import Core
from ..output.output import TokenBytes
from ..scheduler.sequence import HEAD_START
from .search import Beam, Search


@dataclass(eq=False)
class SearchRequest:
    submit: m.Submit  # of the choice that came first, with the prompt that the probes have
    options: m.BeamSearch
    search: Search
    arrived: float
    is_held: bool  # it came during a pause
    choices: dict[int, m.Submit] = field(default_factory=dict)  # those that have not ended, by sequence
    probes: list[int] = field(default_factory=list)  # of this round, one for each running beam
    parents: list[Beam] = field(default_factory=list)  # those that ran in the round before
    answers: dict[int, m.Delta] = field(default_factory=dict)  # by probe
    started: float | None = None
    first: m.Delta | None = None  # of its first probe, which speaks of the cache, the queue and the weights
    prompt_logprobs: list[Scored] = field(default_factory=list)
    rounds: int = 0  # that are over

    @property
    def rank(self) -> float:
        return self.arrived - self.submit.priority * HEAD_START

    @property
    def deadline(self) -> float:
        return self.arrived + (self.submit.timeout or math.inf)


class Beams(Core):
    def __init__(self, config: EngineConfig, token_bytes: TokenBytes) -> None:
        super().__init__()
        self._config = config
        self._token_bytes = token_bytes
        self.requests: dict[str, SearchRequest] = {}  # by the id of their search
        self.by_choice: dict[int, SearchRequest] = {}
        self.by_probe: dict[int, SearchRequest] = {}
        self.waiting = SortedKeyList(key=attrgetter("rank"))  # that may start once there is room
        self.deadlines = SortedKeyList(key=attrgetter("deadline"))
        self._width_in_use = 0  # of the searches that have started
        self._probe_ids = itertools.count(-1, -1)  # the clients' sequences have the others
        self._is_holding = False
        self._deferred_hold: m.Hold | None = None
        self._failure: Ending | None = None
        self._for_scheduler: list[m.Message] = []

    @property
    def deadline(self) -> float:
        return self.deadlines[0].deadline if self.deadlines else math.inf

    def receive(self, message: m.Message) -> None:
        match message:
            case m.Submit(reader=Address.BEAMS):  # the scheduler announces a probe to its reader
                pass
            case m.Submit():
                self._add_choice(message)
            case m.Abort(sequence, ending):
                if request := self.by_choice.get(sequence):
                    self._end_choices(request, [sequence], ending)
            case m.Deltas(deltas):
                for delta in deltas:
                    if request := self.by_probe.get(delta.sequence):
                        self._on_probe(request, delta)
            case m.Tick():
                while self.deadline <= self.now:
                    self._end(self.deadlines[0], Ending("timeout"))
            case m.Hold():
                self._hold(message)
            case m.Proceed():
                self._proceed()
            case m.Failed(cause):
                self._failure = Ending("error", cause, elsewhere=True)
                for request in list(self.requests.values()):
                    self._end(request, self._failure)
            case _:
                raise TypeError(message)

    def act(self) -> None:
        while self.waiting and self._has_room_for(self.waiting[0]):
            request = self.waiting.pop(0)
            request.started = self.now
            self._width_in_use += request.options.width
            self._begin_round(request)
        if self._for_scheduler:  # as one message, so that the beams share a step
            self.send(Address.SCHEDULER, m.Batch(tuple(self._for_scheduler)))
            self._for_scheduler = []
        if self._deferred_hold and not self._width_in_use:
            self.send(Address.SCHEDULER, self._deferred_hold)
            self._deferred_hold = None

    def _has_room_for(self, request: SearchRequest) -> bool:
        """More searches than fill a batch would only push each other's blocks out of the cache."""
        return not self._width_in_use or self._width_in_use + request.options.width <= self._config.most_running

    # Rounds.

    def _begin_round(self, request: SearchRequest) -> None:
        probe = self._probe(request)
        request.answers = {}
        request.probes = []
        for beam in request.search.running:
            sequence = next(self._probe_ids)
            request.probes.append(sequence)
            self.by_probe[sequence] = request
            self._for_scheduler.append(structs.replace(probe, sequence=sequence, generated=beam.tokens))

    def _probe(self, request: SearchRequest) -> m.Submit:
        """What the probes of the next round have in common."""
        submit = request.submit
        options = request.options
        sampling = structs.replace(
            submit.task.sampling,
            temperature=0.0,  # a search draws nothing, so this also turns off the cut-offs
            logprobs=max(options.candidates, submit.task.sampling.logprobs or 0),
            processed_logprobs=True,
            prompt_logprobs=None if request.rounds else options.prompt_logprobs,
        )
        if request.rounds:
            submit = structs.replace(submit, lease=None, source=None)
        return structs.replace(
            submit,
            task=m.Generate(request.rounds + 1, sampling),
            priority=submit.priority + (self.now - request.arrived) / HEAD_START,  # it keeps its place in the queue
            timeout=None,
            reader=Address.BEAMS,
        )

    def _on_probe(self, request: SearchRequest, delta: m.Delta) -> None:
        if not request.first and (delta.tokens or delta.prompt_logprobs):
            request.first = delta
        request.prompt_logprobs += delta.prompt_logprobs
        if delta.ending:
            del self.by_probe[delta.sequence]
            request.answers[delta.sequence] = delta
            if len(request.answers) == len(request.probes):
                self._finish_round(request)

    def _finish_round(self, request: SearchRequest) -> None:
        answers = [request.answers[probe] for probe in request.probes]  # in the beams' order, however they came
        for answer in answers:
            if answer.ending and answer.ending.reason not in ("stop", "length"):
                self.mark(Mark.PROBE_FAILED)
                self._end(request, answer.ending)
                return
        self._discard(request, request.parents)
        request.parents = request.search.running
        request.search.advance([answer.logprobs[0] if answer.tokens else None for answer in answers])
        request.rounds += 1
        if not request.search.running:
            self.mark(Mark.SEARCH_FINISHED)
            self._end(request, None)
            return
        if request.rounds == 1:
            self._accept(list(request.choices))
        self._begin_round(request)

    def _discard(self, request: SearchRequest, beams: list[Beam]) -> None:
        """Each probe leaves a copy of its last block. A long search would fill the cache with those."""
        if prompts := tuple(request.submit.prompt.followed_by(beam.tokens) for beam in beams if beam.tokens):
            self._for_scheduler.append(m.Discard(prompts))

    def _accept(self, choices: list[int]) -> None:
        """An empty delta says that the grammar is sound, and that the prompt's blocks are here."""
        self.send(Address.OUTPUT, m.Deltas(tuple(map(m.Delta, choices))))

    # Arriving and ending.

    def _add_choice(self, submit: m.Submit) -> None:
        options = submit.task.beams
        assert options
        if not (request := self.requests.get(options.id)):
            shared = submit
            if not self._config.kv_cache_config.enable_block_reuse:
                shared = structs.replace(submit, prompt=submit.prompt.with_private_cache(options.id))
            request = SearchRequest(shared, options, Search(submit, self._token_bytes), self.now, self._is_holding)
            self.requests[options.id] = request
            self.deadlines.add(request)
            if not request.is_held:
                self.waiting.add(request)
        request.choices[submit.sequence] = submit
        self.by_choice[submit.sequence] = request
        self.send(Address.OUTPUT, submit)
        if self._failure:
            self._end(request, self._failure)
        elif request.rounds:
            self._accept([submit.sequence])

    def _end(self, request: SearchRequest, ending: Ending | None) -> None:
        self._end_choices(request, list(request.choices), ending)

    def _end_choices(self, request: SearchRequest, choices: list[int], ending: Ending | None) -> None:
        """The one way out. With an `ending` the search is cut short, and the choices get the running beams."""
        beams = request.search.running if ending else request.search.finished
        first = request.first or m.Delta(0)
        waited = (self.now if request.started is None else request.started) - request.arrived
        deltas = []
        for sequence in choices:
            del self.by_choice[sequence]
            task = request.choices.pop(sequence).task
            beam = beams[min(task.sampling.choice, len(beams) - 1)]  # a grammar may allow fewer than were asked for
            delta = m.Delta(
                sequence,
                beam.tokens,
                beam.logprobs,
                tuple(request.prompt_logprobs) if task.scores_prompt else (),
                ending=ending or beam.ending,
                cached_tokens=first.cached_tokens,
                queued=waited + first.queued,
                version=first.version,
            )
            deltas.append(delta)
        self.send(Address.OUTPUT, m.Deltas(tuple(deltas)))
        if not request.choices:
            self._forget(request)

    def _forget(self, request: SearchRequest) -> None:
        del self.requests[request.options.id]
        self.deadlines.remove(request)
        if request.started is None:
            self.waiting.discard(request)
        else:
            self._width_in_use -= request.options.width
        for probe in request.probes:
            if self.by_probe.pop(probe, None):
                self.mark(Mark.ENDED_UNDER_A_PROBE)
                self._for_scheduler.append(m.Abort(probe, m.CANCELLED))
        self._discard(request, request.parents)

    # Pauses. The scheduler's gate lets probes pass, so searches are held here, and none outlives its weights.

    def _hold(self, hold: m.Hold) -> None:
        self._is_holding = True
        earlier = [request for request in self.requests.values() if not request.is_held]
        if hold.mode == "abort":
            for request in earlier:
                self._end(request, m.CANCELLED)
        elif hold.mode == "wait" and earlier:
            self.mark(Mark.PAUSE_WAITED_FOR_A_SEARCH)
            self._deferred_hold = hold
            hold = structs.replace(hold, wants_answer=False)
        self._for_scheduler.append(hold)

    def _proceed(self) -> None:
        self._is_holding = False
        self._for_scheduler.append(m.Proceed())
        for request in self.requests.values():
            if request.is_held:
                request.is_held = False
                self.waiting.add(request)
