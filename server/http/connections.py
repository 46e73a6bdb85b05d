"""Accepting connections, up to a limit. hypercorn speaks HTTP on each, but its accept loop would take any number."""

import contextlib
import errno
import math
import resource
import socket
import ssl
from collections.abc import Iterator
from typing import Any

import hypercorn
import trio
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.events import Event, RawData
from hypercorn.trio.tcp_server import TCPServer
from hypercorn.trio.worker_context import WorkerContext

from ...protocol.errors import ConfigError, UnavailableError
from ..log import log

CONNECTION = "actors_engine.connection"  # its key in the state of an ASGI scope
MAX_CONNECTIONS = 2**15
BACKLOG = 4096
STUCK_CLIENT_SECONDS = 120  # a connection that takes no data for this long is closed
MIN_IDLE_SECONDS = 1.0  # before a connection must make way; a new one may be about to send its request
PAUSE_SECONDS = 0.05
CONTINUE = b"HTTP/1.1 100 "


def listen(host: str, port: int) -> socket.socket:
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(addresses, key=lambda found: found[0] != socket.AF_INET)
        listener = socket.create_server(address, family=family, backlog=BACKLOG)
    except (OSError, UnicodeError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise ConfigError(f"port {port} on {host} is already in use; choose another with --port") from None
        raise ConfigError(f"cannot listen on {host} port {port} ({error}); check --host and --port") from None
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # connections inherit it
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, STUCK_CLIENT_SECONDS * 1000)
    return listener


def raise_descriptor_limit() -> int:
    """Returns how many connections there can be. A quarter is kept back, for new workers and for files."""
    with contextlib.suppress(ValueError, OSError):  # the usual soft limit is 1,024
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return min(descriptors * 3 // 4, MAX_CONNECTIONS)


class Connections:
    def __init__(self, settings: hypercorn.Config, limit: int) -> None:
        self.settings = settings
        self.context = WorkerContext(max_requests=None)
        self.limit = limit
        self._open: set[HttpConnection] = set()
        self._idle_since: dict[HttpConnection, float] = {}  # the longest idle first
        self._one_closed = trio.Event()

    @property
    def is_full(self) -> bool:
        """Whether a new connection would have to wait for a request to end."""
        return len(self._open) >= self.limit and not self._idle_since

    def check_health(self) -> None:
        if self.is_full:
            raise UnavailableError(f"all {self.limit} connections are in use; `ulimit -n` bounds their number")

    async def serve(self, app: Any, listener: socket.socket, tls: ssl.SSLContext | None, closing: trio.Event) -> None:
        """After `closing`, the requests that are left get `graceful_timeout` to be answered."""
        async with trio.open_nursery() as connections:
            accepting = trio.SocketListener(trio.socket.from_stdlib_socket(listener))
            async with accepting, trio.open_nursery() as nursery:
                nursery.start_soon(self._accept_forever, ASGIWrapper(app), accepting, tls, connections)
                await closing.wait()
                nursery.cancel_scope.cancel()
            await self.context.terminated.set()
            connections.cancel_scope.relative_deadline = self.settings.graceful_timeout

    def set_idle(self, connection: "HttpConnection", is_idle: bool) -> None:
        self._idle_since.pop(connection, None)
        if is_idle:
            self._idle_since[connection] = trio.current_time()

    async def _accept_forever(
        self, app: ASGIWrapper, listener: trio.SocketListener, tls: ssl.SSLContext | None, nursery: trio.Nursery
    ) -> None:
        while True:
            try:
                stream = await listener.accept()
            except OSError:  # out of descriptors or memory, for now
                await trio.sleep(PAUSE_SECONDS)
                continue
            await self._make_room()
            connection = HttpConnection(app, self, stream, tls)
            self._open.add(connection)
            nursery.start_soon(self._run, connection)

    async def _make_room(self) -> None:
        """Meanwhile, further clients wait in the kernel's backlog."""
        while len(self._open) >= self.limit:
            oldest = next(iter(self._idle_since), None)
            if oldest and trio.current_time() - self._idle_since[oldest] >= MIN_IDLE_SECONDS:
                oldest.hang_up()
            self._one_closed = trio.Event()
            with trio.move_on_after(PAUSE_SECONDS):
                await self._one_closed.wait()

    async def _run(self, connection: "HttpConnection") -> None:
        try:
            await connection.serve()
        except Exception:  # it must not take the others with it
            log.exception("a connection has failed")
        finally:
            self._open.remove(connection)
            self.set_idle(connection, False)
            self._one_closed.set()


class HttpConnection(TCPServer):
    def __init__(self, app: ASGIWrapper, pool: Connections, stream: trio.SocketStream, tls: ssl.SSLContext | None):
        self._pool = pool
        self._socket = stream.socket
        self._scope = trio.CancelScope()
        self._requests = 0  # that are open; in HTTP/2 there can be several
        self._reader: trio.lowlevel.Task | None = None
        transport: Any = trio.SSLStream(stream, tls, server_side=True, https_compatible=True) if tls else stream
        super().__init__(app, pool.settings, pool.context, {CONNECTION: self}, transport)

    async def serve(self) -> None:
        self._reader = trio.lowlevel.current_task()
        self._count_requests(0)
        with self._socket, self._scope:
            await self.run()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        self._count_requests(1)
        try:
            yield
        finally:
            self._count_requests(-1)

    def hang_up(self) -> None:
        self._scope.cancel()

    async def send_continue(self) -> None:
        await self._send(RawData(CONTINUE + b"Continue\r\n\r\n"))

    async def protocol_send(self, event: Event) -> None:
        is_from_hypercorn = trio.lowlevel.current_task() is self._reader
        if is_from_hypercorn and isinstance(event, RawData) and event.data.startswith(CONTINUE):
            return  # it asks for every body, even one that is going to be refused
        await self._send(event)

    async def _send(self, event: Event) -> None:
        with contextlib.suppress(trio.BusyResourceError):  # hypercorn is closing it, as the client left mid-request
            await super().protocol_send(event)

    def _count_requests(self, more: int) -> None:
        """hypercorn's timer misses a connection that has only announced HTTP/2."""
        self._requests += more
        self._pool.set_idle(self, not self._requests)
        self._scope.relative_deadline = math.inf if self._requests else self.config.keep_alive_timeout

    async def _read_data(self) -> None:
        await super()._read_data()
        self.hang_up()  # hypercorn would keep the socket until its idle timeout
