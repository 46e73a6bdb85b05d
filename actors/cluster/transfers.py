"""The transfer actor: gives each lease and each pull a deadline, and counts what has moved.

A deadline only asks the runner to stop. The blocks go back when the runner says that it has, or when it is dead.
"""

import math

from ...protocol import messages as m
from ...protocol.config.engine import EngineConfig
from ...protocol.marks import Mark
from ...protocol.messages import Address
from ..core import Core
from ..statistics import TransferCounters


class Transfers(Core):
    def __init__(self, config: EngineConfig) -> None:
        super().__init__()
        self.traffic = TransferCounters()
        self.deadlines: dict[str, tuple[float, int]] = {}  # each with its runner's epoch; the earliest first
        self._timeout = config.cache_transceiver_config.kv_transfer_timeout_ms / 1000

    @property
    def deadline(self) -> float:
        return next(iter(self.deadlines.values()))[0] if self.deadlines else math.inf

    def receive(self, message: m.Message) -> None:
        match message:
            case m.Lend(epoch, name) | m.Pull(epoch, name):
                self.deadlines[name] = self.now + self._timeout, epoch
                self.send(Address.SUPERVISOR, message)
            case m.Recall(name):
                self._cancel(name)
            case m.RunnerUp():
                self.deadlines.clear()
            case m.Tick():
                while self.deadline <= self.now:
                    self.mark(Mark.TRANSFER_TIMED_OUT)
                    self._cancel(next(iter(self.deadlines)))
            case m.Transferred():
                self._count(message)
                self.deadlines.pop(message.name, None)
                self.send(Address.SCHEDULER, message)
            case _:
                raise TypeError(message)

    def _cancel(self, name: str) -> None:
        if name in self.deadlines:
            self.send(Address.SUPERVISOR, m.Cancel(self.deadlines.pop(name)[1], name))

    def _count(self, done: m.Transferred) -> None:
        self.traffic.sent_bytes += done.sent
        self.traffic.received_bytes += done.received
        if done.failure and done.is_pull:
            self.mark(Mark.PULL_FAILED)
            self.traffic.failed_pulls += 1
            self.send(Address.CLIENTS, done)
