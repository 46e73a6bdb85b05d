"""The runner's side of a transfer: pages go from its pool to a socket and back, on threads beside the steps.

A transfer is a handshake with payloads. The puller's response signs the list of blocks that it wants. The lender
sends one byte to grant or refuse them, then the pages, and then a confirmation that signs their checksum.

The digest of the weights is part of the secret, so no blocks ever pass between two versions of a model.
"""

import contextlib
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import msgspec
import xxhash
from msgspec import Struct

from ...protocol import messages as m
from ...protocol.config.engine import EngineConfig
from ...protocol.errors import ConfigError, first_line
from ..handshake import CHALLENGE_BYTES, RESPONSE_BYTES, SIGNATURE_BYTES, CallerHandshake, ListenerHandshake
from .worker import start_thread

HEADER = struct.Struct("<I")
PEER_TIMEOUT = 5.0  # seconds after which a peer is given up
LEASE_DELAY = 2.0  # a pull can overtake the news of its lease
ACCEPT_PAUSE = 0.1  # after a failure, which would most likely come again at once
MAX_CONNECTIONS = 256
MAX_REQUEST_BYTES = 2**22
OnDone = Callable[[m.Transferred], None]
GRANTED = b"+"
REFUSED = b"-"


class Pages(Protocol):
    def read_pages(self, blocks: Sequence[m.BlockPages]) -> Iterator[memoryview]: ...

    def write_pages(self, blocks: Sequence[m.BlockPages]) -> Iterator[memoryview]: ...


class BlockRequest(Struct, array_like=True):
    lease: str
    places: list[tuple[int, int]]  # each block's index in its sequence, and its group of layers


class KvTransport:
    def __init__(self, pool: Pages, config: EngineConfig, weights_digest: Callable[[], str] = str) -> None:
        """The weights may change only while no transfer is open."""
        options = config.cache_transceiver_config
        self._pool = pool
        self._cluster_secret = config.cluster_secret or ""
        self._weights_digest = weights_digest
        self._changed = threading.Condition()
        self._open: dict[str, m.Lend | m.Pull] = {}
        self._on_done: dict[str, OnDone] = {}
        self._moving: dict[str, socket.socket] = {}  # only these touch the pool
        self._connection_slots = threading.Semaphore(MAX_CONNECTIONS)
        try:
            family = socket.AF_INET6 if ":" in options.address else socket.AF_INET
            self._listener = socket.create_server(
                (options.address, options.port), family=family, backlog=MAX_CONNECTIONS
            )
        except OSError as error:
            raise ConfigError(
                f"cannot listen for transfers on {options.address} port {options.port} ({error.strerror}); "
                "check host and port in cache_transceiver_config"
            ) from None
        self.port: int = self._listener.getsockname()[1]
        start_thread("transfer", self._accept)

    @property
    def _secret(self) -> str:
        return f"{self._cluster_secret} {self._weights_digest()}"

    def begin(self, transfer: m.Lend | m.Pull, on_done: OnDone) -> None:
        """`on_done` is called once, from any thread, when the transfer will not touch its blocks again."""
        with self._changed:
            self._open[transfer.name] = transfer
            self._on_done[transfer.name] = on_done
            self._changed.notify_all()
            if isinstance(transfer, m.Pull):
                start_thread("transfer", self._pull, transfer)

    def cancel(self, name: str) -> None:
        with self._changed:
            if name in self._moving:
                with contextlib.suppress(OSError):
                    self._moving[name].shutdown(socket.SHUT_RDWR)
            else:
                self._finish(name, "it was cancelled, or timed out")

    def _pull(self, pull: m.Pull) -> None:
        source = pull.source
        blocks = pull.blocks
        request = BlockRequest(source.lease, [(block.index, block.group) for block in blocks])
        handshake = CallerHandshake(self._secret, "pull")
        received = 0
        checksum = xxhash.xxh3_128()
        body = msgspec.msgpack.encode(request)
        try:
            with socket.create_connection((source.host, source.port), PEER_TIMEOUT) as peer:
                if not self._claim(pull.name, peer):
                    return
                response = handshake.response(_receive(peer, CHALLENGE_BYTES), body)
                peer.sendall(response + HEADER.pack(len(body)) + body)
                if _receive(peer, 1) != GRANTED and blocks:
                    raise ConnectionError("its lease has ended, or it has another secret or other weights")
                with contextlib.closing(self._pool.write_pages(blocks)) as buffers:  # type: ignore[type-var]
                    for buffer in buffers:
                        checksum.update(_fill(peer, buffer))
                        received += len(buffer)
                if blocks and not handshake.accepts(_receive(peer, SIGNATURE_BYTES), checksum.digest()):
                    raise ConnectionError("the pages arrived damaged")
                self._finish(pull.name, None, received=received)
        except (OSError, UnicodeError) as error:
            self._finish(pull.name, f"{source.host} port {source.port}: {first_line(error)}" if blocks else None)

    def _accept(self) -> None:
        while True:
            self._connection_slots.acquire()
            try:
                start_thread("transfer", self._lend, self._listener.accept()[0])
            except OSError:  # the caller has hung up already, or we are out of files
                self._connection_slots.release()
                time.sleep(ACCEPT_PAUSE)

    def _lend(self, peer: socket.socket) -> None:
        with peer, contextlib.suppress(OSError):
            peer.settimeout(PEER_TIMEOUT)
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            secret = self._secret
            handshake = ListenerHandshake(secret, "pull")
            request = _read_request(peer, handshake)
            if request and (lease := self._claim_lease(request, peer, secret)):
                self._send(peer, handshake, request, lease)
            else:
                peer.sendall(REFUSED)
        self._connection_slots.release()

    def _claim_lease(self, request: BlockRequest, peer: socket.socket, secret: str) -> m.Lend | None:
        with self._changed:
            if request.places:
                self._changed.wait_for(lambda: request.lease in self._open, LEASE_DELAY)
            lease = self._open.get(request.lease)
            if secret != self._secret:  # the weights were updated during the handshake
                return None
            return lease if isinstance(lease, m.Lend) and self._claim(lease.name, peer) else None

    def _send(self, peer: socket.socket, handshake: ListenerHandshake, request: BlockRequest, lease: m.Lend) -> None:
        held = {(block.index, block.group): block for block in lease.blocks}
        sent = 0
        checksum = xxhash.xxh3_128()
        failure = None
        try:
            blocks = [held[place] for place in request.places]
            peer.sendall(GRANTED)
            with contextlib.closing(self._pool.read_pages(blocks)) as buffers:  # type: ignore[type-var]
                for buffer in buffers:
                    checksum.update(buffer)
                    peer.sendall(buffer)
                    sent += len(buffer)
            peer.sendall(handshake.confirmation(checksum.digest()))
        except (OSError, KeyError) as error:
            failure = first_line(error)
        self._finish(request.lease, failure, sent=sent)

    def _claim(self, name: str, peer: socket.socket) -> bool:
        with self._changed:
            if is_free := name in self._open and name not in self._moving:
                self._moving[name] = peer
        return is_free

    def _finish(self, name: str, failure: str | None, sent: int = 0, received: int = 0) -> None:
        with self._changed:
            self._moving.pop(name, None)
            if transfer := self._open.pop(name, None):
                on_done = self._on_done.pop(name)
                on_done(m.Transferred(name, isinstance(transfer, m.Pull), failure, sent, received))


def _read_request(peer: socket.socket, handshake: ListenerHandshake) -> BlockRequest | None:
    peer.sendall(handshake.challenge)
    response = _receive(peer, RESPONSE_BYTES)
    (size,) = HEADER.unpack(_receive(peer, HEADER.size))
    body = _receive(peer, size) if size <= MAX_REQUEST_BYTES else b""
    if handshake.accepts(response, body):
        with contextlib.suppress(msgspec.DecodeError):
            return msgspec.msgpack.decode(body, type=BlockRequest)
    return None


def _receive(peer: socket.socket, size: int) -> bytes:
    return bytes(_fill(peer, memoryview(bytearray(size))))


def _fill(peer: socket.socket, buffer: memoryview) -> memoryview:
    filled = 0
    while filled < len(buffer):
        if not (count := peer.recv_into(buffer[filled:])):
            raise ConnectionError("the connection was closed")
        filled += count
    return buffer
