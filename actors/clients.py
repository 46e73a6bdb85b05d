"""Where the actors meet the tasks that wait for tokens. Nothing here ever waits for a reader."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Protocol

import trio
from msgspec import structs

from ..protocol import messages as m
from ..protocol.errors import OverloadedError, RequestError, UnavailableError
from ..protocol.reply_events import join_events
from .core import Inbox
from .images.queued import QueuedImages
from .statistics import OutputCounters

# A write to a client costs far more than a token's bookkeeping. Waking all streams at once would starve the
# scheduler; waking a few at a time lets tokens gather, and each write takes all that has.
WAKES_PER_TURN = 3
MAX_DELTAS_AT_ONCE = 4096  # so that a reader that has fallen behind catches up in short turns
TOO_SLOW = m.Ending("error", "the client reads too slowly, and too much of its reply is waiting")


class Reader(Protocol):
    def put(self, delta: m.Delta) -> bool:
        """Returns whether it now needs waking."""

    def wake(self) -> None: ...


class Stream:
    """The deltas of one request's sequences. Unread ones gather here."""

    max_unread: float = math.inf  # in tokens and their logprobs; beyond that, the request ends with an error

    def __init__(self, sequences: Sequence[int], tell_scheduler: Callable[[m.Message], None]) -> None:
        self._choices = {sequence: choice for choice, sequence in enumerate(sequences)}
        self._tell_scheduler = tell_scheduler
        self._open = set(sequences)
        self._unread: dict[int, list[m.Delta]] = {}
        self._unread_values = 0
        self._changed = trio.Event()
        self._has_turn = False  # a reader that helped itself would keep those that wait from ever being woken
        self._aborted = False
        self._unanswered = set(sequences)
        self._refusal: m.Ending | None = None

    def __aiter__(self) -> "Stream":
        return self

    async def __anext__(self) -> list[tuple[int, m.Delta]]:
        """What has gathered, as at most one delta for each choice."""
        while (self._open or self._unread) and not self._has_turn:
            self._changed = trio.Event()
            await self._changed.wait()
        if not self._unread:
            raise StopAsyncIteration
        gathered = []
        room = MAX_DELTAS_AT_ONCE
        for sequence in list(self._unread):
            deltas = self._unread.pop(sequence)
            if len(deltas) > room:
                self._unread[sequence] = deltas[room:]
            merged = merge(deltas[:room])
            gathered.append((self._choices[sequence], merged))
            self._unread_values -= _values(merged)
            room -= len(deltas)
            if room <= 0:
                break
        self._has_turn = bool(self._unread)
        return gathered

    async def wait_until_accepted(self) -> None:
        """For guided sequences: raises if their grammar is refused."""
        while self._unanswered and not self._refusal:
            self._changed = trio.Event()
            await self._changed.wait()
        if self._refusal:
            raise RequestError(str(self._refusal.cause), self._refusal.param or "guided_decoding")

    def abort(self, ending: m.Ending = m.CANCELLED) -> None:
        """Safe at any time. The sequences still end in the ordinary way, so the stream can be read to its end."""
        if not self._aborted:
            self._aborted = True
            for sequence in sorted(self._open):
                self._tell_scheduler(m.Abort(sequence, ending))

    def put(self, delta: m.Delta) -> bool:
        first = not self._unread or bool(self._unanswered)
        self._unanswered.discard(delta.sequence)
        if delta.tokens or delta.prompt_logprobs or delta.ending:
            self._unread.setdefault(delta.sequence, []).append(delta)
        if delta.ending:
            self._refusal = delta.ending if delta.ending.refused else self._refusal
            self._open.remove(delta.sequence)
        self._unread_values += _values(delta)
        if self._unread_values > self.max_unread:
            self.abort(TOO_SLOW)
        return first

    def wake(self) -> None:
        self._has_turn = bool(self._unread)
        self._changed.set()


def _values(delta: m.Delta) -> int:
    best = len(delta.logprobs[0].top) if delta.logprobs else 0
    return len(delta.tokens) * (1 + best)


def merge(deltas: list[m.Delta]) -> m.Delta:
    if len(deltas) == 1:
        return deltas[0]
    return m.Delta(
        deltas[0].sequence,
        tuple(chain.from_iterable(delta.tokens for delta in deltas)),
        tuple(chain.from_iterable(delta.logprobs for delta in deltas)),
        tuple(chain.from_iterable(delta.prompt_logprobs for delta in deltas)),
        tuple(join_events(chain.from_iterable(delta.events for delta in deltas))),
        deltas[-1].ending,
        deltas[0].cached_tokens,
        deltas[0].queued,
        sum(delta.drafted for delta in deltas),
        sum(delta.accepted for delta in deltas),
        thought_tokens=deltas[-1].thought_tokens,
        version=deltas[0].version,
    )


class Clients:
    def __init__(
        self, limit: int, tell_scheduler: Callable[[m.Message], None], notify: Callable[[m.Message], None]
    ) -> None:
        self.limit = limit
        self.streams: dict[int, Reader] = {}  # by open sequence
        self.totals = OutputCounters()
        self.tell_scheduler = tell_scheduler
        self._notify = notify
        self._next_id = 0
        self._images = QueuedImages()
        self._to_wake: deque[Reader] = deque()
        self._wake_wanted = trio.Event()
        self._sequence_ended = trio.Event()
        self._closed: str | None = None

    def open(self, submits: Sequence[m.Submit]) -> Stream:
        stream = Stream(range(self._next_id, self._next_id + len(submits)), self.tell_scheduler)
        self.start(submits, stream)
        return stream

    def start(self, submits: Sequence[m.Submit], reader: Reader) -> range:
        """Start one request's sequences, all or none. Their ids are made here."""
        if self._closed:
            raise UnavailableError(self._closed)
        if len(self.streams) + len(submits) > self.limit:
            raise OverloadedError(f"the queue is full, with {len(self.streams)} sequences; try again shortly")
        if not self._images.has_room_for(submits):
            raise OverloadedError("the queue holds as many images as it can; try again shortly")
        sequences = range(self._next_id, self._next_id + len(submits))
        self._next_id = sequences.stop
        for sequence, submit in zip(sequences, submits, strict=True):
            self.streams[sequence] = reader
            self._images.add(sequence, submit)
            self.tell_scheduler(structs.replace(submit, sequence=sequence))
        return sequences

    @property
    def is_full(self) -> bool:
        return len(self.streams) >= self.limit

    async def wait_for_room(self, submits: Sequence[m.Submit]) -> None:
        while not self._closed:
            if len(self.streams) + len(submits) <= self.limit and self._images.has_room_for(submits):
                return
            await self._sequence_ended.wait()

    async def wait_until_idle(self) -> None:
        while self.streams and not self._closed:
            await self._sequence_ended.wait()

    async def run(self, inbox: Inbox) -> None:
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._wake_streams)
                async for message in inbox:
                    if isinstance(message, m.Deltas):
                        self._deliver(message.deltas)
                    else:
                        self._notify(message)
        finally:  # whatever stopped the engine, nobody is left waiting
            self._closed = "the engine has shut down"
            ending = m.Ending("error", self._closed, elsewhere=True)
            self._deliver([m.Delta(sequence, ending=ending) for sequence in self.streams])
            while self._to_wake:
                self._to_wake.popleft().wake()

    def _deliver(self, deltas: Sequence[m.Delta]) -> None:
        for delta in deltas:
            stream = self.streams.pop(delta.sequence) if delta.ending else self.streams[delta.sequence]
            if stream.put(delta):
                self._to_wake.append(stream)
            self.totals.generated += len(delta.tokens)
            if delta.drafted:
                self.totals.drafted += delta.drafted
                self.totals.accepted += delta.accepted
            if delta.ending:
                self.totals.ended += 1
                self._images.discard(delta.sequence)
                self._sequence_ended.set()
                self._sequence_ended = trio.Event()
        self._wake_wanted.set()

    async def _wake_streams(self) -> None:
        while True:
            await self._wake_wanted.wait()
            for _ in range(min(WAKES_PER_TURN, len(self._to_wake))):
                self._to_wake.popleft().wake()
            if not self._to_wake:
                self._wake_wanted = trio.Event()
