"""The router stands where an engine has its scheduler, and has servers do the work.

A sequence is sent on as subrequests: one token on a context server, which leases its blocks, then the rest on a
generation server, which pulls them. Each carries the tokens so far, so whatever breaks one, the next goes on.
"""

import itertools
import math
from collections import deque
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from msgspec import structs
from sortedcontainers import SortedKeyList

from ...protocol import messages as m
from ...protocol.config.router import Role, RouterConfig
from ...protocol.marks import Mark
from ...protocol.messages import Address, Ending
from ...protocol.messages import cluster as c
from ...protocol.sampling import Scored
from ..core import Core
from ..scheduler.sequence import MAX_RECENTLY_ENDED, Progress
from ..workers.watchdog import Attempts
from .policies import LoadBalancer, RemoteServer

PING_INTERVAL = 1.0
PING_CHECKS = 6  # a silent server is pinged five times, and given up at the next check
ANY_MESSAGE = "any message"  # the watchdog's one key
DEFAULT_LOCAL_PREFILL = 128  # tokens, unless the configuration says otherwise


class RemoteLease(NamedTuple):
    """The blocks that a context server keeps for a generation server to pull."""

    server: RemoteServer
    name: str


@dataclass(eq=False)
class RoutedSequence:
    submit: m.Submit
    expires: float
    attempts: Attempts  # one fails with a generation server; a token starts the count again
    generated: list[int] = field(default_factory=list)
    # These are held until a subrequest has got through the whole prompt.
    prompt_logprobs: list[Scored] = field(default_factory=list)
    subrequest: int = 0
    server: RemoteServer | None = None  # of the subrequest; None while it waits for one
    destination: RemoteServer | None = None  # during a context subrequest
    lease: RemoteLease | None = None
    gives_up_at: float = math.inf  # with the context server, or with waiting for any server
    answered: bool = False
    version: m.WeightsVersion | None = None  # on the latest server that has answered, if its weights can be updated

    @property
    def deadline(self) -> tuple[float, int]:
        return min(self.expires, self.gives_up_at), self.submit.sequence

    @property
    def progress(self) -> Progress:
        """A router learns nothing about the prompt before the first token."""
        prompt = len(self.submit.prompt)
        computed = prompt if self.generated else 0
        return Progress(self.submit.sequence, prompt, cached=0, computed=computed, generated=len(self.generated))

    def remaining(self) -> m.Submit:
        """What is left to do. The router itself makes the text and keeps the timeout."""
        submit = self.submit.with_sampling(prompt_logprobs=None) if self.generated else self.submit
        text = submit.text if submit.task.beams else m.TextOptions(detokenize=False)  # a search heeds stop strings
        generated = tuple(self.generated)
        digest = self.version.digest if self.version and generated else None
        return structs.replace(submit, text=text, timeout=None, generated=generated, weights_digest=digest)


class Router(Core):
    def __init__(self, config: RouterConfig, name: str) -> None:
        """`name` tells its leases from those of any other router."""
        super().__init__()
        self.config = config
        self._name = name
        self.servers: dict[int, RemoteServer] = {}  # by epoch
        self.sequences: dict[int, RoutedSequence] = {}  # by sequence
        self.subrequests: dict[int, RoutedSequence] = {}
        self.waiting: dict[RoutedSequence, None] = {}  # that no generation server can take
        self.deadlines = SortedKeyList(key=attrgetter("deadline"))
        self.recently_ended: deque[Progress] = deque(maxlen=MAX_RECENTLY_ENDED)  # the latest first
        self._balancers = {
            "CONTEXT": LoadBalancer(config.context_policy),
            "GENERATION": LoadBalancer(config.generation_policy),
        }
        self._chosen: dict[str, RemoteServer | None] = {}  # last, by role
        self._subrequest_ids = itertools.count(1)
        self._deltas: list[m.Delta] = []

    @property
    def deadline(self) -> float:
        first_expiry = self.deadlines[0].deadline[0] if self.deadlines else math.inf
        return min([first_expiry, *(server.watchdog.deadline for server in self.servers.values())])

    def receive(self, message: m.Message) -> None:
        match message:
            case m.Submit(sequence):
                expires = self.now + (message.timeout or math.inf)
                routed = RoutedSequence(message, expires, Attempts(self.config.max_retries + 1))
                self.sequences[sequence] = routed
                self.deadlines.add(routed)
                self.send(Address.OUTPUT, message)
                self._dispatch(routed)
            case m.Abort(sequence, ending) if sequence in self.sequences:
                self._end(self.sequences[sequence], m.Delta(sequence, ending=ending))
            case m.Incoming(epoch, c.Joined() as joined):
                self._on_joined(epoch, joined)
            case m.Incoming(epoch) if epoch in self.servers:
                self._on_server_message(self.servers[epoch], message.message)
            case m.Abort() | m.Incoming():
                pass
            case m.Tick():
                self._expire()
                for server in list(self.servers.values()):
                    if server.watchdog.deadline <= self.now:
                        self._check(server)
            case _:
                raise TypeError(message)

    def act(self) -> None:
        while self.waiting and self._dispatch(next(iter(self.waiting))):
            pass
        if self._deltas:
            self.send(Address.OUTPUT, m.Deltas(tuple(self._deltas)))
            self._deltas = []

    # Subrequests.

    def _dispatch(self, routed: RoutedSequence) -> bool:
        remaining = routed.remaining()
        if not (destination := self._choose("GENERATION", remaining)):
            self._wait_for_a_server(routed)
            return False
        self.waiting.pop(routed, None)
        context = None
        if isinstance(remaining.task, m.Generate) and self._needs_context(destination, remaining):
            task = m.Generate(len(remaining.generated) + 1, remaining.task.sampling)
            first_token = structs.replace(remaining, task=task)
            context = self._choose("CONTEXT", first_token)
        self._remember(destination, remaining)
        if context:
            routed.destination = destination
            routed.lease = RemoteLease(context, f"{self._name}/{next(self._subrequest_ids)}")
            destination.expected += 1
            self._remember(context, remaining)
            self._send_subrequest(routed, context, structs.replace(first_token, lease=routed.lease.name))
        else:
            self._send_subrequest(routed, destination, remaining)
        return True

    def _needs_context(self, destination: RemoteServer, remaining: m.Submit) -> bool:
        hashes = self._balancers["GENERATION"].hashes(remaining, destination.profile.tokens_per_block)
        cached = destination.cached_tokens(hashes)
        uncached = len(remaining.prompt) + len(remaining.generated) - cached
        limit = self.config.max_local_prefill_length
        if limit is None:
            limit = min(cached, DEFAULT_LOCAL_PREFILL)
        if cached and uncached <= limit:
            self.mark(Mark.CONTEXT_SKIPPED)
            return False
        return True

    def _hand_over(self, routed: RoutedSequence, source: m.KvSource | None) -> None:
        """The context subrequest is over. Without a source, the generation server computes the prompt itself."""
        destination = routed.destination
        remaining = structs.replace(routed.remaining(), source=source)
        self._withdraw(routed, keep_lease=source is not None)
        self.mark(Mark.HANDED_OVER if source else Mark.CONTEXT_GIVEN_UP)
        candidates = self._of_role("GENERATION")
        if destination := self._balancers["GENERATION"].choose(candidates, remaining, destination):
            self._send_subrequest(routed, destination, remaining)
        else:
            self._withdraw(routed)
            self._wait_for_a_server(routed)

    def _send_subrequest(self, routed: RoutedSequence, server: RemoteServer, submit: m.Submit) -> None:
        routed.subrequest = next(self._subrequest_ids)
        routed.server = server
        routed.prompt_logprobs = []
        self.subrequests[routed.subrequest] = routed
        server.subrequests.add(routed.subrequest)
        self._give_up_after(routed, self.config.request_timeout if routed.destination else math.inf)
        self._send_to(server, structs.replace(submit, sequence=routed.subrequest))

    def _withdraw(self, routed: RoutedSequence, keep_lease: bool = False) -> None:
        """Release all that the sequence has on any server."""
        if server := routed.server:
            del self.subrequests[routed.subrequest]
            if routed.subrequest in server.subrequests:
                server.subrequests.remove(routed.subrequest)
                self._send_to(server, m.Abort(routed.subrequest, m.CANCELLED))
        if routed.destination:
            routed.destination.expected -= 1
        routed.server = None
        routed.destination = None
        if not keep_lease:
            self._recall(routed)

    def _recall(self, routed: RoutedSequence) -> None:
        if routed.lease:
            self._send_to(routed.lease.server, m.Recall(routed.lease.name))
            routed.lease = None

    def _on_delta(self, routed: RoutedSequence, server: RemoteServer, delta: m.Delta) -> None:
        ending = delta.ending
        submit = routed.submit
        if ending:
            server.subrequests.remove(routed.subrequest)
        if ending and ending.elsewhere:
            self._on_subrequest_lost(routed, str(ending.cause))
            return
        if submit.task.beams and routed.destination:  # the context server's token is of no use to a search
            if ending:
                is_computed = bool(delta.tokens)
                self._hand_over(routed, self._source(routed, server, len(submit.prompt)) if is_computed else None)
            return
        if delta.version and not routed.generated:
            routed.version = delta.version
        is_context_done = bool(routed.destination and ending and ending.reason == "length")
        if is_context_done and routed.version and not routed.generated and submit.task.max_tokens > 1:
            # The other server may have other weights. It is left to make the first token again, and so makes them all.
            self._hand_over(routed, self._source(routed, server, len(submit.prompt)))
            return
        routed.prompt_logprobs += delta.prompt_logprobs
        delta = structs.replace(delta, sequence=submit.sequence, prompt_logprobs=(), version=None)
        if routed.generated or not (delta.tokens or delta.pooled):
            delta = structs.replace(delta, cached_tokens=0, queued=0.0)
        else:
            delta = structs.replace(delta, prompt_logprobs=tuple(routed.prompt_logprobs), version=routed.version)
        if delta.tokens:
            routed.generated += delta.tokens
            routed.attempts.succeed()
        has_more_to_do = len(routed.generated) < submit.task.max_tokens
        if is_context_done and has_more_to_do:
            self._deltas.append(structs.replace(delta, ending=None))
            self._hand_over(routed, self._source(routed, server, len(submit.prompt) + len(routed.generated) - 1))
        elif ending:
            self._remember(server, routed.remaining())
            self._end(routed, delta)
        else:
            if delta.tokens or not routed.answered:
                self._deltas.append(delta)
            if delta.tokens or submit.task.beams:  # the pull is over, one way or the other
                self._recall(routed)
        routed.answered = True

    def _source(self, routed: RoutedSequence, context: RemoteServer, computed: int) -> m.KvSource:
        assert routed.lease and context.status
        return m.KvSource(context.status.kv_host or context.host, context.status.kv_port, routed.lease.name, computed)

    def _on_declined(self, routed: RoutedSequence, server: RemoteServer) -> None:
        """The server gets no more until it has answered the next ping."""
        self.mark(Mark.SUBREQUEST_DECLINED)
        server.status = server.status and structs.replace(server.status, accepting=False)
        self._withdraw(routed)
        self._dispatch(routed)

    def _on_subrequest_lost(self, routed: RoutedSequence, cause: str) -> None:
        if routed.destination:
            self._hand_over(routed, None)
            return
        self._withdraw(routed)
        routed.attempts.fail()
        if routed.attempts.exhausted:
            self.mark(Mark.OUT_OF_RETRIES)
            self._fail(routed, f"the request lost its server {routed.attempts.failures} times in a row: {cause}")
        else:
            self.mark(Mark.RESUMED_ELSEWHERE)
            self._dispatch(routed)

    # Waiting and ending.

    def _wait_for_a_server(self, routed: RoutedSequence) -> None:
        if routed not in self.waiting:
            self.mark(Mark.WAITED_FOR_A_SERVER)
            self.waiting[routed] = None
            self._give_up_after(routed, self.config.request_timeout)

    def _give_up_after(self, routed: RoutedSequence, seconds: float) -> None:
        self.deadlines.remove(routed)
        routed.gives_up_at = self.now + seconds
        self.deadlines.add(routed)

    def _expire(self) -> None:
        while self.deadlines and (routed := self.deadlines[0]).deadline[0] <= self.now:
            if routed.expires <= self.now:
                self._end(routed, m.Delta(routed.submit.sequence, ending=Ending("timeout")))
            elif routed.destination:
                self._hand_over(routed, None)
            else:
                self._fail(routed, f"no generation server could take it for {self.config.request_timeout:g} s")

    def _fail(self, routed: RoutedSequence, cause: str) -> None:
        self._end(routed, m.Delta(routed.submit.sequence, ending=Ending("error", cause)))

    def _end(self, routed: RoutedSequence, last: m.Delta) -> None:
        """Every sequence ends here."""
        self._withdraw(routed)
        del self.sequences[routed.submit.sequence]
        self.recently_ended.appendleft(routed.progress)
        self.waiting.pop(routed, None)
        self.deadlines.remove(routed)
        self._deltas.append(last)

    # Servers.

    def _on_joined(self, epoch: int, joined: c.Joined) -> None:
        _, role = self.config.servers[joined.server]
        server = RemoteServer(joined.server, role, joined.host, joined.profile)
        server.watchdog.start(epoch)
        self.servers[epoch] = server
        self._watch(server)

    def _on_server_message(self, server: RemoteServer, message: m.Message) -> None:
        server.watchdog.note_sign_of_life()
        match message:
            case m.Deltas(deltas):
                for delta in deltas:
                    if routed := self.subrequests.get(delta.sequence):
                        self._on_delta(routed, server, delta)
            case c.Declined(subrequest) if subrequest in self.subrequests:
                self._on_declined(self.subrequests[subrequest], server)
            case c.ServerStatus():
                if server.status and server.status.epoch != message.epoch:
                    server.blocks.clear()
                server.status = message
                if not message.accepting:
                    self._watch(server)
            case m.Exited(cause):
                self._on_server_lost(server, cause)

    def _watch(self, server: RemoteServer) -> None:
        if not server.watchdog.is_expecting(ANY_MESSAGE):
            server.watchdog.expect(ANY_MESSAGE, self.now, PING_CHECKS * PING_INTERVAL, PING_CHECKS)

    def _check(self, server: RemoteServer) -> None:
        """A server is pinged only while it has work, refuses work, or may not have got all that it was sent."""
        has_got_all = server.was_pinged_last and not server.watchdog.is_silent
        if server.is_accepting and not server.subrequests and has_got_all:
            server.watchdog.stop_expecting(ANY_MESSAGE)
        elif server.watchdog.check(self.now):
            self.mark(Mark.SERVER_SILENT)
            self.send(Address.SERVERS, m.Kill(server.watchdog.epoch))
            self._on_server_lost(server, "it stopped answering")
        else:
            self._send_to(server, c.Ping())

    def _on_server_lost(self, server: RemoteServer, cause: str) -> None:
        del self.servers[server.watchdog.epoch]
        server.watchdog.stop()
        for subrequest in sorted(server.subrequests):
            self._on_subrequest_lost(self.subrequests[subrequest], cause)

    def _choose(self, role: Role, subrequest: m.Submit) -> RemoteServer | None:
        sibling = self._chosen.get(role) if subrequest.task.sampling.choice and not subrequest.generated else None
        self._chosen[role] = self._balancers[role].choose(self._of_role(role), subrequest, sibling)
        return self._chosen[role]

    def _of_role(self, role: Role) -> list[RemoteServer]:
        return [server for server in self.servers.values() if server.role == role]

    def _remember(self, server: RemoteServer, subrequest: m.Submit) -> None:
        size = server.profile.tokens_per_block
        hashes = self._balancers[server.role].hashes(subrequest, size)
        # The request's first choice has brought the prompt's blocks.
        shared = len(subrequest.prompt) // size if subrequest.task.sampling.choice else 0
        server.remember(hashes[shared:])

    def _send_to(self, server: RemoteServer, message: m.Message) -> None:
        if server.watchdog.is_running:
            server.was_pinged_last = isinstance(message, c.Ping)
            self._watch(server)
            self.send(Address.SERVERS, c.Outgoing(server.watchdog.epoch, message))
