"""Notes that ranks leave for each other. They go by way of the front process, so no port is opened for them."""

import threading
from collections.abc import Callable
from typing import Any

from torch._C._distributed_c10d import Store

from ...protocol.messages import Note


class Board(Store):
    """torch.distributed finds its peers here too."""

    def __init__(self, say: Callable[[Note], None]) -> None:
        super().__init__()
        self.say = say
        self._notes: dict[str, bytes] = {}
        self._changed = threading.Condition()

    def hear(self, note: Note) -> None:
        with self._changed:
            self._notes[note.key] = note.value
            self._changed.notify_all()

    def set(self, key: str, value: str | bytes) -> None:
        note = Note(key, value.encode() if isinstance(value, str) else bytes(value))
        self.hear(note)
        self.say(note)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._notes[key]

    def take(self, key: str) -> bytes:
        self.wait([key])
        return self._notes.pop(key)

    def check(self, keys: list[str]) -> bool:
        return all(key in self._notes for key in keys)

    def wait(self, keys: list[str], _timeout: Any = None) -> None:
        """For ever: it is the supervisor that gives up on a rank."""
        with self._changed:
            self._changed.wait_for(lambda: self.check(keys))
