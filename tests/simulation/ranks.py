"""A runner of several ranks. The leader is the usual stand-in; the others only take time, and keep count of tokens."""

import math

import trio

from actors_engine.actors.workers.ranks.group import host_group
from actors_engine.protocol import messages as m


class Leader:
    def __init__(self, orders):
        self.send = orders.send_nowait
        self.say, self._words = trio.open_memory_channel(math.inf)

    def kill(self):
        self.send(m.Kill(0))

    async def run(self, hear):
        while not isinstance(word := await self._words.receive(), m.Exited):
            await hear(word)
        return word.cause


class Follower:
    def __init__(self, rng, layout, is_early):
        self.rng = rng
        self.layout = layout
        self.is_early = is_early
        self.life = trio.CancelScope()
        self.frozen = False
        self.finished = 0
        outbox, self._orders = trio.open_memory_channel(math.inf)
        self.send = outbox.send_nowait
        self.kill = self.life.cancel
        self._lengths = {}  # by sequence, each with the step at which it joined

    async def run(self, hear):
        with self.life:
            async for order in self._orders:
                await trio.sleep(math.inf if self.frozen else self.rng.choice([0, 0, 0.03]) * self.rng.random())
                if word := self._obey(order):
                    await hear(word)
        await trio.sleep(self.rng.uniform(0, 0.1))
        return "died"

    def _obey(self, order):
        match order:
            case m.Start():
                return m.Ready(self.layout)
            case m.Probe():
                return m.Alive()
            case m.Swap():
                return m.Swapped(order.swap)
            case m.StepDone():
                for delta in order.deltas:
                    since, length = self._lengths[delta.sequence]
                    self._lengths[delta.sequence] = since, length + len(delta.tokens) * (since <= order.step)
            case m.Step():
                self._lengths |= {join.sequence: (order.step, len(join.tokens)) for join in order.joins}
                for grant in order.grants if self.is_early else ():
                    assert grant.end - grant.drafts <= self._lengths[grant.sequence][1], "a stage lacks a token"
                assert not (self.is_early and order.masked), "a stage waits for masks that never come"
                self.finished = order.step
                return m.StepDone(order.step, ())
        return None


class Ranks:
    def __init__(self, runners):
        self.runners = runners
        self.config = runners.scenario.config
        self.rng = runners.rng
        self._orders, self._inbox = trio.open_memory_channel(math.inf)
        self.leader = None
        self.followers = {}

    def inject(self, kind):
        if kind not in ("die", "freeze") or self.rng.random() < 0.3:
            self.runners.inject(kind)
            return
        self.runners.inject("wait for a rank")
        victim = self.rng.choice(list(self.followers.values()))
        victim.frozen = True
        if kind == "die":
            victim.kill()

    def _make(self, rank):
        if rank == self.config.ranks - 1:
            self.leader = Leader(self._orders)
            return self.leader
        is_early = rank < self.config.ranks - self.config.tensor_parallel_size
        self.followers[rank] = Follower(self.rng, self.runners.scenario.layout, is_early)
        return self.followers[rank]

    async def host(self, inbox, post):
        async def overhear(_, heard):
            self.leader.say.send_nowait(heard.message)

        async def report(address, heard):
            if isinstance(done := heard.message, m.StepDone):
                assert all(own.finished >= done.step for own in self.followers.values()), "a rank is still at this step"
            await post(address, heard)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.runners.host, self._inbox, overhear)
            await host_group(self._make, inbox, report)
