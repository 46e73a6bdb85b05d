"""`--trace`: each sequence's states and each step, in the JSON trace format that Perfetto opens."""

from collections import deque
from collections.abc import Callable
from typing import Any

import msgspec

from ..protocol import messages as m
from ..protocol.lifecycle import State
from .core import Core

# The format calls these processes.
RUNNER = 1
SEQUENCES = 2


class Tracer(Core):
    """Writes as it goes. The format allows the closing bracket to be missing, so a crash leaves a usable file."""

    def __init__(self, write: Callable[[bytes], object]) -> None:
        super().__init__()
        self._write = write
        self._steps: deque[tuple[tuple[m.Step, ...], float]] = deque()  # a plan for each rank, and when it was sent
        self._free_since = 0.0
        self._separator = b"[\n"
        for pid, name in ((RUNNER, "runner"), (SEQUENCES, "sequences")):
            self._event(ph="M", name="process_name", pid=pid, args={"name": name})

    def receive(self, message: m.Message) -> None:
        match message:
            case m.Moved(sequence, event, state, time, request_id):
                where = {"pid": SEQUENCES, "tid": sequence + 1, "ts": time * 1e6}
                if event is None:
                    name = f"sequence {sequence} of {request_id}" if request_id else f"sequence {sequence}"
                    self._event(ph="M", name="thread_name", **where, args={"name": name})
                else:
                    self._event(ph="E", **where, args={"until": event})
                if state is not State.DONE:
                    self._event(ph="B", name=state, **where)
            case m.Step():
                self._steps.append(((message,), self.now))
            case m.JointStep():
                self._steps.append((message.plans, self.now))
            case m.StepDone():
                self._finish_step((message,))
            case m.JointStepDone():
                self._finish_step(message.reports)
            case m.RunnerLost(cause):
                self._steps.clear()
                self._event(
                    ph="i", s="g", name="runner lost", pid=RUNNER, tid=0, ts=self.now * 1e6, args={"cause": cause}
                )
            case _:
                raise TypeError(message)

    def _finish_step(self, reports: tuple[m.StepDone, ...]) -> None:
        """With attention data parallelism, each rank has a track."""
        plans, sent = self._steps.popleft()
        for rank, (step, done) in enumerate(zip(plans, reports, strict=True)):
            began = max(self.now - done.seconds, sent, self._free_since)
            details = {
                "step": step.step,
                "tokens": sum(grant.end - grant.start for grant in step.grants),
                "positions": {str(grant.sequence): [grant.start, grant.end] for grant in step.grants},
                "bucket": done.bucket,
                "drafted": sum(delta.drafted for delta in done.deltas),
                "accepted": sum(delta.accepted for delta in done.deltas),
            }
            duration = (self.now - began) * 1e6
            self._event(ph="X", name="step", pid=RUNNER, tid=rank, ts=began * 1e6, dur=duration, args=details)
        self._free_since = self.now

    def close(self) -> None:
        self._write(b"\n]\n")

    def _event(self, **fields: Any) -> None:
        self._write(self._separator + msgspec.json.encode(fields))
        self._separator = b",\n"
