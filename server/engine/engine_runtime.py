"""A running engine, as every way in sees it: a checkpoint, a tokenizer, and the actors."""

import contextlib
import importlib.util
import os
from collections import deque
from collections.abc import AsyncIterator, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import trio
from msgspec import structs

from ...actors.core import Hosts
from ...actors.statistics import Statistics
from ...actors.system import EngineActors
from ...actors.tracer import Tracer
from ...actors.workers.process import HOSTS
from ...actors.workers.ranks.group import host_group, on_this_host
from ...actors.workers.ranks.ray_cluster import on_a_ray_cluster
from ...protocol import messages as m
from ...protocol.config.engine import EngineConfig, parse_options
from ...protocol.config.pooling import fit_to_pooling
from ...protocol.config.server import ChatConfig
from ...protocol.errors import ConfigError, UnavailableError
from ...protocol.gguf_header import GgufHeader
from ...protocol.layout import KvLayout
from ...protocol.messages.grammar import Vocabulary, WorkerLost
from ..checkpoint.drafter_config import with_thinking_markers
from ..concurrency import in_thread, sole_error
from ..log import log
from .adapters_at_start import AdaptersAtStart
from .control import EngineControl
from .identity import find_secret, identify, identify_blocks
from .images import image_decoder
from .limits import Limits
from .progress import LoadingDisplay
from .requests import InputProcessor
from .runtime import Runtime
from .tickets import TicketSigner
from .tokenizer import Tokenizer, load_tokenizer
from .weight_copies import folder_for_copies

MAX_RECORDS = 1000


class EngineRuntime(Runtime):
    # Once it is open:
    system: EngineActors
    control: EngineControl
    latest_runner: m.RunnerUp

    def __init__(self, config: EngineConfig, tokenizer: Any = None, hosts: Hosts | None = None) -> None:
        super().__init__("the model is still loading")
        if config.data_parallel_size > 1:
            raise ConfigError("data_parallel_size works only with `actors-engine serve`; use that, or tp_size")
        if (transfers := config.cache_transceiver_config).backend:
            config = structs.replace(config, cluster_secret=find_secret(config.cluster_secret, [transfers.address]))
        self.config = config
        self._given_model = config.model  # if that is an adapter, the config will name its base model
        self._tokenizer_object = tokenizer
        self._hosts = hosts or {}
        self._records: deque[Statistics] = deque(maxlen=MAX_RECORDS)
        self._answered = trio.Event()  # by the first runner, one way or the other

    @classmethod
    def from_arguments(cls, model: Any, tokenizer: Any, options: dict[str, Any]) -> "EngineRuntime":
        """As the Python API takes them: the tokenizer is a path or an object."""
        named = isinstance(tokenizer, str | os.PathLike)
        config = parse_options(EngineConfig, options, {"model": model, "tokenizer": tokenizer if named else None})
        return cls(config, None if named else tokenizer)

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        with _tracing(self.config.trace) as tracer, sole_error():
            async with contextlib.AsyncExitStack() as stack, trio.open_nursery() as nursery:
                await self._start(nursery, stack, tracer)
                try:
                    yield
                finally:
                    self.refusal = "the engine has shut down"
                    nursery.cancel_scope.cancel()

    async def _start(self, nursery: trio.Nursery, stack: contextlib.AsyncExitStack, tracer: Tracer | None) -> None:
        if self.config.guided_decoding_backend == "xgrammar" and not importlib.util.find_spec("xgrammar"):
            raise ConfigError("guided_decoding_backend is xgrammar, which is not installed; pip install xgrammar")
        at_start = AdaptersAtStart(self.config)
        model, tokenizer_source = await in_thread(at_start.read_model, self._load_tokenizer)
        at_start.make_folder(stack)
        self.config = at_start.config
        takes_updates = self.config.enable_weight_updates
        copies = stack.enter_context(folder_for_copies(self.config.weight_copies_dir)) if takes_updates else None
        self.config = fit_to_pooling(self.config, model)
        decoder = stack.enter_context(image_decoder(model))
        hosts = await self._place_ranks(stack)
        load = partial(in_thread, self._load_tokenizer, tokenizer_source)
        # The tokenizer loads beside the weights, unless the runner must be told what it has to say.
        if relaxed := self.config.speculative_config.use_relaxed_acceptance_for_thinking:
            self.tokenizer = await load()
            self.config = with_thinking_markers(self.config, self.tokenizer, model.vocab_size)
        with LoadingDisplay() as self._display:
            self.system = EngineActors(
                model,
                self.config,
                lambda *token: self.tokenizer.token_bytes(*token),
                self._vocabulary,
                self._on_event,
                tracer,
            )
            self.control = EngineControl(self, self.system, self.config, nursery, copies)
            nursery.start_soon(self.system.run, {**HOSTS, **hosts, **self._hosts})
            if not relaxed:
                self.tokenizer = await load()
            await self._answered.wait()
        if self.failure:
            raise ConfigError(self.failure)
        ticket_signer = await in_thread(self._ticket_signer) if self.config.cache_transceiver_config.backend else None
        adapters = await in_thread(at_start.load, self.latest_runner.adaptable)
        self.input_processor = InputProcessor(
            model,
            Limits.of_engine(self.config, self.layout),
            self.tokenizer,
            adapters=adapters,
            image_decoder=decoder,
            seed=self.config.seed,
            ticket_signer=ticket_signer,
        )
        self.refusal = None
        if not self.config.max_seq_len and self.layout.max_seq_len < model.max_positions:
            log.warning(
                "max_seq_len is %d, which is what the KV cache holds; the model's context is %d",
                self.layout.max_seq_len,
                model.max_positions,
            )

    def _load_tokenizer(self, from_model: Path | GgufHeader) -> Tokenizer:
        source = self.config.tokenizer or from_model if self._tokenizer_object is None else self._tokenizer_object
        return load_tokenizer(source, self.config.chat_template)

    async def _place_ranks(self, stack: contextlib.AsyncExitStack) -> Hosts:
        if self.config.orchestrator_type:
            make_rank = await in_thread(stack.enter_context, on_a_ray_cluster(self.config))
            return {m.Address.RUNNER: partial(host_group, make_rank)}
        return {m.Address.RUNNER: partial(host_group, on_this_host)} if self.config.ranks > 1 else {}

    @property
    def layout(self) -> KvLayout:
        return self.latest_runner.layout

    @property
    def cache_tokens(self) -> int:
        return self.layout.tokens * self.config.attention_ranks

    @cached_property
    def identity(self) -> dict[str, str]:
        return identify(
            self.system.supervisor.model, self.latest_runner.fingerprint, self.config, self.tokenizer.as_json()
        )

    def _ticket_signer(self) -> TicketSigner:
        assert self.config.cluster_secret
        identity = self.identity | identify_blocks(self.layout)
        host = self.config.cache_transceiver_config.address
        return TicketSigner(self.config.cluster_secret, identity, host, lambda: self.latest_runner.kv_port)

    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(
            self.tokenizer.as_json(), self.input_processor.model.vocab_size, self.input_processor.end_tokens
        )

    def chat_options(self, given: ChatConfig) -> ChatConfig:
        model = self._given_model
        if os.path.isdir(model):
            model = Path(model).resolve().name
        elif os.path.isfile(model):
            model = Path(model).name
        return structs.replace(given, served_model_name=given.served_model_name or model)

    def check_health(self) -> None:
        if not self.system.supervisor.healthy:
            raise UnavailableError("the runner is making no progress, or is being replaced")

    def describe(self) -> dict[str, object]:
        model = self.input_processor.model
        summary: dict[str, object] = {
            "family": model.family,
            "device": "cuda" if self.latest_runner.on_gpu else "cpu",
            "ranks": self.config.ranks,
            "dtype": model.dtype,
            "max_seq_len": self.layout.max_seq_len,
            "kv_cache_tokens": self.cache_tokens,
        }
        if self.layout.states:
            summary["state_tokens"] = self.layout.state_tokens
        if model.vision:
            summary["images_per_prompt"] = model.vision.most_images
        if model.pooling:
            summary |= {"pooling": model.pooling.mode.value, "dimensions": model.pooling.dimensions}
        return summary

    def statistics(self) -> Statistics:
        return self.system.statistics()

    def take_records(self) -> list[Statistics]:
        """One for each step since the last call if those are kept, and else one of the present."""
        if not self.config.enable_iter_perf_stats:
            return [self.statistics()]
        return [self._records.popleft() for _ in range(len(self._records))]

    def _on_event(self, message: m.Message) -> None:
        match message:
            case m.Loading() if not self._answered.is_set():
                self._display.show(message)
            case m.Warned(text):
                log.warning("%s", text)
            case m.RunnerUp():
                if self._answered.is_set() and not message.is_reloaded:
                    log.warning("a new runner has taken over")
                self.latest_runner = message
                self._answered.set()
            case m.Stepped(steps, seconds):
                self._records.append(self.statistics())
                self._records[-1].counters.steps = steps
                self._records[-1].counters.last_step_seconds = seconds
            case m.RunnerLost(cause):
                log.warning("%s; starting another", cause)
            case WorkerLost(cause):
                log.warning("%s; another starts when a request needs it", cause)
            case m.Transferred(failure=failure):
                log.warning("a pull has failed, so its prompt is computed here: %s", failure)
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
