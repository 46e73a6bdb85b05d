"""Each slot's tokens and sampling parameters, and the log-probabilities that are reported."""

import math
from collections.abc import Sequence
from itertools import accumulate, chain
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from ...protocol.sampling import (
    DEFAULT_MAX_LOGPROBS,
    MAX_BAD_WORD_TOKENS,
    MAX_BAD_WORDS,
    MAX_LOGIT_BIASES,
    MAX_STOP_TOKENS,
    Sampling,
    Scored,
)
from ..device import Device
from ..kernels.interface import Kernels, SamplerState, Scores
from ..kernels.noise import noise_key


class Sampler:
    def __init__(self, ops: Kernels, slots: int, max_seq_len: int) -> None:
        def integers(*shape: int) -> Tensor:
            return ops.device.zeros(shape, torch.int32)

        def floats(*shape: int) -> Tensor:
            return ops.device.zeros(shape, torch.float32)

        self._ops = ops
        self.state = SamplerState(
            tokens=integers(slots, max_seq_len),
            prompt_length=integers(slots),
            noise_key=ops.device.zeros([slots], torch.int64),
            temperature=floats(slots),
            top_k=integers(slots),
            top_p=floats(slots),
            min_p=floats(slots),
            penalties=floats(slots, 3),
            bias_count=integers(slots),
            bias_tokens=integers(slots, MAX_LOGIT_BIASES),
            bias_values=floats(slots, MAX_LOGIT_BIASES),
            ban_count=integers(slots),
            ban_tokens=integers(slots, MAX_STOP_TOKENS),
            ban_until=integers(slots),
            word_count=integers(slots),
            word_bounds=integers(slots, MAX_BAD_WORDS + 1),
            word_tokens=integers(slots, MAX_BAD_WORD_TOKENS),
        )

    def add_sequence(self, slot: int, tokens: Sequence[int], prompt_length: int, sampling: Sampling) -> None:
        settings: dict[str, float | Sequence[float]] = {
            "tokens": tokens,
            "prompt_length": prompt_length,
            "noise_key": noise_key(sampling.seed, sampling.choice),
            "temperature": sampling.temperature,
            "top_k": sampling.top_k,
            "top_p": sampling.top_p,
            "min_p": sampling.min_p,
            "penalties": (sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty),
            "bias_count": len(sampling.logit_bias),
            "bias_tokens": [token for token, _ in sampling.logit_bias],
            "bias_values": [value for _, value in sampling.logit_bias],
            "ban_count": len(sampling.stop_tokens),
            "ban_tokens": sampling.stop_tokens,
            "ban_until": prompt_length + sampling.min_tokens,
            "word_count": len(sampling.bad_words),
        }
        if sampling.bad_words:
            settings["word_bounds"] = [0, *accumulate(map(len, sampling.bad_words))]
            settings["word_tokens"] = list(chain.from_iterable(sampling.bad_words))
        for name, value in settings.items():
            place = (slot, slice(len(value))) if isinstance(value, Sequence) else slot
            self._ops.device.writer(getattr(self.state, name))[place] = value

    def score(self, logits: Tensor, tokens: Sequence[int], top: int) -> tuple[Scored, ...] | None:
        device = self._ops.device
        rows = len(tokens)
        scores = ScoreBuffer(device, rows, max(top, 1))
        asked = device.zeros([2, rows], torch.int32)
        device.writer(asked)[:] = tokens, [top] * rows
        self._ops.logprobs(logits, asked[0], asked[1], scores.tensors)
        return as_scored(scores.read(rows), 0, tokens, top)


class ScoreBuffer:
    def __init__(self, device: Device, rows: int, most_top: int = DEFAULT_MAX_LOGPROBS) -> None:
        one = [rows]
        best = [rows, most_top]
        zeros = device.zeros
        self._device = device
        self.tensors = Scores(
            zeros(one, torch.float32), zeros(one, torch.int32), zeros(best, torch.int32), zeros(best, torch.float32)
        )

    def read(self, rows: int) -> list[NDArray[Any]]:
        return [self._device.read(column[:rows]) for column in vars(self.tensors).values()]


def as_scored(
    columns: Sequence[NDArray[Any]], first: int, tokens: Sequence[int], top: int
) -> tuple[Scored, ...] | None:
    """A row for each token. None if any logits were not finite."""
    rows = (column[first : first + len(tokens)].tolist() for column in columns)
    scores = tuple(
        Scored(token, logprob, rank, tuple(zip(best[:top], values[:top], strict=True)))
        for token, logprob, rank, best, values in zip(tokens, *rows, strict=True)
    )
    return None if any(math.isnan(score.logprob) for score in scores) else scores
