"""How an actor notices that a worker process or a server has stopped answering, and how often it tries again.

The supervisor, the guide and the router all use these. Like a core, they read no clock: the caller passes the time.
"""

import math
from collections.abc import Hashable
from dataclasses import dataclass

CHECKS_PER_TIMEOUT = 4


@dataclass
class _Wait:
    interval: float
    checks: int  # after so many without a sign of life, the peer has stalled
    next_check: float
    silent_checks: int = 0


class Watchdog:
    """Watches one peer, through all its restarts.

    Each life of the peer has a number, its epoch. Messages carry it, so that those of an earlier life can be dropped.
    A timeout is counted in checks and not read off the clock, so a pause of this process is not held against the peer.
    """

    def __init__(self) -> None:
        self.epoch = 0
        self.is_running = False
        self._waits: dict[Hashable, _Wait] = {}

    def start(self, epoch: int) -> None:
        self.epoch = epoch
        self.is_running = True

    def stop(self) -> None:
        """The peer is gone. Nothing is expected from it any more."""
        self.is_running = False
        self._waits.clear()

    def is_current(self, epoch: int) -> bool:
        return self.is_running and epoch == self.epoch

    def expect(self, answer: Hashable, now: float, timeout: float, checks: int = CHECKS_PER_TIMEOUT) -> None:
        """Start the timeout for an answer, or start it again. `answer` is any key that the caller chooses."""
        interval = timeout / checks
        self._waits[answer] = _Wait(interval, checks, now + interval)

    def is_expecting(self, answer: Hashable) -> bool:
        return answer in self._waits

    def stop_expecting(self, answer: Hashable) -> None:
        self._waits.pop(answer, None)

    def note_sign_of_life(self) -> None:
        """Forget the silence so far. The checks keep their rhythm."""
        for wait in self._waits.values():
            wait.silent_checks = 0

    @property
    def is_silent(self) -> bool:
        """Whether the latest check found an answer missing."""
        return any(wait.silent_checks for wait in self._waits.values())

    @property
    def deadline(self) -> float:
        """When to call `check`."""
        return min([wait.next_check for wait in self._waits.values()]) if self._waits else math.inf

    def check(self, now: float) -> bool:
        """Count the checks that are due, and return whether a timeout has run out."""
        for wait in self._waits.values():
            if wait.next_check <= now:
                wait.silent_checks += 1
                wait.next_check = now + wait.interval
        return any(wait.silent_checks >= wait.checks for wait in self._waits.values())


@dataclass
class Attempts:
    """The failures in a row of something that is tried again: a runner's start, a grammar or a request."""

    limit: int
    failures: int = 0

    def fail(self) -> None:
        self.failures += 1

    def succeed(self) -> None:
        self.failures = 0

    @property
    def exhausted(self) -> bool:
        return self.failures >= self.limit
