"""The scheduler: who runs in each step, and when a sequence ends.

It counts tokens. A sequence has known tokens and planned ones, and a step gives each some of the difference, so
prefill, a chunk, decode and the check of drafts are one case. One step's life:

    Reserve ─▶ cache ─▶ Reserved;  Step ─▶ runner ─▶ StepDone;  Settle ─▶ cache,  Deltas ─▶ output
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

from msgspec import structs
from sortedcontainers import SortedKeyList

from ...protocol import messages as m
from ...protocol.config.engine import EngineConfig
from ...protocol.lifecycle import NEXT, Event, State
from ...protocol.marks import Mark
from ...protocol.messages import Address, Ending
from ..core import Core
from ..statistics import SchedulerCounters
from .adapters import AdapterPolicy
from .draft_state import DraftState
from .drafting import DraftPolicy
from .gate import OTHER_WEIGHTS, Gate
from .sequence import MAX_RECENTLY_ENDED, Progress, Sequence
from .suspects import MAX_RUNNER_FAILURES, Suspects

MAX_ADMISSIONS = 64  # offered to one step, so that its cost does not grow with the queue
MAX_ADMISSION_TOKENS = 2**16  # nor with the prompts, each of which is looked up in the cache
MAX_LOOKED_AT = 256  # waiting sequences, in search of those whose adapters have a slot


class PlannedStep(NamedTuple):
    step: int
    sequences: dict[int, Sequence]
    need_masks: dict[Address, list[Sequence]]  # by the actor that makes them; emptied once it has been asked
    grants: list[m.Grant]


class Scheduler(Core):
    def __init__(self, config: EngineConfig) -> None:
        super().__init__()
        self.config = config
        self.sequences: dict[int, Sequence] = {}  # all that have not ended
        self.waiting = SortedKeyList(key=attrgetter("rank"))
        self.running = SortedKeyList(key=attrgetter("rank"))
        self.suspects = Suspects(self.mark)
        self.deadlines = SortedKeyList(key=attrgetter("deadline", "id"))
        self.in_flight: deque[PlannedStep] = deque()
        self.steps = 0
        self.counters = SchedulerCounters()
        self.recently_ended: deque[Progress] = deque(maxlen=MAX_RECENTLY_ENDED)  # the latest first

        self._draft_policy = DraftPolicy(config, self.mark) if config.speculative_config.decoding_type else None
        self._gate = Gate()
        self._adapter_policy = AdapterPolicy(config.lora_config.max_loras, self.mark) if config.enable_lora else None
        self._epoch: int | None = None  # of the runner, while there is one
        self._budget = 0  # tokens in a step, which depends on the runner's device
        self._failure: Ending | None = None  # once there will never be one
        self._offer: PlannedStep | None = None  # the step that the cache is finding blocks for
        self._worth_planning = False
        self._leaves: list[int] = []
        self._deltas: defaultdict[Address, list[m.Delta]] = defaultdict(list)

    @property
    def deadline(self) -> float:
        return self.deadlines[0].deadline if self.deadlines else math.inf

    def progress(self, sequence: Sequence) -> Progress:
        prompt = sequence.prompt_length
        computed = min(self._computed(sequence), prompt)
        return Progress(sequence.id, prompt, min(sequence.cached, computed), computed, len(sequence.generated))

    def _computed(self, sequence: Sequence) -> int:
        """The rows of steps in flight are planned, but not computed yet."""
        for flight in self.in_flight:
            if sequence.id in flight.sequences and sequence.is_in(flight.step):
                return next(grant.start for grant in flight.grants if grant.sequence == sequence.id)
        return sequence.planned if sequence.is_running else 0

    def receive(self, message: m.Message) -> None:
        # Only a reservation that came back empty leaves things as they were.
        self._worth_planning |= not isinstance(message, m.Reserved) or bool(message.grants)
        match message:
            case m.Submit():
                self._submit(message)
            case m.Abort() if message.sequence in self.sequences:
                self._end(self.sequences[message.sequence], message.ending)
            case m.Abort():
                self.mark(Mark.ABORT_AFTER_END)
            case m.MaskReady() if message.sequence in self.sequences:
                self._resume(self.sequences[message.sequence])
            case m.MaskReady():
                pass
            case m.Tick():
                self._expire()
            case m.Reserved():
                self._launch(message)
            case m.StepDone():
                self._trace(message)
                self._finish_step(message)
            case m.Swapped() | m.Transferred() | m.Recall() | m.Discard():  # they may let a waiting sequence run
                self.send(Address.CACHE, message)
            case m.RunnerUp(epoch, layout):
                self._epoch = epoch
                self._budget = layout.tokens_per_step
                self._gate.version = message.version
                if self._draft_policy:
                    self._draft_policy.adapt_to(message)
                self.send(Address.CACHE, message)
            case m.RunnerLost():
                self._trace(message)
                self._recover(message)
            case m.Hold():
                self._hold(message)
            case m.Proceed():
                self._gate.open()
                self._end_those_of_other_weights(self.sequences.values())
            case m.Reloaded():
                self.send(Address.CONTROL, message)
            case m.Failed(cause):
                self._failure = Ending("error", cause, elsewhere=True)
                for sequence in list(self.sequences.values()):
                    self._end(sequence, self._failure)
            case _:
                raise TypeError(message)

    def act(self) -> None:
        self._plan()
        for address, deltas in self._deltas.items():
            self.send(address, m.Deltas(tuple(deltas)))
        self._deltas.clear()
        self._ask_for_masks()
        self._answer_hold()

    # The step.

    def _plan(self) -> None:
        busy = self._offer or len(self.in_flight) >= self.config.steps_in_flight
        if busy or self._epoch is None or self._gate.is_frozen or not self._worth_planning:
            return
        self._worth_planning = False
        suspect = self.suspects.first
        while suspect and self._adapter_policy and not self._adapter_policy.has_slot_for(suspect, self.running):
            self._make_room(suspect)
        candidates = [suspect] if suspect else [*self.running, *self._first_in_line()]
        if self.config.pipeline_parallel_size > 1:
            candidates = self._micro_batch(candidates)
        running = tuple([m.RowsWanted(s.id, s.known) for s in candidates if s.is_running and s.wants_rows])
        waiting = tuple([self._admission(s) for s in candidates if not s.is_running and s.state is State.WAITING])
        if running or waiting:
            self.steps += 1
            self._offer = PlannedStep(self.steps, {s.id: s for s in candidates}, need_masks={}, grants=[])
            drafts = self._draft_policy.drafts_wanted(candidates, self._budget) if self._draft_policy else None
            self.send(Address.CACHE, m.Reserve(self.steps, self._budget, running, waiting, drafts))

    def _first_in_line(self) -> Iterator[Sequence]:
        free_slots = min(self.config.max_batch_size - len(self.running), MAX_ADMISSIONS)
        tokens = 0
        waiting = self._gate.passed(self.waiting)
        if self._adapter_policy and self.waiting:
            waiting = self._adapter_policy.admissible(islice(waiting, MAX_LOOKED_AT), self.running)
        for sequence in islice(waiting, free_slots):
            yield sequence
            tokens += len(sequence.prefill)
            if tokens >= MAX_ADMISSION_TOKENS:
                return

    def _micro_batch(self, candidates: list[Sequence]) -> list[Sequence]:
        """The first stage cannot go on from a token before the last has sampled it. So others fill the gap."""
        size = math.ceil(len(self.running) / self.config.pipeline_parallel_size)
        ready = (s for s in candidates if s.is_running and s.wants_rows and not s.awaits_a_token)
        return [*islice(ready, size), *(s for s in candidates if s.state is State.WAITING)]

    def _admission(self, sequence: Sequence) -> m.Admission:
        never_evicts = self.config.scheduler_config.capacity_scheduler_policy == "GUARANTEED_NO_EVICT"
        claim = sequence.max_length - 1 if never_evicts else len(sequence.prefill)  # the last token is never computed
        may_chunk = self.config.enable_chunked_prefill or bool(sequence.generated)
        lease = sequence.submit.lease
        return m.Admission(sequence.id, sequence.prefill, claim, sequence.reusable, may_chunk, lease, sequence.source)

    def _launch(self, reserved: m.Reserved) -> None:
        if not self._offer or self._offer.step != reserved.step:
            self.mark(Mark.RESERVATION_FOR_LOST_RUNNER)
            return
        assert self._epoch is not None
        step, offered, need_masks, grants = self._offer
        self._offer = None
        joins = []
        for grant in reserved.grants:
            if not (sequence := offered.get(grant.sequence)):  # it was set aside for a late mask
                continue
            if not sequence.is_running:
                if self._move(sequence, Event.ADMIT) is State.DONE:
                    self.mark(Mark.GRANT_AFTER_END)
                    continue
                joins.append(sequence.join(step, grant.start, self.now))
                if not sequence.continues_a_beam:  # which always finds its parent's blocks
                    self.counters.admitted(len(sequence.prefill), grant.start)
            if sequence.plan(grant) and sequence.maskers:
                for masker in sequence.maskers:
                    need_masks.setdefault(masker, []).append(sequence)
            grants.append(grant)
        if grants:
            granted = {grant.sequence: offered[grant.sequence] for grant in grants}
            self.in_flight.append(PlannedStep(step, granted, need_masks, grants))
            masked = Address.GUIDE in need_masks
            processed = Address.PROCESSORS in need_masks
            plan = m.Step(self._epoch, step, tuple(self._leaves), tuple(joins), tuple(grants), masked, processed)
            self.send(Address.SUPERVISOR, plan)
            self._trace(plan)
            self._leaves.clear()
        elif reserved.grants:
            self.send(Address.CACHE, m.Settle(step))
        if reserved.starved in offered:
            self._make_room(offered[reserved.starved])

    def _make_room(self, starved: Sequence) -> None:
        """Preempt the last in rank. A starved sequence that is last itself, or not yet admitted, just waits."""
        if starved in self.suspects:
            victim = next((s for s in reversed(self.running) if s is not starved), None)
        else:
            victim = self.running[-1] if starved.state is State.RUNNING else None
        if victim and victim is not starved:
            self.mark(Mark.PREEMPTED)
            self._move(victim, Event.PREEMPT)
            self.send(Address.CACHE, m.Release(victim.id))
            self._worth_planning = True

    def _finish_step(self, done: m.StepDone) -> None:
        step, sequences, _, _ = self.in_flight.popleft()
        assert step == done.step
        self.counters.stepped(done.seconds)
        if self.config.enable_iter_perf_stats:
            self.send(Address.CLIENTS, m.Stepped(self.counters.steps, done.seconds))
        for broken in done.broken:
            self.mark(Mark.BROKEN_LOGITS)
            self._end(sequences[broken], Ending("error", "the model's logits are NaN or infinite; try another dtype"))
        for unmasked in done.unmasked:
            if sequences[unmasked].is_in(step):
                self._set_aside(sequences[unmasked])
        self.send(Address.CACHE, m.Settle(step, done.deltas, tuple(sequences)))
        suspected = bool(self.suspects)
        for delta in done.deltas:
            sequence = sequences[delta.sequence]
            if sequence.is_in(step):
                if suspected and delta.tokens:
                    self.suspects.discard(sequence)
                self._accept(sequence, delta)
            elif self._move(sequence, Event.RESULT) is State.DONE:
                self.mark(Mark.RESULT_AFTER_END)
            else:
                self.mark(Mark.RESULT_AFTER_PREEMPTION)

    def _accept(self, sequence: Sequence, delta: m.Delta) -> None:
        if not sequence.answered:
            sequence.answered = True
            delta = structs.replace(
                delta, cached_tokens=sequence.cached, queued=sequence.queued, version=self._gate.version
            )
        if delta.ending:  # the task is done without a token
            self.mark(Mark.POOLED)
            self._end(sequence, delta.ending, delta)
            return
        if delta.prompt_logprobs:
            sequence.score_from += len(delta.prompt_logprobs)
        if delta.tokens and sequence.drafts:
            sequence.take_back(sequence.drafts.report(delta))
        before = len(sequence.generated)
        for token in delta.tokens:
            if ending := sequence.accept(token):
                if (count := len(sequence.generated) - before) < len(delta.tokens):
                    self.mark(Mark.ENDED_AMONG_DRAFTS)
                self._end(sequence, ending, delta.cut(count))
                return
        self._emit(sequence, delta)

    def _emit(self, sequence: Sequence, delta: m.Delta) -> None:
        for address in sequence.followers:
            self._deltas[address].append(delta)

    # Masks.

    def _ask_for_masks(self) -> None:
        if self.in_flight and self.in_flight[0].need_masks:
            assert self._epoch is not None
            step, _, need_masks, _ = self.in_flight[0]
            for masker, sequences in need_masks.items():
                wanted = tuple(sequence.id for sequence in sequences if sequence.is_in(step))
                self.send(masker, m.MasksWanted(self._epoch, step, wanted, is_alone=len(self.sequences) == 1))
            need_masks.clear()

    def _set_aside(self, sequence: Sequence) -> None:
        """Its mask was late, and the others did not wait. As after a preemption, its row is computed again."""
        self.mark(Mark.MASK_LATE)
        self._move(sequence, Event.MASK_LATE)
        self.suspects.discard(sequence)  # its rows have run, and all others would wait for its mask
        self.send(Address.CACHE, m.Release(sequence.id))
        sequence.awaited_masks = len(sequence.maskers)
        for masker in sequence.maskers:
            self.send(masker, m.AwaitMask(sequence.id))
        if self._offer:
            self._offer.sequences.pop(sequence.id, None)

    def _resume(self, sequence: Sequence) -> None:
        sequence.awaited_masks -= 1
        if sequence.awaited_masks:
            return
        self._move(sequence, Event.MASK_READY)
        if not sequence.joined_at:
            self._emit(sequence, m.Delta(sequence.id))

    # Pauses and new weights.

    def _hold(self, hold: m.Hold) -> None:
        self._gate.close(hold, self.sequences)
        if hold.mode == "abort":
            for sequence in list(self._gate.passed(self.sequences.values())):
                self.mark(Mark.ABORTED_BY_A_PAUSE)
                self._end(sequence, m.CANCELLED)

    def _answer_hold(self) -> None:
        if self._gate.is_awaited and self._gate.lets_none_run(self.sequences) and not (self._offer or self.in_flight):
            self._gate.is_awaited = False
            self.send(Address.CONTROL, m.Held())

    def _end_those_of_other_weights(self, sequences: Iterable[Sequence]) -> None:
        for sequence in self._gate.of_other_weights(sequences):
            self.mark(Mark.BEGUN_UNDER_OTHER_WEIGHTS)
            self._end(sequence, OTHER_WEIGHTS)

    # Arriving, ending, and starting over.

    def _submit(self, submit: m.Submit) -> None:
        sequence = Sequence(submit, self.now, DraftState() if self._draft_policy else None)
        self.sequences[sequence.id] = sequence
        if sequence.state is State.WAITING:
            self.waiting.add(sequence)
        self.deadlines.add(sequence)
        self._trace(m.Moved(sequence.id, None, sequence.state, self.now, submit.request_id))
        for address in sequence.followers:
            self.send(address, submit)
        if self._failure:
            self._end(sequence, self._failure)
        elif submit.weights_digest:
            self._end_those_of_other_weights([sequence])

    def _expire(self) -> None:
        while self.deadline <= self.now:
            self.mark(Mark.DEADLINE_PASSED)
            self._end(self.deadlines[0], Ending("timeout"))

    def _recover(self, lost: m.RunnerLost) -> None:
        begun = islice(self.in_flight, self.config.pipeline_parallel_size)  # a step for each stage
        failed = {id: sequence for step in begun for id, sequence in step.sequences.items()}.values()
        for sequence in list(self.running):
            self._move(sequence, Event.RUNNER_LOST)
        for sequence in self.suspects.accuse(failed, lost.is_shared):
            self.mark(Mark.STRUCK_OUT)
            error = f"the runner failed {MAX_RUNNER_FAILURES} times on this request: {lost.cause}"
            self._end(sequence, Ending("error", error))
        self._epoch = None
        self._offer = None
        self.in_flight.clear()
        self._leaves.clear()

    def _end(self, sequence: Sequence, ending: Ending, last: m.Delta | None = None) -> None:
        """The one way out. It drops only the sequence's hold on its blocks; steps in flight keep theirs."""
        before = sequence.state
        progress = self.progress(sequence)
        self._move(sequence, Event.END)
        if before is State.DONE:
            return
        self.recently_ended.appendleft(progress)
        if before is State.WAITING:
            self.mark(Mark.ENDED_WHILE_WAITING)
        del self.sequences[sequence.id]
        self.deadlines.remove(sequence)
        self.suspects.discard(sequence)
        self.send(Address.CACHE, m.Release(sequence.id))  # also if it waits: it may just have been offered
        self._emit(sequence, structs.replace(last or m.Delta(sequence.id), ending=ending))

    def _move(self, sequence: Sequence, event: Event) -> State:
        """The only place where a state changes, and with it the queue that a sequence is in."""
        before = sequence.state
        after = NEXT[sequence.state][event]
        if after is before:
            return after
        sequence.state = after
        sequence.is_running = after is State.RUNNING
        if before is State.RUNNING:
            self.running.remove(sequence)
            self._leaves.append(sequence.id)
        elif before is State.WAITING:
            self.waiting.remove(sequence)
        if after is State.RUNNING:
            self.running.add(sequence)
        elif after is State.WAITING:
            sequence.rewind()
            self.waiting.add(sequence)
        self._trace(m.Moved(sequence.id, event, after, self.now))
        return after

    def _trace(self, message: m.Message) -> None:
        if self.config.trace:
            self.send(Address.TRACER, message)
