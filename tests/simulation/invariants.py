"""What must hold after every message. The checker reads the cores' state, and keeps separate records."""

from collections import Counter

from actors_engine.actors.cache.blocks import DEVICE
from actors_engine.actors.cache.snapshots import RecurrentTable
from actors_engine.protocol import messages as m
from actors_engine.protocol.lifecycle import State
from actors_engine.protocol.marks import Mark
from actors_engine.protocol.messages import Address


def audit(cache):
    """Count every reference anew. Returns the block of each device page that is held."""
    steps = cache.steps.values()
    copies = [copy for swap in cache.host.swaps.values() for copy in swap]
    tables = Counter([*cache.tables.values(), *(table for step in steps for table, _ in step.grants)])
    assert all(table.holders == count for table, count in tables.items()), "a table's references are not its holders"
    assert all(t.committed <= t.reserved <= t.horizon <= t.end_block * t.layout.tokens_per_block for t in tables)
    blocks = Counter(block for table in tables for group in table.blocks for block in group)
    for table in (table for table in tables if isinstance(table, RecurrentTable)):
        blocks.update([table.state, *(block for step in table.taking for _, block in step)])
    blocks.update(block for step in steps for block in step.originals)
    blocks.update(block for copy in copies for block in (copy.source, copy.target))
    blocks.update(block for lease in cache.leases.open.values() for block in lease.blocks.values())
    assert all(block.holders == count for block, count in blocks.items()), "a block's references are not its holders"
    published = set()
    for pool in (cache.pool, cache.host.pool):
        held = [block for block in blocks if block.tier == pool.tier]
        idle = [*pool.unsaved, *pool.evictable]
        assert all(block.node and not block.holders for block in idle), "a block's references are not its holders"
        places = [page for block in held + idle for page in block.pages] + pool.free
        assert sorted(places) == list(range(pool.untouched)), "a page is lost, or in two places"
        assert pool.untouched <= pool.size
        assert sum(pool.held) == sum(len(block.pages) for block in held)
        assert pool.available == pool.size - sum(len(block.pages) for block in [*held, *pool.unsaved])
        published.update(block for block in held + idle if block.node)
    _audit_index(cache.index, published, Counter(table.path[-1] for table in tables if table.path))
    return {page: block for block in blocks if block.tier == DEVICE for page in block.pages}


def _audit_index(index, published, pins):
    listed = set()
    nodes = list(index.top.children)
    for node in nodes:
        placed = [block for tier in node.blocks for block in tier if block and block.node is node]
        assert node.pins == pins.get(node, 0)
        assert placed or node.children or node.pins, "the index keeps an empty node"
        listed.update(placed)
        nodes += node.children
    assert listed == published, "the index and the pools disagree"


def one_ending(ended, deltas):
    for delta in deltas:
        assert delta.sequence not in ended, f"sequence {delta.sequence} went on after its ending"
        if delta.ending:
            ended.add(delta.sequence)


class Checker:
    def __init__(self, system, config):
        self.system = system
        self.config = config
        self.submitted = {}
        self.aborted = set()
        self.probes = set()  # that the beams actor has sent, and has not aborted
        self.stopping = set()
        self.endings = {Address.SCHEDULER: set(), Address.BEAMS: set(), Address.OUTPUT: set()}
        self.cache_epoch = None
        self.held = {}  # the block of each device page that somebody holds
        self.steps_out = set()  # sent to the runner, and not yet reported to the scheduler

    def after(self, address, message, sent):
        for receiver, outgoing in sent:
            if isinstance(outgoing, m.Deltas) and receiver not in (Address.GUIDE, Address.PROCESSORS):
                one_ending(self.endings[address], outgoing.deltas)
        if address is Address.OUTPUT:
            self.stopping |= {outgoing.sequence for _, outgoing in sent if isinstance(outgoing, m.Abort)}
            unaware = self.endings[Address.OUTPUT] - self.endings[Address.SCHEDULER] - self.endings[Address.BEAMS]
            assert unaware <= self.stopping, "a sequence ran on after its stop string"
        elif address is Address.SCHEDULER:
            self._scheduler(message, [outgoing for _, outgoing in sent])
        elif address is Address.BEAMS:
            self._beams(sent)
        elif address is Address.CACHE:
            self.cache_epoch = message.epoch if isinstance(message, m.RunnerUp) else self.cache_epoch
            if self.cache_epoch:
                self.held = audit(self.system.cache)

    def _beams(self, sent):
        beams = self.system.beams
        for part in (part for _, outgoing in sent if isinstance(outgoing, m.Batch) for part in outgoing.messages):
            if isinstance(part, m.Submit):
                self.probes.add(part.sequence)
            elif isinstance(part, m.Abort):
                self.probes.remove(part.sequence)
        assert self.probes - self.endings[Address.SCHEDULER] <= beams.by_probe.keys(), "a probe outlived its search"
        assert beams.by_choice.keys() == {choice for request in beams.requests.values() for choice in request.choices}
        assert len(beams.by_probe) <= max(self.config.most_running, 3), "more probes than fill a batch"

    def _note(self, message):
        match message:
            case m.Batch():
                for part in message.messages:
                    self._note(part)
            case m.Submit():
                self.submitted[message.sequence] = message
            case m.Abort():
                self.aborted.add(message.sequence)
            case m.StepDone():
                self.steps_out.remove(message.step)
            case m.RunnerLost():
                self.steps_out.clear()

    def _scheduler(self, message, sent):
        scheduler = self.system.scheduler
        self._note(message)
        for step in (outgoing for outgoing in sent if isinstance(outgoing, m.Step)):
            self.steps_out.add(step.step)
            assert not self.endings[Address.SCHEDULER] & {grant.sequence for grant in step.grants}, "ran after its end"
        assert len(self.steps_out) <= self.config.steps_in_flight

        alive = self.submitted.keys() - self.endings[Address.SCHEDULER]
        assert scheduler.sequences.keys() == alive, "a sequence vanished without an ending"
        assert not alive & self.aborted, "an abort was dropped"
        for state, queue in ((State.WAITING, scheduler.waiting), (State.RUNNING, scheduler.running)):
            assert {s.id for s in queue} == {s.id for s in scheduler.sequences.values() if s.state is state}
        assert all(s.state is not State.PREPARING for s in scheduler.suspects), "all wait for one sequence's mask"
        for s in scheduler.waiting:
            assert len(s.prefill) == s.prompt_length + len(s.generated), "a waiting sequence got a token"
        assert all(s.planned <= s.known <= s.max_length for s in scheduler.running)
        if self.config.scheduler_config.capacity_scheduler_policy == "GUARANTEED_NO_EVICT":
            assert not scheduler.marks[Mark.PREEMPTED] or scheduler.marks[Mark.RETRIED_ALONE], (
                "evicted in spite of the guarantee"
            )

    def on_access(self, epoch, reads, writes):
        """The runner is about to touch these (page, offset) pairs."""
        if epoch != self.cache_epoch:
            return
        assert all(page in self.held for page, _ in writes), "a write to a free block"
        assert all(page in self.held for page, _ in reads), "a read of a free block"
        for page, offset in writes:
            node = self.held[page].node
            assert not node or offset >= len(node.tokens), "a write to a published position"

    def drained(self, runner_is_back):
        system = self.system
        assert self.submitted.keys() == self.endings[Address.SCHEDULER]
        plain = {sequence for sequence, submit in self.submitted.items() if submit.reader is Address.OUTPUT}
        assert plain | self.endings[Address.BEAMS] == self.endings[Address.OUTPUT]
        assert not (system.beams.requests or system.beams.by_probe or system.beams.deadlines or system.beams.waiting)
        assert not (system.clients.streams or system.output.replies or system.scheduler.suspects)
        assert not (system.scheduler.deadlines or system.scheduler.in_flight or system.guide.sequences)
        assert not system.processors.sequences
        assert not any(entry.users for entry in system.guide.entries.values())
        if runner_is_back:
            assert not (system.cache.tables or system.cache.steps), "blocks are still held"
            assert not (audit(system.cache) or system.cache.host.swaps or system.cache.leases.open), (
                "blocks are still held"
            )
            assert not (system.transfers.deadlines or system.cache.leases.tried)
