"""The guide: has grammars compiled, keeps each guided sequence's next mask ready, and supervises both workers.

A matcher moves only with generated tokens. Prefill, reuse and preemption never reach it, and a new worker is
brought up to date from the tokens alone.
"""

import itertools
import math
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto

from ...protocol import messages as m
from ...protocol.constraints import Grammar
from ...protocol.marks import Mark
from ...protocol.messages import Address, Ending
from ...protocol.messages import grammar as g
from ..core import Core

MASK_PATIENCE = 0.25  # how long a step waits for its masks, from when the step before it reported
MASK_TIMEOUT = 10.0  # for one batch of masks, after which the matcher is replaced
WORKER_TIMEOUT = 60.0  # for any word on a grammar; the compiler enforces a shorter limit itself
MOST_AT_ONCE = 8  # grammars that are being compiled or loaded
MOST_CACHED = 64  # grammars that nobody uses
MOST_STRIKES = 3


class Stage(Enum):
    QUEUED = auto()
    COMPILING = auto()
    LOADING = auto()
    LOADED = auto()


@dataclass(eq=False)
class Entry:
    id: int
    grammar: Grammar
    stage: Stage = Stage.QUEUED
    due: float = math.inf  # while a worker has it in hand
    users: int = 0
    strikes: int = 0  # workers lost while they had it in hand


@dataclass(eq=False)
class Guided:
    submit: m.Submit
    entry: Entry
    tokens: list[int] = field(default_factory=list)
    fed: int | None = None  # how many of them the matcher has; None if there is no matcher
    drafts: tuple[int, ...] = ()  # that the runner has for the tokens after them
    mask: tuple[bytes, ...] | None = None  # for the token after all of them, then for the one after each allowed draft
    awaited: bool = True  # the scheduler holds the sequence back until there is a mask
    strikes: int = 0  # matchers lost to batches that it was in, since its last mask


@dataclass
class Worker:
    address: Address
    epoch: int | None = None  # while it runs


class Guide(Core):
    def __init__(self, backend: str, vocabulary: Callable[[], g.Vocabulary]) -> None:
        super().__init__()
        self._backend = backend
        self._vocabulary = vocabulary
        self.sequences: dict[int, Guided] = {}
        self.entries: OrderedDict[Grammar, Entry] = OrderedDict()  # least recently used first
        self.compiler = Worker(Address.COMPILER)
        self.matcher = Worker(Address.MATCHER)
        self._ids = itertools.count(1)  # of grammars, and the workers' epochs
        self._unloaded: dict[int, Entry] = {}
        self._stale: dict[int, Guided] = {}  # those that need a mask, and have not been sent for one
        self._batch: list[int] | None = None  # those that have
        self._batch_due = math.inf
        self._closed: list[int] = []
        self._forgotten: list[int] = []
        self._wanted: m.MasksWanted | None = None
        self._patience_ends = math.inf

    @property
    def deadline(self) -> float:
        return min(self._patience_ends, self._due(self.compiler), self._due(self.matcher))

    def receive(self, message: m.Message) -> None:
        match message:
            case m.Submit():
                self._open(message)
            case m.Deltas(deltas):
                for delta in deltas:
                    self._follow(delta)
            case m.MasksWanted():
                self._wanted = message
                self._patience_ends = self.now + MASK_PATIENCE
            case m.AwaitMask(sequence) if guided := self.sequences.get(sequence):
                guided.awaited = True
                self._release(guided)
            case m.AwaitMask():
                pass
            case m.Heard(epoch, word):
                if worker := next((w for w in (self.compiler, self.matcher) if w.epoch == epoch), None):
                    self._hear(worker, word)
            case m.Tick():
                for worker in (self.compiler, self.matcher):
                    if worker.epoch and self._due(worker) <= self.now:
                        self.mark(Mark.GRAMMAR_WORKER_STALLED)
                        self.send(worker.address, m.Kill(worker.epoch))
                        self._lose(worker, f"the grammar {worker.address} did not answer in time")
            case _:
                raise TypeError(message)
        self._compile()
        self._advance()
        self._answer()

    # Sequences.

    def _open(self, submit: m.Submit) -> None:
        assert submit.grammar
        if entry := self.entries.get(submit.grammar):
            self.mark(Mark.GRAMMAR_REUSED)
            self.entries.move_to_end(submit.grammar)
        else:
            entry = self.entries[submit.grammar] = Entry(next(self._ids), submit.grammar)
            self._unloaded[entry.id] = entry
        entry.users += 1
        self.sequences[submit.sequence] = self._stale[submit.sequence] = Guided(submit, entry, list(submit.generated))

    def _follow(self, delta: m.Delta) -> None:
        guided = self.sequences.get(delta.sequence)
        if guided and delta.ending:
            if guided.entry.stage is not Stage.LOADED:
                self.mark(Mark.ENDED_WHILE_COMPILING)
            self._close(guided)
        elif guided and delta.tokens:
            guided.tokens += delta.tokens
            guided.drafts = delta.proposed
            guided.mask = None
            self._stale[delta.sequence] = guided

    def _end(self, guided: Guided, ending: Ending) -> None:
        self.send(Address.SCHEDULER, m.Abort(guided.submit.sequence, ending))
        self._close(guided)

    def _close(self, guided: Guided) -> None:
        sequence = guided.submit.sequence
        entry = guided.entry
        del self.sequences[sequence]
        self._stale.pop(sequence, None)
        if guided.fed is not None:
            self._closed.append(sequence)
        entry.users -= 1
        if not entry.users and entry.stage is Stage.QUEUED:
            self._forget(entry)

    def _release(self, guided: Guided) -> None:
        if guided.awaited and guided.mask:
            guided.awaited = False
            self.send(Address.SCHEDULER, m.MaskReady(guided.submit.sequence))

    def _answer(self) -> None:
        """Let the runner sample, once every mask is there or patience has run out."""
        if not self._wanted:
            return
        rows = [self.sequences[sequence] for sequence in self._wanted.sequences if sequence in self.sequences]
        if all(row.mask for row in rows) or self.now >= self._patience_ends:
            masks = {row.submit.sequence: row.mask for row in rows if row.mask}
            self.send(Address.SUPERVISOR, m.Sample(self._wanted.epoch, self._wanted.step, masks))
            self._wanted = None
            self._patience_ends = math.inf

    # Workers.

    def _compile(self) -> None:
        queued = [entry for entry in self._unloaded.values() if entry.stage is Stage.QUEUED]
        for entry in queued[: MOST_AT_ONCE - (len(self._unloaded) - len(queued))]:
            entry.stage = Stage.COMPILING
            entry.due = self.now + WORKER_TIMEOUT
            self._start(self.matcher)  # so that the two start side by side
            self._tell(self.compiler, g.Compile(entry.id, entry.grammar))

    def _advance(self) -> None:
        """One batch at a time. After a batch has cost a matcher, its sequences go alone, and so does a load."""
        if self._batch is not None or any(entry.strikes for entry in self._in_hand(self.matcher)):
            return
        ready = [guided for guided in self._stale.values() if guided.entry.stage is Stage.LOADED]
        batch = [guided for guided in ready if guided.strikes][:1] or ready
        if not (batch or self._closed or self._forgotten):
            return
        feeds = []
        for guided in batch:
            submit = guided.submit
            opening = g.Opening(guided.entry.id, submit.sampling.stop_tokens) if guided.fed is None else None
            feeds.append(g.Feed(submit.sequence, tuple(guided.tokens[guided.fed or 0 :]), opening, guided.drafts))
            guided.fed = len(guided.tokens)
            del self._stale[submit.sequence]
        self._batch = [feed.sequence for feed in feeds]
        self._batch_due = self.now + MASK_TIMEOUT
        self._tell(self.matcher, g.Advance(tuple(feeds), tuple(self._closed), tuple(self._forgotten)))
        self._closed = []
        self._forgotten = []

    def _hear(self, worker: Worker, word: m.Message) -> None:
        match word:
            case g.Compiled(id):
                entry = self._unloaded[id]
                entry.stage = Stage.LOADING
                entry.due = self.now + WORKER_TIMEOUT
                self._tell(self.matcher, word)
            case g.Loaded(id):
                entry = self._unloaded.pop(id)
                entry.stage = Stage.LOADED
                entry.strikes = 0
                for unused in [entry for entry in self.entries.values() if not entry.users][:-MOST_CACHED]:
                    if unused.stage is Stage.LOADED:
                        self._forget(unused)
            case g.Refused(id, cause):
                self.mark(Mark.GRAMMAR_REFUSED)
                self._give_up(self._unloaded[id], Ending("error", cause, refused=True))
            case g.Masks(masks):
                self._batch = None
                for mask in masks:
                    self._take(mask)
            case m.Exited(cause):
                self.mark(Mark.GRAMMAR_WORKER_DIED)
                self._lose(worker, cause)

    def _take(self, mask: g.Mask) -> None:
        if not (guided := self.sequences.get(mask.sequence)):
            return
        if mask.ending:
            self.mark(Mark.GRAMMAR_RAN_OUT)
            self._end(guided, mask.ending)
        else:
            if len(mask.bits) <= len(guided.drafts):
                self.mark(Mark.DRAFT_FORBIDDEN)
            guided.mask = mask.bits
            guided.strikes = 0
            self._release(guided)

    def _lose(self, worker: Worker, cause: str) -> None:
        """All that it held is made again. What keeps being in the hands of a dying worker ends with an error."""
        ending = Ending("error", f"the grammar workers failed {MOST_STRIKES} times on this request: {cause}")
        self.send(Address.CLIENTS, g.WorkerLost(cause))
        worker.epoch = None
        in_hand = self._in_hand(worker)
        beside_a_batch = worker is self.matcher and bool(self._batch)
        if worker is self.matcher:
            batch = self._batch or []
            self._batch = None
            self._closed = []
            self._forgotten = []
            for sequence, guided in self.sequences.items():
                guided.fed = None
                if not guided.mask:
                    self._stale[sequence] = guided
            for entry in [entry for entry in self.entries.values() if entry.stage is Stage.LOADED]:
                self._requeue(entry)
            for guided in [self.sequences[sequence] for sequence in batch if sequence in self.sequences]:
                guided.strikes += 1
                if guided.strikes == MOST_STRIKES:
                    self.mark(Mark.GRAMMAR_STRUCK_OUT)
                    self._end(guided, ending)
        for entry in in_hand:
            # Beside a batch it is only a suspect: the batch may have done it.
            entry.strikes = max(entry.strikes, 1) if beside_a_batch else entry.strikes + 1
            if entry.strikes == MOST_STRIKES:
                self._give_up(entry, ending)
            else:
                self._requeue(entry)

    def _due(self, worker: Worker) -> float:
        masks = self._batch_due if worker is self.matcher and self._batch is not None else math.inf
        return min([masks, *(entry.due for entry in self._in_hand(worker))])

    def _in_hand(self, worker: Worker) -> list[Entry]:
        stage = Stage.COMPILING if worker is self.compiler else Stage.LOADING
        return [entry for entry in self._unloaded.values() if entry.stage is stage]

    def _requeue(self, entry: Entry) -> None:
        entry.stage = Stage.QUEUED
        self._unloaded[entry.id] = entry
        if not entry.users:
            self._forget(entry)

    def _give_up(self, entry: Entry, ending: Ending) -> None:
        for guided in [guided for guided in self.sequences.values() if guided.entry is entry]:
            self._end(guided, ending)
        self._forget(entry)

    def _forget(self, entry: Entry) -> None:
        del self.entries[entry.grammar]
        if self._unloaded.pop(entry.id, None) is None:
            self._forgotten.append(entry.id)

    def _start(self, worker: Worker) -> None:
        """Workers start when they are first needed, so an engine without grammars has none."""
        if worker.epoch is None:
            worker.epoch = next(self._ids)
            self.send(worker.address, g.StartWorker(worker.epoch, self._backend, self._vocabulary()))

    def _tell(self, worker: Worker, message: m.Message) -> None:
        self._start(worker)
        self.send(worker.address, message)
