"""A link's beginning. It is a WebSocket on the server's own port, on which each side proves that it has the secret."""

import hmac
import secrets
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
import trio
from msgspec import Struct

from ...actors.cluster.links import LinkLostError
from ...actors.cluster.trust import NONCE_BYTES, prove
from ...protocol.errors import ConfigError, first_line
from ...protocol.messages.cluster import VERSION, Profile

PATH = "/cluster/link"
PATIENCE = 60.0
MOST_MESSAGE_BYTES = 2**27


class Greeting(Struct):
    """Each side's first word. Its form is the same in every version."""

    version: int
    nonce: bytes
    proof: bytes = b""
    refusal: str | None = None
    wants_tokenizer: bool = False


class TokenizerFiles(Struct):
    json: str
    chat_template: Any
    special_tokens: dict[str, Any]
    required_bos: int | None


class Welcome(Struct):
    proof: bytes
    profile: Profile | None = None
    tokenizer: TokenizerFiles | None = None


class Link:
    def __init__(
        self, send: Callable[[bytes], Awaitable[None]], receive: Callable[[], Awaitable[Any]], hears: Any
    ) -> None:
        self._send = send
        self._receive = receive
        self._hears = hears

    async def send(self, message: Struct) -> None:
        await self._send(msgspec.msgpack.encode(message))

    async def receive(self, kind: Any = None) -> Any:
        try:
            return msgspec.msgpack.decode(await self._receive(), type=kind or self._hears)
        except (msgspec.DecodeError, TypeError, RecursionError) as error:
            raise LinkLostError(f"it speaks another protocol ({first_line(error)})") from None


async def welcome_router(
    link: Link,
    find_secret: Callable[[], str],
    describe: Callable[[bool], Awaitable[tuple[Profile, TokenizerFiles | None]]],
) -> bool:
    """A server's side. Returns whether the router may go on."""
    nonce = secrets.token_bytes(NONCE_BYTES)
    try:
        secret = find_secret()
    except ConfigError as error:
        await link.send(Greeting(VERSION, nonce, refusal=str(error)))
        return False
    with trio.move_on_after(PATIENCE):
        await link.send(Greeting(VERSION, nonce))
        theirs: Greeting = await link.receive(Greeting)
        if theirs.version != VERSION or not hmac.compare_digest(theirs.proof, prove(secret, "router", nonce)):
            await link.send(Welcome(b""))
            return False
        profile, tokenizer = await describe(theirs.wants_tokenizer)
        await link.send(Welcome(prove(secret, "server", theirs.nonce), profile, tokenizer))
        return True
    return False


async def greet_server(link: Link, secret: str, wants_tokenizer: bool) -> tuple[Profile, TokenizerFiles | None]:
    """The router's side. Raises ConfigError if the two can never work together."""
    nonce = secrets.token_bytes(NONCE_BYTES)
    with trio.move_on_after(PATIENCE):
        theirs: Greeting = await link.receive(Greeting)
        if theirs.version != VERSION:
            raise ConfigError(f"it differs in its protocol version ({theirs.version}, not {VERSION})")
        if theirs.refusal:
            raise ConfigError(theirs.refusal)
        await link.send(Greeting(VERSION, nonce, prove(secret, "router", theirs.nonce), None, wants_tokenizer))
        welcome: Welcome = await link.receive(Welcome)
        if not welcome.profile or not hmac.compare_digest(welcome.proof, prove(secret, "server", nonce)):
            raise ConfigError("it has another secret")
        return welcome.profile, welcome.tokenizer
    raise LinkLostError("it does not answer")
