"""The life of a sequence: its states, and every move between them. A move that is not listed is a bug."""

from enum import StrEnum


class State(StrEnum):
    PREPARING = "preparing"  # its next mask, or its logits processor's result, is not there; holds nothing
    WAITING = "waiting"  # holds nothing
    RUNNING = "running"  # holds a slot in the runner and blocks in the cache
    DONE = "done"


class Event(StrEnum):
    MASK_READY = "mask ready"
    MASK_LATE = "mask late"
    ADMIT = "admit"
    RESULT = "result"
    PREEMPT = "preempt"
    RUNNER_LOST = "runner lost"
    END = "end"  # for any reason: a stop, the length, an abort, a deadline or an error


NEXT = {
    State.PREPARING: {
        Event.MASK_READY: State.WAITING,
        Event.RESULT: State.PREPARING,
        Event.END: State.DONE,
    },
    State.WAITING: {
        Event.ADMIT: State.RUNNING,
        Event.RESULT: State.WAITING,  # of a step from before a preemption; it will be computed again
        Event.END: State.DONE,
    },
    State.RUNNING: {
        Event.RESULT: State.RUNNING,
        Event.MASK_LATE: State.PREPARING,
        Event.PREEMPT: State.WAITING,
        Event.RUNNER_LOST: State.WAITING,
        Event.END: State.DONE,
    },
    # Messages that were on their way when the sequence ended. They change nothing.
    State.DONE: {
        Event.ADMIT: State.DONE,
        Event.RESULT: State.DONE,
        Event.END: State.DONE,
    },
}
