"""The engine for plain Python, asyncio and notebooks, in the shape of TensorRT-LLM's `LLM`."""

import contextlib
import copy
import os
import time
import weakref
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any, Self, TypeAlias, TypeVar, overload

from msgspec import structs

from ...protocol.errors import EngineError, RequestError
from ...protocol.messages import PauseMode
from ..engine.adapters import LoRARequest
from ..engine.control import WeightSource
from ..engine.engine_runtime import EngineRuntime
from ..engine.metrics import iteration_record
from ..engine.params import PoolingParams, RequestOptions, SamplingParams
from ..engine.pooling import PoolingJob
from ..engine.progress import request_bar
from ..engine.prompt_reader import PromptInput
from ..engine.requests import Request
from ..engine.tickets import DisaggregatedParams
from ..engine.turn_end import find_turn_end
from ..log import log
from .background import EngineThread, GenerationResult
from .beams import BeamSearchOutput, BeamSearchParams, as_beams, as_sampling_params
from .chat import ChatPrompts, Conversation, as_conversations, split_chat_options
from .inputs import also_takes_prompts, is_one_prompt
from .outputs import RequestOutput
from .pooling import PoolingRequestOutput, as_inputs, as_texts, outputs_of, pooling_requests, run_job

Params = TypeVar("Params")
OneOrEach: TypeAlias = Params | Sequence[Params | None] | None
# TensorRT-LLM's: the arguments of `LLM` after the tokenizer, and those of a request that must be None here.
POSITIONAL = "tokenizer_mode", "skip_tokenizer_init", "trust_remote_code", "tensor_parallel_size", "dtype", "revision"
UNSUPPORTED_ARGUMENTS = "prompt_adapter_request", "kv_cache_retention_config"


class LLM:
    """Loads a model and returns when it is ready. The options are those of docs/options.md.

    `tokenizer` is a hub name, a folder, or a tokenizer object. The engine shuts down on `shutdown()`, on leaving a
    `with` block, when this object is collected, or at exit.
    """

    def __init__(self, model: str | os.PathLike[str], tokenizer: Any = None, *more: Any, **options: Any) -> None:
        if len(more) > len(POSITIONAL):
            raise TypeError(f"LLM takes at most {2 + len(POSITIONAL)} positional arguments")
        options = dict(**dict(zip(POSITIONAL, more, strict=False)), **options)
        self._chat_options, options = split_chat_options(options)
        self._runtime = EngineRuntime.from_arguments(model, tokenizer, options)
        self._engine = EngineThread(self._runtime)
        self._stop = weakref.finalize(self, self._engine.stop)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def shutdown(self) -> None:
        self._stop()

    @property
    def tokenizer(self) -> Any:
        """A fast tokenizer of transformers."""
        return self._runtime.tokenizer.wrapped

    def get_tokenizer(self) -> Any:
        return self.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """With what `generation_config` and `override_generation_config` say filled in."""
        return SamplingParams(**self._runtime.input_processor.model.sampling_defaults.as_params())

    def get_stats(self, timeout: float | None = 2) -> list[dict[str, Any]]:
        """The records that `/metrics` gives. They are at hand, so `timeout` is ignored."""
        return list(map(iteration_record, self._runtime.take_records()))

    @overload
    def generate(  # type: ignore[overload-overlap]
        self,
        inputs: PromptInput,
        sampling_params: OneOrEach[SamplingParams] = None,
        use_tqdm: bool = True,
        *,
        priority: float = 0.5,
        timeout: float | None = None,
        cache_salt: str | None = None,
        disaggregated_params: OneOrEach[DisaggregatedParams] = None,
        lora_request: OneOrEach[LoRARequest] = None,
        **lacking: None,
    ) -> RequestOutput: ...

    @overload
    def generate(
        self,
        inputs: Sequence[PromptInput],
        sampling_params: OneOrEach[SamplingParams] = None,
        use_tqdm: bool = True,
        *,
        priority: float = 0.5,
        timeout: float | None = None,
        cache_salt: str | None = None,
        disaggregated_params: OneOrEach[DisaggregatedParams] = None,
        lora_request: OneOrEach[LoRARequest] = None,
        **lacking: None,
    ) -> list[RequestOutput]: ...

    @overload
    def generate(
        self,
        *,
        prompts: PromptInput | Sequence[PromptInput],
        sampling_params: OneOrEach[SamplingParams] = None,
        use_tqdm: bool = True,
        **options: Any,
    ) -> list[RequestOutput]: ...

    @also_takes_prompts
    def generate(
        self,
        inputs: Any,
        sampling_params: OneOrEach[SamplingParams] = None,
        use_tqdm: bool = True,
        *,
        priority: float = 0.5,
        timeout: float | None = None,
        cache_salt: str | None = None,
        disaggregated_params: OneOrEach[DisaggregatedParams] = None,
        lora_request: OneOrEach[LoRARequest] = None,
        **lacking: None,
    ) -> RequestOutput | list[RequestOutput]:
        """Complete one prompt, or a list of them. Nothing starts unless all are valid.

        If one of a list fails, it has the finish reason `error`, and the others go on.
        """
        _refuse(lacking)
        prompts = [inputs] if is_one_prompt(inputs) else list(inputs)
        params = _for_each(prompts, sampling_params, "sampling_params")
        hand_overs = _for_each(prompts, disaggregated_params, "disaggregated_params")
        adapters = _for_each(prompts, lora_request, "lora_request")
        self._runtime.check_open()
        requests = [
            self._runtime.input_processor.admit(
                prompt, prompt_params, RequestOptions(priority, timeout, cache_salt, hand_over, adapter)
            )
            for prompt, prompt_params, hand_over, adapter in zip(prompts, params, hand_overs, adapters, strict=True)
        ]
        results = self._run_all(requests, use_tqdm)
        return copy.copy(results[0].result()) if is_one_prompt(inputs) else _outputs_of(results)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: OneOrEach[SamplingParams] = None,
        use_tqdm: bool = True,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        priority: float = 0.5,
        timeout: float | None = None,
        cache_salt: str | None = None,
        lora_request: OneOrEach[LoRARequest] = None,
    ) -> list[RequestOutput]:
        """Answer a conversation, or a list of them. The result is always a list.

        Messages and tools are as in OpenAI's API. A reply is the model's text, with its thoughts and calls unparsed.
        """
        conversations = as_conversations(messages)
        params = _for_each(conversations, sampling_params, "sampling_params")
        adapters = _for_each(conversations, lora_request, "lora_request")
        self._runtime.check_open()
        self._runtime.input_processor.check_generates()
        fields = {
            "tools": tools,
            "chat_template": chat_template,
            "chat_template_kwargs": chat_template_kwargs,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
        }
        prompts = [self._chat_prompts.prompt(conversation, fields) for conversation in conversations]
        turn_end = find_turn_end(self._runtime.tokenizer, chat_template)
        requests = [
            self._runtime.input_processor.admit(
                prompt, _for_a_chat(each), RequestOptions(priority, timeout, cache_salt, None, adapter), turn_end
            )
            for prompt, each, adapter in zip(prompts, params, adapters, strict=True)
        ]
        return _outputs_of(self._run_all(requests, use_tqdm))

    def beam_search(
        self,
        prompts: Sequence[PromptInput],
        params: BeamSearchParams,
        lora_request: OneOrEach[LoRARequest] = None,
        use_tqdm: bool = False,
        concurrency_limit: int | None = None,
    ) -> list[BeamSearchOutput]:
        """Find each prompt's best continuations, as in vLLM.

        `concurrency_limit` is ignored: as many searches run at once as fill a batch.
        """
        inputs: list[Any] = [prompts] if is_one_prompt(prompts) else list(prompts)
        adapters = _for_each(inputs, lora_request, "lora_request")
        results = self.generate(inputs, as_sampling_params(params), use_tqdm, lora_request=lora_request)
        return [
            as_beams(result, self._runtime.tokenizer, adapter)
            for result, adapter in zip(results, adapters, strict=True)
        ]

    def generate_async(
        self,
        inputs: PromptInput,
        sampling_params: SamplingParams | None = None,
        streaming: bool = False,
        *,
        priority: float = 0.5,
        timeout: float | None = None,
        cache_salt: str | None = None,
        disaggregated_params: DisaggregatedParams | None = None,
        lora_request: LoRARequest | None = None,
        **lacking: None,
    ) -> GenerationResult:
        """Start one prompt, and return at once.

        `priority` is from 0 to 1, higher first. After `timeout` seconds the request ends with what it has.
        Only requests with the same `cache_salt` reuse each other's blocks. `lora_request` chooses an adapter.
        """
        _refuse(lacking)
        self._runtime.check_open()
        request_options = RequestOptions(priority, timeout, cache_salt, disaggregated_params, lora_request)
        request = self._runtime.input_processor.admit(inputs, sampling_params, request_options)
        return self._engine.submit(request, streaming, owner=self)

    def update_weights(
        self,
        weights: WeightSource | None = None,
        *,
        draft_weights: WeightSource | None = None,
        version: str | None = None,
        mode: PauseMode = "wait",
    ) -> str:
        """Serve new weights: a checkpoint's folder, or all of a model's tensors by name. Returns their version.

        Requests that have been started finish on the old weights, or with the mode `abort` are cancelled.
        If the update is refused, the old weights go on serving. It needs `enable_weight_updates`.
        """
        control = self._runtime.control
        return self._engine.run(partial(control.update, control.prepare_update(weights, draft_weights, version, mode)))

    def pause(self, mode: PauseMode = "abort") -> None:
        """New requests wait for `resume`. The others are cancelled (`abort`), finish (`wait`) or stop (`keep`)."""
        self._engine.run(partial(self._runtime.control.pause, mode))

    def resume(self) -> None:
        self._engine.run(self._runtime.control.resume)

    def reset_prefix_cache(self) -> None:
        self._engine.run(self._runtime.control.reset_prefix_cache)

    def sleep(self, level: int = 1, *, mode: PauseMode = "abort") -> None:
        """Give back the memory of the weights and the KV cache, at either `level`. New requests wait for `wake_up`."""
        if level not in (1, 2):
            raise RequestError("level must be 1 or 2; to keep the memory, use pause", "level")
        self._engine.run(partial(self._runtime.control.sleep, mode))

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """All of the memory is taken again, whichever parts vLLM's `tags` name."""
        self._engine.run(self._runtime.control.wake_up)

    def embed(
        self, inputs: Any, pooling_params: PoolingParams | None = None, use_tqdm: bool = True, **options: Any
    ) -> list[PoolingRequestOutput]:
        """Embed a text, a list of token ids, or a list of either. The result is always a list.

        Here and in the next three methods, the `options` are `priority`, `timeout` and `cache_salt`, as in
        `generate_async`, and the fields of `PoolingParams`.
        """
        requests = pooling_requests(self._runtime, pooling_params, options)
        return self._pool(requests.embed(as_inputs(inputs), "inputs"), use_tqdm)

    def classify(
        self, inputs: Any, pooling_params: PoolingParams | None = None, use_tqdm: bool = True, **options: Any
    ) -> list[PoolingRequestOutput]:
        """Give each input a probability for each of the model's labels."""
        requests = pooling_requests(self._runtime, pooling_params, options)
        return self._pool(requests.classify(as_inputs(inputs), "inputs"), use_tqdm)

    def encode(
        self, inputs: Any, pooling_params: PoolingParams | None = None, use_tqdm: bool = True, **options: Any
    ) -> list[PoolingRequestOutput]:
        """`classify` if the model has labels, and else `embed`."""
        pooling = self._runtime.input_processor.model.pooling
        method = self.classify if pooling and pooling.labels else self.embed
        return method(inputs, pooling_params, use_tqdm, **options)

    def score(
        self,
        text_1: str | Sequence[str],
        text_2: str | Sequence[str],
        pooling_params: PoolingParams | None = None,
        use_tqdm: bool = True,
        **options: Any,
    ) -> list[PoolingRequestOutput]:
        """Score pairs of texts. A single `text_1`, such as a query, is paired with each of `text_2`."""
        requests = pooling_requests(self._runtime, pooling_params, options)
        job = requests.score(as_texts(text_1, "text_1"), as_texts(text_2, "text_2"), "text_1", "text_2")
        return self._pool(job, use_tqdm)

    def _pool(self, job: PoolingJob, use_tqdm: bool) -> list[PoolingRequestOutput]:
        with request_bar(len(job.submits), use_tqdm) as bar:
            return outputs_of(job, self._engine.run(partial(run_job, self._runtime, job, bar.update)))

    @cached_property
    def _chat_prompts(self) -> ChatPrompts:
        return ChatPrompts(self._runtime, self._chat_options)

    def _run_all(self, requests: Sequence[Request], use_tqdm: bool) -> list[GenerationResult]:
        if self._runtime.control.is_asleep or self._runtime.control.is_paused:
            log.warning("the engine is asleep or paused, so generate waits until another thread lets it go on")
        results: list[GenerationResult] = []
        try:
            results += (self._engine.submit(request, streaming=False, owner=self) for request in requests)
            _wait_for_all(results, use_tqdm)
        except BaseException:
            for result in results:
                result.abort()
            raise
        return results


def _outputs_of(results: list[GenerationResult]) -> list[RequestOutput]:
    """A failure is only logged, so that the other results are not lost."""
    for index, result in enumerate(results):
        try:
            result.result()
        except EngineError as error:
            log.warning("prompt %d failed: %s", index, error)
    return list(map(copy.copy, results))


def _for_a_chat(given: SamplingParams | None) -> SamplingParams:
    """The template writes the special tokens. What is of the wrong type is left for the check."""
    params = given or SamplingParams()
    return structs.replace(params, add_special_tokens=False) if isinstance(params, SamplingParams) else params


def _for_each(prompts: Sequence[object], given: OneOrEach[Params], name: str) -> Sequence[Params | None]:
    if not isinstance(given, Sequence):
        return [given] * len(prompts)
    if len(given) != len(prompts):
        raise RequestError(f"there are {len(given)} {name} for {len(prompts)} prompts", name)
    return given


def _refuse(arguments: Mapping[str, object]) -> None:
    for name, value in arguments.items():
        if name not in UNSUPPORTED_ARGUMENTS:
            raise TypeError(f"unexpected keyword argument {name!r}")
        if value is not None:
            raise RequestError(f"{name} is not supported; leave it out", name)


def _wait_for_all(results: list[GenerationResult], show: bool) -> None:
    began = time.monotonic()
    pending = results
    with request_bar(len(results), show) as bar:
        while pending:
            with contextlib.suppress(TimeoutError, EngineError):
                pending[-1].result(None if bar.disable else 0.25)
            pending = [result for result in pending if not result.done]
            tokens = sum(output.length for result in results for output in result.outputs)
            bar.update(len(results) - len(pending) - bar.n)
            bar.set_postfix_str(f"{tokens / (time.monotonic() - began):.0f} tokens/s")
