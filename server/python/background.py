"""The engine's loop in a background thread, and results that plain code, asyncio and trio can all wait for."""

import asyncio
import contextlib
import math
import os
import threading
import time
from collections.abc import Awaitable, Callable, Generator, Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any, Self, TypeVar

import sniffio
import trio

from ...actors.clients import Stream
from ...protocol.errors import UnavailableError
from ...protocol.messages import Delta, Ending
from ..engine.engine_runtime import EngineRuntime
from ..engine.requests import Request
from .outputs import RequestOutput

Result = TypeVar("Result")


class EngineThread:
    def __init__(self, runtime: EngineRuntime) -> None:
        self.runtime = runtime
        self._pid = os.getpid()
        self._token: Future[trio.lowlevel.TrioToken] = Future()
        self._ready: Future[None] = Future()
        self._lifetime = trio.CancelScope()
        self._unfinished: set[GenerationResult] = set()
        self._thread = threading.Thread(target=self._main, name="actors-engine", daemon=True)
        self._thread.start()
        try:
            self._ready.result()
        except BaseException:  # Ctrl-C too
            self.stop()
            raise

    def stop(self) -> None:
        self.call(self._lifetime.cancel)
        if threading.current_thread() is not self._thread:  # a garbage collection can run anywhere
            self._thread.join()

    def call(self, function: Callable[..., object], *arguments: object) -> bool:
        """Run a function in the engine's thread, unless that has ended."""
        if os.getpid() != self._pid:
            self.runtime.refusal = "an LLM does not survive a fork; make one in each process"
            return False
        try:
            self._token.result().run_sync_soon(function, *arguments)
        except trio.RunFinishedError:
            return False
        return True

    def submit(self, request: Request, streaming: bool, owner: object = None) -> "GenerationResult":
        """The result keeps `owner` alive, since an `LLM` that is collected shuts down."""
        result = GenerationResult(request, streaming, self, owner)
        if not self.call(self._begin, request, result):
            raise UnavailableError(self.runtime.refusal)
        return result

    def run(self, function: Callable[[], Awaitable[Result]]) -> Result:
        """Run it in the engine's thread, and wait. If the wait is interrupted, it is cancelled."""
        scope = trio.CancelScope()

        async def cancellable() -> Result:
            with scope:
                return await function()
            raise UnavailableError("the request was cancelled")

        try:
            if self.call(lambda: None):  # which is false after a fork, too
                with contextlib.suppress(trio.RunFinishedError, trio.Cancelled):
                    return trio.from_thread.run(cancellable, trio_token=self._token.result())
            raise UnavailableError(self.runtime.refusal)
        finally:
            self.call(scope.cancel)

    def _main(self) -> None:
        try:
            trio.run(self._run)
        except BaseException as error:
            if self._ready.done():
                raise
            self._ready.set_exception(error)
        finally:
            for result in self._unfinished:
                result._end(Ending("error", self.runtime.refusal))

    async def _run(self) -> None:
        self._token.set_result(trio.lowlevel.current_trio_token())
        with self._lifetime:
            async with self.runtime.open(), trio.open_nursery() as self._nursery:
                self._ready.set_result(None)
                await trio.sleep_forever()

    def _begin(self, request: Request, result: "GenerationResult") -> None:
        self._unfinished.add(result)
        if not self._lifetime.cancel_called:
            with contextlib.suppress(RuntimeError):  # the nursery has closed; `_main` will tell the result
                self._nursery.start_soon(self._run_request, request, result)

    async def _run_request(self, request: Request, result: "GenerationResult") -> None:
        try:
            with result._queueing:
                result._stream = await self.runtime.submit_in_turn(request.submits)
        except UnavailableError as error:
            result._end(Ending("error", str(error)))
        if result._stream:
            async for deltas in result._stream:
                result._put(deltas)
        result._end(Ending("cancelled"))
        self._unfinished.remove(result)


class GenerationResult(RequestOutput):
    """A request under way. Await it, iterate over it with `for` or `async for`, or call `result`."""

    def __init__(self, request: Request, streaming: bool, engine: EngineThread, owner: object) -> None:
        super().__init__(request, engine.runtime.tokenizer.token_bytes)
        self._plain_fields = set(vars(self))
        self._streaming = streaming
        self._engine = engine
        self._owner = owner
        # The engine's thread alone uses these.
        self._stream: Stream | None = None
        self._queueing = trio.CancelScope()
        # And these are shared. A stream's deltas are folded in by its reader, who must not see them change.
        self._lock = threading.Lock()
        self._unended = set(range(len(self.outputs)))
        self._unread: list[tuple[int, Delta]] = []
        self._wakers: list[Callable[[], object]] = []
        self._exhausted = False

    @property
    def done(self) -> bool:
        """Whether the engine has finished with it, so that `result` would not wait."""
        return not self._unended

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle is a plain `RequestOutput`, with no tie to the engine."""
        state = {name: value for name, value in self.__getstate__().items() if name in self._plain_fields}
        return object.__new__, (RequestOutput,), state

    def abort(self) -> None:
        """End the request. It keeps what was generated, with the finish reason `cancelled`."""
        self._engine.call(lambda: self._stream.abort() if self._stream else self._queueing.cancel())

    def result(self, timeout: float | None = None) -> Self:
        """Wait for the end. After a TimeoutError the request goes on."""
        deadline = None if timeout in (None, math.inf) else time.monotonic() + (timeout or 0)
        while not self.done:
            if not self._block(lambda: self.done, None if deadline is None else deadline - time.monotonic()):
                raise TimeoutError(f"the request has not finished after {timeout} s")
        return self._take()

    async def aresult(self) -> Self:
        while not self.done:
            await self._wait(lambda: self.done)
        return self._take()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.aresult().__await__()

    def __iter__(self) -> Iterator[Self]:
        while not self._exhausted:
            self._block(self._can_yield, None)
            if self._can_yield():
                yield self._take()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Self:
        if self._exhausted:
            raise StopAsyncIteration
        while not self._can_yield():
            await self._wait(self._can_yield)
        return self._take()

    def _can_yield(self) -> bool:
        return self.done or bool(self._unread)

    def _take(self) -> Self:
        with self._lock:
            if self._unread:
                self._begin_turn()
                self._fold(self._unread)
                self._unread.clear()
            self._exhausted = self.done
        self._raise_if_failed()
        return self

    def _block(self, ready: Callable[[], bool], timeout: float | None) -> bool:
        woken = threading.Event()
        self._wake_unless(ready, woken.set)
        return woken.wait(timeout)

    async def _wait(self, ready: Callable[[], bool]) -> None:
        woken: trio.Event | asyncio.Event
        if sniffio.current_async_library() == "trio":
            woken = trio.Event()
            self._wake_unless(ready, partial(trio.lowlevel.current_trio_token().run_sync_soon, woken.set))
        else:
            woken = asyncio.Event()
            self._wake_unless(ready, partial(asyncio.get_running_loop().call_soon_threadsafe, woken.set))
        try:
            await woken.wait()
        except BaseException:  # nobody will read what a cancelled task asked for
            self.abort()
            raise

    def _wake_unless(self, ready: Callable[[], bool], wake: Callable[[], object]) -> None:
        with self._lock:
            if not ready():
                self._wakers.append(wake)
                return
        wake()

    def _put(self, deltas: list[tuple[int, Delta]]) -> None:
        with self._lock:
            if self._streaming:
                self._unread += deltas
            else:
                self._fold(deltas)
            self._unended -= {choice for choice, delta in deltas if delta.ending}
            if not self._can_yield():
                return
            wakers = self._wakers
            self._wakers = []
        for wake in wakers:
            with contextlib.suppress(RuntimeError):  # the waiter's loop has closed
                wake()

    def _end(self, ending: Ending) -> None:
        """For the choices that have not ended by themselves."""
        self._put([(choice, Delta(0, ending=ending)) for choice in self._unended])
