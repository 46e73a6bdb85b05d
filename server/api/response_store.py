"""The responses that clients can fetch or go on from. They are kept as JSON, in a bounded amount of memory."""

import threading
from collections import OrderedDict
from dataclasses import dataclass
from functools import cached_property

from .encoding import Pieces

BYTES_PER_OBJECT = 64  # Python's own, beside the content
BYTES_PER_RESPONSE = 1024


@dataclass(frozen=True)
class StoredResponse:
    body: Pieces
    inputs: list[bytes]  # the items of the whole conversation before it
    outputs: list[bytes]

    @cached_property
    def nbytes(self) -> int:
        """What it shares with earlier responses counts again, since they may go first."""
        parts = *self.body, *self.inputs, *self.outputs
        return BYTES_PER_RESPONSE + BYTES_PER_OBJECT * len(parts) + sum(map(len, parts))


class ResponseStore:
    """When it is full, the response that has not been used for longest goes. Parser threads read it."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity  # in bytes
        self._responses: OrderedDict[str, StoredResponse] = OrderedDict()
        self._nbytes = 0
        self._lock = threading.Lock()

    def add(self, id: str, response: StoredResponse) -> None:
        if response.nbytes > self.capacity:
            return
        with self._lock:
            self._responses[id] = response
            self._nbytes += response.nbytes
            while self._nbytes > self.capacity:
                self._nbytes -= self._responses.popitem(last=False)[1].nbytes

    def get(self, id: str) -> StoredResponse | None:
        with self._lock:
            if id in self._responses:
                self._responses.move_to_end(id)
            return self._responses.get(id)

    def delete(self, id: str) -> bool:
        with self._lock:
            if response := self._responses.pop(id, None):
                self._nbytes -= response.nbytes
            return response is not None

    def why_missing(self, id: str) -> str:
        if not self.capacity:
            return f"{id!r:.80} is not stored, as no responses are kept here; send the history in input"
        return (
            f"{id!r:.80} is not stored. Responses are kept only in this server's memory: they are lost at a restart, "
            f"the oldest are dropped beyond {self.capacity} bytes, and none is kept with `store: false`; "
            "send the history in input"
        )
