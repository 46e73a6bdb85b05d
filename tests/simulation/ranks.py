"""A runner of several ranks. The leader is a simulated runner; the others only take time and count tokens."""

import math

import trio

from actors_engine.actors.workers.ranks.group import host_group
from actors_engine.protocol import messages as m


class LeaderRank:
    def __init__(self, messages):
        self.send = messages.send_nowait
        self.replies, self._unread = trio.open_memory_channel(math.inf)

    def kill(self):
        self.send(m.Kill(0))

    async def run(self, on_message):
        while not isinstance(reply := await self._unread.receive(), m.Exited):
            await on_message(reply)
        return reply.cause


class FollowerRank:
    def __init__(self, rng, layout, is_early):
        self.rng = rng
        self.layout = layout
        self.is_early = is_early
        self.scope = trio.CancelScope()
        self.frozen = False
        self.finished = 0
        outbox, self._messages = trio.open_memory_channel(math.inf)
        self.send = outbox.send_nowait
        self.kill = self.scope.cancel
        self._lengths = {}  # by sequence, each with the step at which it joined

    async def run(self, on_message):
        with self.scope:
            async for message in self._messages:
                await trio.sleep(math.inf if self.frozen else self.rng.choice([0, 0, 0.03]) * self.rng.random())
                if isinstance(step := getattr(message, "body", None), m.Step) and step.processed:
                    assert not self.is_early, "a stage without logits is asked for them"
                    await on_message(m.RawLogits(step.step, {}))
                if reply := self._handle(message):
                    await on_message(reply)
        await trio.sleep(self.rng.uniform(0, 0.1))
        return "died"

    def _handle(self, message):
        match message:
            case m.RunnerRequest(request_id, body):
                return m.RunnerReply(request_id, self._handle(body))
            case m.Start():
                return m.Ready(self.layout)
            case m.Probe():
                return m.Alive()
            case m.Reload():
                return m.Reloaded()
            case m.Swap():
                return m.Swapped(message.swap, message.rank)
            case m.StepDone():
                for delta in message.deltas:
                    since, length = self._lengths[delta.sequence]
                    self._lengths[delta.sequence] = since, length + len(delta.tokens) * (since <= message.step)
            case m.Step():
                self._lengths |= {join.sequence: (message.step, len(join.tokens)) for join in message.joins}
                for grant in message.grants if self.is_early else ():
                    assert grant.end - grant.drafts <= self._lengths[grant.sequence][1], "a stage lacks a token"
                assert not (self.is_early and message.masked), "a stage waits for masks that never come"
                self.finished = message.step
                return m.StepDone(message.step, ())
        return None


class SimulatedRanks:
    def __init__(self, runners):
        self.runners = runners
        self.config = runners.scenario.config
        self.rng = runners.rng
        self._messages, self._inbox = trio.open_memory_channel(math.inf)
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
            self.leader = LeaderRank(self._messages)
            return self.leader
        is_early = rank < self.config.ranks - self.config.tensor_parallel_size
        self.followers[rank] = FollowerRank(self.rng, self.runners.scenario.layout, is_early)
        return self.followers[rank]

    async def host(self, inbox, post):
        async def to_the_leader(_, incoming):
            self.leader.replies.send_nowait(incoming.message)

        async def report(address, incoming):
            if isinstance(incoming.message, m.RunnerReply) and isinstance(done := incoming.message.body, m.StepDone):
                assert all(rank.finished >= done.step for rank in self.followers.values()), (
                    "a rank is still at this step"
                )
            await post(address, incoming)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.runners.host, self._inbox, to_the_leader)
            await host_group(self._make, inbox, report)
