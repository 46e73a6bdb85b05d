"""Embeddings, classes and scores in Python: what `LLM` and `Engine` share."""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from msgspec import structs

from ...actors.clients import Stream
from ...protocol.errors import RequestError
from ..engine.params import PoolingParams, RequestOptions
from ..engine.pooling import PoolingInput, PoolingJob, PoolingRequests, pooled_deltas
from ..engine.prompt_reader import content_of
from ..engine.runtime import Runtime
from .inputs import is_one_prompt

REQUEST_OPTIONS = "priority", "timeout", "cache_salt"
MOST_AT_ONCE = 512  # sequences that are submitted together


@dataclass(frozen=True)
class PoolingOutput:
    """The result for one input. `embedding`, `probs` and `score` are its `data` under the names that vLLM gives it."""

    data: list[float]
    label: str | None = None  # from `classify`: the class with the highest value

    @property
    def embedding(self) -> list[float]:
        return self.data

    @property
    def probs(self) -> list[float]:
        return self.data

    @property
    def score(self) -> float:
        (score,) = self.data
        return score


@dataclass(frozen=True)
class PoolingRequestOutput:
    prompt_token_ids: list[int]
    outputs: PoolingOutput


def pooling_requests(runtime: Runtime, params: PoolingParams | None, options: Mapping[str, Any]) -> PoolingRequests:
    """An option that is a field of `params` outranks that."""
    runtime.check_open()
    if not isinstance(params := params or PoolingParams(), PoolingParams):
        raise RequestError(f"pooling_params is a {type(params).__name__}, not a PoolingParams", "pooling_params")
    fields = {name: value for name, value in options.items() if name not in REQUEST_OPTIONS}
    if unknown := fields.keys() - PoolingParams.__struct_fields__:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    request_options = RequestOptions(**{name: options[name] for name in REQUEST_OPTIONS if name in options})
    return PoolingRequests(runtime.input_processor, structs.replace(params, **fields), request_options)


def as_inputs(given: Any) -> list[PoolingInput]:
    inputs = [given] if is_one_prompt(given) else list(given)
    if any(isinstance(each, Mapping) and each.get("multi_modal_data") for each in inputs):
        raise RequestError("multi_modal_data is not supported for pooling; give text alone", "multi_modal_data")
    return [content_of(each, other_keys=()) if isinstance(each, Mapping) else each for each in inputs]


def as_texts(given: Any, name: str) -> list[str]:
    texts = as_inputs(given)
    if not all(isinstance(text, str) for text in texts):
        raise RequestError(f"{name} must be a text, or a list of texts", name)
    return list(map(str, texts))


async def run_job(runtime: Runtime, job: PoolingJob, on_progress: Callable[[], object] = lambda: None) -> list[bytes]:
    """Returns what each submit has pooled. A job may be larger than the queue, so it is submitted in parts."""
    pooled = [b""] * len(job.submits)
    size = min(max(runtime.input_processor.limits.capacity // 2, 1), MOST_AT_ONCE)
    streams: deque[tuple[int, Stream]] = deque()

    async def read_oldest() -> None:
        first, stream = streams[0]
        async for index, delta in pooled_deltas(stream):
            pooled[first + index] = delta.pooled
            on_progress()
        streams.popleft()

    try:
        for first in range(0, len(job.submits), size):
            streams.append((first, await runtime.submit_in_turn(job.submits[first : first + size])))
            if len(streams) > 1:  # the next part is queued, so the runner stays busy
                await read_oldest()
        while streams:
            await read_oldest()
    finally:
        for _, stream in streams:
            stream.abort()
    return pooled


def outputs_of(job: PoolingJob, pooled: list[bytes]) -> list[PoolingRequestOutput]:
    results = (job.result(pooled, index) for index in range(job.size))
    return [
        PoolingRequestOutput(list(job.prompt_of(index)), PoolingOutput(result.tolist(), job.label_of(result)))
        for index, result in enumerate(results)
    ]
