"""What one request has taken, in tokens and in time."""

import time
from dataclasses import dataclass, field
from typing import NamedTuple

from ...protocol.messages import Delta


class Phase(NamedTuple):
    """In seconds after the request's arrival."""

    start: float
    end: float

    @property
    def seconds(self) -> float:
        return self.end - self.start


@dataclass
class Usage:
    """Over all of the request's choices. Times other than `began` are in seconds."""

    prompt: int
    cached: int = 0
    generated: int = 0
    drafted: int = 0
    accepted: int = 0
    began: float = field(default_factory=time.monotonic)
    submitted: float = 0.0  # after it began
    queued: float = 0.0  # after it was submitted
    first_token: float | None = None  # after it began
    ended: float = 0.0  # likewise
    endings: list[str] = field(default_factory=list)

    def elapsed(self) -> float:
        return time.monotonic() - self.began

    def count(self, delta: Delta, first_choice: bool) -> None:
        if first_choice:  # a prompt counts once, however many choices it has
            self.cached += delta.cached_tokens
        if delta.tokens and self.first_token is None:
            self.first_token = self.elapsed()
            self.queued = delta.queued
        self.generated += len(delta.tokens)
        self.drafted += delta.drafted
        self.accepted += delta.accepted

    def phases(self) -> dict[str, Phase]:
        """Those that it is known to have been through, once it has ended."""
        phases = {"input": Phase(0.0, self.submitted)}
        if self.first_token is not None:
            first_step = min(self.submitted + self.queued, self.first_token)
            phases["queue"] = Phase(self.submitted, first_step)
            phases["prefill"] = Phase(first_step, self.first_token)
            phases["decode"] = Phase(self.first_token, self.ended)
        return phases

    def log_fields(self) -> dict[str, object]:
        fields: dict[str, object] = {"prompt": self.prompt, "cached": self.cached, "generated": self.generated}
        if self.drafted:
            fields |= {"drafted": self.drafted, "accepted": self.accepted}
        if self.first_token is not None:
            fields["first_token"] = round(self.first_token, 3)
        return fields | {"finish": ",".join(sorted(set(self.endings))) or "refused"}
