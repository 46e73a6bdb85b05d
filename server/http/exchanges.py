"""ASGI middleware: what must happen around every request and its response, however they end."""

import time
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import trio

from ...protocol.errors import EngineError
from ..api.base_reply import BaseReply
from ..api.bodies import REQUEST_ID
from ..api.errors import status_of
from ..api.fields import as_header
from .connections import CONNECTION, Connections, HttpConnection
from .uploads import HeldBodies, Upload

EXCHANGE = "actors_engine.exchange"
CLIENT_LEFT = 499  # as nginx logs it


@dataclass
class Exchange:
    scope: Any
    upload: Upload
    connections: Connections
    held: HeldBodies
    began: float = field(default_factory=time.monotonic)
    status: int = CLIENT_LEFT  # as it was sent
    reply: BaseReply | None = None
    refusal: EngineError | None = None
    ignored_fields: list[str] = field(default_factory=list)

    def header(self, name: str) -> str | None:
        wanted = name.encode()
        return next((value.decode("latin-1") for key, value in self.scope["headers"] if key == wanted), None)

    @cached_property
    def request_id(self) -> str:
        """The client's if it gave one, and otherwise the reply's. Not to be read while a reply may still come."""
        given = self.header("x-request-id")
        if given and REQUEST_ID.match(given):
            return given
        if self.reply:
            return self.reply.request_id or self.reply.id
        return f"req_{uuid.uuid4().hex}"

    @property
    def error(self) -> EngineError | None:
        return self.refusal or (self.reply.error if self.reply else None)

    @property
    def outcome(self) -> int:
        """The status. For a stream that failed, it is the one that the error would have had at the start."""
        return status_of(self.error) if self.error else self.status

    def close(self) -> None:
        self.upload.discard()
        if self.reply:
            self.reply.close()


class ExchangeMiddleware:
    def __init__(
        self, app: Callable[..., Awaitable[None]], connections: Connections, report: Callable[[Exchange], None]
    ) -> None:
        self._app = app
        self._report = report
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
        exchange = Exchange(scope, upload, self._connections, self._held)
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
                event["headers"] = [*event["headers"], (b"x-request-id", exchange.request_id.encode())]
                if exchange.ignored_fields:
                    event["headers"].append((b"x-ignored-fields", as_header(exchange.ignored_fields)))
                if is_http_1 and (upload.expects_continue or self._connections.is_full):
                    event["headers"].append((b"connection", b"close"))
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
            exchange.close()
            self._report(exchange)
            self._close()

    async def wait_until_none_is_open(self) -> None:
        while self._open:
            await self._one_closed.wait()

    def _close(self) -> None:
        self._open -= 1
        self._one_closed.set()
        self._one_closed = trio.Event()
