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
        self._steps: deque[tuple[m.Step, float]] = deque()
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
                self._steps.append((message, self.now))
            case m.StepDone(deltas=deltas, bucket=bucket, seconds=seconds):
                step, sent = self._steps.popleft()
                began = max(self.now - seconds, sent, self._free_since)
                rows = {str(grant.sequence): [grant.start, grant.end] for grant in step.grants}
                tokens = sum(grant.end - grant.start for grant in step.grants)
                details = {"step": step.step, "tokens": tokens, "positions": rows, "bucket": bucket}
                details |= {"drafted": sum(d.drafted for d in deltas), "accepted": sum(d.accepted for d in deltas)}
                self._event(
                    ph="X", name="step", pid=RUNNER, tid=0, ts=began * 1e6, dur=(self.now - began) * 1e6, args=details
                )
                self._free_since = self.now
            case m.RunnerLost(cause):
                self._steps.clear()
                self._event(
                    ph="i", s="g", name="runner lost", pid=RUNNER, tid=0, ts=self.now * 1e6, args={"cause": cause}
                )
            case _:
                raise TypeError(message)

    def close(self) -> None:
        self._write(b"\n]\n")

    def _event(self, **fields: Any) -> None:
        self._write(self._separator + msgspec.json.encode(fields))
        self._separator = b",\n"
