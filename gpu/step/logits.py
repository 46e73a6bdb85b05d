"""The logits that callers read or change: for processors, for `embedding_bias`, and to be returned.

The host does this between the recorded passes. It waits for the device, but only in steps that hold such a request.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from msgspec import structs
from numpy.typing import NDArray
from torch import Tensor

from ...protocol.sampling import LOGIT_TYPE, Sampling, Scored
from ..device import Device
from ..kernels.interface import BANNED
from .batch import SequenceRows
from .verifier import NewTokens

Logits = NDArray[np.float32]  # [rows, vocabulary]


class RawRows(NamedTuple):
    sequence: SequenceRows
    rows: slice  # among the step's sampled rows
    logits: Logits  # as the model made them


class LogitsAccess:
    """The model's own logits for those sequences of a step that need them. In most steps there are none."""

    def __init__(self, device: Device, logits: Tensor, sampled: Sequence[SequenceRows]) -> None:
        self._device = device
        self._logits = logits
        self._raw = {
            sequence.id: RawRows(sequence, rows, device.read(logits[rows]).copy())
            for sequence, rows in _rows_needing_logits(sampled)
        }
        self._edited: list[RawRows] = []

    def edit(self, processed: Mapping[int, bytes]) -> None:
        """Puts in the processors' results and `embedding_bias`. A logit that was not finite stays, to be reported."""
        for sequence_id, raw in self._raw.items():
            bias = raw.sequence.sampling.embedding_bias
            if not bias and sequence_id not in processed:
                continue
            edited = _from_bytes(processed[sequence_id]) if sequence_id in processed else raw.logits
            if bias:
                edited = edited + _from_bytes(bias)
            self._device.writer(self._logits)[raw.rows] = np.where(np.isfinite(raw.logits), edited, raw.logits)
            self._edited.append(raw)

    def restore(self) -> bool:
        """Puts back the model's logits where logprobs are to be taken from them. Returns whether there were any."""
        scored = [raw for raw in self._edited if raw.sequence.sampling.logprobs is not None]
        for raw in scored:
            self._device.writer(self._logits)[raw.rows] = raw.logits
        return bool(scored)

    def with_returned_logits(self, sampled: Sequence[SequenceRows], results: list[NewTokens]) -> list[NewTokens]:
        if not self._raw:
            return results
        pairs = zip(sampled, results, strict=True)
        return [(tokens, self._with_returned(sequence, scores)) for sequence, (tokens, scores) in pairs]

    def _with_returned(self, sequence: SequenceRows, scores: tuple[Scored, ...]) -> tuple[Scored, ...]:
        """The row of a sequence's first token is also the last of its prompt."""
        if sequence.sampling.generation_logits:
            return with_logits(scores, self._raw[sequence.id].logits)
        ends_prompt = sequence.end - len(sequence.drafts) == len(sequence.prompt)
        if sequence.sampling.returns_context_logits and ends_prompt:
            return with_logits(scores[:1], self._raw[sequence.id].logits) + scores[1:]
        return scores


def needs_logits(sampling: Sampling) -> bool:
    is_edited = sampling.has_processors or bool(sampling.embedding_bias)
    return is_edited or sampling.generation_logits or sampling.returns_context_logits


def logits_for_processors(device: Device, logits: Tensor, sampled: Sequence[SequenceRows]) -> dict[int, bytes]:
    """By sequence. One whose logits are not all finite is left out."""
    by_sequence = {}
    for sequence, rows in _rows_needing_logits(sampled):
        if sequence.sampling.has_processors and np.isfinite(raw := device.read(logits[rows])).all():
            by_sequence[sequence.id] = _as_bytes(raw[0])
    return by_sequence


def with_logits(scores: Sequence[Scored], logits: Logits) -> tuple[Scored, ...]:
    return tuple(structs.replace(scored, logits=_as_bytes(row)) for scored, row in zip(scores, logits, strict=False))


def _as_bytes(row: Logits) -> bytes:
    return row.astype(LOGIT_TYPE, copy=False).tobytes()


def _from_bytes(row: bytes) -> Logits:
    """The sampler takes no infinities."""
    return np.frombuffer(row, LOGIT_TYPE).clip(BANNED, -BANNED)


def _rows_needing_logits(sampled: Sequence[SequenceRows]) -> Iterator[tuple[SequenceRows, slice]]:
    first = 0
    for sequence in sampled:
        end = first + 1 + len(sequence.drafts)
        if sequence.slot.needs_logits:
            yield sequence, slice(first, end)
        first = end
