"""The engine for trio programs."""

import contextlib
import os
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from typing import Any, Self

import trio

from ...actors.clients import Stream
from ...protocol.errors import UnavailableError
from ...protocol.messages import PauseMode
from ..concurrency import in_thread
from ..engine.adapters import LoRARequest
from ..engine.control import EngineControl, WeightSource
from ..engine.engine_runtime import EngineRuntime
from ..engine.params import PoolingParams, RequestOptions, SamplingParams
from ..engine.pooling import PoolingJob
from ..engine.prompt_reader import PromptInput
from ..engine.tickets import DisaggregatedParams
from .outputs import RequestOutput
from .pooling import PoolingRequestOutput, as_inputs, as_texts, outputs_of, pooling_requests, run_job


class Engine:
    """Takes the same arguments as `LLM`, and runs in the caller's trio loop.

    async with Engine("HuggingFaceTB/SmolLM2-135M-Instruct") as engine:
        output = await engine.generate("The capital of France is")
    """

    def __init__(self, model: str | os.PathLike[str], tokenizer: Any = None, **options: Any) -> None:
        self._runtime = EngineRuntime.from_arguments(model, tokenizer, options)
        self._runtime.refusal = "the engine has not been started; use `async with`"
        self._running: contextlib.AbstractAsyncContextManager[None] | None = None

    async def __aenter__(self) -> Self:
        if not trio.lowlevel.in_trio_task():
            raise UnavailableError("Engine runs only under trio; with asyncio, use LLM and its generate_async")
        if self._running:
            raise UnavailableError("an Engine can be entered only once; make another")
        self._running = self._runtime.open()
        await self._running.__aenter__()
        return self

    async def __aexit__(self, *error: Any) -> bool | None:
        assert self._running
        return await self._running.__aexit__(*error)

    @property
    def tokenizer(self) -> Any:
        """A fast tokenizer of transformers, once the engine has started."""
        self._runtime.check_has_opened()
        return self._runtime.tokenizer.wrapped

    async def generate(
        self,
        inputs: PromptInput,
        sampling_params: SamplingParams | None = None,
        *,
        priority: float = 0.5,
        timeout: float | None = None,
        cache_salt: str | None = None,
        disaggregated_params: DisaggregatedParams | None = None,
        lora_request: LoRARequest | None = None,
    ) -> RequestOutput:
        """Complete one prompt. Cancelling the call aborts the request."""
        async with self.stream(
            inputs,
            sampling_params,
            priority=priority,
            timeout=timeout,
            cache_salt=cache_salt,
            disaggregated_params=disaggregated_params,
            lora_request=lora_request,
        ) as outputs:
            async for output in outputs:  # noqa: B007
                pass
        return output

    @contextlib.asynccontextmanager
    async def stream(
        self,
        inputs: PromptInput,
        sampling_params: SamplingParams | None = None,
        *,
        priority: float = 0.5,
        timeout: float | None = None,
        cache_salt: str | None = None,
        disaggregated_params: DisaggregatedParams | None = None,
        lora_request: LoRARequest | None = None,
    ) -> AsyncIterator[AsyncIterator[RequestOutput]]:
        """Iterate over the output as it grows. Leaving the block aborts what is left."""
        self._runtime.check_open()
        request_options = RequestOptions(priority, timeout, cache_salt, disaggregated_params, lora_request)
        request = await in_thread(self._runtime.input_processor.admit, inputs, sampling_params, request_options)
        stream = await self._runtime.submit_in_turn(request.submits)
        try:
            async with contextlib.aclosing(
                _accumulate(RequestOutput(request, self._runtime.tokenizer.token_bytes), stream)
            ) as outputs:
                yield outputs
        finally:
            stream.abort()

    # These are as in `LLM`.

    async def update_weights(
        self,
        weights: WeightSource | None = None,
        *,
        draft_weights: WeightSource | None = None,
        version: str | None = None,
        mode: PauseMode = "wait",
    ) -> str:
        update = await in_thread(self._control.prepare_update, weights, draft_weights, version, mode)
        return await self._control.update(update)

    async def pause(self, mode: PauseMode = "abort") -> None:
        await self._control.pause(mode)

    async def resume(self) -> None:
        await self._control.resume()

    async def reset_prefix_cache(self) -> None:
        await self._control.reset_prefix_cache()

    async def sleep(self, *, mode: PauseMode = "abort") -> None:
        await self._control.sleep(mode)

    async def wake_up(self) -> None:
        await self._control.wake_up()

    @property
    def _control(self) -> EngineControl:
        self._runtime.check_open()
        return self._runtime.control

    async def embed(
        self, inputs: Any, pooling_params: PoolingParams | None = None, **options: Any
    ) -> list[PoolingRequestOutput]:
        """As `LLM.embed`."""
        requests = pooling_requests(self._runtime, pooling_params, options)
        return await self._pool(requests.embed, as_inputs(inputs), "inputs")

    async def classify(
        self, inputs: Any, pooling_params: PoolingParams | None = None, **options: Any
    ) -> list[PoolingRequestOutput]:
        """As `LLM.classify`."""
        requests = pooling_requests(self._runtime, pooling_params, options)
        return await self._pool(requests.classify, as_inputs(inputs), "inputs")

    async def score(
        self,
        text_1: str | Sequence[str],
        text_2: str | Sequence[str],
        pooling_params: PoolingParams | None = None,
        **options: Any,
    ) -> list[PoolingRequestOutput]:
        """As `LLM.score`."""
        requests = pooling_requests(self._runtime, pooling_params, options)
        texts = as_texts(text_1, "text_1"), as_texts(text_2, "text_2")
        return await self._pool(requests.score, *texts, "text_1", "text_2")

    async def _pool(self, make_job: Callable[..., PoolingJob], *arguments: Any) -> list[PoolingRequestOutput]:
        job = await in_thread(make_job, *arguments)
        return await in_thread(outputs_of, job, await run_job(self._runtime, job))


async def _accumulate(output: RequestOutput, stream: Stream) -> AsyncGenerator[RequestOutput, None]:
    async for deltas in stream:
        output._begin_turn()
        output._fold(deltas)
        output._raise_if_failed()
        yield output
