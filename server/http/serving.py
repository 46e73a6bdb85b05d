"""A server's life: take the port, load, serve, drain, leave."""

import contextlib
import errno
import gc
import logging
import os
import resource
import signal
import socket
import threading
from collections.abc import AsyncIterator
from functools import partial

import hypercorn
import hypercorn.trio
import trio

from ...protocol.config import ServerConfig
from ...protocol.errors import ConfigError, UnavailableError
from ..api.service import Service
from ..cluster.member import Member
from ..front import Front, log, sole_error
from ..runtime import Runtime
from .app import create_app
from .exchanges import Exchanges

BACKLOG = 4096
STUCK_CLIENT_SECONDS = 120  # a connection that takes no data for this long is closed
LAST_WORDS_SECONDS = 2.0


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


def _settings(options: ServerConfig) -> hypercorn.Config:
    settings = hypercorn.Config()
    settings.backlog, settings.keep_alive_timeout, settings.graceful_timeout = BACKLOG, 75, LAST_WORDS_SECONDS
    settings.errorlog, settings.alpn_protocols = logging.getLogger("hypercorn"), ["http/1.1"]
    if options.ssl_keyfile and not options.ssl_certfile:
        raise ConfigError("ssl_keyfile needs ssl_certfile")
    if options.ssl_certfile:
        settings.certfile, settings.keyfile = options.ssl_certfile, options.ssl_keyfile or options.ssl_certfile
        settings.keyfile_password = ""  # or OpenSSL would ask on the terminal
        try:
            settings.create_ssl_context()
        except OSError as error:
            raise ConfigError(
                f"cannot serve TLS with {settings.certfile} and {settings.keyfile} ({error.strerror}); "
                "give a PEM certificate, and its key without a password"
            ) from None
    settings.bind = [f"fd://{listen(options.host, options.port).detach()}"]
    return settings


async def serve(runtime: Front, options: ServerConfig) -> None:
    """Returns after a signal, and raises if the engine cannot go on."""
    with contextlib.suppress(ValueError, OSError):  # each stream is a file, and the usual soft limit is 1,024
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    settings, service = _settings(options), Service(runtime, options)
    exchanges = Exchanges(app := create_app(service, options))
    if isinstance(runtime, Runtime):
        Member(runtime, options).add_route(app)
    closing, stopping = trio.Event(), trio.CancelScope()

    with sole_error(), trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with trio.open_nursery() as nursery:
            run_http = partial(hypercorn.trio.serve, exchanges, settings, mode="asgi", shutdown_trigger=closing.wait)
            (url,) = await nursery.start(run_http)
            async with trio.open_nursery() as watch:
                watch.start_soon(_obey, signals, runtime, exchanges, options.shutdown_timeout, stopping)
                with stopping:
                    async with runtime.open():
                        gc.freeze()  # or every full collection would stall the streams to look at all that is imported
                        log.info("serving %s on %s, %s", service.name, url, runtime.describe())
                        await runtime.failed.wait()
                        await runtime.system.clients.wait_until_idle()
                watch.cancel_scope.cancel()
            closing.set()
            _leave_soon(runtime.failure)
    if runtime.failure:
        raise UnavailableError(runtime.failure)


async def _obey(
    signals: AsyncIterator[int], runtime: Front, exchanges: Exchanges, patience: float, stopping: trio.CancelScope
) -> None:
    """SIGTERM lets running requests finish. Ctrl-C, or a second signal, does not wait."""

    async def until_next_signal() -> None:
        await anext(signals)
        draining.cancel_scope.cancel()

    if await anext(signals) == signal.SIGTERM and runtime.refusal is None:
        runtime.refusal = "the server is shutting down"
        log.info("draining %d sequences, for at most %g s", len(runtime.system.clients.streams), patience)
        async with trio.open_nursery() as draining:
            draining.start_soon(until_next_signal)
            with trio.move_on_after(patience):
                await exchanges.wait_until_none_is_open()
                await runtime.system.clients.wait_until_idle()  # a router's sequences
            draining.cancel_scope.cancel()
    stopping.cancel()


def _leave_soon(failure: str | None) -> None:
    """hypercorn cannot give up on a write to a client that has stopped reading. The engine is gone by now."""

    def leave() -> None:
        if failure:
            log.error("%s", failure)
        os._exit(1 if failure else 0)

    timer = threading.Timer(2 * LAST_WORDS_SECONDS, leave)
    timer.daemon = True
    timer.start()
