"""A request's body on its way in. It is kept only within limits, and what follows a refusal is thrown away."""

import contextlib
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable

import trio

from ...protocol.errors import EngineError, OverloadedError, UnavailableError
from ..api.decoding import MAX_BODY_BYTES
from ..api.errors import StatusError

SILENCE_SECONDS = 30.0
UPLOAD_SECONDS = 600.0
SLOW_SECONDS = 2.0
MAX_HELD_BYTES = 512 * 2**20
FREE_BYTES = 2**16  # of each body do not count, so that large ones cannot lock small ones out
COMPRESSIONS = re.compile("gzip|deflate|br|zstd|compress")  # some clients name a character set there, harmlessly


class HeldBodies:
    """The large bodies that have not been read yet. At the limit, slow uploads are refused to make room."""

    def __init__(self) -> None:
        self._sizes: dict[Upload, int] = {}  # the oldest first
        self._total = 0

    def hold(self, upload: "Upload", nbytes: int) -> bool:
        """Returns whether there is room for that much of it."""
        more = nbytes - self._sizes.get(upload, 0)
        while self._total + more > MAX_HELD_BYTES:
            slow = next((other for other in self._sizes if other is not upload and other.is_slow), None)
            if not slow:
                return False
            slow.refuse(OverloadedError("the body arrived too slowly while others were waiting; try again shortly"))
        self._sizes[upload] = nbytes
        self._total += more
        return True

    def release(self, upload: "Upload") -> None:
        self._total -= self._sizes.pop(upload, 0)

    def check_health(self) -> None:
        if sum(size for upload, size in self._sizes.items() if not upload.is_slow) > MAX_HELD_BYTES - MAX_BODY_BYTES:
            raise UnavailableError("too many large bodies are waiting to be read")


class Upload:
    def __init__(
        self, headers: Iterable[tuple[bytes, bytes]], held: HeldBodies, send_continue: Callable[[], Awaitable[None]]
    ) -> None:
        """`send_continue` answers `Expect: 100-continue`."""
        given = {name: value.decode("latin-1").strip().lower() for name, value in headers}
        self._held = held
        self._send_continue = send_continue
        self._chunks: list[bytes] | None = []  # None once the body is not wanted any more
        self._received = 0
        self._refusal: EngineError | None = None
        self._changed = trio.Event()
        self._last_data_at = self._began = trio.current_time()
        self.is_complete = False
        self.expects_continue = given.get(b"expect") == "100-continue"

        length = given.get(b"content-length", "")
        if length.isdecimal() and int(length) > MAX_BODY_BYTES:
            self.refuse(_too_large())
        elif COMPRESSIONS.search(encoding := given.get(b"content-encoding", "")):
            self.refuse(StatusError(415, f"Content-Encoding {encoding:.40} is not supported; send plain JSON"))

    @property
    def is_slow(self) -> bool:
        return not self.is_complete and trio.current_time() - self._began > SLOW_SECONDS

    def add(self, data: bytes, is_last: bool) -> None:
        self._received += len(data)
        self._last_data_at = trio.current_time()
        self.is_complete = is_last
        self.expects_continue = False
        if self._chunks is not None:
            self._keep(self._chunks, data)
        self._changed.set()

    @contextlib.asynccontextmanager
    async def body(self) -> AsyncIterator[list[bytes]]:
        """In chunks. It counts as held until the block is left."""
        try:
            if self.expects_continue and not self._refusal:
                self.expects_continue = False
                await self._send_continue()
            await self._wait_until(lambda: self.is_complete or self._refusal is not None)
            if self._refusal:
                raise self._refusal
            if not self.is_complete:
                limits = f"it may pause for {SILENCE_SECONDS:g} s, and take {UPLOAD_SECONDS:g} s in all"
                raise StatusError(408, f"the body did not arrive in time; {limits}")
            yield self._chunks or []
        finally:
            self.discard()

    async def drain(self) -> None:
        """A connection that is closed under a client that still sends is reset, and the answer may be lost."""
        self.discard()
        await self._wait_until(lambda: self.is_complete or self.expects_continue)

    def discard(self) -> None:
        self._held.release(self)
        self._chunks = None

    def refuse(self, error: EngineError) -> None:
        self._refusal = error
        self.discard()
        self._changed.set()

    def _keep(self, chunks: list[bytes], data: bytes) -> None:
        if self._received > MAX_BODY_BYTES:
            self.refuse(_too_large())
        elif self._received > FREE_BYTES and not self._held.hold(self, self._received - FREE_BYTES):
            self.refuse(OverloadedError("too many large bodies are waiting to be read; try again shortly"))
        else:
            chunks.append(data)

    async def _wait_until(self, condition: Callable[[], bool]) -> None:
        """Or until the client's time is up."""
        while not condition():
            self._changed = trio.Event()
            with trio.move_on_at(min(self._last_data_at + SILENCE_SECONDS, self._began + UPLOAD_SECONDS)) as waiting:
                await self._changed.wait()
            if waiting.cancelled_caught:
                return


def _too_large() -> StatusError:
    return StatusError(413, f"the body is too large; the limit is {MAX_BODY_BYTES} bytes")
