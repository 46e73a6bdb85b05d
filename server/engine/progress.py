"""Progress on stderr: live on a terminal or in a notebook, a line for each stage in a log."""

import sys
from typing import Any

from tqdm import tqdm

from ...protocol.messages import Loading


def _is_live() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


def request_bar(total: int, enabled: bool) -> "tqdm[Any]":
    return tqdm(desc="Generating", total=total, unit="request", leave=False, disable=not (enabled and _is_live()))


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
                print(f"{loading.stage}...", file=sys.stderr)
        self._bar.update(loading.done - self._bar.n)
