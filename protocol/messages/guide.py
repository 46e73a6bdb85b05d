"""What passes between the scheduler and the guide, which also gets the Submit and Deltas of guided sequences.

The actor of the logits processors gets the same messages. To it, a mask is a processor's result.
"""

from .base import Message


class MaskReady(Message, frozen=True):
    """The sequence's next mask is there, so it may run."""

    sequence: int


class AwaitMask(Message, frozen=True):
    """The sequence's mask was late. It waits for a `MaskReady`."""

    sequence: int


class MasksWanted(Message, frozen=True):
    """For the oldest step in flight, whose tokens so far are therefore all known."""

    epoch: int
    step: int
    sequences: tuple[int, ...]
    is_alone: bool = False  # the engine has only one sequence, so waiting for it holds up no other
