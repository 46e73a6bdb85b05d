"""Worker processes, as their parent sees them."""

import contextlib
import math
import os
import signal
import socket
import subprocess
import sys
from functools import partial
from typing import Any, NamedTuple

import trio

from ..protocol import grammar as g
from ..protocol import messages as m
from ..protocol.messages import Address
from .core import Inbox, Post
from .wire import Unframer, frame

EXIT_GRACE = 2.0
# No worker multiplies with numpy, and the compiler must have no threads when it forks.
WORKER_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1"}


class Worker(NamedTuple):
    name: str
    module: str
    says: Any  # the union of its messages
    owner: Address


class WorkerProcess:
    """A fresh interpreter that runs one module. Unlike multiprocessing, it never imports the user's script."""

    def __init__(self, worker: Worker) -> None:
        self._worker, module = worker, f"{__package__}.{worker.module}"
        ours, theirs = socket.socketpair()
        # Started from this thread, not trio's pool: the signal that ends it with us is tied to the starting thread.
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(theirs.fileno()), str(os.getpid())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for the parent to act on
                env=os.environ | WORKER_ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))},
            )
        self._stream = trio.SocketStream(trio.socket.from_stdlib_socket(ours))
        self._outbox, self._unsent = trio.open_memory_channel[m.Message](math.inf)

    def send(self, message: m.Message) -> None:
        """Never waits, so a frozen worker holds up nobody. Its owner bounds what it has in flight."""
        self._outbox.send_nowait(message)

    def kill(self) -> None:
        self._process.kill()

    async def relay(self, epoch: int, post: Post) -> None:
        """Pass on all that the worker says, and last that it has exited. If cancelled, kill it."""
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._write)
                unframer = Unframer(self._worker.says)
                with contextlib.suppress(trio.BrokenResourceError):
                    while data := await self._stream.receive_some():
                        for message in unframer.feed(data):
                            await post(self._worker.owner, m.Heard(epoch, message))
                nursery.cancel_scope.cancel()
            with trio.move_on_after(EXIT_GRACE):
                await self._exited()
        finally:
            self.kill()
            self._stream.socket.close()
            with trio.move_on_after(10, shield=True):
                await self._exited()
        await post(
            self._worker.owner,
            m.Heard(epoch, m.Exited(f"the {self._worker.name} {_describe_exit(self._process.returncode)}")),
        )

    async def _write(self) -> None:
        with contextlib.suppress(trio.BrokenResourceError):
            async for message in self._unsent:
                await self._stream.send_all(frame(message))

    async def _exited(self) -> None:
        while self._process.poll() is None:
            await trio.sleep(0.005)


def _describe_exit(status: int | None) -> str:
    if status is not None and status >= 0:
        return f"exited with status {status}"
    number = -status if status else signal.SIGKILL
    hint = ", perhaps for lack of memory" if number == signal.SIGKILL else ""
    return f"was killed by signal {number:d} ({signal.strsignal(number)}){hint}"


async def host(worker: Worker, inbox: Inbox, post: Post) -> None:
    """Stands at a worker's address, and does with its process what its owner says."""
    async with trio.open_nursery() as nursery:
        process: WorkerProcess | None = None
        async for message in inbox:
            if isinstance(message, m.Launch):
                try:
                    process = WorkerProcess(worker)
                except OSError as error:
                    process, cause = None, f"cannot start the {worker.name}: {error}"
                    nursery.start_soon(post, worker.owner, m.Heard(message.epoch, m.Exited(cause)))
                    continue
                nursery.start_soon(process.relay, message.epoch, post)
            if process and isinstance(message, m.Kill):
                process.kill()
            elif process:
                process.send(message)


HOSTS = {
    Address.RUNNER: partial(host, Worker("runner", "runner", m.FromRunner, Address.SUPERVISOR)),
    Address.COMPILER: partial(host, Worker("grammar compiler", "grammar.compiler", g.FromCompiler, Address.GUIDE)),
    Address.MATCHER: partial(host, Worker("grammar matcher", "grammar.matcher", g.FromMatcher, Address.GUIDE)),
}
