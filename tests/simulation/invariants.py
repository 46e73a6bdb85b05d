"""What must hold after every message. The checker reads the cores' state, and keeps its own books."""

from collections import Counter

from actors_engine.protocol import messages as m
from actors_engine.protocol.lifecycle import State
from actors_engine.protocol.marks import Mark
from actors_engine.protocol.messages import Address


class Checker:
    def __init__(self, system, config):
        self.system, self.config = system, config
        self.submitted, self.aborted, self.stopping = set(), set(), set()
        self.endings = {Address.SCHEDULER: set(), Address.OUTPUT: set()}
        self.cache_epoch = None
        self.steps_out = set()  # sent to the runner, and not yet reported to the scheduler

    def after(self, address, message, sent):
        for _, outgoing in sent:
            if isinstance(outgoing, m.Deltas):
                self._one_ending(self.endings[address], outgoing.deltas)
        if address is Address.OUTPUT:
            self.stopping |= {outgoing.sequence for _, outgoing in sent if isinstance(outgoing, m.Abort)}
            unaware = self.endings[Address.OUTPUT] - self.endings[Address.SCHEDULER]
            assert unaware <= self.stopping, "a sequence ran on after its stop string"
        elif address is Address.SCHEDULER:
            self._scheduler(message, [outgoing for _, outgoing in sent])
        elif address is Address.CACHE:
            self.cache_epoch = message.epoch if isinstance(message, m.RunnerUp) else self.cache_epoch
            if self.cache_epoch:
                self._cache()

    def _one_ending(self, ended, deltas):
        for delta in deltas:
            assert delta.sequence not in ended, f"sequence {delta.sequence} went on after its ending"
            if delta.ending:
                ended.add(delta.sequence)

    def _scheduler(self, message, sent):
        scheduler = self.system.scheduler
        match message:
            case m.Submit():
                self.submitted.add(message.sequence)
            case m.Abort():
                self.aborted.add(message.sequence)
            case m.StepDone():
                self.steps_out.remove(message.step)
            case m.RunnerLost():
                self.steps_out.clear()
        for step in (outgoing for outgoing in sent if isinstance(outgoing, m.Step)):
            self.steps_out.add(step.step)
            assert not self.endings[Address.SCHEDULER] & {grant.sequence for grant in step.grants}, "ran after its end"
        assert len(self.steps_out) <= self.config.steps_in_flight

        alive = self.submitted - self.endings[Address.SCHEDULER]
        assert scheduler.sequences.keys() == alive, "a sequence vanished without an ending"
        assert not alive & self.aborted, "an abort was dropped"
        for state, queue in ((State.WAITING, scheduler.waiting), (State.RUNNING, scheduler.running)):
            assert {s.id for s in queue} == {s.id for s in scheduler.sequences.values() if s.state is state}
        assert all(s.planned <= s.known <= s.max_length for s in scheduler.running)
        if self.config.scheduler_config.capacity_scheduler_policy == "GUARANTEED_NO_EVICT":
            assert not scheduler.marks[Mark.PREEMPTED] or scheduler.marks[Mark.RETRIED_ALONE], (
                "evicted in spite of the guarantee"
            )

    def _cache(self):
        cache = self.system.cache
        pool = cache.pool
        tables = Counter([*cache.tables.values(), *(table for held in cache.steps.values() for table, _ in held)])
        assert all(table.holders == count for table, count in tables.items()), (
            "a table's references are not its holders"
        )
        blocks = Counter(block for table in tables for group in table.blocks for block in group)
        assert all(block.holders == count for block, count in blocks.items()), (
            "a block's references are not its holders"
        )
        held = [page for block in blocks for page in block.pages]
        assert sorted(held + pool.free) == list(range(pool.untouched)), "a page is lost, or in two places"
        assert sum(pool.held) == len(held)
        assert pool.untouched <= pool.layout.pages

    def on_access(self, step, reads, writes):
        """The runner is about to touch these (page, slot) pairs."""
        if step.epoch != self.cache_epoch:
            return
        free = set(self.system.cache.pool.free)
        assert not any(page in free for page, _ in writes), "a write to a free block"
        assert not any(page in free for page, _ in reads), "a read of a free block"

    def drained(self, runner_is_back):
        system = self.system
        assert self.submitted == self.endings[Address.SCHEDULER] == self.endings[Address.OUTPUT]
        assert not (system.clients.streams or system.output.replies or system.scheduler.suspects)
        assert not (system.scheduler.deadlines or system.scheduler.in_flight)
        if runner_is_back:
            assert not (system.cache.tables or system.cache.steps), "blocks are still held"
            assert system.cache.pool.available == system.cache.pool.layout.pages, "blocks are still held"
