"""The link between a router and a server: a WebSocket on the server's HTTP port, which begins with a handshake."""

from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
import trio
from msgspec import Struct

from ...actors.cluster.links import LinkLostError
from ...actors.handshake import CallerHandshake, ListenerHandshake
from ...protocol.errors import ConfigError, first_line
from ...protocol.messages.cluster import VERSION, ServerProfile

PATH = "/cluster/link"
HANDSHAKE_TIMEOUT = 60.0
MAX_MESSAGE_BYTES = 2**27
PIECE_BYTES = 2**23  # a server takes no WebSocket message above 16 MiB, and a prompt's images can be more
IN_PIECES = b"\xc1"  # no msgpack begins with this; the whole length follows, and then the pieces


class ServerHello(Struct):
    """The first message. Its fields are the same in every version, so that any router can name a mismatch."""

    version: int
    nonce: bytes  # the handshake's challenge
    refusal: str | None = None


class RouterHello(Struct):
    version: int
    response: bytes
    wants_tokenizer: bool


class TokenizerFiles(Struct):
    json: str
    chat_template: Any
    special_tokens: dict[str, Any]
    required_bos: int | None


class ServerDescription(Struct):
    """It is empty if the router was refused."""

    confirmation: bytes = b""
    profile: ServerProfile | None = None
    tokenizer: TokenizerFiles | None = None


class Link:
    def __init__(
        self, send: Callable[[bytes], Awaitable[None]], receive: Callable[[], Awaitable[Any]], incoming: Any
    ) -> None:
        self._send = send
        self._receive = receive
        self._incoming = incoming

    async def send(self, message: Struct) -> None:
        data = msgspec.msgpack.encode(message)
        if len(data) > PIECE_BYTES:
            await self._send(IN_PIECES + len(data).to_bytes(4))
        for start in range(0, len(data), PIECE_BYTES):
            await self._send(data[start : start + PIECE_BYTES])

    async def receive(self, kind: Any = None) -> Any:
        try:
            data = await self._receive()
            if data[:1] == IN_PIECES and kind is not RouterHello:  # a stranger may not fill our memory
                data = await self._join_pieces(int.from_bytes(data[1:]))
            return msgspec.msgpack.decode(data, type=kind or self._incoming)
        except (msgspec.DecodeError, TypeError, RecursionError) as error:
            raise LinkLostError(f"it speaks another protocol ({first_line(error)})") from None

    async def _join_pieces(self, length: int) -> bytearray:
        if length > MAX_MESSAGE_BYTES:
            raise LinkLostError(f"it has sent a message of more than {MAX_MESSAGE_BYTES // 2**20} MiB")
        data = bytearray()
        while len(data) < length:
            data += await self._receive()
        return data


async def accept_router(
    link: Link,
    find_secret: Callable[[], str],
    describe: Callable[[bool], Awaitable[tuple[ServerProfile, TokenizerFiles | None]]],
) -> bool:
    """The server's side of the handshake. Returns whether the router may go on."""
    try:
        handshake = ListenerHandshake(find_secret(), "link")
    except ConfigError as error:
        await link.send(ServerHello(VERSION, b"", refusal=str(error)))
        return False
    with trio.move_on_after(HANDSHAKE_TIMEOUT):
        await link.send(ServerHello(VERSION, handshake.challenge))
        hello: RouterHello = await link.receive(RouterHello)
        if hello.version != VERSION or not handshake.accepts(hello.response):
            await link.send(ServerDescription())
            return False
        profile, tokenizer = await describe(hello.wants_tokenizer)
        await link.send(ServerDescription(handshake.confirmation(), profile, tokenizer))
        return True
    return False


async def join_server(link: Link, secret: str, wants_tokenizer: bool) -> tuple[ServerProfile, TokenizerFiles | None]:
    """The router's side of the handshake. Raises ConfigError if the two can never work together."""
    handshake = CallerHandshake(secret, "link")
    with trio.move_on_after(HANDSHAKE_TIMEOUT):
        hello: ServerHello = await link.receive(ServerHello)
        if hello.version != VERSION:
            raise ConfigError(f"it differs in its protocol version ({hello.version}, not {VERSION})")
        if hello.refusal:
            raise ConfigError(hello.refusal)
        await link.send(RouterHello(VERSION, handshake.response(hello.nonce), wants_tokenizer))
        description: ServerDescription = await link.receive(ServerDescription)
        if not description.profile or not handshake.accepts(description.confirmation):
            raise ConfigError("it has another secret")
        return description.profile, description.tokenizer
    raise LinkLostError("it does not answer")
