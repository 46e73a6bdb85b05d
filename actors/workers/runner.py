"""The runner's process: the only one that imports torch. It does as each plan says, and decides nothing."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from msgspec import structs

from ...protocol import messages as m
from ...protocol.errors import EngineError
from ..cluster.courier import Courier
from .wire import Line
from .worker import connect_to_parent, or_die, start_thread

if TYPE_CHECKING:
    from ...gpu.parallel.world import World
    from ...gpu.step.stage import Collect, Stage

BEATS_PER_TIMEOUT = 16
BLOCKS_PER_BEAT = 32
Receive = Callable[[], m.Message]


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
        with contextlib.suppress(OSError):  # the parent is gone
            while self._busy.wait():
                time.sleep(self._interval)
                if (now := self._progress()) != last:
                    last = now
                    self._line.send(m.Heartbeat())


def _own_cpu_time() -> Callable[[], float]:
    if not hasattr(time, "pthread_getcpuclockid"):
        return time.process_time
    clock = time.pthread_getcpuclockid(threading.get_ident())
    return lambda: time.clock_gettime(clock)


class Orders:
    """The steps in their order. Swaps start as they arrive, and a step's masks are kept until it asks for them."""

    def __init__(self, line: Line, receive: Receive, copy: Callable[[m.Swap], Iterator[None]]) -> None:
        self._line = line
        self._receive = receive
        self._copy = copy
        self._steps: deque[m.Step | m.StepDone] = deque()
        self._masks: dict[int, dict[int, tuple[bytes, ...]]] = {}
        self._copier = ThreadPoolExecutor(1, "swaps")

    def next(self) -> m.Step | m.StepDone:
        while not self._steps:
            self._read()
        return self._steps.popleft()

    def masks(self, step: int) -> dict[int, tuple[bytes, ...]]:
        while step not in self._masks:
            self._read()
        return self._masks.pop(step)

    def _read(self) -> None:
        match order := self._receive():
            case m.Step() | m.StepDone():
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


def _reading_ahead(line: Line, urgent: Mapping[type[m.Message], Callable[[Any], None]]) -> Receive:
    """Some messages cannot wait for the step that is running. So a thread reads the line, and passes on the rest."""

    def read() -> None:
        with contextlib.suppress(ConnectionError):
            while True:
                order = line.receive()
                urgent.get(type(order), rest.put)(order)
        rest.put(None)

    def receive() -> m.Message:
        if (order := rest.get()) is None:
            raise ConnectionResetError("the parent is gone")
        return order

    rest: SimpleQueue[m.Message | None] = SimpleQueue()
    start_thread("orders", read)
    return receive


def _open_transfers(stage: "Stage", start: m.Start, world: "World", line: Line) -> Courier | None:
    from ...gpu.parallel.pages import WholePages

    if start.config.ranks == 1:
        return Courier(stage.pool, start.config, line.send)
    pages = WholePages(stage.pool, world, start.model, stage.layout)
    if start.rank == start.config.ranks - 1:
        return Courier(pages, start.config, line.send)
    start_thread("pages", pages.serve_the_leader)
    return None


def run(line: Line) -> None:
    start: m.Start = line.receive()
    config = start.config
    lends = start.config.cache_transceiver_config.backend
    pulse = Pulse(line, config.stall_timeout)
    try:
        with pulse.watching(_own_cpu_time()):
            from ...gpu.loading import load_stage
            from ...gpu.parallel.board import Board
            from ...gpu.parallel.world import World
            from ...gpu.weights.fingerprint import CheckpointFiles

            board = Board(line.send)
            urgent: dict[type[m.Message], Callable[[Any], None]] = {
                m.Note: board.hear,
                m.Probe: lambda _: line.send(m.Alive()),
            }
            receive = _reading_ahead(line, urgent) if lends or config.ranks > 1 else line.receive
            world = World(config, start.rank, board, line.address)
            files = CheckpointFiles(start.model)
            stage = load_stage(start, line.send, world)
            fingerprint = files.fingerprint(world, line.send)
        if courier := _open_transfers(stage, start, world, line) if lends else None:
            urgent |= dict.fromkeys([m.Lend, m.Pull, m.Cancel], courier.obey)
    except EngineError as error:
        line.send(m.Failed(str(error)))
        return
    line.send(m.Ready(stage.layout, stage.arithmetic, courier.port if courier else 0, fingerprint))
    _step_for_ever(stage, Orders(line, receive, stage.pool.swap), line, pulse)


class Reporter:
    """Collects each step's results, and sends them. With `in_background`, the next step is launched meanwhile."""

    def __init__(self, line: Line, in_background: bool) -> None:
        self._line = line
        self._thread = ThreadPoolExecutor(1, "reports") if in_background else None
        self._pending: Future[None] | None = None
        self._last_ended = 0.0

    def report(self, collect: "Collect", began: float) -> None:
        if self._thread:
            self._pending = self._thread.submit(or_die(self._send), collect, began)
        else:
            self._send(collect, began)

    def wait(self) -> None:
        if self._pending:
            self._pending.result()

    def _send(self, collect: "Collect", began: float) -> None:
        done = collect()
        began = max(began, self._last_ended)  # until then, it was queued behind the step before
        self._last_ended = time.perf_counter()
        with contextlib.suppress(ConnectionError):  # the parent is gone, as the next order will show
            self._line.send(structs.replace(done, seconds=self._last_ended - began))


def _step_for_ever(stage: "Stage", orders: Orders, line: Line, pulse: Pulse) -> None:
    reporter = Reporter(line, in_background=stage.launches_ahead)
    while True:
        if isinstance(step := orders.next(), m.StepDone):
            stage.catch_up(step)
            continue
        began = time.perf_counter()
        with pulse.watching(stage.ops.progress):
            launched = stage.launch(step)
            reporter.wait()  # sampling reuses the buffers of the last step's results
            collect = stage.sample(launched, orders.masks(step.step) if step.masked else {})
            reporter.report(collect, began)


if __name__ == "__main__":
    with contextlib.suppress(ConnectionError):
        run(connect_to_parent(m.ToRunner))
