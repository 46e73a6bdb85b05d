"""Both ends of the link between a router and a server, on any connection that carries messages."""

import contextlib
import itertools
import math
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Protocol

import trio
from msgspec import structs

from ...protocol import messages as m
from ...protocol.errors import EngineError
from ...protocol.messages import Address
from ...protocol.messages import cluster as c
from ..clients import Clients
from ..core import Inbox, Post

RECONNECT_DELAY = 0.5
REMEMBERED_SUBREQUESTS = 16


class LinkLostError(Exception):
    """It could not be made, or has broken."""


class Connection(Protocol):
    async def send(self, message: m.Message) -> None: ...

    async def receive(self) -> m.Message: ...


Connect = Callable[[int], AbstractAsyncContextManager[tuple[Connection, c.Joined]]]


class RecentSubRequests:
    """Each end of a link keeps these, so that what the choices of a request share is sent and held only once."""

    def __init__(self) -> None:
        self._recent: deque[m.Submit] = deque(maxlen=REMEMBERED_SUBREQUESTS)

    def pack(self, submit: m.Submit) -> c.SubRequest:
        prompt_of = grammar_of = None
        for age, earlier in enumerate(self._recent):
            if earlier.prompt is submit.prompt:
                prompt_of = age
            if submit.grammar and earlier.grammar is submit.grammar:
                grammar_of = age
        self._recent.appendleft(submit)
        prompt = submit.prompt if prompt_of is None else m.Prompt(())
        grammar = submit.grammar if grammar_of is None else None
        return c.SubRequest(structs.replace(submit, prompt=prompt, grammar=grammar), prompt_of, grammar_of)

    def unpack(self, subrequest: c.SubRequest) -> m.Submit:
        submit = subrequest.submit
        if subrequest.prompt_of is not None:
            submit = structs.replace(submit, prompt=self._recent[subrequest.prompt_of].prompt)
        if subrequest.grammar_of is not None:
            submit = structs.replace(submit, grammar=self._recent[subrequest.grammar_of].grammar)
        self._recent.appendleft(submit)
        return submit


async def host_links(servers: int, connect: Connect, inbox: Inbox, post: Post) -> None:
    """Keeps a link to each server. It never waits for one: what is unsent is bounded by the open sequences."""
    links: dict[int, tuple[trio.MemorySendChannel[m.Message], trio.CancelScope]] = {}
    epochs = itertools.count(1)

    async def keep_linked(server: int) -> None:
        while True:
            epoch = next(epochs)
            with contextlib.suppress(LinkLostError):
                async with connect(server) as (connection, joined):
                    await exchange_messages(epoch, connection, joined)
            if links.pop(epoch, None):
                await post(Address.SCHEDULER, m.Incoming(epoch, m.Exited("the connection to it broke")))
            await trio.sleep(RECONNECT_DELAY)

    async def exchange_messages(epoch: int, connection: Connection, joined: c.Joined) -> None:
        async def write() -> None:
            subrequests = RecentSubRequests()
            async for message in unsent:
                await connection.send(subrequests.pack(message) if isinstance(message, m.Submit) else message)

        async def read() -> None:
            await post(Address.SCHEDULER, m.Incoming(epoch, joined))
            while True:
                await post(Address.SCHEDULER, m.Incoming(epoch, await connection.receive()))

        outbox, unsent = trio.open_memory_channel[m.Message](math.inf)
        links[epoch] = outbox, (scope := trio.CancelScope())
        with scope:
            await _until_lost(write, read)

    async with trio.open_nursery() as nursery:
        for server in range(servers):
            nursery.start_soon(keep_linked, server)
        async for message in inbox:
            match message:
                case c.Outgoing(epoch, message) if epoch in links:
                    links[epoch][0].send_nowait(message)
                case m.Kill(epoch) if epoch in links:
                    links[epoch][1].cancel()


class Relay:
    """A server's end: the router's subrequests are sequences like any other, and their deltas go back together."""

    def __init__(self, clients: Clients, status: Callable[[], c.ServerStatus]) -> None:
        self._clients = clients
        self._status = status
        self._sequences: dict[int, int] = {}  # by subrequest
        self._subrequests: dict[int, int] = {}  # by sequence
        self._unsent: list[m.Delta] = []
        self._last_sent_status: c.ServerStatus | None = None
        self._has_output = trio.Event()

    async def run(self, connection: Connection) -> None:
        try:
            await _until_lost(partial(self._write, connection), partial(self._read, connection))
        finally:
            for sequence in sorted(self._subrequests):
                self._clients.tell_scheduler(m.Abort(sequence, m.CANCELLED))

    def put(self, delta: m.Delta) -> bool:
        subrequest = self._subrequests[delta.sequence]
        if delta.ending:
            del self._subrequests[delta.sequence], self._sequences[subrequest]
        self._unsent.append(structs.replace(delta, sequence=subrequest, proposed=()))
        return len(self._unsent) == 1

    def wake(self) -> None:
        self._has_output.set()

    async def _read(self, connection: Connection) -> None:
        subrequests = RecentSubRequests()
        while True:
            match message := await connection.receive():
                case c.SubRequest(submit):
                    if not self._submit(subrequests.unpack(message)):
                        await connection.send(c.Declined(submit.sequence))
                case m.Abort(subrequest, ending) if subrequest in self._sequences:
                    self._clients.tell_scheduler(m.Abort(self._sequences[subrequest], ending))
                case m.Recall():
                    self._clients.tell_scheduler(message)
                case c.Ping():
                    self._last_sent_status = None
                    self.wake()

    def _submit(self, subrequest: m.Submit) -> bool:
        with contextlib.suppress(EngineError):
            if self._status().accepting:
                (sequence,) = self._clients.start([subrequest], self)
                self._sequences[subrequest.sequence] = sequence
                self._subrequests[sequence] = subrequest.sequence
        return subrequest.sequence in self._sequences

    async def _write(self, connection: Connection) -> None:
        while True:
            self._has_output = trio.Event()
            deltas = self._unsent
            self._unsent = []
            if (status := self._status()) != self._last_sent_status:
                self._last_sent_status = status
                await connection.send(status)
            if deltas:
                await connection.send(m.Deltas(tuple(deltas)))
            await self._has_output.wait()


async def _until_lost(*tasks: Callable[[], Awaitable[None]]) -> None:
    async def run(task: Callable[[], Awaitable[None]]) -> None:
        with contextlib.suppress(LinkLostError):
            await task()
        nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        for task in tasks:
            nursery.start_soon(run, task)
