"""ASGI middleware: what must happen around every exchange, however it ends."""

import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

import trio

CLEANUP = "actors_engine.cleanup"
UPLOAD_PATIENCE = 30.0


class Exchanges:
    def __init__(self, app: Callable[..., Awaitable[None]]) -> None:
        self._app = app
        self._open = 0
        self._one_closed = trio.Event()

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        uploaded = trio.Event()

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
            await send(event)

        self._open += 1
        # A streaming generator's `finally` would not do for cleaning up: it may never even be started.
        with contextlib.ExitStack() as scope[CLEANUP]:
            scope[CLEANUP].callback(self._close)
            await self._app(scope, receive_and_note, send_after_upload)

    async def wait_until_none_is_open(self) -> None:
        while self._open:
            await self._one_closed.wait()

    def _close(self) -> None:
        self._open -= 1
        self._one_closed.set()
        self._one_closed = trio.Event()
