"""Pauses, sleep and new weights: what the control actor says to the scheduler and the supervisor, and hears back."""

from typing import Literal

from ..model_info import ModelInfo
from .base import Message
from .step import Fingerprint

# What becomes of the sequences that are there: they are cancelled, they run to their end, or they stand still.
PauseMode = Literal["abort", "wait", "keep"]


class Hold(Message, frozen=True):
    """To the scheduler, by way of the beams actor: sequences that arrive from now on wait for `Proceed`."""

    mode: PauseMode
    wants_answer: bool = True  # if not, another follows


class Held(Message, frozen=True):
    """The answer: no step is in flight, and none will be."""


class Proceed(Message, frozen=True):
    pass


class Reload(Message, frozen=True):
    """To the supervisor while the scheduler holds, and on to the runner. Whatever comes of it, the pool is emptied."""

    asleep: bool  # afterwards; the runner then has neither weights nor a pool in memory
    update: ModelInfo | None = None  # the model with other files of weights
    version: str = ""  # of the update
    fingerprint: Fingerprint = Fingerprint()  # the supervisor adds it: of the present weights, to check a wake by


class Reloaded(Message, frozen=True):
    """It goes back by way of the scheduler, which has thus seen the new pool before it is told to proceed."""

    fingerprint: Fingerprint = Fingerprint()
    refusal: str | None = None  # why the weights are as before; then so is the sleep
    is_runner_lost: bool = False  # which is the cause of the refusal
