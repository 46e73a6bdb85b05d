"""The supervisor: keeps a runner alive. All that passes between the scheduler and the runner passes through here."""

import math
from enum import Enum, auto

from ...protocol import messages as m
from ...protocol.config.engine import EngineConfig
from ...protocol.marks import Mark
from ...protocol.messages import Address
from ...protocol.model import ModelSpec
from ..core import Core

# Silence is counted in checks, not read off the clock, so a pause of this process is not held against the runner.
CHECKS_PER_TIMEOUT = 4
PROBES_PER_TIMEOUT = 16
LEAST_START_TIMEOUT = 30.0  # importing a large library holds up the runner's heartbeat
MOST_FAILED_STARTS = 3
RESTART_DELAY = 1.0


class Phase(Enum):
    ABSENT = auto()
    STARTING = auto()
    UP = auto()
    DYING = auto()  # it has failed or been killed, and its memory is not free until it has exited
    GIVEN_UP = auto()


class Supervisor(Core):
    def __init__(self, model: ModelSpec, config: EngineConfig) -> None:
        super().__init__()
        self.model = model
        self.config = config
        self.phase = Phase.ABSENT
        self.epoch = 0
        self._first: m.Ready | None = None  # what the first runner said of itself; each later one must be like it
        self._owed = 0  # steps, swaps, probes and cancellations that the runner has not reported
        self._transfers: dict[str, bool] = {}  # each with whether it was cancelled; until then, a peer sets the pace
        self._silent_checks = 0
        self._next_check = -math.inf
        self._failed_starts = 0
        self._cause: str | None = None

    @property
    def deadline(self) -> float:
        return self._next_check

    @property
    def healthy(self) -> bool:
        return self.phase is Phase.UP and not self._silent_checks

    def receive(self, message: m.Message) -> None:
        match message:
            case m.Step(epoch) | m.Swap(epoch) if epoch == self.epoch and self.phase is Phase.UP:
                self._demand(message)
            case m.Sample(self.epoch) if self.phase is Phase.UP:
                self.send(Address.RUNNER, message)
            case m.Lend(self.epoch, name) | m.Pull(self.epoch, name) if self.phase is Phase.UP:
                self.send(Address.RUNNER, message)
                self._transfers[name] = False
                if self._next_check == math.inf:
                    self._watch()
            case m.Cancel(self.epoch, name) if self.phase is Phase.UP and name in self._transfers:
                self._transfers[name] = True
                self._demand(message)
            case m.Heard(self.epoch, m.Exited(cause)) if self.phase is not Phase.GIVEN_UP:
                self._exited(cause)
            case m.Heard(self.epoch, word) if self.phase in (Phase.STARTING, Phase.UP):
                self._hear(word)
            case m.Step() | m.Sample() | m.Swap() | m.Lend() | m.Pull() | m.Cancel() | m.Heard():
                self.mark(Mark.OLD_EPOCH_IGNORED)
            case m.Tick() if self.phase is Phase.ABSENT:
                self.epoch += 1
                self.phase = Phase.STARTING
                self._cause = None
                layout = self._first.layout if self._first else None
                self.send(Address.RUNNER, m.Start(self.epoch, self.model, self.config, layout))
                self._watch()
            case m.Tick() if self.phase is Phase.UP and not self._owed:
                self.mark(Mark.RUNNER_PROBED)
                self._demand(m.Probe())
            case m.Tick():
                self._check()
            case _:
                raise TypeError(message)

    def _demand(self, message: m.Message) -> None:
        self.send(Address.RUNNER, message)
        self._owed += 1
        if self._owed == 1:
            self._watch()

    def _hear(self, word: m.Message) -> None:
        match word:
            case m.StepDone() | m.Swapped():
                self._owed -= 1
                self.send(Address.SCHEDULER, word)
            case m.Transferred(name):
                self._owed -= self._transfers.pop(name)
                self.send(Address.TRANSFERS, word)
                if self._owed:
                    return  # it says nothing of the steps' progress
            case m.Alive():
                self._owed -= 1
                if self._owed:
                    return  # nor does this
            case m.Loading() | m.Warned():
                self.send(Address.CLIENTS, word)
            case m.Ready():
                self._welcome(word)
            case m.Failed(cause):
                self._dismiss(cause)
        self._watch()

    def _welcome(self, ready: m.Ready) -> None:
        self._first = self._first or ready
        if difference := _difference(self._first, ready):
            self.mark(Mark.REPLACEMENT_DIFFERED)
            self._dismiss(difference)
            return
        self.phase = Phase.UP
        self._failed_starts = 0
        self._transfers = {}
        runner = m.RunnerUp(self.epoch, ready.layout, ready.arithmetic, ready.kv_port, ready.fingerprint)
        self.send(Address.SCHEDULER, runner)

    def _watch(self, silent_checks: int = 0) -> None:
        self._silent_checks = silent_checks
        if self._owed or self.phase is not Phase.UP:
            self._next_check = self.now + self._timeout / CHECKS_PER_TIMEOUT
        elif self._transfers:
            self._next_check = self.now + self._timeout / PROBES_PER_TIMEOUT
        else:
            self._next_check = math.inf  # an idle runner is left alone

    @property
    def _timeout(self) -> float:
        return max(self.config.stall_timeout, 0 if self.phase is Phase.UP else LEAST_START_TIMEOUT)

    def _check(self) -> None:
        if self._silent_checks + 1 < CHECKS_PER_TIMEOUT:
            self._watch(self._silent_checks + 1)
        elif self.phase is Phase.DYING:
            self._give_up(f"{self._cause}, and it cannot be killed")
        else:
            self.mark(Mark.RUNNER_STALLED)
            self._dismiss(f"the runner made no progress for {self._timeout:g} s")
            self._watch()

    def _dismiss(self, cause: str) -> None:
        if self.phase is Phase.UP:
            self._announce(m.RunnerLost(cause))
        else:
            self._failed_starts += 1
        self.phase = Phase.DYING
        self._cause = cause
        self._owed = 0
        self.send(Address.RUNNER, m.Kill(self.epoch))

    def _exited(self, cause: str) -> None:
        if self.phase is not Phase.DYING:
            self.mark(Mark.RUNNER_DIED)
            self._dismiss(cause)
        if self._first is None:  # the first start failed, and the cause is in what the user gave us
            self._give_up(f"{self._cause}")
        elif self._failed_starts == MOST_FAILED_STARTS:
            self._give_up(f"the runner cannot be restarted: {self._cause}")
        else:
            if self._failed_starts:
                self.mark(Mark.RESTART_FAILED)
            self.phase = Phase.ABSENT
            self._next_check = self.now + self._failed_starts * RESTART_DELAY

    def _give_up(self, cause: str) -> None:
        self.mark(Mark.GAVE_UP)
        self.phase = Phase.GIVEN_UP
        self._next_check = math.inf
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
