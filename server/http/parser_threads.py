"""The threads that turn bodies into requests: decoding, templating and tokenising."""

from collections.abc import Callable
from typing import TypeVar

import trio

from ...protocol.errors import OverloadedError, UnavailableError
from ..concurrency import in_thread
from ..engine.cancellation import cpu_time_limit

Result = TypeVar("Result")

ORDINARY_THREADS = 4
LARGE_BODY_BYTES = 2**20  # these share one thread, which bounds their memory and keeps them out of the others' way
MAX_WAITING = 8192  # for each of the two kinds
MAX_CPU_SECONDS = 60.0
HEALTH_TIMEOUT = 5.0


class ParserThreads:
    def __init__(self) -> None:
        self._ordinary = trio.CapacityLimiter(ORDINARY_THREADS)
        self._large = trio.CapacityLimiter(1)

    async def read(self, reader: Callable[[bytes], Result], chunks: list[bytes]) -> Result:
        """If it is cancelled, a body that waits is never read, and the work on one that has begun soon stops."""
        threads = self._large if sum(map(len, chunks)) > LARGE_BODY_BYTES else self._ordinary
        if threads.statistics().tasks_waiting >= MAX_WAITING:
            raise OverloadedError(f"{MAX_WAITING} requests are waiting to be read; try again shortly")
        return await in_thread(_read, reader, chunks, limiter=threads)

    async def check_health(self) -> None:
        """Waits for a thread, as a request would."""
        with trio.move_on_after(HEALTH_TIMEOUT):
            async with self._ordinary:
                return
        raise UnavailableError(f"requests wait more than {HEALTH_TIMEOUT:g} s to be read")


def _read(reader: Callable[[bytes], Result], chunks: list[bytes]) -> Result:
    body = b"".join(chunks)
    chunks.clear()
    with cpu_time_limit(MAX_CPU_SECONDS):
        return reader(body)
