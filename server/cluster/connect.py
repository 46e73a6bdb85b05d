"""How the router reaches a server."""

import contextlib
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

import trio
import trio_websocket

from ...actors.cluster.links import LinkLostError
from ...protocol.messages.cluster import FromServer
from ..concurrency import sole_error
from .link import MAX_MESSAGE_BYTES, PATH, Link

CONNECT_TIMEOUT = 5.0
ConnectToServer = Callable[[str], contextlib.AbstractAsyncContextManager[Link]]


@contextlib.asynccontextmanager
async def connect_to_server(url: str) -> AsyncIterator[Link]:
    async def send(data: bytes) -> None:
        with _explained():
            await socket.send_message(data)

    async def receive() -> Any:
        with _explained():
            return await socket.get_message()

    opening = trio_websocket.open_websocket_url(
        url.replace("http", "ws", 1) + PATH,
        max_message_size=MAX_MESSAGE_BYTES,
        connect_timeout=CONNECT_TIMEOUT,
        disconnect_timeout=0.1,
    )
    with _explained(), sole_error():
        async with opening as socket:
            yield Link(send, receive, FromServer)


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except trio_websocket.ConnectionRejected as error:
        status = error.status_code
        raise LinkLostError("it is loading or draining" if status == 503 else f"it answers HTTP {status}") from None
    except (OSError, trio_websocket.HandshakeError, trio_websocket.ConnectionClosed, trio.BrokenResourceError):
        raise LinkLostError("it cannot be reached") from None
