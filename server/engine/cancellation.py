"""Work on a request runs in a thread, which nothing can cancel. So it asks now and then whether it should go on."""

import contextlib
import enum
import itertools
import math
import sys
import time
from collections.abc import Iterator
from contextvars import ContextVar

import trio

from ...protocol.errors import RequestError

CALLS_PER_CHECK = 1024
TURN_SECONDS = 0.002
PAUSE_SECONDS = 0.00005

_deadline = ContextVar("deadline", default=math.inf)  # in this thread's CPU time
_turn_ends = ContextVar("turn_ends", default=0.0)


class Wait(enum.Enum):
    """What the work on a request may have to wait for."""

    IMAGE_WORKER = enum.auto()
    DOWNLOAD = enum.auto()
    ADAPTER = enum.auto()  # they are loaded one at a time, and perhaps from the hub


may_wait = ContextVar("may_wait", default=True)  # false in the threads that every request needs


class WouldWait(BaseException):
    """The work has to begin again, in a thread that is kept for such waits."""

    def __init__(self, wait: Wait) -> None:
        self.wait = wait


def announce_wait(wait: Wait) -> None:
    """Call this before the work has any effect, because it may be done again."""
    if not may_wait.get():
        raise WouldWait(wait)


class _OutOfTime(BaseException):
    """Not an Exception, so that nothing takes it for a template's refusal."""


def check_cancelled() -> None:
    """Raises if the task that waits for this thread was cancelled, or if the work's time is up."""
    now = time.thread_time()
    if now > _deadline.get():
        raise _OutOfTime
    if now > _turn_ends.get():
        # A thread that often drops the GIL for a moment is never asked to hand it over, and starves the event loop.
        time.sleep(PAUSE_SECONDS)
        _turn_ends.set(now + TURN_SECONDS)
    with contextlib.suppress(RuntimeError):  # the caller's thread, for which no task waits
        trio.from_thread.check_cancelled()


@contextlib.contextmanager
def cancellable() -> Iterator[None]:
    """For a library's code, which does not ask. A trace function asks for it, which halves its speed."""
    calls = itertools.count(1)

    def on_call(*_: object) -> None:
        if next(calls) % CALLS_PER_CHECK == 0:
            check_cancelled()

    outer = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(outer)


@contextlib.contextmanager
def cpu_time_limit(seconds: float) -> Iterator[None]:
    outer = _deadline.set(time.thread_time() + seconds)
    try:
        yield
    except _OutOfTime:
        raise RequestError(f"reading the request took more than {seconds:g} s of CPU time; make it smaller") from None
    finally:
        _deadline.reset(outer)
