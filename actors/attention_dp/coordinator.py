"""The coordinator stands in the scheduler's place. It places each sequence on a rank, and joins the ranks' plans.

    Step of each rank ─▶ JointStep ─▶ runners ─▶ JointStepDone ─▶ StepDone for each rank

A joint step takes each rank's oldest plan, and an empty one for a rank that has none. So no rank ever waits for
another's scheduler. To the other actors all this looks like one scheduler, with steps that it numbers itself.
"""

from collections import defaultdict, deque
from itertools import islice
from typing import NamedTuple

from msgspec import structs

from ...protocol import messages as m
from ...protocol.config.engine import EngineConfig
from ...protocol.marks import Mark
from ...protocol.messages import Address
from ..core import Core
from ..statistics import SchedulerCounters
from .placement import Placement
from .rank import AttentionRank


class JoinedPlans(NamedTuple):
    step: int
    plans: dict[AttentionRank, m.Step]  # as their schedulers have numbered them


class Coordinator(Core):
    def __init__(self, config: EngineConfig) -> None:
        super().__init__()
        self.config = config
        self.ranks = [AttentionRank(index, config) for index in range(config.attention_ranks)]
        self.counters = SchedulerCounters()  # only those of steps
        self.unsent: list[tuple[AttentionRank, m.Step]] = []  # the oldest first
        self.in_flight: deque[JoinedPlans] = deque()
        self._steps = 0
        self._placement = Placement(self.ranks, config, self.mark)
        # What each rank has asked for its oldest plan, and of whom.
        self._masks_wanted: defaultdict[AttentionRank, list[tuple[Address, m.MasksWanted]]] = defaultdict(list)
        self._ranks_held = 0  # that have answered a `Hold`

    @property
    def deadline(self) -> float:
        return min([rank.scheduler.deadline for rank in self.ranks])

    def receive(self, message: m.Message) -> None:
        match message:
            case m.Submit():
                self._placement.choose(message).unread.append(message)
            case m.JointStepDone():
                self._finish_step(message)
            case m.Swapped():
                self.ranks[message.rank].unread.append(message)
            case m.RunnerLost():
                self._recover(message)
            case m.Reloaded():
                self.send(Address.CONTROL, message)
            case _:  # a rank ignores what names another's sequence or transfer
                for rank in self.ranks:
                    rank.unread.append(message)

    def act(self) -> None:
        for rank in self.ranks:
            for address, message in rank.run(self.now):
                self._pass_on(rank, address, message)
        while plans := self._take_plans():
            self._launch(plans)
        self._ask_for_masks()

    def _pass_on(self, rank: AttentionRank, address: Address, message: m.Message) -> None:
        match message:
            case m.Step() if address is Address.SUPERVISOR:
                self.unsent.append((rank, message))
            case m.Step() | m.StepDone() | m.Stepped() | m.RunnerLost():
                pass  # the trace and the statistics get those of the whole group
            case m.MasksWanted():
                self._masks_wanted[rank].append((address, message))
            case m.Swap():
                self.send(address, structs.replace(message, rank=rank.index))
            case m.Lend() | m.Pull():
                blocks = tuple(structs.replace(block, rank=rank.index) for block in message.blocks)
                self.send(address, structs.replace(message, blocks=blocks))
            case m.RunnerUp():
                if rank is self.ranks[0]:  # ahead of anything that a rank does with its new pool
                    self.send(address, message)
            case m.Held():
                self._ranks_held += 1
                if self._ranks_held == len(self.ranks):
                    self._ranks_held = 0
                    self.send(address, message)
            case _:
                self.send(address, message)

    # The step.

    def _take_plans(self) -> dict[AttentionRank, m.Step]:
        """While a sequence is suspected of having cost a runner, ranks take turns. So no other is blamed with it."""
        takes_turns = any(rank.scheduler.suspects for rank in self.ranks)
        if not self.unsent or len(self.in_flight) >= (1 if takes_turns else self.config.steps_in_flight):
            return {}
        plans: dict[AttentionRank, m.Step] = {}
        for rank, plan in self.unsent[:1] if takes_turns else self.unsent:
            plans.setdefault(rank, plan)
        self.unsent = [(rank, plan) for rank, plan in self.unsent if plans.get(rank) is not plan]
        if takes_turns and any(rank not in plans for rank, _ in self.unsent):
            self.mark(Mark.RANKS_TOOK_TURNS)
        return plans

    def _launch(self, plans: dict[AttentionRank, m.Step]) -> None:
        self._steps += 1
        self.in_flight.append(JoinedPlans(self._steps, plans))
        if len(plans) < len(self.ranks):
            self.mark(Mark.RANK_IDLED)
        epoch = next(iter(plans.values())).epoch
        idle = m.Step(epoch, self._steps, leaves=(), joins=(), grants=())
        # One answer to the request for masks goes to all ranks, so all must wait for it.
        masked = any(plan.masked for plan in plans.values())
        processed = any(plan.processed for plan in plans.values())
        parts = (
            structs.replace(plans.get(rank, idle), step=self._steps, masked=masked, processed=processed)
            for rank in self.ranks
        )
        step = m.JointStep(epoch, tuple(parts))
        self.send(Address.SUPERVISOR, step)
        self._trace(step)

    def _ask_for_masks(self) -> None:
        """For the oldest joint step. Its plans are the oldest of their ranks, so all of those have asked by now."""
        if not (self.in_flight and self._masks_wanted):
            return
        step, plans = self.in_flight[0]
        by_address: defaultdict[Address, list[m.MasksWanted]] = defaultdict(list)
        for rank in plans:
            for address, wanted in self._masks_wanted.pop(rank, ()):
                by_address[address].append(wanted)
        is_alone = sum(len(rank.scheduler.sequences) for rank in self.ranks) == 1
        for address, parts in by_address.items():
            sequences = tuple(sequence for part in parts for sequence in part.sequences)
            self.send(address, m.MasksWanted(parts[0].epoch, step, sequences, is_alone))

    def _finish_step(self, done: m.JointStepDone) -> None:
        step, plans = self.in_flight.popleft()
        assert all(report.step == step for report in done.reports)
        self._trace(done)
        seconds = max(report.seconds for report in done.reports)
        self.counters.stepped(seconds)
        if self.config.enable_iter_perf_stats:
            self.send(Address.CLIENTS, m.Stepped(self.counters.steps, seconds))
        for rank, plan in plans.items():
            rank.unread.append(structs.replace(done.reports[rank.index], step=plan.step))

    def _recover(self, lost: m.RunnerLost) -> None:
        begun = islice(self.in_flight, self.config.pipeline_parallel_size)  # a step for each stage
        at_work = {rank for _, plans in begun for rank in plans}
        for rank in self.ranks:
            rank.unread.append(structs.replace(lost, is_shared=at_work != {rank}))
        self._trace(lost)
        self.unsent.clear()
        self.in_flight.clear()
        self._masks_wanted.clear()

    def _trace(self, message: m.Message) -> None:
        if self.config.trace:
            self.send(Address.TRACER, message)
