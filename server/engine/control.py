"""Pausing, sleeping and updating the weights, as Python and HTTP both ask for them."""

import contextlib
import os
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Annotated, NamedTuple, TypeVar

import trio
from msgspec import Meta, Struct, structs

from ...actors.system import EngineActors
from ...protocol.config.engine import EngineConfig
from ...protocol.errors import ConfigError, RequestError, UnavailableError
from ...protocol.messages import PauseMode
from ...protocol.model_info import ModelInfo
from ..checkpoint.updates import ServedCheckpoint
from ..concurrency import in_thread
from ..log import log
from .runtime import Runtime
from .validation import convert
from .weight_copies import NamedTensors, WeightCopy, copy_files, write_tensors

Result = TypeVar("Result")
WeightSource = str | os.PathLike[str] | NamedTensors
VersionName = Annotated[str, Meta(min_length=1, max_length=128, pattern=r"^[^\x00-\x1f\x7f]*\Z")]
MODEL = "model"
DRAFTER = "drafter"


class ControlArguments(Struct):
    mode: PauseMode
    version: VersionName | None = None


class Update(NamedTuple):
    sources: dict[str, str | WeightCopy]  # of the model and of the drafter: a path, or named tensors that were written
    arguments: ControlArguments


class EngineControl:
    def __init__(
        self, runtime: Runtime, system: EngineActors, config: EngineConfig, nursery: trio.Nursery, folder: Path | None
    ) -> None:
        """`folder` is for the copies of updates, if those are enabled."""
        self._runtime = runtime
        self._control = system.control
        self._supervisor = system.supervisor
        self._nursery = nursery
        self._folder = folder
        self._turn = trio.Semaphore(1)
        self._served: dict[str, ServedCheckpoint] = {}
        self._copies: dict[str, WeightCopy] = {}  # that are in use
        if folder:
            model = system.supervisor.model
            self._served[MODEL] = ServedCheckpoint(model)
            if model.drafter and config.speculative_config.speculative_model:
                is_head = config.speculative_config.decoding_type == "Eagle3"
                self._served[DRAFTER] = ServedCheckpoint(model.drafter, is_head)

    @property
    def is_paused(self) -> bool:
        return self._control.is_paused

    @property
    def is_asleep(self) -> bool:
        return self._control.is_asleep

    @property
    def version(self) -> str:
        return self._supervisor.version

    async def pause(self, mode: PauseMode) -> None:
        await self._in_turn(partial(self._control.pause, convert({"mode": mode}, ControlArguments).mode))

    async def resume(self) -> None:
        await self._in_turn(self._control.resume)

    async def reset_prefix_cache(self) -> None:
        await self._in_turn(self._control.reset_prefix_cache)

    async def sleep(self, mode: PauseMode) -> None:
        await self._in_turn(partial(self._control.sleep, convert({"mode": mode}, ControlArguments).mode))

    async def wake_up(self) -> None:
        await self._in_turn(self._control.wake_up)

    def prepare_update(
        self, weights: WeightSource | None, draft_weights: WeightSource | None, version: str | None, mode: PauseMode
    ) -> Update:
        """It blocks while named tensors are written, and may run on any thread."""
        self._runtime.check_open()
        if not self._folder:
            raise RequestError("updates need an engine that was started with enable_weight_updates")
        arguments = convert({"mode": mode, "version": version}, ControlArguments)
        given = {
            part: source for part, source in {MODEL: weights, DRAFTER: draft_weights}.items() if source is not None
        }
        if not given:
            raise RequestError("the update is empty; give weights for the model, for its drafter, or for both")
        if given.keys() - self._served.keys():
            raise RequestError("this engine has no speculative_model, so it takes no weights for a drafter")
        sources: dict[str, str | WeightCopy] = {}
        with _refusing(sources):
            for part, source in given.items():
                if isinstance(source, str | os.PathLike):
                    sources[part] = os.fspath(source)
                else:
                    self._served[part].check_takes_tensors()
                    sources[part] = write_tensors(self._folder, source, self._served[part].loader_files)
        return Update(sources, arguments)

    async def update(self, update: Update) -> str:
        """Returns the new version."""
        return await self._in_turn(partial(self._update, update))

    async def _update(self, update: Update) -> str:
        began = time.monotonic()
        sources = dict(update.sources)
        copies = {}
        with _refusing(sources):
            for part, source in update.sources.items():
                sources[part] = copies[part] = await in_thread(self._own_copy, self._served[part], source)
            model = _with_files(self._supervisor.model, copies)
            version = await self._control.update(model, update.arguments.version, update.arguments.mode)
        replaced = [self._copies[part] for part in copies if part in self._copies]
        self._copies |= copies
        for copy in replaced:
            await in_thread(copy.discard)
        log.info("the weights are now version %s, after %.1f s", version, time.monotonic() - began)
        return version

    def _own_copy(self, served: ServedCheckpoint, source: str | WeightCopy) -> WeightCopy:
        assert self._folder
        if isinstance(source, WeightCopy):
            return source
        return copy_files(self._folder, served.files_of_update(source), served.loader_files)

    async def _in_turn(self, operation: Callable[[], Awaitable[Result]]) -> Result:
        """Once an operation has begun it runs to its end, in a task of its own, even if its caller gives up."""

        async def run() -> None:
            try:
                outcome.set_result(await operation())
            except Exception as error:  # it is the caller's, and must not end the engine
                outcome.set_exception(error)
            finally:
                self._turn.release()
                has_ended.set()

        outcome: Future[Result] = Future()
        has_ended = trio.Event()
        await self._runtime.wait_for_earlier_submits()
        await self._turn.acquire()
        if refusal := self._runtime.refusal:
            self._turn.release()
            raise UnavailableError(refusal)
        self._nursery.start_soon(run)
        await has_ended.wait()
        if not outcome.done():
            raise UnavailableError("the engine has shut down")
        return outcome.result()


@contextlib.contextmanager
def _refusing(sources: dict[str, str | WeightCopy]) -> Iterator[None]:
    """If the update fails, the copies that are among its sources by then are removed."""
    try:
        yield
    except Exception as error:
        for source in sources.values():
            if isinstance(source, WeightCopy):
                source.discard()
        if isinstance(error, ConfigError | RequestError):
            raise RequestError(f"the update was refused, and the weights are as before: {error}") from None
        raise


def _with_files(model: ModelInfo, copies: dict[str, WeightCopy]) -> ModelInfo:
    if MODEL in copies:
        model = structs.replace(model, weight_files=copies[MODEL].files)
    if model.drafter and DRAFTER in copies:
        model = structs.replace(model, drafter=structs.replace(model.drafter, weight_files=copies[DRAFTER].files))
    return model
