"""Runners that take time, lag, freeze, die and fail to start."""

import math
from collections import Counter

import trio

from actors_engine.protocol import messages as m

from .fake_model import FakeModel
from .kv_transports import SimulatedKvTransport
from .scenario import POISONOUS
from .trainers import BAD, fingerprint_of, weights_of


class RunnerProcess:
    def __init__(self):
        self.queue_step, self.steps = trio.open_memory_channel(math.inf)
        self.queue_swap, self.swaps = trio.open_memory_channel(math.inf)
        self.queue_sample, self.samples = trio.open_memory_channel(math.inf)
        self.queue_processed, self.processed = trio.open_memory_channel(math.inf)
        self.scope = trio.CancelScope()
        self.frozen = self.lagging = False
        self.answers_probes = True  # a rank that only waits for a frozen one does
        self.has_other_weights = False
        self.model = None
        self.kv_transport = None
        self.is_asleep = False
        self.swaps_in_hand = 0


class SimulatedRunners:
    def __init__(self, scenario, rng, on_access, guess, network):
        self.scenario = scenario
        self.rng = rng
        self.on_access = on_access
        self.guess = guess
        self.network = network
        self.process = None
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
            self.process.scope.cancel()
        elif kind in ("freeze", "wait for a rank"):
            self.history["freeze"] += 1
            self.process.frozen = True
            self.process.answers_probes &= kind != "freeze"
        else:
            self.process.lagging = True

    def may_be_killed(self):
        return self.process.frozen or self.process.has_other_weights or self.process.scope.cancel_called

    def model_of(self, _rank):
        return self.process.model

    async def meet_other_ranks(self, plan, phase):
        pass

    async def host(self, inbox, post):
        async with trio.open_nursery() as nursery:
            async for message in inbox:
                match message:
                    case m.Start():
                        assert self.process is None or self.process.scope.cancel_called, "two runners at once"
                        self.process = RunnerProcess()
                        nursery.start_soon(self._run_process, self.process, message, post)
                    case m.Kill():
                        assert self.may_be_killed(), "a healthy runner was killed"
                        self.process.scope.cancel()
                    case m.RunnerRequest(request_id, m.Probe()):
                        self.process.kv_transport.answer_probe(request_id)
                    case m.RunnerRequest(body=m.Step()):
                        assert not self.process.has_other_weights, "a runner with other weights was used"
                        self.process.queue_step.send_nowait(message)
                    case m.RunnerRequest(body=m.Reload()):
                        self.process.queue_step.send_nowait(message)
                    case m.Sample():
                        self.process.queue_sample.send_nowait(message)
                    case m.ProcessedLogits():
                        self.process.queue_processed.send_nowait(message)
                    case m.RunnerRequest(body=m.Swap()):
                        self.process.swaps_in_hand += 1
                        self.process.queue_swap.send_nowait(message)
                    case m.RunnerRequest(request_id, transfer):
                        self.process.kv_transport.begin(request_id, transfer)
                    case m.Cancel():
                        self.process.kv_transport.cancel(message.name)

    async def _run_process(self, process, start, post):
        async def send(message):
            await post(m.Address.SUPERVISOR, m.Incoming(start.epoch, message))

        async def work(seconds):
            interval = start.config.stall_timeout / 16
            while seconds > 0:
                await trio.sleep(min(seconds, interval))
                while process.frozen:
                    await trio.sleep_forever()
                seconds -= interval
                if seconds > 0:
                    await send(m.Heartbeat())

        async def swap(model):
            async for request in process.swaps:
                await work(self.rng.choice(self.swap_seconds))
                model.swap(request.body)
                process.swaps_in_hand -= 1
                await send(m.RunnerReply(request.id, m.Swapped(request.body.swap, request.body.rank)))

        async def reload(model, request):
            update = request.body.update
            assert process.frozen or not (process.swaps_in_hand or process.kv_transport.open), "reloaded under a copy"
            await work(self.rng.uniform(0.01, 0.3))
            if self.rng.random() < 0.1:
                self.inject("die")
                await trio.lowlevel.checkpoint()
            is_bad = update and update.weight_files == (BAD,)
            model.reload(weights_of(update) if update and not is_bad else model.weights)
            if is_bad:
                await send(m.RunnerReply(request.id, m.Reloaded(refusal="a bad update")))
                return
            process.is_asleep = request.body.asleep
            await send(m.RunnerReply(request.id, m.Reloaded(fingerprint_of(model.weights))))

        async def step(model):
            async for request in process.steps:
                if isinstance(request.body, m.Reload):
                    await reload(model, request)
                    continue
                assert not process.is_asleep, "a step for a runner that is asleep"
                plan = request.body
                lag = process.lagging * 3 * start.config.stall_timeout
                process.lagging = False
                await work(self.rng.uniform(0.001, 0.02) + lag)
                await self.meet_other_ranks(plan, "forward pass")
                sample = await process.samples.receive() if plan.masked else m.Sample(plan.epoch, plan.step, {})
                assert sample.step == plan.step
                processed = {}
                if plan.processed:
                    await send(model.raw_logits(plan))
                    answer = await process.processed.receive()
                    assert answer.step == plan.step
                    processed = answer.rows
                done = model.run(plan, sample.masks, processed)
                await self.meet_other_ranks(plan, "drafts")
                self.steps.append(plan)
                if any(model.slots[grant.sequence].join.task.sampling.seed == POISONOUS for grant in plan.grants):
                    return
                await send(m.RunnerReply(request.id, done))

        with process.scope:
            await work(self.rng.uniform(0.01, 0.5))
            if start.layout and self.starts_to_fail:
                self.starts_to_fail -= 1
                self.history["fail to start"] += 1
                process.scope.cancel()
                with trio.CancelScope(shield=True):
                    await send(m.Failed("no device"))
            else:
                if start.layout and self.changed_starts and not start.asleep:
                    self.changed_starts -= 1
                    self.history["change the weights"] += 1
                    process.has_other_weights = True
                process.is_asleep = start.asleep
                fingerprint = fingerprint_of("other" if process.has_other_weights else weights_of(start.model))
                model = FakeModel(start.layout or self.scenario.layout, start.config, self.on_access, self.guess)
                model.weights = weights_of(start.model)
                process.model = model
                async with trio.open_nursery() as nursery:
                    process.kv_transport = SimulatedKvTransport(self.network, process, self.model_of, send)
                    nursery.start_soon(process.kv_transport.run)
                    await send(m.Ready(model.layout, kv_port=process.kv_transport.port, fingerprint=fingerprint))
                    nursery.start_soon(swap, model)
                    await step(model)
                    process.scope.cancel()
        await trio.sleep(self.rng.uniform(0, 0.1))
        await send(m.Exited("the runner died"))
