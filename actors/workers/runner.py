"""The runner's process: the only one that imports torch. It does as each plan says, and decides nothing."""

import contextlib
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

from msgspec import structs

from ...protocol import messages as m
from ...protocol.errors import EngineError
from .heartbeat import HeartbeatThread, cpu_clock_of_this_thread
from .inbox import Handler, RunnerInbox, SendReply
from .kv_transport import KvTransport, Pages
from .wire import ParentConnection
from .worker import connect_to_parent, or_die, start_thread

if TYPE_CHECKING:  # at run time, `gpu` is imported once the heartbeat has started
    from ...gpu.parallel.world import World
    from ...gpu.reloading import ReloadableStage
    from ...gpu.step.stage import Collect, Stage

BLOCKS_PER_BEAT = 32


def run(parent: ParentConnection) -> None:
    start: m.Start = parent.receive()
    config = start.config
    transfers_kv = bool(config.cache_transceiver_config.backend)
    heartbeat = HeartbeatThread(parent, config.stall_timeout)
    inbox = RunnerInbox(parent)
    try:
        with heartbeat.watching(cpu_clock_of_this_thread()):
            from ...gpu.parallel.store import Store
            from ...gpu.parallel.world import World
            from ...gpu.reloading import ReloadableStage

            store = Store(parent.send)
            inbox.urgent_handlers[m.StoreEntry] = lambda entry, _: store.receive(entry)
            inbox.urgent_handlers[m.Probe] = lambda _, send_reply: send_reply(m.Alive())
            if transfers_kv or config.ranks > 1:
                inbox.read_in_background()
            world = World(config, start.rank, store, parent.address)
            loaded = ReloadableStage(start, parent.send, world)
        kv_port = _open_kv_transport(loaded, start, world, inbox) if transfers_kv else 0
        inbox.handlers[m.Swap] = _swap_handler(loaded.swap, parent)
        loader = loaded.loader
        parent.send(
            m.Ready(loaded.layout, loader.arithmetic, kv_port, loaded.fingerprint, loader.on_gpu, loaded.adaptable)
        )
        while True:
            reload, send_reply = inbox.next_step() if loaded.is_asleep else _run_steps(loaded.stage, inbox, heartbeat)
            assert isinstance(reload, m.Reload)
            with heartbeat.watching(cpu_clock_of_this_thread()):
                send_reply(loaded.reload(reload))
    except EngineError as error:
        parent.send(m.Failed(str(error)))


def _open_kv_transport(loaded: "ReloadableStage", start: m.Start, world: "World", inbox: RunnerInbox) -> int:
    """Returns the port on which it listens. Of several ranks only the last has one, and the others serve that rank."""
    from ...gpu.parallel.pages import ShardedPages

    config = start.config
    pages: Pages = loaded
    if config.ranks > 1:
        pages = ShardedPages(loaded, world, start.model, loaded.layout)
        if start.rank < config.ranks - 1:
            start_thread("pages", pages.serve_leader)
            return 0
    transport = KvTransport(pages, config, lambda: loaded.fingerprint.digest)
    inbox.urgent_handlers[m.Lend] = transport.begin
    inbox.urgent_handlers[m.Pull] = transport.begin
    inbox.urgent_handlers[m.Cancel] = lambda cancel, _: transport.cancel(cancel.name)
    return transport.port


def _swap_handler(copy_blocks: Callable[[m.Swap], Iterator[None]], parent: ParentConnection) -> Handler:
    """Swaps run one after the other, on a thread beside the steps."""
    thread = ThreadPoolExecutor(1, "swaps")

    def run_swap(swap: m.Swap, send_reply: SendReply) -> None:
        for count, _ in enumerate(copy_blocks(swap), 1):
            if count % BLOCKS_PER_BEAT == 0:
                parent.send(m.Heartbeat())
        send_reply(m.Swapped(swap.swap, swap.rank))

    def queue_swap(swap: m.Swap, send_reply: SendReply) -> None:
        thread.submit(or_die(run_swap), swap, send_reply)

    return queue_swap


class StepReporter:
    """Collects each step's results, and sends them. With `in_background`, the next step is launched meanwhile."""

    def __init__(self, in_background: bool) -> None:
        self._thread = ThreadPoolExecutor(1, "reports") if in_background else None
        self._pending: Future[None] | None = None
        self._last_ended = 0.0

    def report(self, collect: "Collect", began: float, send_reply: SendReply) -> None:
        if self._thread:
            self._pending = self._thread.submit(or_die(self._send), collect, began, send_reply)
        else:
            self._send(collect, began, send_reply)

    def wait(self) -> None:
        if self._pending:
            self._pending.result()

    def _send(self, collect: "Collect", began: float, send_reply: SendReply) -> None:
        done = collect()
        began = max(began, self._last_ended)  # until then, it was queued behind the step before
        self._last_ended = time.perf_counter()
        with contextlib.suppress(ConnectionError):  # the parent is gone, as the next read will show
            send_reply(structs.replace(done, seconds=self._last_ended - began))


def _run_steps(stage: "Stage", inbox: RunnerInbox, heartbeat: HeartbeatThread) -> tuple[m.Reload, SendReply]:
    """Until the stage is to be reloaded."""
    reporter = StepReporter(in_background=stage.launches_ahead)
    while True:
        step, send_reply = inbox.next_step()
        if isinstance(step, m.Reload):
            reporter.wait()
            return step, send_reply
        if isinstance(step, m.StepDone):
            stage.catch_up(step)
            continue
        began = time.perf_counter()
        with heartbeat.watching(stage.ops.progress):
            launched = stage.launch(step)
            reporter.wait()  # sampling reuses the buffers of the last step's results
            processed = inbox.have_processed(stage.raw_logits(launched)) if step.processed else {}
            masks = inbox.masks_of(step.step) if step.masked else {}
            reporter.report(stage.sample(launched, masks, processed), began, send_reply)


if __name__ == "__main__":
    with contextlib.suppress(ConnectionError):
        run(connect_to_parent(m.ToRunner))
