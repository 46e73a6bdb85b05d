"""Attention data parallelism: ranks that each have a model and a pool, and meet in every step as a collective does."""

import math
import random
from dataclasses import dataclass, field
from functools import partial

import trio
from msgspec import structs

from actors_engine.actors.workers.ranks.group import host_group
from actors_engine.protocol import messages as m
from actors_engine.protocol.messages import Address

from .invariants import Checker
from .ranks import FollowerRank, LeaderRank
from .runners import SimulatedRunners

LAYOUTS = [{"tensor_parallel_size": size, "pipeline_parallel_size": 1} for size in (2, 2, 2, 3, 4)]
LAYOUTS.append({"tensor_parallel_size": 2, "pipeline_parallel_size": 2})


def with_attention_dp(scenario):
    """In a cluster, some servers stay as they are."""
    rng = random.Random(f"attention DP {scenario.seed}")
    for engine in scenario.servers or [scenario]:
        if not scenario.servers or rng.random() < 0.75:
            engine.config = structs.replace(engine.config, enable_attention_dp=True, **rng.choice(LAYOUTS))
    return scenario


class RankView:
    """The engine, as if it had only this rank's scheduler and cache."""

    def __init__(self, system, rank):
        self._system = system
        self.scheduler = rank.scheduler
        self.cache = rank.cache

    def __getattr__(self, name):
        return getattr(self._system, name)


class GroupChecker(Checker):
    """Each rank's scheduler and cache are checked as those of an engine are."""

    def __init__(self, system, config):
        super().__init__(system, config)
        self.coordinator = system.cores[Address.SCHEDULER]
        self.ranks = [Checker(RankView(system, rank), config) for rank in self.coordinator.ranks]
        for rank, checker in zip(self.coordinator.ranks, self.ranks, strict=True):
            rank.scheduler.handle = partial(_checked, checker, Address.SCHEDULER, rank.scheduler.handle)
            rank.cache.handle = partial(_checked, checker, Address.CACHE, rank.cache.handle)

    def _scheduler(self, message, sent):
        for part in message.messages if isinstance(message, m.Batch) else [message]:
            if isinstance(part, m.Submit):
                self.submitted[part.sequence] = part
                assert sum(part.sequence in rank.submitted for rank in self.ranks) == 1, "a sequence is not on one rank"
        assert len(self.coordinator.in_flight) <= self.config.steps_in_flight
        if any(isinstance(outgoing, m.Held) for outgoing in sent):
            assert not (self.coordinator.in_flight or self.coordinator.unsent), "a rank is at work during a pause"

    def drained(self, runner_is_back):
        assert not (self.coordinator.in_flight or self.coordinator.unsent)
        for rank in self.ranks:
            rank.endings[Address.OUTPUT] = self.endings[Address.OUTPUT] & rank.submitted.keys()
            rank.drained(runner_is_back)


def _checked(checker, address, handle, message, now):
    sent = handle(message, now)
    checker.after(address, message, sent)
    return sent


@dataclass
class Collective:
    name: tuple
    arrived: int = 0
    complete: trio.Event = field(default_factory=trio.Event)


class DataRank(SimulatedRunners):
    """One rank of the last stage, in all its lives."""

    def __init__(self, group, *arguments):
        super().__init__(*arguments)
        self.group = group
        self.history = group.history
        self.messages, self.inbox = trio.open_memory_channel(math.inf)
        self.connection = None

    async def meet_other_ranks(self, plan, phase):
        """Like a collective, it waits for ever for a rank that does not come."""
        collective = self.group.collectives.setdefault(plan.epoch, Collective((plan.step, phase)))
        assert collective.name == (plan.step, phase), "the ranks are in different collectives"
        collective.arrived += 1
        if collective.arrived == len(self.group.ranks):
            self.group.collectives.pop(plan.epoch).complete.set()
        await collective.complete.wait()

    def may_be_killed(self):
        return any(map(SimulatedRunners.may_be_killed, self.group.ranks))

    def model_of(self, rank):
        return self.group.ranks[rank].process.model

    async def run(self):
        async def reply(_, incoming):
            self.connection.replies.send_nowait(incoming.message)

        await self.host(self.inbox, reply)


class SimulatedDataRanks:
    """Earlier stages of a pipeline only take time and count tokens."""

    def __init__(self, runners, checker):
        self.scenario = runners.scenario
        self.rng = runners.rng
        self.history = runners.history
        self.collectives = {}  # by epoch
        self.ranks = [
            DataRank(self, self.scenario, self.rng, rank.on_access, runners.guess, runners.network)
            for rank in checker.ranks
        ]

    def inject(self, kind):
        """It is the leader that reports the weights' fingerprint."""
        (self.ranks[-1] if kind == "change the weights" else self.rng.choice(self.ranks)).inject(kind)

    def _make(self, number):
        earlier = self.scenario.config.ranks - len(self.ranks)
        if number < earlier:
            return FollowerRank(self.rng, self.scenario.layout, is_early=True)
        rank = self.ranks[number - earlier]
        rank.connection = LeaderRank(rank.messages)
        return rank.connection

    async def host(self, inbox, post):
        async with trio.open_nursery() as nursery:
            for rank in self.ranks:
                nursery.start_soon(rank.run)
            await host_group(self._make, inbox, post)
