"""Ranks as threads of the test's own process. They run the runner's own loop, and meet over gloo as ever."""

import contextlib
import socket
import threading

import trio

from actors_engine.actors.workers import runner
from actors_engine.actors.workers.process import RUNNER, WorkerProcess
from actors_engine.actors.workers.ranks.group import host_group
from actors_engine.actors.workers.wire import ParentConnection
from actors_engine.protocol import messages as m


class ThreadRank(WorkerProcess):
    def __init__(self, steps, reports):
        super().__init__(RUNNER)
        self._steps = steps
        self._reports = reports

    def send(self, message):
        if isinstance(message, m.RunnerRequest) and isinstance(message.body, m.Step):
            self._steps.append(message.body)
        super().send(message)

    async def run(self, on_message):
        def work():
            with contextlib.suppress(ConnectionError), theirs:
                try:
                    runner.run(ParentConnection(theirs.dup().detach(), m.ToRunner))
                finally:
                    with contextlib.suppress(OSError):
                        theirs.shutdown(socket.SHUT_WR)

        async def record(message):
            if isinstance(message, m.RunnerReply) and isinstance(message.body, m.StepDone):
                self._reports.append(message.body)
            await on_message(message)

        ours, theirs = socket.socketpair()
        threading.Thread(target=work, daemon=True).start()
        with ours.dup() as spare:
            with self._connection_scope:
                await self.exchange_messages(trio.SocketStream(trio.socket.from_stdlib_socket(ours)), record)
            if self._connection_scope.cancelled_caught:
                threading.Thread(target=_ignore, args=[spare.dup()], daemon=True).start()
        return "has ended"


def _ignore(connection):
    """A thread cannot be killed, and one whose line breaks would end the process. So it is left to talk to nobody."""
    connection.setblocking(True)
    while connection.recv(2**16):
        pass


class ThreadRanks:
    """It keeps the steps and reports of the leader, or with attention DP, of each rank of the last stage."""

    def __init__(self, ranks, attention_ranks=1):
        self.steps = []
        self.reports = []
        self.ranks = [None] * ranks
        self._first_kept = ranks - attention_ranks

    async def __call__(self, inbox, post):
        def make(rank):
            self.ranks[rank] = ThreadRank(*((self.steps, self.reports) if rank >= self._first_kept else ([], [])))
            return self.ranks[rank]

        await host_group(make, inbox, post)
