"""A server's log. A thread writes it, so that requests are not blocked when nobody reads stderr."""

import contextlib
import logging
import logging.handlers
import os
import queue
import threading

from ..log import JsonLines, TextLines, log

MAX_LINES = 10_000
FLUSH_SECONDS = 1.0
LEVELS = {"trace": "DEBUG", "verbose": "DEBUG", "internal_error": "ERROR"}


class QueuedLog(logging.handlers.QueueHandler):
    """When the queue is full, lines are dropped, and a later one says how many."""

    def __init__(self, descriptor: int) -> None:
        self._lines: queue.Queue[str | threading.Event] = queue.Queue(MAX_LINES)
        super().__init__(self._lines)
        self._descriptor = descriptor
        self._dropped = 0
        threading.Thread(target=self._write_for_ever, name="log", daemon=True).start()

    def enqueue(self, record: logging.LogRecord) -> None:
        gap = f"{self._gap_line()}\n" if self._dropped else ""
        try:
            self._lines.put_nowait(f"{gap}{record.getMessage()}\n")
            self._dropped = 0
        except queue.Full:
            self._dropped += 1

    def _gap_line(self) -> str:
        text = f"{self._dropped} lines were dropped, because the log was not read"
        return self.format(logging.makeLogRecord({"msg": text, "levelname": "WARNING"}))

    def flush(self) -> None:
        written = threading.Event()
        with contextlib.suppress(queue.Full):
            self._lines.put_nowait(written)
            written.wait(FLUSH_SECONDS)

    def _write_for_ever(self) -> None:
        while True:
            line = self._lines.get()
            if isinstance(line, threading.Event):
                line.set()
                continue
            # Not through sys.stderr, whose lock Python needs in order to exit.
            data = line.encode(errors="backslashreplace")
            with contextlib.suppress(OSError):
                while data:
                    data = data[os.write(self._descriptor, data) :]


class ServerLog:
    """Reading the options may log warnings. They are held until the options have said in which form to write them."""

    def __init__(self) -> None:
        self._held = logging.handlers.BufferingHandler(MAX_LINES)
        self._queued = QueuedLog(descriptor=2)
        log.handlers[:] = [self._held]

    def start(self, level: str, form: str) -> None:
        """From now on, the engine's log and the libraries' warnings go through one queue."""
        self._queued.setFormatter(JsonLines() if form == "json" else TextLines())
        log.setLevel(LEVELS.get(level, level.upper()))
        log.handlers.clear()
        logging.getLogger().addHandler(self._queued)
        logging.captureWarnings(True)
        for record in self._held.buffer:
            if log.isEnabledFor(record.levelno):
                log.handle(record)

    def flush(self) -> None:
        self._queued.flush()
