"""ASGI middleware: what must happen around every request and its response, however they end."""

import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

import trio

from ..api.reply import Reply
from ..log import log
from .connections import CONNECTION, Connections, HttpConnection
from .uploads import HeldBodies, Upload

EXCHANGE = "actors_engine.exchange"
PROBES = ("/health", "/health_generate", "/metrics", "/prometheus/metrics", "/live")
CLIENT_LEFT = 499  # as nginx logs it


@dataclass
class Exchange:
    upload: Upload
    connections: Connections
    held: HeldBodies
    began: float = field(default_factory=time.monotonic)
    status: int = CLIENT_LEFT
    reply: Reply | None = None

    def close(self, scope: Any) -> None:
        """The line holds nothing that the client wrote but the method and the path, and those are escaped."""
        self.upload.discard()
        if self.reply:
            self.reply.close()
        log.log(
            logging.DEBUG if scope["path"] in PROBES else logging.INFO,
            "%s %s %s %d %.3fs%s",
            (scope.get("client") or "-")[0],
            quote(scope["method"][:16]),
            quote(scope["path"][:200], errors="replace"),
            self.status,
            time.monotonic() - self.began,
            f" {self.reply.id} {self.reply.usage}" if self.reply else "",
        )


class ExchangeMiddleware:
    def __init__(self, app: Callable[..., Awaitable[None]], connections: Connections) -> None:
        self._app = app
        self._connections = connections
        self._held = HeldBodies()
        self._open = 0
        self._one_closed = trio.Event()

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        connection: HttpConnection = scope["state"][CONNECTION]
        with connection.in_use():
            if scope["type"] == "http":
                await self._exchange(connection, scope, receive, send)
            else:
                await self._app(scope, receive, send)

    async def _exchange(self, connection: HttpConnection, scope: Any, receive: Any, send: Any) -> None:
        is_http_1 = scope["http_version"].startswith("1")  # and so has the connection to itself
        send_continue = connection.send_continue if scope["http_version"] == "1.1" else trio.lowlevel.checkpoint
        upload = Upload(scope["headers"], self._held, send_continue)
        exchange = Exchange(upload, self._connections, self._held)
        is_answered = False

        async def receive_past_the_body() -> Any:
            """quart is told only that the client has left."""
            while (event := await receive())["type"] == "http.request":
                upload.add(event["body"], is_last=not event["more_body"])
            if is_http_1 and not is_answered:
                connection.hang_up()
            return event

        async def send_and_note(event: Any) -> None:
            nonlocal is_answered
            if event["type"] == "http.response.start":
                exchange.status = event["status"]
                upload.discard()
                if is_http_1 and (upload.expects_continue or self._connections.is_full):
                    event["headers"] = [*event["headers"], (b"connection", b"close")]
            if event["type"] == "http.response.start" or event["more_body"]:
                await send(event)
                return
            await upload.drain()
            is_answered = True
            # The last event makes quart cancel us, before hypercorn has closed a connection that ends with the body.
            with trio.CancelScope(shield=True):
                await send(event)

        self._open += 1
        try:
            await self._app(scope | {EXCHANGE: exchange}, receive_past_the_body, send_and_note)
        finally:  # one in a streaming generator would not do, because that may never be started
            exchange.close(scope)
            self._close()

    async def wait_until_none_is_open(self) -> None:
        while self._open:
            await self._one_closed.wait()

    def _close(self) -> None:
        self._open -= 1
        self._one_closed.set()
        self._one_closed = trio.Event()
