"""The threads that turn bodies into requests: decoding, templating and tokenising."""

from collections.abc import Callable
from typing import TypeVar

import trio

from ...protocol.errors import OverloadedError, UnavailableError
from ..concurrency import in_thread
from ..engine.cancellation import Wait, WouldWait, cpu_time_limit, may_wait

Result = TypeVar("Result")

ORDINARY_THREADS = 4
LARGE_BODY_BYTES = 2**20  # these share one thread, which bounds their memory and keeps them out of the others' way
WAITING_THREADS = {Wait.IMAGE_WORKER: 4, Wait.DOWNLOAD: 16, Wait.ADAPTER: 4}  # so that they hold up no other request
MAX_WAITING = 8192  # for each kind of thread
MAX_CPU_SECONDS = 60.0
HEALTH_TIMEOUT = 5.0


class ParserThreads:
    def __init__(self) -> None:
        self._ordinary = trio.CapacityLimiter(ORDINARY_THREADS)
        self._large = trio.CapacityLimiter(1)
        self._waiting = {wait: trio.CapacityLimiter(count) for wait, count in WAITING_THREADS.items()}

    async def read(self, reader: Callable[[bytes], Result], chunks: list[bytes]) -> Result:
        """If it is cancelled, a body that waits is never read, and the work on one that has begun soon stops."""
        is_large = sum(map(len, chunks)) > LARGE_BODY_BYTES
        try:
            return await _read_in(self._large if is_large else self._ordinary, reader, chunks, waits=False)
        except WouldWait as announced:
            wait = Wait.IMAGE_WORKER if is_large else announced.wait  # the fewer threads bound the memory
        return await _read_in(self._waiting[wait], reader, chunks, waits=True)

    async def check_health(self) -> None:
        """Waits for a thread, as a request would."""
        with trio.move_on_after(HEALTH_TIMEOUT):
            async with self._ordinary:
                return
        raise UnavailableError(f"requests wait more than {HEALTH_TIMEOUT:g} s to be read")


async def _read_in(
    threads: trio.CapacityLimiter, reader: Callable[[bytes], Result], chunks: list[bytes], waits: bool
) -> Result:
    def read() -> Result:
        chunks[:] = [b"".join(chunks)]
        may_wait.set(waits)
        with cpu_time_limit(MAX_CPU_SECONDS):
            return reader(chunks[0])

    if threads.statistics().tasks_waiting >= MAX_WAITING:
        raise OverloadedError(f"{MAX_WAITING} requests are waiting to be read; try again shortly")
    return await in_thread(read, limiter=threads)
