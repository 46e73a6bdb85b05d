"""Messages between processes: msgpack, each behind its length. This side blocks; `process` has the trio side."""

import socket
import struct
import threading
from collections import deque
from collections.abc import Iterator
from typing import Any

import msgspec

from ...protocol.messages import Message

HEADER = struct.Struct("<Q")  # the logits that one step returns can exceed 4 GiB


def frame(message: Message) -> bytes:
    body = msgspec.msgpack.encode(message)
    return HEADER.pack(len(body)) + body


class FrameDecoder:
    def __init__(self, kind: Any) -> None:
        self._decoder = msgspec.msgpack.Decoder(kind)
        self._buffer = bytearray()

    def feed(self, data: bytes | bytearray) -> Iterator[Any]:
        """The messages that this data completes."""
        self._buffer += data
        while len(self._buffer) >= HEADER.size:
            end = HEADER.size + HEADER.unpack_from(self._buffer)[0]
            if len(self._buffer) < end:
                return
            message = self._decoder.decode(self._buffer[HEADER.size : end])
            del self._buffer[:end]
            yield message


class ParentConnection:
    """A worker's connection to its parent. Any thread may send."""

    def __init__(self, descriptor: int, incoming: Any) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._decoder = FrameDecoder(incoming)
        self._unread: deque[Any] = deque()
        self._sending = threading.Lock()

    def fileno(self) -> int:
        return self._socket.fileno()

    @property
    def address(self) -> str:
        """Of this host, as the parent's sees it."""
        return "127.0.0.1" if self._socket.family == socket.AF_UNIX else str(self._socket.getsockname()[0])

    def receive(self) -> Any:
        while not self._unread:
            self.read()
        return self._unread.popleft()

    def has_message(self) -> bool:
        return bool(self._unread)

    def read(self) -> None:
        """Wait for some data."""
        if not (data := self._socket.recv(2**16)):
            raise ConnectionResetError("the parent is gone")
        self._unread += self._decoder.feed(data)

    def send(self, message: Message) -> None:
        with self._sending:
            self._socket.sendall(frame(message))
