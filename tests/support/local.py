"""The whole engine, with its runner in the test's own process: that saves seconds on every start."""

import math
import random
from dataclasses import dataclass, field

import trio

from actors_engine.actors.cluster.courier import Courier
from actors_engine.gpu.loading import load_stage
from actors_engine.gpu.parallel.world import World
from actors_engine.gpu.weights.fingerprint import CheckpointFiles
from actors_engine.protocol import messages as m
from actors_engine.protocol.config.engine import EngineConfig, parse_options
from actors_engine.protocol.errors import EngineError
from actors_engine.server.engine.params import Handling
from actors_engine.server.engine.runtime import Runtime
from actors_engine.server.python.outputs import RequestOutput

from .kernels import TESTED
from .order import repeatable_trio
from .ranks import ThreadRanks

PLAINEST = {
    "max_batch_size": 1,
    "max_num_tokens": 8192,
    "disable_overlap_scheduler": True,
    "num_threads": 1,
    "kv_cache_config": {"enable_block_reuse": False},
}


def load_alone(start):
    return load_stage(start, lambda _: None, World(start.config, 0, None, ""))


@dataclass
class LocalRunner:
    steps: list = field(default_factory=list)
    reports: list = field(default_factory=list)
    executor: object = None
    courier: Courier | None = None
    _waiting: list = field(default_factory=list)
    _masks: dict = field(default_factory=dict)

    async def __call__(self, inbox, post):
        token = trio.lowlevel.current_trio_token()
        (words, unsaid) = trio.open_memory_channel(math.inf)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._obey, inbox, post, lambda word: token.run_sync_soon(words.send_nowait, word))
            async for word in unsaid:
                await post(m.Address.SUPERVISOR, m.Heard(1, word))

    async def _obey(self, inbox, post, say):
        async for message in inbox:
            word = None
            match message:
                case m.Start():
                    try:
                        self.executor = load_alone(message)
                        self.executor.pool.pages.fill_(float("nan"))  # what was never written must never count
                        if message.config.cache_transceiver_config.backend:
                            self.courier = Courier(self.executor.pool, message.config, say)
                        alone = World(message.config, 0, None, "")
                        fingerprint = CheckpointFiles(message.model).fingerprint(alone, lambda _: None)
                        word = m.Ready(self.executor.layout, "", self.courier.port if self.courier else 0, fingerprint)
                    except EngineError as error:
                        word = m.Failed(str(error))
                case m.Step():
                    self.steps.append(message)
                    self._waiting.append(message)
                case m.Sample():
                    self._masks[message.step] = message.masks
                case m.Swap():
                    list(self.executor.pool.swap(message))
                    word = m.Swapped(message.swap)
                case m.Lend() | m.Pull() | m.Cancel():
                    self.courier.obey(message)
                case m.Probe():
                    word = m.Alive()
                case m.Kill():
                    word = m.Exited("killed")
            if word:
                await post(m.Address.SUPERVISOR, m.Heard(1, word))
            while self._waiting and (not self._waiting[0].masked or self._waiting[0].step in self._masks):
                step = self._waiting.pop(0)
                done = self.executor.sample(self.executor.launch(step), self._masks.pop(step.step, {}))()
                self.reports.append(done)
                await post(m.Address.SUPERVISOR, m.Heard(step.epoch, done))

    @property
    def rows(self):
        """How many tokens were computed."""
        return sum(grant.end - grant.start for step in self.steps for grant in step.grants)


def local_runtime(model, *layers, killable=False, hosts=(), **options):
    usual = {"model": model, "kernels": TESTED, "kv_cache_config": {"max_tokens": 8192}}
    config = parse_options(EngineConfig, usual, *layers, options)
    runner = ThreadRanks(config.ranks) if config.ranks > 1 or killable else LocalRunner()
    runtime = Runtime(config, hosts={m.Address.RUNNER: runner, **dict(hosts)})
    runtime.runner = runner
    return runtime


async def complete(runtime, jobs, **handling):
    """Submit (prompt, params) pairs all at once."""
    requests = [runtime.gate.admit(prompt, params, Handling(**handling)) for prompt, params in jobs]
    streams = [runtime.submit(request.submits) for request in requests]
    outputs = [RequestOutput(request) for request in requests]
    for output, stream in zip(outputs, streams, strict=True):
        async for news in stream:
            output._fold(news)
    return outputs


@dataclass
class Run:
    results: list
    runtime: Runtime

    @property
    def outputs(self):
        return [result.outputs for result in self.results]

    @property
    def marks(self):
        return self.runtime.system.marks

    @property
    def steps(self):
        return self.runtime.runner.steps

    @property
    def reports(self):
        return self.runtime.runner.reports

    @property
    def deltas(self):
        return [delta for done in self.reports for delta in done.deltas]


def generate(model, jobs, *, in_turn=False, **options):
    return generate_in_waves(model, [[job] for job in jobs] if in_turn else [jobs], **options)


def generate_in_waves(model, waves, **options):
    """Each wave of jobs is submitted at once, when the one before it has finished."""

    async def main():
        runtime = local_runtime(model, **options)
        async with runtime.open():
            return Run([output for wave in waves for output in await complete(runtime, wave)], runtime)

    with repeatable_trio(0):  # whether a run preempts can depend on the order
        return trio.run(main)


def random_prompt(length, seed=0, vocab=256):
    return random.Random(f"{seed}/{length}").choices(range(vocab), k=length)
