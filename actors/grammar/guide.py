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
from functools import partial

from ...protocol import messages as m
from ...protocol.constraints import Grammar
from ...protocol.marks import Mark
from ...protocol.messages import Address, Ending
from ...protocol.messages import grammar as g
from ..core import Core
from ..workers.watchdog import Attempts, Watchdog

MASK_WAIT = 0.25  # how long a step waits for its masks, from when the step before it reported
MASK_TIMEOUT = 10.0  # for one batch of masks, after which the matcher is replaced
WORKER_TIMEOUT = 60.0  # to compile or load one grammar; the compiler enforces a shorter limit itself
MAX_AT_ONCE = 8  # grammars that are being compiled or loaded
MAX_CACHED = 64  # grammars that nobody uses
MAX_ATTEMPTS = 3
MASKS = "masks"  # the watchdog's key for a batch of masks; a grammar's key is its id


class GrammarState(Enum):
    QUEUED = auto()
    COMPILING = auto()
    LOADING = auto()
    LOADED = auto()


@dataclass(eq=False)
class GrammarEntry:
    id: int
    grammar: Grammar
    state: GrammarState = GrammarState.QUEUED
    users: int = 0
    # An attempt fails when the worker that holds the grammar is lost.
    attempts: Attempts = field(default_factory=partial(Attempts, MAX_ATTEMPTS))


@dataclass(eq=False)
class GuidedSequence:
    submit: m.Submit
    entry: GrammarEntry
    tokens: list[int] = field(default_factory=list)
    fed: int | None = None  # how many of them the matcher has; None if there is no matcher
    drafts: tuple[int, ...] = ()  # that the runner has for the tokens after them
    mask: tuple[bytes, ...] | None = None  # for the token after all of them, then for the one after each allowed draft
    awaited: bool = True  # the scheduler holds the sequence back until there is a mask
    attempts: Attempts = field(default_factory=partial(Attempts, MAX_ATTEMPTS))  # to make its next mask


@dataclass
class GrammarWorker:
    address: Address
    watchdog: Watchdog = field(default_factory=Watchdog)


class Guide(Core):
    def __init__(self, backend: str, vocabulary: Callable[[], g.Vocabulary]) -> None:
        super().__init__()
        self._backend = backend
        self._vocabulary = vocabulary
        self.sequences: dict[int, GuidedSequence] = {}
        self.entries: OrderedDict[Grammar, GrammarEntry] = OrderedDict()  # least recently used first
        self.compiler = GrammarWorker(Address.COMPILER)
        self.matcher = GrammarWorker(Address.MATCHER)
        self._ids = itertools.count(1)  # of grammars, and the workers' epochs
        self._unloaded: dict[int, GrammarEntry] = {}
        self._stale: dict[int, GuidedSequence] = {}  # those that need a mask, and have not been sent for one
        self._batch: list[int] | None = None  # those that have
        self._closed: list[int] = []
        self._forgotten: list[int] = []
        self._wanted: m.MasksWanted | None = None
        self._mask_wait_ends = math.inf

    @property
    def deadline(self) -> float:
        return min(self._mask_wait_ends, self.compiler.watchdog.deadline, self.matcher.watchdog.deadline)

    def receive(self, message: m.Message) -> None:
        match message:
            case m.Submit():
                self._open(message)
            case m.Deltas(deltas):
                for delta in deltas:
                    self._follow(delta)
            case m.MasksWanted():
                self._wanted = message
                self._mask_wait_ends = self.now + MASK_WAIT
            case m.AwaitMask(sequence) if guided := self.sequences.get(sequence):
                guided.awaited = True
                self._release(guided)
            case m.AwaitMask():
                pass
            case m.Incoming(epoch):
                for worker in (self.compiler, self.matcher):
                    if worker.watchdog.is_current(epoch):
                        self._on_worker_message(worker, message.message)
            case m.Tick():
                for worker in (self.compiler, self.matcher):
                    if worker.watchdog.check(self.now):
                        self.mark(Mark.GRAMMAR_WORKER_STALLED)
                        self.send(worker.address, m.Kill(worker.watchdog.epoch))
                        self._on_worker_lost(worker, f"the grammar {worker.address} did not answer in time")
            case _:
                raise TypeError(message)

    def act(self) -> None:
        self._compile()
        self._advance()
        self._answer_runner()

    # Sequences.

    def _open(self, submit: m.Submit) -> None:
        assert submit.grammar
        if entry := self.entries.get(submit.grammar):
            self.mark(Mark.GRAMMAR_REUSED)
            self.entries.move_to_end(submit.grammar)
        else:
            entry = self.entries[submit.grammar] = GrammarEntry(next(self._ids), submit.grammar)
            self._unloaded[entry.id] = entry
        entry.users += 1
        guided = GuidedSequence(submit, entry, list(submit.generated))
        self.sequences[submit.sequence] = guided
        self._stale[submit.sequence] = guided

    def _follow(self, delta: m.Delta) -> None:
        guided = self.sequences.get(delta.sequence)
        if guided and delta.ending:
            if guided.entry.state is not GrammarState.LOADED:
                self.mark(Mark.ENDED_WHILE_COMPILING)
            self._close(guided)
        elif guided and delta.tokens:
            guided.tokens += delta.tokens
            guided.drafts = delta.proposed
            guided.mask = None
            self._stale[delta.sequence] = guided

    def _end(self, guided: GuidedSequence, ending: Ending) -> None:
        self.send(Address.SCHEDULER, m.Abort(guided.submit.sequence, ending))
        self._close(guided)

    def _close(self, guided: GuidedSequence) -> None:
        sequence = guided.submit.sequence
        entry = guided.entry
        del self.sequences[sequence]
        self._stale.pop(sequence, None)
        if guided.fed is not None:
            self._closed.append(sequence)
        entry.users -= 1
        if not entry.users and entry.state is GrammarState.QUEUED:
            self._forget(entry)

    def _release(self, guided: GuidedSequence) -> None:
        if guided.awaited and guided.mask:
            guided.awaited = False
            self.send(Address.SCHEDULER, m.MaskReady(guided.submit.sequence))

    def _answer_runner(self) -> None:
        """Let the runner sample, once every mask is there or the wait is over."""
        if not self._wanted:
            return
        rows = [self.sequences[sequence] for sequence in self._wanted.sequences if sequence in self.sequences]
        if all(row.mask for row in rows) or self.now >= self._mask_wait_ends:
            masks = {row.submit.sequence: row.mask for row in rows if row.mask}
            self.send(Address.SUPERVISOR, m.Sample(self._wanted.epoch, self._wanted.step, masks))
            self._wanted = None
            self._mask_wait_ends = math.inf

    # Workers.

    def _compile(self) -> None:
        queued = [entry for entry in self._unloaded.values() if entry.state is GrammarState.QUEUED]
        for entry in queued[: MAX_AT_ONCE - (len(self._unloaded) - len(queued))]:
            entry.state = GrammarState.COMPILING
            self.compiler.watchdog.expect(entry.id, self.now, WORKER_TIMEOUT)
            self._start(self.matcher)  # so that the two start side by side
            self._send_to(self.compiler, g.Compile(entry.id, entry.grammar))

    def _advance(self) -> None:
        """One batch at a time. After a batch has cost a matcher, its sequences go alone, and so does a load."""
        if self._batch is not None or any(entry.attempts.failures for entry in self._entries_at(self.matcher)):
            return
        ready = [guided for guided in self._stale.values() if guided.entry.state is GrammarState.LOADED]
        batch = [guided for guided in ready if guided.attempts.failures][:1] or ready
        if not (batch or self._closed or self._forgotten):
            return
        feeds = []
        for guided in batch:
            submit = guided.submit
            opening = g.Opening(guided.entry.id, submit.task.sampling.stop_tokens) if guided.fed is None else None
            feeds.append(g.Feed(submit.sequence, tuple(guided.tokens[guided.fed or 0 :]), opening, guided.drafts))
            guided.fed = len(guided.tokens)
            del self._stale[submit.sequence]
        self._batch = [feed.sequence for feed in feeds]
        self.matcher.watchdog.expect(MASKS, self.now, MASK_TIMEOUT)
        self._send_to(self.matcher, g.Advance(tuple(feeds), tuple(self._closed), tuple(self._forgotten)))
        self._closed = []
        self._forgotten = []

    def _on_worker_message(self, worker: GrammarWorker, message: m.Message) -> None:
        match message:
            case g.Compiled(id):
                entry = self._unloaded[id]
                entry.state = GrammarState.LOADING
                worker.watchdog.stop_expecting(id)
                self.matcher.watchdog.expect(id, self.now, WORKER_TIMEOUT)
                self._send_to(self.matcher, message)
            case g.Loaded(id):
                worker.watchdog.stop_expecting(id)
                entry = self._unloaded.pop(id)
                entry.state = GrammarState.LOADED
                entry.attempts.succeed()
                for unused in [entry for entry in self.entries.values() if not entry.users][:-MAX_CACHED]:
                    if unused.state is GrammarState.LOADED:
                        self._forget(unused)
            case g.Refused(id, cause, param):
                worker.watchdog.stop_expecting(id)
                self.mark(Mark.GRAMMAR_REFUSED)
                self._give_up(self._unloaded[id], Ending("error", cause, refused=True, param=param))
            case g.Masks(masks):
                worker.watchdog.stop_expecting(MASKS)
                self._batch = None
                for mask in masks:
                    self._on_mask(mask)
            case m.Exited(cause):
                self.mark(Mark.GRAMMAR_WORKER_DIED)
                self._on_worker_lost(worker, cause)

    def _on_mask(self, mask: g.Mask) -> None:
        if not (guided := self.sequences.get(mask.sequence)):
            return
        if mask.ending:
            self.mark(Mark.GRAMMAR_RAN_OUT)
            self._end(guided, mask.ending)
        else:
            if len(mask.bits) <= len(guided.drafts):
                self.mark(Mark.DRAFT_FORBIDDEN)
            guided.mask = mask.bits
            guided.attempts.succeed()
            self._release(guided)

    def _on_worker_lost(self, worker: GrammarWorker, cause: str) -> None:
        """All that it held is made again. What keeps being in the hands of a dying worker ends with an error."""
        ending = Ending("error", f"the grammar workers failed {MAX_ATTEMPTS} times on this request: {cause}")
        self.send(Address.CLIENTS, g.WorkerLost(cause))
        worker.watchdog.stop()
        entries = self._entries_at(worker)
        beside_a_batch = worker is self.matcher and bool(self._batch)
        if worker is self.matcher:
            self._on_matcher_lost(ending)
        for entry in entries:
            # Beside a batch it is only a suspect, because the batch may have done it. That counts once at most.
            if not (beside_a_batch and entry.attempts.failures):
                entry.attempts.fail()
            if entry.attempts.exhausted:
                self._give_up(entry, ending)
            else:
                self._requeue(entry)

    def _on_matcher_lost(self, ending: Ending) -> None:
        batch = self._batch or []
        self._batch = None
        self._closed = []
        self._forgotten = []
        for sequence, guided in self.sequences.items():
            guided.fed = None
            if not guided.mask:
                self._stale[sequence] = guided
        for entry in [entry for entry in self.entries.values() if entry.state is GrammarState.LOADED]:
            self._requeue(entry)
        for guided in [self.sequences[sequence] for sequence in batch if sequence in self.sequences]:
            guided.attempts.fail()
            if guided.attempts.exhausted:
                self.mark(Mark.GRAMMAR_STRUCK_OUT)
                self._end(guided, ending)

    def _entries_at(self, worker: GrammarWorker) -> list[GrammarEntry]:
        state = GrammarState.COMPILING if worker is self.compiler else GrammarState.LOADING
        return [entry for entry in self._unloaded.values() if entry.state is state]

    def _requeue(self, entry: GrammarEntry) -> None:
        entry.state = GrammarState.QUEUED
        self._unloaded[entry.id] = entry
        if not entry.users:
            self._forget(entry)

    def _give_up(self, entry: GrammarEntry, ending: Ending) -> None:
        for guided in [guided for guided in self.sequences.values() if guided.entry is entry]:
            self._end(guided, ending)
        self._forget(entry)

    def _forget(self, entry: GrammarEntry) -> None:
        del self.entries[entry.grammar]
        if self._unloaded.pop(entry.id, None) is None:
            self._forgotten.append(entry.id)

    def _start(self, worker: GrammarWorker) -> None:
        """Workers start when they are first needed, so an engine without grammars has none."""
        if not worker.watchdog.is_running:
            epoch = next(self._ids)
            worker.watchdog.start(epoch)
            self.send(worker.address, g.StartWorker(epoch, self._backend, self._vocabulary()))

    def _send_to(self, worker: GrammarWorker, message: m.Message) -> None:
        self._start(worker)
        self.send(worker.address, message)
