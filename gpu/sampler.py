"""Each seat's tokens and sampling parameters, and the log-probabilities that are reported."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..protocol.messages import Join
from ..protocol.sampling import MAX_LOGIT_BIASES, MAX_STOP_TOKENS, MAX_TOP_LOGPROBS, Scored
from .kernels.interface import Kernels, SamplerState, Scores
from .kernels.noise import noise_key
from .memory import lazy_zeros


def _integers(*shape: int) -> Tensor:
    return lazy_zeros(shape, torch.int32)


def _floats(*shape: int) -> Tensor:
    return lazy_zeros(shape, torch.float32)


class Sampler:
    def __init__(self, ops: Kernels, seats: int, max_seq_len: int) -> None:
        self._ops = ops
        self.state = SamplerState(
            tokens=_integers(seats, max_seq_len),
            prompt_length=_integers(seats),
            noise_key=lazy_zeros([seats], torch.int64),
            temperature=_floats(seats),
            top_k=_integers(seats),
            top_p=_floats(seats),
            min_p=_floats(seats),
            penalties=_floats(seats, 3),
            bias_count=_integers(seats),
            bias_tokens=_integers(seats, MAX_LOGIT_BIASES),
            bias_values=_floats(seats, MAX_LOGIT_BIASES),
            ban_count=_integers(seats),
            ban_tokens=_integers(seats, MAX_STOP_TOKENS),
            ban_until=_integers(seats),
        )

    def seat(self, seat: int, join: Join) -> None:
        sampling = join.sampling
        settings: dict[str, float | Sequence[float]] = {
            "tokens": join.tokens,
            "prompt_length": join.prompt_length,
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
            "ban_until": join.prompt_length + sampling.min_tokens,
        }
        for name, value in settings.items():
            place = (seat, slice(len(value))) if isinstance(value, Sequence) else seat
            getattr(self.state, name).numpy()[place] = value

    def score(self, logits: Tensor, tokens: Sequence[int], top: int) -> tuple[Scored, ...] | None:
        scores, tops = ScoreBuffer(len(tokens)), torch.full([len(tokens)], top, dtype=torch.int32)
        self._ops.logprobs(logits, torch.tensor(tokens, dtype=torch.int32), tops, scores.tensors)
        return scores.read(0, tokens, top)


class ScoreBuffer:
    def __init__(self, rows: int) -> None:
        columns = _floats(rows), _integers(rows), _integers(rows, MAX_TOP_LOGPROBS), _floats(rows, MAX_TOP_LOGPROBS)
        self.tensors = Scores(*columns)
        self._columns = [column.numpy() for column in columns]

    def read(self, first: int, tokens: Sequence[int], top: int) -> tuple[Scored, ...] | None:
        """A row for each token. None if any logits were not finite."""
        columns = (column[first : first + len(tokens)].tolist() for column in self._columns)
        scores = tuple(
            Scored(token, logprob, rank, tuple(zip(best[:top], values[:top], strict=True)))
            for token, logprob, rank, best, values in zip(tokens, *columns, strict=True)
        )
        return None if any(math.isnan(score.logprob) for score in scores) else scores
