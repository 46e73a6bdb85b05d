"""What the actors have done and what they hold, for metrics."""

from msgspec import Struct


class SchedulerCounters(Struct):
    """The scheduler's running totals."""

    steps: int = 0
    last_step_seconds: float = 0.0
    reused_tokens: int = 0
    missed_tokens: int = 0

    def admitted(self, tokens: int, cached: int) -> None:
        self.reused_tokens += cached
        self.missed_tokens += tokens - cached

    def stepped(self, seconds: float) -> None:
        self.steps += 1
        self.last_step_seconds = seconds

    @property
    def hit_rate(self) -> float:
        return self.reused_tokens / max(self.reused_tokens + self.missed_tokens, 1)


class OutputCounters(Struct):
    """Of what clients have been given."""

    generated: int = 0
    drafted: int = 0
    accepted: int = 0
    ended: int = 0  # sequences


class TransferCounters(Struct):
    """Of blocks, between servers."""

    sent_bytes: int = 0
    received_bytes: int = 0
    failed_pulls: int = 0


class Statistics(Struct, frozen=True, kw_only=True):
    counters: SchedulerCounters
    traffic: TransferCounters
    running: int
    waiting: int
    preemptions: int
    restarts: int
    tokens_per_block: int
    blocks: int  # each of every layer
    used_blocks: int  # that somebody holds
    evictions: int  # since the last restart
    pool_bytes: int  # that have been written to


class RouterStatistics(Struct, frozen=True, kw_only=True):
    running: int
    waiting: int
    servers: dict[str, int | None]  # by URL: how many sequences it runs, or None if it is down
    handed_over: int
    context_skipped: int
    context_given_up: int
    resumed: int
