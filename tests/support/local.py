"""The whole engine, with its runner in the test's own process: that saves seconds on every start."""

import math
import random
from dataclasses import dataclass, field
from unittest import mock

import trio

from actors_engine.actors.workers.kv_transport import KvTransport
from actors_engine.gpu.blueprint import adaptable_projections
from actors_engine.gpu.loading import load_stage
from actors_engine.gpu.parallel.world import World
from actors_engine.gpu.weights.fingerprint import CheckpointFiles
from actors_engine.protocol import messages as m
from actors_engine.protocol.config.engine import EngineConfig, parse_options
from actors_engine.protocol.errors import EngineError
from actors_engine.server.engine.engine_runtime import EngineRuntime
from actors_engine.server.engine.params import RequestOptions
from actors_engine.server.python.llm import LLM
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
    kv_transport: KvTransport | None = None
    _waiting: list = field(default_factory=list)
    _masks: dict = field(default_factory=dict)
    _processed: dict = field(default_factory=dict)
    _launched: object = None

    async def __call__(self, inbox, post):
        token = trio.lowlevel.current_trio_token()
        (replies, unsent) = trio.open_memory_channel(math.inf)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._serve, inbox, post, lambda reply: token.run_sync_soon(replies.send_nowait, reply))
            async for reply in unsent:
                await post(m.Address.SUPERVISOR, m.Incoming(1, reply))

    async def _serve(self, inbox, post, send_from_any_thread):
        async for message in inbox:
            reply = None
            match message:
                case m.Start():
                    try:
                        self.executor = load_alone(message)
                        self.executor.pool.pages.fill_(float("nan"))  # what was never written must never count
                        alone = World(message.config, 0, None, "")
                        fingerprint = CheckpointFiles(message.model).fingerprint(alone, lambda _: None)
                        if message.config.cache_transceiver_config.backend:
                            self.kv_transport = KvTransport(
                                self.executor.pool, message.config, lambda digest=fingerprint.digest: digest
                            )
                        port = self.kv_transport.port if self.kv_transport else 0
                        adaptable = adaptable_projections(message.model, message.config, self.executor.ops)
                        reply = m.Ready(self.executor.layout, "", port, fingerprint, adaptable=adaptable)
                    except EngineError as error:
                        reply = m.Failed(str(error))
                case m.RunnerRequest(body=m.Step()):
                    self.steps.append(message.body)
                    self._waiting.append((message.id, message.body))
                case m.Sample():
                    self._masks[message.step] = message.masks
                case m.ProcessedLogits():
                    self._processed[message.step] = message.rows
                case m.RunnerRequest(request_id, m.Swap() as swap):
                    list(self.executor.pool.swap(swap))
                    reply = m.RunnerReply(request_id, m.Swapped(swap.swap))
                case m.RunnerRequest(request_id, m.Lend() | m.Pull() as transfer):
                    self.kv_transport.begin(
                        transfer, lambda done, id=request_id: send_from_any_thread(m.RunnerReply(id, done))
                    )
                case m.Cancel():
                    self.kv_transport.cancel(message.name)
                case m.RunnerRequest(request_id, m.Probe()):
                    reply = m.RunnerReply(request_id, m.Alive())
                case m.Kill():
                    reply = m.Exited("killed")
            if reply:
                await post(m.Address.SUPERVISOR, m.Incoming(1, reply))
            while self._waiting and self._can_sample(self._waiting[0][1]):
                request_id, step = self._waiting[0]
                launched = self._launched or self.executor.launch(step)
                if step.processed and not self._launched:
                    self._launched = launched
                    await post(m.Address.SUPERVISOR, m.Incoming(step.epoch, self.executor.raw_logits(launched)))
                    break
                self._launched = None
                del self._waiting[0]
                processed = self._processed.pop(step.step, {})
                done = self.executor.sample(launched, self._masks.pop(step.step, {}), processed)()
                self.reports.append(done)
                await post(m.Address.SUPERVISOR, m.Incoming(step.epoch, m.RunnerReply(request_id, done)))

    def _can_sample(self, step):
        if self._launched:
            return step.step in self._processed
        return not step.masked or step.step in self._masks

    @property
    def rows(self):
        """How many tokens were computed."""
        return sum(grant.end - grant.start for step in self.steps for grant in step.grants)


def local_runtime(model, *layers, killable=False, hosts=(), **options):
    usual = {"model": model, "kernels": TESTED, "kv_cache_config": {"max_tokens": 8192}}
    config = parse_options(EngineConfig, usual, *layers, options)
    runner = ThreadRanks(config.ranks, config.attention_ranks) if config.ranks > 1 or killable else LocalRunner()
    runtime = EngineRuntime(config, hosts={m.Address.RUNNER: runner, **dict(hosts)})
    runtime.runner = runner
    return runtime


def local_llm(model, **options):
    runtime = local_runtime(model, num_threads=1, **options)
    with mock.patch.object(EngineRuntime, "from_arguments", return_value=runtime):
        return LLM(model)


async def complete(runtime, jobs, adapters=None, **handling):
    """Submit (prompt, params) pairs all at once. `adapters` has a `LoRARequest` or None for each."""
    requests = [
        runtime.input_processor.admit(prompt, params, RequestOptions(**handling, lora_request=adapter))
        for (prompt, params), adapter in zip(jobs, adapters or [None] * len(jobs), strict=True)
    ]
    streams = [runtime.submit(request.submits) for request in requests]
    outputs = [RequestOutput(request) for request in requests]
    for output, stream in zip(outputs, streams, strict=True):
        async for news in stream:
            output._fold(news)
    return outputs


@dataclass
class Run:
    results: list
    runtime: EngineRuntime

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
