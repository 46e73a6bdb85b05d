"""A running engine, as every way in sees it: a checkpoint, a tokenizer, and the actors."""

import contextlib
import importlib.util
import logging
import os
from collections import deque
from collections.abc import AsyncIterator, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import trio

from ..actors.clients import Stream
from ..actors.process import HOSTS
from ..actors.statistics import Statistics
from ..actors.system import Hosts, System
from ..actors.tracer import Tracer
from ..protocol import messages as m
from ..protocol.config import EngineConfig, parse_options
from ..protocol.errors import ConfigError, UnavailableError
from ..protocol.grammar import Vocabulary
from ..protocol.layout import KvLayout
from .checkpoint import read_checkpoint
from .drafter_config import with_thinking_markers
from .progress import LoadingDisplay
from .requests import Gate, Request
from .tokenizer import Tokenizer, load_tokenizer

MOST_RECORDS = 1000

log = logging.getLogger("actors_engine")
in_thread = partial(trio.to_thread.run_sync, abandon_on_cancel=True)


class Runtime:
    # Once it is open:
    system: System
    tokenizer: Tokenizer
    layout: KvLayout
    gate: Gate

    def __init__(self, config: EngineConfig, tokenizer: Any = None, hosts: Hosts = HOSTS) -> None:
        self.config = config
        self.refusal: str | None = "the model is still loading"  # why requests are not taken
        self.failure: str | None = None
        self.failed = trio.Event()
        self._tokenizer_object = tokenizer
        self._hosts = hosts
        self._records: deque[Statistics] = deque(maxlen=MOST_RECORDS)
        self._turn = trio.StrictFIFOLock()
        self._answered = trio.Event()  # by the first runner, one way or the other

    @classmethod
    def from_arguments(cls, model: Any, tokenizer: Any, options: dict[str, Any]) -> "Runtime":
        """As the Python API takes them: the tokenizer is a path or an object."""
        named = isinstance(tokenizer, str | os.PathLike)
        config = parse_options(EngineConfig, options, {"model": model, "tokenizer": tokenizer if named else None})
        return cls(config, None if named else tokenizer)

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        """Enters when the engine is ready. On leaving, its processes are gone."""
        with _tracing(self.config.trace) as tracer, sole_error():
            async with trio.open_nursery() as nursery:
                await self._start(nursery, tracer)
                try:
                    yield
                finally:
                    self.refusal = "the engine has shut down"
                    nursery.cancel_scope.cancel()

    async def _start(self, nursery: trio.Nursery, tracer: Tracer | None) -> None:
        if self.config.guided_decoding_backend == "xgrammar" and not importlib.util.find_spec("xgrammar"):
            raise ConfigError("guided_decoding_backend is xgrammar, which is not installed; pip install xgrammar")
        model, folder = await in_thread(read_checkpoint, self.config)
        source = self.config.tokenizer or folder if self._tokenizer_object is None else self._tokenizer_object
        load = partial(in_thread, load_tokenizer, source, self.config.chat_template)
        # The tokenizer loads beside the weights, unless the runner must be told what it has to say.
        if relaxed := self.config.speculative_config.use_relaxed_acceptance_for_thinking:
            self.tokenizer = await load()
            self.config = with_thinking_markers(self.config, self.tokenizer, model.vocab_size)
        with LoadingDisplay() as self._display:
            self.system = System(
                model,
                self.config,
                lambda *token: self.tokenizer.token_bytes(*token),
                self._vocabulary,
                self._notice,
                tracer,
            )
            nursery.start_soon(self.system.run, self._hosts)
            if not relaxed:
                self.tokenizer = await load()
            await self._answered.wait()
        if self.failure:
            raise ConfigError(self.failure)
        self.gate = Gate(model, self.config, self.tokenizer, self.layout.max_seq_len)
        self.refusal = None
        if not self.config.max_seq_len and self.layout.max_seq_len < model.max_positions:
            log.warning(
                "max_seq_len is %d, which is what the KV cache holds; the model's context is %d",
                self.layout.max_seq_len,
                model.max_positions,
            )

    @cached_property
    def _tokenizer_json(self) -> str:
        return self.tokenizer.as_json()

    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self._tokenizer_json, self.gate.model.vocab_size, self.gate.end_tokens)

    def check_open(self) -> None:
        if self.refusal:
            raise UnavailableError(self.refusal)

    def submit(self, submits: Sequence[m.Submit]) -> Stream:
        self.check_open()
        return self.system.clients.open(submits)

    async def submit_in_turn(self, request: Request) -> Stream:
        """If the queue is full, wait for room."""
        async with self._turn:
            await self.system.clients.wait_for_room(len(request.submits))
            return self.submit(request.submits)

    @property
    def healthy(self) -> bool:
        return self.system.supervisor.healthy

    def statistics(self) -> Statistics:
        return self.system.statistics()

    def take_records(self) -> list[Statistics]:
        """One for each step since the last call if those are kept, and else one of the present."""
        if not self.config.enable_iter_perf_stats:
            return [self.statistics()]
        return [self._records.popleft() for _ in range(len(self._records))]

    def _notice(self, message: m.Message) -> None:
        match message:
            case m.Loading() if not self._answered.is_set():
                self._display.show(message)
            case m.RunnerUp(layout=layout):
                if self._answered.is_set():
                    log.warning("a new runner has taken over")
                self.layout = layout
                self._answered.set()
            case m.Stepped(steps, seconds):
                self._records.append(self.statistics())
                self._records[-1].tally.steps, self._records[-1].tally.last_step_seconds = steps, seconds
            case m.RunnerLost(cause):
                log.warning("%s; starting another", cause)
            case m.Failed(cause):
                self.failure = self.refusal = cause
                self.failed.set()
                self._answered.set()


@contextlib.contextmanager
def _tracing(path: str | None) -> Iterator[Tracer | None]:
    """A trace that cannot be written any more is given up; requests matter more."""
    if not path:
        yield None
        return
    try:
        file = open(path, "wb")  # noqa: SIM115
    except OSError as error:
        raise ConfigError(f"cannot write the trace to {path}: {error.strerror}") from None

    def write(data: bytes) -> None:
        try:
            if not file.closed:
                file.write(data)
        except OSError as error:
            log.warning("the trace ends here: %s: %s", path, error.strerror)
            with contextlib.suppress(OSError):
                file.close()

    tracer = Tracer(write)
    try:
        yield tracer
    finally:
        tracer.close()
        with contextlib.suppress(OSError):
            file.close()


@contextlib.contextmanager
def sole_error() -> Iterator[None]:
    """Nurseries wrap every error in a group. Callers should catch a lone one as what it is."""
    try:
        yield
    except BaseExceptionGroup as group:
        error: BaseException = group
        while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
            error = error.exceptions[0]
        if error is group:
            raise
        raise error from error.__cause__
