"""A key-value store that all ranks share. Entries travel through the front process, so it opens no port."""

import threading
from collections.abc import Callable
from typing import Any

from torch._C._distributed_c10d import Store as TorchStore

from ...protocol.messages import StoreEntry


class Store(TorchStore):
    """Each rank keeps a copy of every entry. torch.distributed uses it for its rendezvous too."""

    def __init__(self, broadcast: Callable[[StoreEntry], None]) -> None:
        super().__init__()
        self.broadcast = broadcast
        self._entries: dict[str, bytes] = {}
        self._changed = threading.Condition()

    def receive(self, entry: StoreEntry) -> None:
        with self._changed:
            self._entries[entry.key] = entry.value
            self._changed.notify_all()

    def set(self, key: str, value: str | bytes) -> None:
        entry = StoreEntry(key, value.encode() if isinstance(value, str) else bytes(value))
        self.receive(entry)
        self.broadcast(entry)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._entries[key]

    def pop(self, key: str) -> bytes:
        self.wait([key])
        return self._entries.pop(key)

    def check(self, keys: list[str]) -> bool:
        return all(key in self._entries for key in keys)

    def wait(self, keys: list[str], _timeout: Any = None) -> None:
        """There is no timeout, because it is the supervisor that gives up on a rank."""
        with self._changed:
            self._changed.wait_for(lambda: self.check(keys))
