"""What passes between the runner, the actor of the logits processors, and the threads in which those run.

A row of logits is little-endian float32. The scheduler speaks to this actor as it does to the guide.
"""

from typing import Any

from .base import Message


class RawLogits(Message, frozen=True):
    """From the runner, between a step's forward pass and its sampling. Rows that are not finite are left out."""

    step: int
    rows: dict[int, bytes]  # by sequence


class ProcessedLogits(Message, frozen=True):
    """The runner waits for this answer. A sequence that has no row in it gets no token."""

    epoch: int
    step: int
    rows: dict[int, bytes]


class CallProcessor(Message, frozen=True):
    sequence: int
    processor: Any  # as in `Submit`
    generated: tuple[int, ...]
    logits: bytes


class ProcessorReturned(Message, frozen=True):
    sequence: int
    logits: bytes = b""
    error: str | None = None
