"""Runners that take time, lag, freeze, die and fail to start."""

import math
from collections import Counter

import trio

from actors_engine.protocol import messages as m

from .kv_transports import KvTransport
from .scenario import POISONOUS
from .standin import StandIn


class Life:
    def __init__(self):
        self.orders, self.inbox = trio.open_memory_channel(math.inf)
        self.swap_orders, self.swaps = trio.open_memory_channel(math.inf)
        self.sample_orders, self.samples = trio.open_memory_channel(math.inf)
        self.scope = trio.CancelScope()
        self.frozen = self.lagging = False
        self.answers_probes = True  # a rank that only waits for a frozen one does
        self.has_other_weights = False
        self.kv_transport = None


class Runners:
    def __init__(self, scenario, rng, on_access, guess, network):
        self.scenario = scenario
        self.rng = rng
        self.on_access = on_access
        self.guess = guess
        self.network = network
        self.life = None
        self.starts_to_fail = 0
        self.changed_starts = 0  # that will find other weights on the disk
        self.history = Counter()  # of faults that took effect
        self.steps = []
        self.swap_seconds = [0.001, 0.01, 0.3]

    def inject(self, kind):
        if kind == "fail to start":
            self.starts_to_fail += 1
        elif kind == "change the weights":
            self.changed_starts += 1
        elif kind == "die":
            self.history["die"] += 1
            self.life.scope.cancel()
        elif kind in ("freeze", "wait for a rank"):
            self.history["freeze"] += 1
            self.life.frozen = True
            self.life.answers_probes &= kind != "freeze"
        else:
            self.life.lagging = True

    async def host(self, inbox, post):
        async with trio.open_nursery() as nursery:
            async for message in inbox:
                match message:
                    case m.Start():
                        assert self.life is None or self.life.scope.cancel_called, "two runners at once"
                        self.life = Life()
                        nursery.start_soon(self._live, self.life, message, post)
                    case m.Kill():
                        is_unfit = self.life.frozen or self.life.has_other_weights
                        assert is_unfit or self.life.scope.cancel_called, "a healthy runner was killed"
                        self.life.scope.cancel()
                    case m.RunnerRequest(request_id, m.Probe()):
                        self.life.kv_transport.answer_probe(request_id)
                    case m.RunnerRequest(body=m.Step()):
                        assert not self.life.has_other_weights, "a runner with other weights was used"
                        self.life.orders.send_nowait(message)
                    case m.Sample():
                        self.life.sample_orders.send_nowait(message)
                    case m.RunnerRequest(body=m.Swap()):
                        self.life.swap_orders.send_nowait(message)
                    case m.RunnerRequest(request_id, transfer):
                        self.life.kv_transport.begin(request_id, transfer)
                    case m.Cancel():
                        self.life.kv_transport.cancel(message.name)

    async def _live(self, life, start, post):
        async def say(message):
            await post(m.Address.SUPERVISOR, m.Incoming(start.epoch, message))

        async def work(seconds):
            interval = start.config.stall_timeout / 16
            while seconds > 0:
                await trio.sleep(min(seconds, interval))
                while life.frozen:
                    await trio.sleep_forever()
                seconds -= interval
                if seconds > 0:
                    await say(m.Heartbeat())

        async def swap(model):
            async for request in life.swaps:
                await work(self.rng.choice(self.swap_seconds))
                model.swap(request.body)
                await say(m.RunnerReply(request.id, m.Swapped(request.body.swap)))

        async def step(model):
            async for request in life.inbox:
                plan = request.body
                lag = life.lagging * 3 * start.config.stall_timeout
                life.lagging = False
                await work(self.rng.uniform(0.001, 0.02) + lag)
                sample = await life.samples.receive() if plan.masked else m.Sample(plan.epoch, plan.step, {})
                assert sample.step == plan.step
                done = model.run(plan, sample.masks)
                self.steps.append(plan)
                if any(model.slots[grant.sequence].join.task.sampling.seed == POISONOUS for grant in plan.grants):
                    return
                await say(m.RunnerReply(request.id, done))

        with life.scope:
            await work(self.rng.uniform(0.01, 0.5))
            if start.layout and self.starts_to_fail:
                self.starts_to_fail -= 1
                self.history["fail to start"] += 1
                life.scope.cancel()
                with trio.CancelScope(shield=True):
                    await say(m.Failed("no device"))
            else:
                if start.layout and self.changed_starts:
                    self.changed_starts -= 1
                    self.history["change the weights"] += 1
                    life.has_other_weights = True
                fingerprint = m.Fingerprint("other" if life.has_other_weights else "")
                model = StandIn(start.layout or self.scenario.layout, start.config, self.on_access, self.guess)
                async with trio.open_nursery() as nursery:
                    life.kv_transport = KvTransport(self.network, life, model, start.epoch, say)
                    nursery.start_soon(life.kv_transport.run)
                    await say(m.Ready(model.layout, kv_port=life.kv_transport.port, fingerprint=fingerprint))
                    nursery.start_soon(swap, model)
                    await step(model)
                    life.scope.cancel()
        await trio.sleep(self.rng.uniform(0, 0.1))
        await say(m.Exited("the runner died"))
