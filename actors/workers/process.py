"""Worker processes, as their parent sees them."""

import contextlib
import math
import os
import signal
import socket
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple

import trio

from ...protocol import messages as m
from ...protocol.messages import Address
from ...protocol.messages import grammar as g
from ..core import Hosts, Inbox, Post
from ..processors import host_processor_threads
from .wire import FrameDecoder, frame

ACTORS = "actors_engine.actors"
EXIT_GRACE = 2.0
KILL_GRACE = 10.0
# No worker multiplies with numpy, and the compiler must have no threads when it forks.
WORKER_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1"}
OnMessage = Callable[[m.Message], Awaitable[None]]


class WorkerSpec(NamedTuple):
    name: str
    module: str
    sends: Any  # the union of its messages
    owner: Address


class WorkerProcess(ABC):
    """A worker at the other end of a stream."""

    def __init__(self, worker: WorkerSpec) -> None:
        self.worker = worker
        self._outbox, self._unsent = trio.open_memory_channel[m.Message](math.inf)
        self._connection_scope = trio.CancelScope()  # within which `run` talks to it

    def send(self, message: m.Message) -> None:
        """Never waits, so a frozen worker holds up nobody. Its owner bounds what it has in flight."""
        self._outbox.send_nowait(message)

    def kill(self) -> None:
        self._connection_scope.cancel()

    @abstractmethod
    async def run(self, on_message: OnMessage) -> str:
        """Start it, pass on all that it sends, and return how it ended. If cancelled, kill it."""

    async def exchange_messages(self, stream: trio.SocketStream, on_message: OnMessage) -> None:
        async def write() -> None:
            with contextlib.suppress(trio.BrokenResourceError):
                async for message in self._unsent:
                    await stream.send_all(frame(message))

        async with stream, trio.open_nursery() as nursery:
            nursery.start_soon(write)
            decoder = FrameDecoder(self.worker.sends)
            with contextlib.suppress(trio.BrokenResourceError):
                while data := await stream.receive_some():
                    for message in decoder.feed(data):
                        await on_message(message)
            nursery.cancel_scope.cancel()


class LocalProcess(WorkerProcess):
    async def run(self, on_message: OnMessage) -> str:
        try:
            ours, theirs = socket.socketpair()
            with theirs:
                process = spawn(self.worker.module, theirs)
        except OSError as error:
            return f"could not be started: {error}"
        try:
            with self._connection_scope:
                await self.exchange_messages(trio.SocketStream(trio.socket.from_stdlib_socket(ours)), on_message)
                await _exit_of(process, EXIT_GRACE)
        finally:
            process.kill()
            with trio.CancelScope(shield=True):
                await _exit_of(process, KILL_GRACE)
        return describe_exit(process.returncode)


def spawn(module: str, connection: socket.socket) -> "subprocess.Popen[bytes]":
    """A fresh interpreter that runs one module. Unlike multiprocessing, it never imports the user's script.

    Call it from a thread that lasts: the signal that ends the worker with us is tied to the starting thread.
    """
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, str(connection.fileno()), str(os.getpid())],
        pass_fds=[connection.fileno()],
        stdin=subprocess.DEVNULL,
        start_new_session=True,  # Ctrl-C is for the parent to act on
        env=os.environ | WORKER_ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))},
    )


async def _exit_of(process: "subprocess.Popen[bytes]", timeout: float) -> None:
    with trio.move_on_after(timeout):
        while process.poll() is None:
            await trio.sleep(0.005)


def describe_exit(status: int | None) -> str:
    if status is not None and status >= 0:
        return f"exited with status {status}"
    number = -status if status else signal.SIGKILL
    hint = ", perhaps for lack of memory" if number == signal.SIGKILL else ""
    return f"was killed by signal {number:d} ({signal.strsignal(number)}){hint}"


async def host(worker: WorkerSpec, inbox: Inbox, post: Post) -> None:
    """Stands at a worker's address, and does with its process what its owner says."""

    async def run_worker(process: WorkerProcess, epoch: int) -> None:
        async def on_message(message: m.Message) -> None:
            await post(worker.owner, m.Incoming(epoch, message))

        cause = await process.run(on_message)
        await on_message(m.Exited(f"the {worker.name} {cause}"))

    async with trio.open_nursery() as nursery:
        async for message in inbox:
            if isinstance(message, m.Spawn):
                process = LocalProcess(worker)
                nursery.start_soon(run_worker, process, message.epoch)
            if isinstance(message, m.Kill):
                process.kill()
            else:
                process.send(message)


RUNNER = WorkerSpec("runner", f"{ACTORS}.workers.runner", m.FromRunner, Address.SUPERVISOR)
COMPILER = WorkerSpec("grammar compiler", f"{ACTORS}.grammar.compiler", g.FromCompiler, Address.GUIDE)
MATCHER = WorkerSpec("grammar matcher", f"{ACTORS}.grammar.matcher", g.FromMatcher, Address.GUIDE)
HOSTS: Hosts = {
    Address.RUNNER: partial(host, RUNNER),
    Address.COMPILER: partial(host, COMPILER),
    Address.MATCHER: partial(host, MATCHER),
    Address.PROCESSOR_THREADS: host_processor_threads,
}
