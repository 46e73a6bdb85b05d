"""The supervisor keeps a runner alive. All work for the runner passes through it, and so does every reply."""

import itertools
import math
from enum import Enum, auto

from ...protocol import messages as m
from ...protocol.config.engine import EngineConfig
from ...protocol.marks import Mark
from ...protocol.messages import Address
from ...protocol.model_info import ModelInfo
from ..core import Core
from .watchdog import Attempts, Watchdog

PROBES_PER_TIMEOUT = 16
MIN_START_TIMEOUT = 30.0  # importing a large library holds up the runner's heartbeat
MAX_FAILED_STARTS = 3
RESTART_DELAY = 1.0
PROGRESS = "progress"  # the watchdog's one key: a runner may take any time, as long as it advances

# Which actor gets the reply to each kind of request.
REPLY_TO: dict[type[m.Message], Address] = {
    m.Step: Address.SCHEDULER,
    m.Swap: Address.SCHEDULER,
    m.Lend: Address.TRANSFERS,
    m.Pull: Address.TRANSFERS,
}
ADDRESSED_BY_EPOCH = m.Incoming | m.RunnerWork


class RunnerState(Enum):
    ABSENT = auto()
    STARTING = auto()
    UP = auto()
    DYING = auto()  # it has failed or been killed, and its memory is not free until it has exited
    GIVEN_UP = auto()


class Supervisor(Core):
    def __init__(self, model: ModelInfo, config: EngineConfig) -> None:
        super().__init__()
        self.model = model
        self.config = config
        self.state = RunnerState.ABSENT
        self._watchdog = Watchdog()
        self._starts = Attempts(MAX_FAILED_STARTS)
        self._first_ready: m.Ready | None = None  # each later runner must be like the first
        self._request_ids = itertools.count(1)
        self._unanswered: dict[int, m.Message] = {}  # the body of each request, by its id
        self._timed: set[int] = set()  # of those, all but the transfers whose pace a peer sets
        self._transfer_ids: dict[str, int] = {}
        self._start_at = -math.inf
        self._probe_at = math.inf
        self._failure: str | None = None  # why the runner is dying

    @property
    def epoch(self) -> int:
        return self._watchdog.epoch

    @property
    def deadline(self) -> float:
        return min(self._start_at, self._probe_at, self._watchdog.deadline)

    @property
    def healthy(self) -> bool:
        return self.state is RunnerState.UP and not self._watchdog.is_silent

    def receive(self, message: m.Message) -> None:
        if isinstance(message, m.Tick):
            self._on_tick()
        elif not isinstance(message, ADDRESSED_BY_EPOCH):
            raise TypeError(message)
        elif not self._watchdog.is_current(message.epoch):
            self.mark(Mark.OLD_EPOCH_IGNORED)
        elif isinstance(message, m.Incoming):
            self._on_runner_message(message.message)
        elif self.state is RunnerState.UP:
            self._forward(message)

    # Requests and replies.

    def _forward(self, work: m.RunnerWork) -> None:
        match work:
            case m.Sample():
                self.send(Address.RUNNER, work)
            case m.Cancel(name=name):
                if name in self._transfer_ids:
                    self.send(Address.RUNNER, work)
                    self._time(self._transfer_ids[name])  # no peer can hold up the reply now
            case m.Lend(name=name) | m.Pull(name=name):
                is_idle = not self._unanswered
                self._transfer_ids[name] = self._request(work)
                if is_idle:
                    self._restart_timers()
            case _:
                self._time(self._request(work))

    def _request(self, body: m.RequestBody) -> int:
        request_id = next(self._request_ids)
        self._unanswered[request_id] = body
        self.send(Address.RUNNER, m.RunnerRequest(request_id, body))
        return request_id

    def _time(self, request_id: int) -> None:
        """The runner must show progress until it has replied to this request."""
        self._timed.add(request_id)
        if not self._watchdog.is_expecting(PROGRESS):
            self._restart_timers()

    def _on_runner_message(self, message: m.Message) -> None:
        if isinstance(message, m.Exited):
            self._on_exit(message.cause)
            return
        if self.state is RunnerState.DYING:
            return
        match message:
            case m.RunnerReply():
                self._on_reply(message)
                if self._timed and isinstance(message.body, m.Transferred | m.Alive):
                    return  # side threads send these, so they say nothing of the steps' progress
            case m.Loading() | m.Warned():
                self.send(Address.CLIENTS, message)
            case m.Ready():
                self._on_ready(message)
            case m.Failed(cause):
                self._kill(cause)
        self._restart_timers()

    def _on_reply(self, reply: m.RunnerReply) -> None:
        request = self._unanswered.pop(reply.id)
        self._timed.discard(reply.id)
        if isinstance(reply.body, m.Transferred):
            del self._transfer_ids[reply.body.name]
        if address := REPLY_TO.get(type(request)):
            self.send(address, reply.body)

    # Timers.

    def _restart_timers(self) -> None:
        """A busy runner must show progress, one that has only transfers is probed, and an idle one is left alone."""
        self._probe_at = math.inf
        if self._timed or self.state is not RunnerState.UP:
            self._watchdog.expect(PROGRESS, self.now, self._timeout)
            return
        self._watchdog.stop_expecting(PROGRESS)
        if self._transfer_ids:
            self._probe_at = self.now + self._timeout / PROBES_PER_TIMEOUT

    @property
    def _timeout(self) -> float:
        if self.state is RunnerState.UP:
            return self.config.stall_timeout
        return max(self.config.stall_timeout, MIN_START_TIMEOUT)

    def _on_tick(self) -> None:
        if self._start_at <= self.now:
            self._start()
        elif self._probe_at <= self.now:
            self.mark(Mark.RUNNER_PROBED)
            self._time(self._request(m.Probe()))
        elif self._watchdog.check(self.now):
            self._on_stall()

    # A runner's life.

    def _start(self) -> None:
        self._start_at = math.inf
        self.state = RunnerState.STARTING
        self._watchdog.start(self.epoch + 1)
        layout = self._first_ready.layout if self._first_ready else None
        self.send(Address.RUNNER, m.Start(self.epoch, self.model, self.config, layout))
        self._restart_timers()

    def _on_ready(self, ready: m.Ready) -> None:
        self._first_ready = self._first_ready or ready
        if difference := _difference(self._first_ready, ready):
            self.mark(Mark.REPLACEMENT_DIFFERED)
            self._kill(difference)
            return
        self.state = RunnerState.UP
        self._starts.succeed()
        runner = m.RunnerUp(self.epoch, ready.layout, ready.arithmetic, ready.kv_port, ready.fingerprint, ready.on_gpu)
        self.send(Address.SCHEDULER, runner)

    def _on_stall(self) -> None:
        if self.state is RunnerState.DYING:
            self._give_up(f"{self._failure}, and it cannot be killed")
            return
        self.mark(Mark.RUNNER_STALLED)
        self._kill(f"the runner made no progress for {self._timeout:g} s")
        self._restart_timers()

    def _kill(self, cause: str) -> None:
        if self.state is RunnerState.UP:
            self._announce(m.RunnerLost(cause))
        else:
            self._starts.fail()
        self.state = RunnerState.DYING
        self._failure = cause
        self._unanswered.clear()
        self._timed.clear()
        self._transfer_ids.clear()
        self._probe_at = math.inf
        self.send(Address.RUNNER, m.Kill(self.epoch))

    def _on_exit(self, cause: str) -> None:
        if self.state is not RunnerState.DYING:
            self.mark(Mark.RUNNER_DIED)
            self._kill(cause)
        if self._first_ready is None:  # the first start failed, and the cause is in what the user gave us
            self._give_up(f"{self._failure}")
        elif self._starts.exhausted:
            self._give_up(f"the runner cannot be restarted: {self._failure}")
        else:
            if self._starts.failures:
                self.mark(Mark.RESTART_FAILED)
            self.state = RunnerState.ABSENT
            self._watchdog.stop()
            self._start_at = self.now + self._starts.failures * RESTART_DELAY

    def _give_up(self, cause: str) -> None:
        self.mark(Mark.GAVE_UP)
        self.state = RunnerState.GIVEN_UP
        self._watchdog.stop()
        self._announce(m.Failed(cause))

    def _announce(self, message: m.Message) -> None:
        self.send(Address.SCHEDULER, message)
        self.send(Address.CLIENTS, message)


def _difference(first: m.Ready, later: m.Ready) -> str | None:
    """Why a later runner could give other tokens than the first."""
    if later.fingerprint != first.fingerprint:
        return "the checkpoint's files have changed since the engine started; start it again to serve the new ones"
    if later.arithmetic != first.arithmetic:
        return f"it would compute with {later.arithmetic}, and its predecessor computed with {first.arithmetic}"
    return None
