"""Each seat's tokens and sampling parameters, and the two things that are made from logits: tokens and scores."""

import math
from collections.abc import Sequence

import numpy as np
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
    def __init__(self, ops: Kernels, seats: int, max_seq_len: int, vocab_size: int) -> None:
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
            guided=_integers(seats),
            masks=_integers(seats, -(-vocab_size // 32)),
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
            "guided": join.guided,
        }
        for name, value in settings.items():
            place = (seat, slice(len(value))) if isinstance(value, Sequence) else seat
            getattr(self.state, name).numpy()[place] = value

    def mask(self, seat: int, bits: bytes | None) -> None:
        """Without one, all is allowed, and the token must be thrown away."""
        words = self.state.masks.numpy()[seat]
        words[:] = -1 if bits is None else np.frombuffer(bits, np.int32, len(words))

    def score(self, logits: Tensor, tokens: Sequence[int], top: Sequence[int | None]) -> list[Scored | None]:
        """None for a row that wants no score, or whose logits are not finite."""
        rows = len(tokens)
        if all(count is None for count in top):
            return [None] * rows
        out = Scores(
            logprob=torch.full([rows], math.nan),
            rank=torch.zeros(rows, dtype=torch.int32),
            top_tokens=torch.zeros(rows, MAX_TOP_LOGPROBS, dtype=torch.int32),
            top_logprobs=torch.zeros(rows, MAX_TOP_LOGPROBS),
        )
        counts = [-1 if count is None else count for count in top]
        self._ops.logprobs(
            logits, torch.tensor(tokens, dtype=torch.int32), torch.tensor(counts, dtype=torch.int32), out
        )
        columns = out.logprob.tolist(), out.rank.tolist(), out.top_tokens.tolist(), out.top_logprobs.tolist()
        return [
            None if math.isnan(logprob) else Scored(token, logprob, rank, tuple(zip(best, values, strict=True))[:count])
            for token, count, logprob, rank, best, values in zip(tokens, counts, *columns, strict=True)
        ]
