"""ASGI middleware: what must happen around every exchange, however it ends."""

import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

import trio

from ..api.reply import Reply
from ..front import log

EXCHANGE = "actors_engine.exchange"
UPLOAD_PATIENCE = 30.0
PROBES = ("/health", "/health_generate", "/metrics", "/prometheus/metrics", "/live")
CLIENT_LEFT = 499  # as nginx logs it


@dataclass
class Exchange:
    began: float = field(default_factory=time.monotonic)
    status: int = CLIENT_LEFT
    reply: Reply | None = None

    def close(self, scope: Any) -> None:
        """The line holds nothing that the client wrote but the method and the path, and those are escaped."""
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


class Exchanges:
    def __init__(self, app: Callable[..., Awaitable[None]]) -> None:
        self._app = app
        self._open = 0
        self._one_closed = trio.Event()

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        uploaded, exchange = trio.Event(), Exchange()

        async def receive_and_note() -> Any:
            event = await receive()
            if not event.get("more_body"):
                uploaded.set()
            return event

        async def send_after_upload(event: Any) -> None:
            # hypercorn stops reading a connection whose answer came before the end of its body.
            if not uploaded.is_set():
                with trio.move_on_after(UPLOAD_PATIENCE):
                    await uploaded.wait()
                uploaded.set()
            exchange.status = event.get("status", exchange.status)
            if event.get("more_body"):
                await send(event)
                return
            # The last event makes quart cancel us, before hypercorn has closed a connection that ends with the body.
            with trio.CancelScope(shield=event["type"] == "http.response.body"):
                await send(event)

        self._open += 1
        try:
            await self._app(scope | {EXCHANGE: exchange}, receive_and_note, send_after_upload)
        finally:  # a streaming generator's own would not do: it may never even be started
            exchange.close(scope)
            self._close()

    async def wait_until_none_is_open(self) -> None:
        while self._open:
            await self._one_closed.wait()

    def _close(self) -> None:
        self._open -= 1
        self._one_closed.set()
        self._one_closed = trio.Event()
