"""The logits that callers read or change: for processors, for `embedding_bias`, and to be returned.

The host does this between the recorded passes. It waits for the device, but only in steps that hold such a request.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from msgspec import structs
from numpy.typing import NDArray
from torch import Tensor

from ...protocol.messages import Join
from ...protocol.sampling import LOGIT_TYPE, Scored
from ..device import Device
from ..kernels.interface import BANNED
from .batch import SequenceRows
from .verifier import NewTokens

Logits = NDArray[np.float32]  # [rows, vocabulary]


class LogitsAccess:
    """The model's own logits for the sequences of one step that need them."""

    def __init__(self, device: Device, logits: Tensor, sampled: Sequence[SequenceRows]) -> None:
        self._device = device
        self._logits = logits
        self._rows = {sequence.slot.join.sequence: (sequence, rows) for sequence, rows in _sample_rows(sampled)}
        self._raw: dict[int, Logits] = {
            number: device.read(logits[rows]).copy() for number, (_, rows) in self._rows.items()
        }
        self._edited: list[int] = []

    def for_processors(self) -> dict[int, bytes]:
        return {
            number: as_bytes(self._raw[number][0])
            for number, (sequence, _) in self._rows.items()
            if sequence.slot.join.task.sampling.has_processors and np.isfinite(self._raw[number]).all()
        }

    def edit(self, processed: Mapping[int, bytes]) -> None:
        """The sampler takes only finite logits. What the model itself left otherwise stays so, and is reported."""
        for number, (sequence, rows) in self._rows.items():
            bias = sequence.slot.join.task.sampling.embedding_bias
            if not (bias or number in processed):
                continue
            raw = self._raw[number]
            edited = _from_bytes(processed[number]) if number in processed else raw
            if bias:
                edited = edited + _from_bytes(bias)
            self._device.writer(self._logits)[rows] = np.where(np.isfinite(raw), edited, raw)
            self._edited.append(number)

    def restore(self) -> bool:
        """Puts back the model's logits where logprobs are to be taken from them. Returns whether there were any."""
        scored = [n for n in self._edited if self._rows[n][0].slot.join.task.sampling.logprobs is not None]
        for number in scored:
            self._device.writer(self._logits)[self._rows[number][1]] = self._raw[number]
        return bool(scored)

    def with_returned_logits(self, sampled: Sequence[SequenceRows], results: list[NewTokens]) -> list[NewTokens]:
        pairs = zip(sampled, results, strict=True)
        return [(tokens, self._with_returned(sequence, scores)) for sequence, (tokens, scores) in pairs]

    def _with_returned(self, sequence: SequenceRows, scores: tuple[Scored, ...]) -> tuple[Scored, ...]:
        """The row of a sequence's first token is also the last of its prompt."""
        join = sequence.slot.join
        if join.task.sampling.generation_logits:
            return with_logits(scores, self._raw[join.sequence])
        if join.task.sampling.returns_context_logits and sequence.end - len(sequence.drafts) == len(join.prompt):
            return with_logits(scores[:1], self._raw[join.sequence]) + scores[1:]
        return scores


def needs_logits(join: Join) -> bool:
    sampling = join.task.sampling
    is_edited = sampling.has_processors or bool(sampling.embedding_bias)
    return is_edited or sampling.generation_logits or sampling.returns_context_logits


def with_logits(scores: Sequence[Scored], logits: Logits) -> tuple[Scored, ...]:
    return tuple(structs.replace(scored, logits=as_bytes(row)) for scored, row in zip(scores, logits, strict=False))


def as_bytes(row: Logits) -> bytes:
    return row.astype(LOGIT_TYPE, copy=False).tobytes()


def _from_bytes(row: bytes) -> Logits:
    return np.frombuffer(row, LOGIT_TYPE).clip(BANNED, -BANNED)


def _sample_rows(sampled: Sequence[SequenceRows]) -> Iterator[tuple[SequenceRows, slice]]:
    first = 0
    for sequence in sampled:
        end = first + 1 + len(sequence.drafts)
        if needs_logits(sequence.slot.join):
            yield sequence, slice(first, end)
        first = end
