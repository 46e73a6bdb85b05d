"""The runner's process: the only one that imports torch. It does as each plan says, and decides nothing."""

import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

from msgspec import structs

from ..protocol import messages as m
from ..protocol.errors import EngineError
from .cluster.courier import Courier
from .wire import Line
from .worker import connect_to_parent, or_die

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


class Orders:
    """The steps in their order. Swaps start as they arrive, and a step's masks are kept until it asks for them."""

    def __init__(self, line: Line, copy: Callable[[m.Swap], Iterator[None]], courier: Courier | None) -> None:
        self._line, self._copy = line, copy
        self._receive = _beside_transfers(line, courier) if courier else line.receive
        self._steps: deque[m.Step] = deque()
        self._masks: dict[int, dict[int, tuple[bytes, ...]]] = {}
        self._copier = ThreadPoolExecutor(1, "swaps")

    def next_step(self) -> m.Step:
        while not self._steps:
            self._read()
        return self._steps.popleft()

    def masks(self, step: int) -> dict[int, tuple[bytes, ...]]:
        while step not in self._masks:
            self._read()
        return self._masks.pop(step)

    def _read(self) -> None:
        match order := self._receive():
            case m.Step():
                self._steps.append(order)
            case m.Sample():
                self._masks[order.step] = order.masks
            case m.Swap():
                self._copier.submit(or_die(self._swap), order)

    def _swap(self, swap: m.Swap) -> None:
        for count, _ in enumerate(self._copy(swap), 1):
            if count % BLOCKS_PER_BEAT == 0:
                self._line.send(m.Heartbeat())
        self._line.send(m.Swapped(swap.swap))


def _beside_transfers(line: Line, courier: Courier) -> Callable[[], m.Message]:
    """A transfer does not wait for the step that is running. So a thread reads the line, and passes on the rest."""

    def read() -> None:
        with contextlib.suppress(ConnectionError):
            while True:
                order = line.receive()
                courier.obey(order) if isinstance(order, m.Lend | m.Pull | m.Cancel) else rest.put(order)
        os._exit(0)

    rest: SimpleQueue[m.Message] = SimpleQueue()
    threading.Thread(target=or_die(read), name="orders", daemon=True).start()
    return rest.get


def run(line: Line) -> None:
    start: m.Start = line.receive()
    pulse = Pulse(line, start.config.stall_timeout)
    try:
        with pulse.watching(_own_cpu_time()):
            from ..gpu.loading import load_executor

            executor = load_executor(start, line.send)
        lends = start.config.cache_transceiver_config.backend
        courier = Courier(executor.pool, start.config, line.send) if lends else None
    except EngineError as error:
        line.send(m.Failed(str(error)))
        return
    line.send(m.Ready(executor.layout, executor.ops.arithmetic, courier.port if courier else 0))
    orders = Orders(line, executor.pool.swap, courier)
    while True:
        step = orders.next_step()
        began = time.perf_counter()
        with pulse.watching(executor.ops.progress):
            computed = executor.forward(step)
            done = executor.sample(computed, orders.masks(step.step) if step.masked else {})
        line.send(structs.replace(done, seconds=time.perf_counter() - began))


if __name__ == "__main__":
    with contextlib.suppress(ConnectionError):
        run(connect_to_parent(m.ToRunner))
