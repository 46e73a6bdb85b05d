"""The runner's process: the only one that imports torch. It does as each plan says, and decides nothing."""

import contextlib
import os
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from msgspec import structs

from ..protocol import messages as m
from ..protocol.errors import EngineError
from .wire import Line
from .worker import connect_to_parent

BEATS_PER_TIMEOUT = 16
BLOCKS_PER_BEAT = 32


class Pulse:
    """Tells the supervisor whenever work has advanced, so that a slow step is not taken for a stuck one."""

    def __init__(self, line: Line, stall_timeout: float) -> None:
        self._line = line
        self._interval = min(stall_timeout / BEATS_PER_TIMEOUT, 1.0)
        self._busy = threading.Event()
        self._progress: Callable[[], float] = time.process_time
        threading.Thread(target=self._beat, name="pulse", daemon=True).start()

    @contextlib.contextmanager
    def watching(self, progress: Callable[[], float]) -> Iterator[None]:
        self._progress = progress
        self._busy.set()
        yield
        self._busy.clear()

    def _beat(self) -> None:
        last = None
        while self._busy.wait():
            time.sleep(self._interval)
            if (now := self._progress()) != last:
                last = now
                try:
                    self._line.send(m.Heartbeat())
                except OSError:  # the parent is gone
                    os._exit(0)


def _own_cpu_time() -> Callable[[], float]:
    if not hasattr(time, "pthread_getcpuclockid"):
        return time.process_time
    clock = time.pthread_getcpuclockid(threading.get_ident())
    return lambda: time.clock_gettime(clock)


def _swap(swap: m.Swap, copy: Callable[[m.Swap], Iterator[None]], line: Line) -> None:
    try:
        for count, _ in enumerate(copy(swap), 1):
            if count % BLOCKS_PER_BEAT == 0:
                line.send(m.Heartbeat())
        line.send(m.Swapped(swap.swap))
    except Exception:  # blocks would stay held for ever; a new runner starts clean
        traceback.print_exc()
        os._exit(1)


def run(line: Line) -> None:
    messages = iter(line)
    start: m.Start | None = next(messages, None)
    if start is None:
        return
    pulse = Pulse(line, start.config.stall_timeout)
    try:
        with pulse.watching(_own_cpu_time()):
            from ..gpu.loading import load_executor

            executor = load_executor(start, line.send)
    except EngineError as error:
        line.send(m.Failed(str(error)))
        return
    line.send(m.Ready(executor.layout))
    copier = ThreadPoolExecutor(1, "swaps")
    for order in messages:
        if isinstance(order, m.Swap):
            copier.submit(_swap, order, executor.pool.swap, line)
            continue
        began = time.perf_counter()
        with pulse.watching(executor.ops.progress):
            done = executor.run(order)
        line.send(structs.replace(done, seconds=time.perf_counter() - began))


if __name__ == "__main__":
    with contextlib.suppress(ConnectionError):
        run(connect_to_parent(m.ToRunner))
