"""Requests for embeddings, classes and scores: what is submitted, and what becomes of the vectors that come back."""

from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, replace
from typing import assert_never

import numpy as np
from numpy.typing import NDArray

from ...actors.clients import Stream
from ...protocol.errors import DeadlineError, GenerationError, RequestError
from ...protocol.messages import Delta, Pool, Prompt, Submit, TextOptions
from ...protocol.pooling import ScoreActivation, Similarity
from .params import PoolingParams, RequestOptions
from .pooling_inputs import InputEncoder, ModelInput
from .requests import InputProcessor
from .validation import check_struct

Vector = NDArray[np.float32]
PoolingInput = str | Sequence[int]

NO_TEXT = TextOptions(detokenize=False)
SMALLEST_NORM = 1e-12  # as in torch's `normalize`


@dataclass(frozen=True)
class PoolingJob:
    submits: list[Submit]
    size: int  # how many results there are
    result: Callable[[Sequence[bytes], int], Vector]  # from what all the submits have pooled, and a result's index
    labels: tuple[str, ...] = ()  # if each result has a value for each of these

    def label_of(self, result: Vector) -> str | None:
        return self.labels[result.argmax()] if self.labels else None

    def prompt_of(self, index: int) -> tuple[int, ...]:
        """The last submits are those of the results. Any before them embed the first texts of pairs."""
        return self.submits[index - self.size].prompt.tokens


class PoolingRequests:
    """Makes the job of one request. A `name` is the field that errors blame."""

    def __init__(self, processor: InputProcessor, params: PoolingParams, options: RequestOptions) -> None:
        if not (pooling := processor.model.pooling):
            raise RequestError(
                f"{processor.purpose}; for embeddings, start an embedding model, or this one with the option "
                "runner set to pooling",
                "model",
            )
        self._purpose = processor.purpose
        self._pooling = pooling
        self._params = check_struct(params)
        self._options = check_struct(options)
        self._encoder = InputEncoder(processor, pooling, self._params)
        for name in ("use_activation",) if not pooling.labels else ("dimensions", "normalize"):
            if getattr(self._params, name) is not None:
                raise RequestError(f"{self._purpose}, so {name} has no meaning; leave it out", name)
        if (dimensions := self._params.dimensions or 0) > pooling.dimensions:
            raise RequestError(f"dimensions is {dimensions}, but the model has {pooling.dimensions}", "dimensions")

    def embed(self, inputs: Sequence[PoolingInput], name: str) -> PoolingJob:
        if self._pooling.labels:
            raise RequestError(f"{self._purpose}; it gives no embeddings", "model")
        return PoolingJob(self._each(inputs, name), len(inputs), lambda pooled, at: self._embedding(pooled[at]))

    def classify(self, inputs: Sequence[PoolingInput], name: str) -> PoolingJob:
        if not self._pooling.labels:
            raise RequestError(f"{self._purpose}; it has no classes", "model")
        job = self._activated(self._each(inputs, name), self._pooling.class_activation)
        return replace(job, labels=self._pooling.labels)

    def score(self, firsts: Sequence[str], seconds: Sequence[str], first_name: str, name: str) -> PoolingJob:
        """A classifier reads each pair as one input. With an embedding model, the score is the pair's similarity."""
        if len(self._pooling.labels) > 1:
            raise RequestError(f"{self._purpose}; a score needs a model with one label", "model")
        if len(firsts) not in (1, len(seconds)):
            message = f"{first_name} has {len(firsts)} texts, and {name} {len(seconds)}; give one, or as many"
            raise RequestError(message, first_name)
        if self._pooling.labels:
            submits = list(map(self._submit, self._encoder.pairs(firsts, seconds, first_name, name)))
            return self._activated(submits, self._pooling.score_activation)

        def similarity(pooled: Sequence[bytes], at: int) -> Vector:
            first = self._embedding(pooled[at % len(firsts)])
            second = self._embedding(pooled[len(firsts) + at])
            return np.float32(_similarity(first, second, self._pooling.similarity)).reshape(1)

        return PoolingJob(self._each(firsts, first_name) + self._each(seconds, name), len(seconds), similarity)

    def _each(self, inputs: Sequence[PoolingInput], name: str) -> list[Submit]:
        names = [name] if len(inputs) == 1 else [f"{name}[{index}]" for index in range(len(inputs))]
        return list(map(self._submit, map(self._encoder.single, inputs, names)))

    def _submit(self, encoded: ModelInput) -> Submit:
        options = self._options
        prompt = Prompt(encoded.tokens, namespace=options.cache_salt or "")
        return Submit(0, prompt, Pool(encoded.token_types), NO_TEXT, options.priority, options.timeout)

    def _embedding(self, pooled: bytes) -> Vector:
        vector = np.frombuffer(pooled, "<f4")[: self._params.dimensions]
        normalize = self._pooling.normalize if self._params.normalize is None else self._params.normalize
        return _unit(vector).astype(np.float32) if normalize else vector

    def _activated(self, submits: list[Submit], activation: ScoreActivation) -> PoolingJob:
        chosen: ScoreActivation = "identity" if self._params.use_activation is False else activation
        return PoolingJob(submits, len(submits), lambda pooled, at: _activate(pooled[at], chosen))


async def pooled_deltas(stream: Stream) -> AsyncIterator[tuple[int, Delta]]:
    """The one delta of each sequence, with the sequence's index. It raises if one has ended without its vector."""
    async for deltas in stream:
        for index, delta in deltas:
            assert delta.ending
            if not delta.pooled and delta.ending.reason == "timeout":
                raise DeadlineError("the request's timeout has passed")
            if not delta.pooled:
                raise GenerationError(str(delta.ending.cause or "the request was cancelled, as by a pause"))
            yield index, delta


# These compute in float64 and without BLAS, whose order of summation depends on the CPU.


def _unit(vector: Vector) -> NDArray[np.float64]:
    wide = vector.astype(np.float64)
    return wide / max(float(np.sqrt((wide * wide).sum())), SMALLEST_NORM)


def _similarity(first: Vector, second: Vector, kind: Similarity) -> float:
    wide = first.astype(np.float64)
    match kind:
        case "cosine":
            return float((_unit(first) * _unit(second)).sum())
        case "dot":
            return float((wide * second).sum())
        case "euclidean":
            return -float(np.sqrt(np.square(wide - second).sum()))
        case "manhattan":
            return -float(np.abs(wide - second).sum())
        case _:
            assert_never(kind)


def _activate(pooled: bytes, activation: ScoreActivation) -> Vector:
    logits = np.frombuffer(pooled, "<f4").astype(np.float64)
    match activation:
        case "identity":
            values = logits
        case "sigmoid":
            values = np.exp(-np.logaddexp(0, -logits))
        case "softmax":
            values = np.exp(logits - np.logaddexp.reduce(logits))
        case _:
            assert_never(activation)
    return values.astype(np.float32)
