"""The supervisor keeps a runner alive. All work for the runner passes through it, and so does every reply.

It also knows which weights the runner has and where their files are, so that a replacement comes back with them.
"""

import itertools
import math
from enum import Enum, auto

from msgspec import structs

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
    m.JointStep: Address.SCHEDULER,
    m.Swap: Address.SCHEDULER,
    m.Lend: Address.TRANSFERS,
    m.Pull: Address.TRANSFERS,
}
FIRST_VERSION = "0"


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
        self.version = FIRST_VERSION
        self._is_asleep = False
        self._reload: m.Reload | None = None  # that has been asked for, and not answered
        self._has_announced_reload = False
        self._pool_epoch = 0  # work is addressed to a pool, and one runner has a new pool after each reload
        self._watchdog = Watchdog()
        self._starts = Attempts(MAX_FAILED_STARTS)
        self._expected: m.Ready | None = None  # each later runner must be like the first, with the latest update
        self._kv_port = 0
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
        elif isinstance(message, m.Reload):
            self._reload = message
        elif isinstance(message, m.Incoming) and self._watchdog.is_current(message.epoch):
            self._on_runner_message(message.message)
        elif not isinstance(message, m.Incoming | m.RunnerWork):
            raise TypeError(message)
        elif isinstance(message, m.Incoming) or message.epoch != self._pool_epoch:
            self.mark(Mark.OLD_EPOCH_IGNORED)
        elif self.state is RunnerState.UP:
            self._forward(message)

    def act(self) -> None:
        if self._reload:
            self._advance_reload(self._reload)

    # Requests and replies.

    def _forward(self, work: m.RunnerWork) -> None:
        match work:
            case m.Sample() | m.ProcessedLogits():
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
            case m.RawLogits():
                self.send(Address.PROCESSORS, message)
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
        elif isinstance(request, m.Reload) and isinstance(reply.body, m.Reloaded):
            self._on_reloaded(request, reply.body)

    # Reloading.

    def _advance_reload(self, reload: m.Reload) -> None:
        """The runner gets it once it has answered all else, so that no copy of blocks is under way."""
        if self.state is RunnerState.GIVEN_UP:
            self._answer_reload(m.Reloaded(refusal=self._failure, is_runner_lost=True))
        if self.state is not RunnerState.UP:
            return
        assert self._expected
        if not self._has_announced_reload:
            self._has_announced_reload = True
            self._pool_epoch += 1
            self.send(Address.SCHEDULER, m.RunnerLost("it reloads"))
            if self._unanswered:
                self.mark(Mark.RELOAD_WAITED_FOR_COPIES)
            for name in self._transfer_ids:
                self._forward(m.Cancel(self._pool_epoch, name))
        if not self._unanswered:
            self._time(self._request(structs.replace(reload, fingerprint=self._expected.fingerprint)))

    def _on_reloaded(self, reload: m.Reload, reloaded: m.Reloaded) -> None:
        assert self._expected
        if reloaded.refusal:
            self.mark(Mark.RELOAD_REFUSED)
        else:
            self._is_asleep = reload.asleep
            if reload.update:
                self.model = reload.update
                self.version = reload.version
                self._expected = structs.replace(self._expected, fingerprint=reloaded.fingerprint)
        self._announce_pool(is_reloaded=True)
        self._answer_reload(reloaded)

    def _answer_reload(self, reloaded: m.Reloaded) -> None:
        self._reload = None
        self._has_announced_reload = False
        self.send(Address.SCHEDULER, reloaded)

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
        if self.state is RunnerState.UP and not self._reload:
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
        self._pool_epoch += 1
        layout = self._expected.layout if self._expected else None
        self.send(Address.RUNNER, m.Start(self.epoch, self.model, self.config, layout, asleep=self._is_asleep))
        self._restart_timers()

    def _on_ready(self, ready: m.Ready) -> None:
        self._expected = self._expected or ready
        if self._is_asleep:  # it has read no weights, and will check them when it wakes
            self.mark(Mark.REPLACED_WHILE_ASLEEP)
            ready = structs.replace(ready, fingerprint=self._expected.fingerprint)
        if difference := _difference(self._expected, ready):
            self.mark(Mark.REPLACEMENT_DIFFERED)
            self._kill(difference)
            return
        self.state = RunnerState.UP
        self._starts.succeed()
        self._kv_port = ready.kv_port
        self._announce_pool(is_reloaded=False)

    def _announce_pool(self, is_reloaded: bool) -> None:
        """Nothing will use it while the runner is asleep, since the scheduler then holds."""
        ready = self._expected
        assert ready
        version = m.WeightsVersion(self.version, ready.fingerprint.digest)
        runner = m.RunnerUp(
            self._pool_epoch,
            ready.layout,
            ready.arithmetic,
            self._kv_port,
            ready.fingerprint,
            ready.on_gpu,
            version if self.config.enable_weight_updates else None,
            is_reloaded,
            ready.adaptable,
        )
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
        self._has_announced_reload = False
        if any(isinstance(request, m.Reload) for request in self._unanswered.values()):
            self.mark(Mark.DIED_WHILE_RELOADING)
            self._answer_reload(m.Reloaded(refusal=f"{cause}; the engine goes on as before", is_runner_lost=True))
        self._unanswered.clear()
        self._timed.clear()
        self._transfer_ids.clear()
        self._probe_at = math.inf
        self.send(Address.RUNNER, m.Kill(self.epoch))

    def _on_exit(self, cause: str) -> None:
        if self.state is not RunnerState.DYING:
            self.mark(Mark.RUNNER_DIED)
            self._kill(cause)
        if self._expected is None:  # the first start failed, and the cause is in what the user gave us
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
        self._failure = cause
        self._watchdog.stop()
        self._announce(m.Failed(cause))
        self.send(Address.BEAMS, m.Failed(cause))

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
