"""Progress on stderr: live on a terminal or in a notebook, a line for each stage in a log."""

import sys
import time
from typing import Any

from tqdm import tqdm

from ...protocol.messages import Loading
from ..log import log

SECONDS_BETWEEN_LINES = 10.0


def _is_live() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


def _say(line: str) -> None:
    """A program that has set up no log is told on stderr."""
    if log.hasHandlers():
        log.info("%s", line)
    else:
        print(line, file=sys.stderr)


def request_bar(total: int, enabled: bool) -> "tqdm[Any]":
    return tqdm(desc="Generating", total=total, unit="request", leave=False, disable=not (enabled and _is_live()))


class BatchProgress:
    """A bar, or where stderr goes to a file, a line now and then."""

    def __init__(self, total: int) -> None:
        self._total = total
        self._done = 0
        self._bar = request_bar(total, enabled=True)
        self._began = time.monotonic()
        self._last_line = self._began

    def __enter__(self) -> "BatchProgress":
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def add_one(self) -> None:
        self._done += 1
        self._bar.update()
        now = time.monotonic()
        if self._bar.disable and now - self._last_line >= SECONDS_BETWEEN_LINES:
            self._last_line = now
            left = (now - self._began) / self._done * (self._total - self._done)
            _say(f"{self._done} of {self._total} requests are done; about {tqdm.format_interval(left)} left")


class LoadingDisplay:
    def __enter__(self) -> "LoadingDisplay":
        self._stage: str | None = None
        self._bar: tqdm[Any] = tqdm(desc="Starting", bar_format="{desc}...", leave=False, disable=not _is_live())
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def show(self, loading: Loading) -> None:
        if loading.stage != self._stage:
            self._stage = loading.stage
            self._bar.close()
            form = "{l_bar}{bar}| {elapsed}" if loading.total else "{desc}..."
            self._bar = tqdm(
                desc=loading.stage, total=loading.total, bar_format=form, leave=False, disable=not _is_live()
            )
            if self._bar.disable:
                _say(f"{loading.stage}...")
        self._bar.update(loading.done - self._bar.n)
