"""Progress on stderr: live on a terminal or in a notebook, a line for each stage in a log."""

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from ..protocol.messages import Loading


def _progress(*columns: BarColumn | MofNCompleteColumn | TextColumn, enabled: bool = True) -> Progress:
    console = Console(stderr=True, highlight=False)
    return Progress(
        SpinnerColumn(),
        TextColumn("{task.description}"),
        *columns,
        TimeElapsedColumn(),
        console=console,
        transient=True,
        refresh_per_second=4,
        redirect_stdout=False,
        disable=not (enabled and (console.is_terminal or console.is_jupyter)),
    )


def request_bar(enabled: bool) -> Progress:
    return _progress(BarColumn(), MofNCompleteColumn(), TextColumn("{task.fields[speed]}"), enabled=enabled)


class LoadingDisplay:
    def __init__(self) -> None:
        self._bar = _progress(BarColumn())
        self._stage = "Starting"
        self._task = self._bar.add_task(self._stage, total=None)

    def __enter__(self) -> "LoadingDisplay":
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def show(self, loading: Loading) -> None:
        if loading.stage != self._stage:
            self._stage = loading.stage
            self._bar.remove_task(self._task)
            self._task = self._bar.add_task(loading.stage, total=loading.total or None)
            if self._bar.disable:
                self._bar.console.print(f"{loading.stage}...")
        self._bar.update(self._task, completed=loading.done)
