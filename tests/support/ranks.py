"""Ranks as threads of the test's own process. They run the runner's own loop, and meet over gloo as ever."""

import contextlib
import socket
import threading

import trio

from actors_engine.actors.workers import runner
from actors_engine.actors.workers.process import RUNNER, Process
from actors_engine.actors.workers.ranks.group import host_group
from actors_engine.actors.workers.wire import Line
from actors_engine.protocol import messages as m


class ThreadRank(Process):
    def __init__(self, steps, reports):
        super().__init__(RUNNER)
        self._steps = steps
        self._reports = reports

    def send(self, message):
        if isinstance(message, m.Step):
            self._steps.append(message)
        super().send(message)

    async def run(self, hear):
        def work():
            with contextlib.suppress(ConnectionError), theirs:
                try:
                    runner.run(Line(theirs.dup().detach(), m.ToRunner))
                finally:
                    with contextlib.suppress(OSError):
                        theirs.shutdown(socket.SHUT_WR)

        async def overhear(word):
            if isinstance(word, m.StepDone):
                self._reports.append(word)
            await hear(word)

        ours, theirs = socket.socketpair()
        threading.Thread(target=work, daemon=True).start()
        with ours.dup() as spare:
            with self._life:
                await self.converse(trio.SocketStream(trio.socket.from_stdlib_socket(ours)), overhear)
            if self._life.cancelled_caught:
                threading.Thread(target=_ignore, args=[spare.dup()], daemon=True).start()
        return "has ended"


def _ignore(line):
    """A thread cannot be killed, and one whose line breaks would end the process. So it is left to talk to nobody."""
    line.setblocking(True)
    while line.recv(2**16):
        pass


class ThreadRanks:
    """It keeps the leader's steps and reports."""

    def __init__(self, ranks):
        self.steps = []
        self.reports = []
        self.ranks = [None] * ranks

    async def __call__(self, inbox, post):
        def make(rank):
            self.ranks[rank] = ThreadRank(*((self.steps, self.reports) if rank == len(self.ranks) - 1 else ([], [])))
            return self.ranks[rank]

        await host_group(make, inbox, post)
