"""The runner's heartbeat, which keeps the supervisor from taking a slow step for a stuck one."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from ...protocol.messages import Heartbeat
from .wire import ParentConnection

BEATS_PER_TIMEOUT = 16


class HeartbeatThread:
    """Sends a `Heartbeat` whenever the work that it watches has advanced."""

    def __init__(self, parent: ParentConnection, stall_timeout: float) -> None:
        self._parent = parent
        self._interval = min(stall_timeout / BEATS_PER_TIMEOUT, 1.0)
        self._busy = threading.Event()
        self._progress: Callable[[], float] = time.process_time
        threading.Thread(target=self._beat, name="heartbeat", daemon=True).start()

    @contextlib.contextmanager
    def watching(self, progress: Callable[[], float]) -> Iterator[None]:
        """`progress` returns a number that changes for as long as the work advances."""
        self._progress = progress
        self._busy.set()
        yield
        self._busy.clear()

    def _beat(self) -> None:
        last_progress = None
        with contextlib.suppress(OSError):  # the parent is gone
            while self._busy.wait():
                time.sleep(self._interval)
                if (progress := self._progress()) != last_progress:
                    last_progress = progress
                    self._parent.send(Heartbeat())


def cpu_clock_of_this_thread() -> Callable[[], float]:
    """A clock that any other thread can read."""
    if not hasattr(time, "pthread_getcpuclockid"):
        return time.process_time
    clock = time.pthread_getcpuclockid(threading.get_ident())
    return lambda: time.clock_gettime(clock)
