"""A server's life: it takes the port, loads the model, serves, drains and exits."""

import contextlib
import gc
import logging
import os
import signal
import socket
import ssl
import sys
import threading
from collections.abc import AsyncIterator, Iterator
from importlib import metadata
from typing import TYPE_CHECKING

import hypercorn
import trio

from ...protocol.config.server import ServerConfig
from ...protocol.errors import ConfigError, UnavailableError
from ..api.service import ApiService
from ..cluster.endpoint import RouterEndpoint
from ..concurrency import sole_error
from ..engine.engine_runtime import EngineRuntime
from ..engine.runtime import Runtime
from ..log import log, with_fields
from .app import create_app
from .connections import Connections, listen, raise_descriptor_limit
from .exchanges import ExchangeMiddleware
from .reports import Reporter

if TYPE_CHECKING:
    from .spans import SpanSender

KEEP_ALIVE_SECONDS = 75
CLOSING_SECONDS = 2.0
SWITCH_SECONDS = 0.0005  # for which a thread that reads a request may keep the GIL while the event loop waits


def _settings(options: ServerConfig) -> hypercorn.Config:
    settings = hypercorn.Config()
    settings.keep_alive_timeout = KEEP_ALIVE_SECONDS
    settings.graceful_timeout = CLOSING_SECONDS
    settings.errorlog = logging.getLogger("hypercorn")
    settings.alpn_protocols = ["http/1.1"]
    if options.ssl_keyfile and not options.ssl_certfile:
        raise ConfigError("ssl_keyfile needs ssl_certfile")
    if options.ssl_certfile:
        settings.certfile = options.ssl_certfile
        settings.keyfile = options.ssl_keyfile or options.ssl_certfile
        settings.keyfile_password = ""  # or OpenSSL would ask on the terminal
    return settings


def _tls(settings: hypercorn.Config) -> ssl.SSLContext | None:
    try:
        return settings.create_ssl_context()
    except OSError as error:
        raise ConfigError(
            f"cannot serve TLS with {settings.certfile} and {settings.keyfile} ({error.strerror}); "
            "give a PEM certificate, and its key without a password"
        ) from None


def _url(listener: socket.socket, is_secure: bool) -> str:
    host, port, *_ = listener.getsockname()
    return f"{'https' if is_secure else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"


@contextlib.contextmanager
def _sending_spans(endpoint: str | None) -> Iterator["SpanSender | None"]:
    if not endpoint:
        yield None
        return
    try:
        from .spans import SpanSender
    except ImportError:
        log.warning("otlp_traces_endpoint is ignored: it needs the extra `otel`; pip install 'actors-engine[otel]'")
        yield None
        return
    with contextlib.closing(SpanSender(endpoint if "://" in endpoint else f"grpc://{endpoint}")) as spans:
        yield spans


async def serve(runtime: Runtime, options: ServerConfig) -> None:
    """Returns after a signal, and raises if the engine cannot go on."""
    with _sending_spans(options.otlp_traces_endpoint) as spans:
        await _serve(runtime, options, spans)


async def _serve(runtime: Runtime, options: ServerConfig, spans: "SpanSender | None") -> None:
    sys.setswitchinterval(SWITCH_SECONDS)
    settings = _settings(options)
    tls = _tls(settings)
    listener = listen(options.host, options.port)
    url = _url(listener, is_secure=tls is not None)
    service = ApiService(runtime, options, options.metric_names == "vllm", options.response_store_size)
    app = create_app(service, options)
    connections = Connections(settings, raise_descriptor_limit())
    exchanges = ExchangeMiddleware(app, connections, Reporter(service, spans))
    if isinstance(runtime, EngineRuntime):
        RouterEndpoint(runtime, options).add_route(app)
    closing = trio.Event()
    stopping = trio.CancelScope()

    with sole_error(), trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(connections.serve, exchanges, listener, tls, closing)
            async with trio.open_nursery() as watch:
                watch.start_soon(_handle_signals, signals, runtime, exchanges, options.shutdown_timeout, stopping)
                with stopping:
                    async with runtime.open():
                        gc.freeze()  # or every full collection would stall the streams to look at all that is imported
                        _log_summary(service, url)
                        await runtime.failed.wait()
                        await runtime.system.clients.wait_until_idle()
                watch.cancel_scope.cancel()
            closing.set()
            _force_exit_soon(runtime.failure)
    if runtime.failure:
        raise UnavailableError(runtime.failure)


def _log_summary(service: ApiService, url: str) -> None:
    summary = {"version": metadata.version("actors-engine")} | service.runtime.describe() | service.describe()
    log.info("serving %s on %s", service.name, url, extra=with_fields(summary))


async def _handle_signals(
    signals: AsyncIterator[int],
    runtime: Runtime,
    exchanges: ExchangeMiddleware,
    timeout: float,
    stopping: trio.CancelScope,
) -> None:
    """SIGTERM lets running requests finish. Ctrl-C, or a second signal, does not wait."""

    async def until_next_signal() -> None:
        await anext(signals)
        draining.cancel_scope.cancel()

    if await anext(signals) == signal.SIGTERM and runtime.refusal is None:
        runtime.refusal = "the server is shutting down"
        log.info("draining %d sequences, for at most %g s", len(runtime.system.clients.streams), timeout)
        async with trio.open_nursery() as draining:
            draining.start_soon(until_next_signal)
            with trio.move_on_after(timeout):
                await exchanges.wait_until_none_is_open()
                await runtime.system.clients.wait_until_idle()  # a router's sequences
            draining.cancel_scope.cancel()
    stopping.cancel()


def _force_exit_soon(failure: str | None) -> None:
    """hypercorn cannot give up on a write to a client that has stopped reading. The engine is gone by now."""

    def force_exit() -> None:
        if failure:
            log.error("%s", failure)
        logging.shutdown()
        os._exit(1 if failure else 0)

    timer = threading.Timer(2 * CLOSING_SECONDS, force_exit)
    timer.daemon = True
    timer.start()
