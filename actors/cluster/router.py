"""The router stands where an engine has its scheduler, and has servers do the work.

A sequence travels in legs: one token on a context server, which leases its blocks, then the rest on a generation
server, which pulls them. Each leg is submitted with the tokens so far, so whatever breaks one, the next goes on.
"""

import itertools
import math
from collections import deque
from dataclasses import dataclass, field
from operator import attrgetter

from msgspec import structs
from sortedcontainers import SortedKeyList

from ...protocol import messages as m
from ...protocol.config.router import Role, RouterConfig
from ...protocol.marks import Mark
from ...protocol.messages import Address, Ending
from ...protocol.messages import cluster as c
from ...protocol.sampling import Scored
from ..core import Core
from ..scheduler.sequence import MOST_RECENTLY_ENDED, Progress
from .policies import Chooser, Server

PING_INTERVAL = 1.0
MOST_SILENT_CHECKS = 5  # counted, not timed, so that a pause of this process is not held against a server
LOCAL_PREFILL = 128  # tokens, unless the configuration says otherwise


@dataclass(eq=False)
class Journey:
    submit: m.Submit
    expires: float
    generated: list[int] = field(default_factory=list)
    scores: list[Scored] = field(default_factory=list)  # of the prompt; held until a leg has got through all of it
    leg: int = 0
    server: Server | None = None  # of the leg; None while it waits for one
    destination: Server | None = None  # during a context leg
    lease: tuple[Server, str] | None = None
    impatient_at: float = math.inf  # with the context server, or with waiting for any server
    losses: int = 0  # of generation servers, since its last token
    answered: bool = False

    @property
    def deadline(self) -> tuple[float, int]:
        return min(self.expires, self.impatient_at), self.submit.sequence

    @property
    def progress(self) -> Progress:
        """A router learns nothing about the prompt before the first token."""
        prompt = len(self.submit.prompt)
        computed = prompt if self.generated else 0
        return Progress(self.submit.sequence, prompt, cached=0, computed=computed, generated=len(self.generated))

    def rest(self) -> m.Submit:
        """What is left to do. Text and the timeout are the router's own business."""
        submit = self.submit
        sampling = structs.replace(submit.sampling, prompt_logprobs=None) if self.generated else submit.sampling
        text = m.TextOptions(detokenize=False)
        generated = tuple(self.generated)
        return structs.replace(submit, sampling=sampling, text=text, timeout=None, generated=generated)


class Router(Core):
    def __init__(self, config: RouterConfig, name: str) -> None:
        """`name` tells its leases from those of any other router."""
        super().__init__()
        self.config = config
        self._name = name
        self.servers: dict[int, Server] = {}  # by epoch
        self.journeys: dict[int, Journey] = {}  # by sequence
        self.legs: dict[int, Journey] = {}
        self.stranded: dict[Journey, None] = {}  # that no generation server can take
        self.deadlines = SortedKeyList(key=attrgetter("deadline"))
        self.recently_ended: deque[Progress] = deque(maxlen=MOST_RECENTLY_ENDED)  # the latest first
        self._choosers = {"CONTEXT": Chooser(config.context_policy), "GENERATION": Chooser(config.generation_policy)}
        self._chosen: dict[str, Server | None] = {}  # last, by role
        self._leg_ids = itertools.count(1)
        self._next_check = math.inf
        self._deltas: list[m.Delta] = []

    @property
    def deadline(self) -> float:
        return min(self._next_check, self.deadlines[0].deadline[0] if self.deadlines else math.inf)

    def receive(self, message: m.Message) -> None:
        match message:
            case m.Submit(sequence):
                journey = self.journeys[sequence] = Journey(message, self.now + (message.timeout or math.inf))
                self.deadlines.add(journey)
                self.send(Address.OUTPUT, message)
                self._set_out(journey)
            case m.Abort(sequence, ending) if sequence in self.journeys:
                self._end(self.journeys[sequence], m.Delta(sequence, ending=ending))
            case m.Heard(epoch, c.Joined(index, profile, host)):
                self.servers[epoch] = Server(index, epoch, self.config.servers[index][1], host, profile)
            case m.Heard(epoch, word) if epoch in self.servers:
                self._hear(self.servers[epoch], word)
            case m.Abort() | m.Heard():
                pass
            case m.Tick():
                self._expire()
                if self._next_check <= self.now:
                    self._check_servers()
            case _:
                raise TypeError(message)
        while self.stranded and self._set_out(next(iter(self.stranded))):
            pass
        if self._next_check == math.inf and any(map(_is_awaited, self.servers.values())):
            self._next_check = self.now + PING_INTERVAL
        if self._deltas:
            self.send(Address.OUTPUT, m.Deltas(tuple(self._deltas)))
            self._deltas = []

    # Legs.

    def _set_out(self, journey: Journey) -> bool:
        rest = journey.rest()
        if not (destination := self._choose("GENERATION", rest)):
            self._strand(journey)
            return False
        self.stranded.pop(journey, None)
        first_token = structs.replace(rest, max_tokens=len(rest.generated) + 1)
        context = self._needs_context(destination, rest) and self._choose("CONTEXT", first_token)
        self._remember(destination, rest)
        if context:
            journey.destination = destination
            journey.lease = (context, f"{self._name}/{next(self._leg_ids)}")
            destination.expected += 1
            self._remember(context, rest)
            self._begin_leg(journey, context, structs.replace(first_token, lease=journey.lease[1]))
        else:
            self._begin_leg(journey, destination, rest)
        return True

    def _needs_context(self, destination: Server, rest: m.Submit) -> bool:
        cached = destination.cached(self._choosers["GENERATION"].hashes(rest, destination.profile.tokens_per_block))
        uncached = len(rest.prompt) + len(rest.generated) - cached
        limit = self.config.max_local_prefill_length
        if has_most := bool(cached) and uncached <= (min(cached, LOCAL_PREFILL) if limit is None else limit):
            self.mark(Mark.CONTEXT_SKIPPED)
        return not has_most

    def _hand_over(self, journey: Journey, source: m.Source | None) -> None:
        """The context leg is over. Without a source, the generation server computes the prompt itself."""
        destination = journey.destination
        rest = structs.replace(journey.rest(), source=source)
        self._leave(journey, keep_lease=source is not None)
        self.mark(Mark.HANDED_OVER if source else Mark.CONTEXT_GIVEN_UP)
        able = self._of_role("GENERATION")
        if destination := self._choosers["GENERATION"].choose(able, rest, destination):
            self._begin_leg(journey, destination, rest)
        else:
            self._leave(journey)
            self._strand(journey)

    def _begin_leg(self, journey: Journey, server: Server, submit: m.Submit) -> None:
        journey.leg = next(self._leg_ids)
        journey.server = server
        journey.scores = []
        self.legs[journey.leg] = journey
        server.legs.add(journey.leg)
        self._be_patient(journey, self.config.request_timeout if journey.destination else math.inf)
        self._tell(server, structs.replace(submit, sequence=journey.leg))

    def _leave(self, journey: Journey, keep_lease: bool = False) -> None:
        """Let go of all that it has on any server."""
        if server := journey.server:
            del self.legs[journey.leg]
            if journey.leg in server.legs:
                server.legs.remove(journey.leg)
                self._tell(server, m.Abort(journey.leg, Ending("cancelled")))
        if journey.destination:
            journey.destination.expected -= 1
        journey.server = journey.destination = None
        if not keep_lease:
            self._recall(journey)

    def _recall(self, journey: Journey) -> None:
        if journey.lease:
            self._tell(journey.lease[0], m.Recall(journey.lease[1]))
            journey.lease = None

    def _follow(self, journey: Journey, server: Server, delta: m.Delta) -> None:
        ending = delta.ending
        submit = journey.submit
        if ending:
            server.legs.remove(journey.leg)
        if ending and ending.elsewhere:
            self._lose_leg(journey, str(ending.cause))
            return
        journey.scores += delta.prompt_logprobs
        delta = structs.replace(delta, sequence=submit.sequence, prompt_logprobs=())
        if journey.generated or not delta.tokens:
            delta = structs.replace(delta, cached_tokens=0, queued=0.0)
        else:
            delta = structs.replace(delta, prompt_logprobs=tuple(journey.scores))
        if delta.tokens:
            journey.generated += delta.tokens
            journey.losses = 0
        if journey.destination and ending and ending.reason == "length" and len(journey.generated) < submit.max_tokens:
            assert journey.lease and server.status
            self._deltas.append(structs.replace(delta, ending=None))
            address = server.status.kv_host or server.host, server.status.kv_port
            self._hand_over(
                journey, m.Source(*address, journey.lease[1], len(submit.prompt) + len(journey.generated) - 1)
            )
        elif ending:
            self._remember(server, journey.rest())
            self._end(journey, delta)
        elif delta.tokens or not journey.answered:
            self._deltas.append(delta)
            if delta.tokens:  # the pull is over, one way or the other
                self._recall(journey)
        journey.answered = True

    def _look_elsewhere(self, journey: Journey, server: Server) -> None:
        """The server gets no more until it has answered the next ping."""
        self.mark(Mark.LEG_DECLINED)
        server.status = server.status and structs.replace(server.status, accepting=False)
        self._leave(journey)
        self._set_out(journey)

    def _lose_leg(self, journey: Journey, cause: str) -> None:
        if journey.destination:
            self._hand_over(journey, None)
            return
        self._leave(journey)
        journey.losses += 1
        if journey.losses > self.config.max_retries:
            self.mark(Mark.OUT_OF_RETRIES)
            self._fail(journey, f"the request lost its server {journey.losses} times in a row: {cause}")
        else:
            self.mark(Mark.RESUMED_ELSEWHERE)
            self._set_out(journey)

    # Waiting and ending.

    def _strand(self, journey: Journey) -> None:
        if journey not in self.stranded:
            self.mark(Mark.STRANDED)
            self.stranded[journey] = None
            self._be_patient(journey, self.config.request_timeout)

    def _be_patient(self, journey: Journey, seconds: float) -> None:
        self.deadlines.remove(journey)
        journey.impatient_at = self.now + seconds
        self.deadlines.add(journey)

    def _expire(self) -> None:
        while self.deadlines and (journey := self.deadlines[0]).deadline[0] <= self.now:
            if journey.expires <= self.now:
                self._end(journey, m.Delta(journey.submit.sequence, ending=Ending("timeout")))
            elif journey.destination:
                self._hand_over(journey, None)
            else:
                self._fail(journey, f"no generation server could take it for {self.config.request_timeout:g} s")

    def _fail(self, journey: Journey, cause: str) -> None:
        self._end(journey, m.Delta(journey.submit.sequence, ending=Ending("error", cause)))

    def _end(self, journey: Journey, last: m.Delta) -> None:
        """The one way out."""
        self._leave(journey)
        del self.journeys[journey.submit.sequence]
        self.recently_ended.appendleft(journey.progress)
        self.stranded.pop(journey, None)
        self.deadlines.remove(journey)
        self._deltas.append(last)

    # Servers.

    def _hear(self, server: Server, word: m.Message) -> None:
        server.silent_checks = 0
        match word:
            case m.Deltas(deltas):
                for delta in deltas:
                    if journey := self.legs.get(delta.sequence):
                        self._follow(journey, server, delta)
            case c.Declined(leg) if leg in self.legs:
                self._look_elsewhere(self.legs[leg], server)
            case c.Status():
                if server.status and server.status.epoch != word.epoch:
                    server.blocks.clear()
                server.status = word
            case m.Exited(cause):
                self._lose_server(server, cause)

    def _check_servers(self) -> None:
        """An idle server is left alone."""
        self._next_check = math.inf
        for server in list(filter(_is_awaited, self.servers.values())):
            server.silent_checks += 1
            if server.silent_checks > MOST_SILENT_CHECKS:
                self.mark(Mark.SERVER_SILENT)
                self.send(Address.SERVERS, m.Kill(server.epoch))
                self._lose_server(server, "it stopped answering")
            else:
                self._tell(server, c.Ping())

    def _lose_server(self, server: Server, cause: str) -> None:
        del self.servers[server.epoch]
        for leg in sorted(server.legs):
            self._lose_leg(self.legs[leg], cause)

    def _choose(self, role: Role, leg: m.Submit) -> Server | None:
        sibling = self._chosen.get(role) if leg.sampling.choice and not leg.generated else None
        self._chosen[role] = self._choosers[role].choose(self._of_role(role), leg, sibling)
        return self._chosen[role]

    def _of_role(self, role: Role) -> list[Server]:
        return [server for server in self.servers.values() if server.role == role]

    def _remember(self, server: Server, leg: m.Submit) -> None:
        size = server.profile.tokens_per_block
        hashes = self._choosers[server.role].hashes(leg, size)
        shared = len(leg.prompt) // size if leg.sampling.choice else 0  # the first choice has brought these
        server.remember(hashes[shared:])

    def _tell(self, server: Server, message: m.Message) -> None:
        if server.epoch in self.servers:
            self.send(Address.SERVERS, c.Tell(server.epoch, message))


def _is_awaited(server: Server) -> bool:
    return bool(server.legs) or not server.is_accepting
