"""A simulated engine: the real actors, with fake workers."""

import contextlib

import trio

from actors_engine.actors.system import EngineActors
from actors_engine.protocol import messages as m

from .attention_dp import GroupChecker, SimulatedDataRanks
from .drafters import guess
from .fake_model import plain_run, token_bytes
from .grammars import VOCABULARY, SimulatedGrammarWorker
from .harness import Harness
from .invariants import Checker
from .kv_transports import Network
from .processors import SimulatedThreads
from .ranks import SimulatedRanks
from .runners import SimulatedRunners
from .trainers import Trainer, weights_of


class SimulatedEngine(Harness, EngineActors):
    def __init__(self, scenario, log=None, tracer=None, network=None):
        EngineActors.__init__(
            self, scenario.model, scenario.config, token_bytes, lambda: VOCABULARY, self._on_event, tracer
        )
        self.set_up(scenario, log)
        has_attention_dp = scenario.config.attention_ranks > 1
        self.checker = (GroupChecker if has_attention_dp else Checker)(self, scenario.config)
        self.check = self.checker.after
        self.runners = SimulatedRunners(
            scenario, self.rng, self.checker.on_access, self._guess, network or Network(self.rng)
        )
        self.workers = {
            name: SimulatedGrammarWorker(self.rng, self.runners.history) for name in ("compiler", "matcher")
        }
        self.workers["runner"] = SimulatedRanks(self.runners) if scenario.config.ranks > 1 else self.runners
        if has_attention_dp:
            self.workers["runner"] = SimulatedDataRanks(self.runners, self.checker)
        self.workers["processor_threads"] = SimulatedThreads(self.rng)
        self.trainer = Trainer(self)
        self.failure = self.latest_runner = None
        self.up = trio.Event()
        self.down = trio.Event()
        self._expected_tokens = {}

    def _guess(self, sequence, generated, count):
        if sequence not in self._expected_tokens:
            weights = weights_of(self.supervisor.model)
            submit = self.checker.submitted[sequence]
            self._expected_tokens[sequence] = plain_run(submit, self.scenario.layout, weights).tokens
        return guess(self.scenario.draft_accuracy, self._expected_tokens[sequence][generated:], count, self.rng)

    def _on_event(self, message):
        if isinstance(message, m.RunnerUp):
            self.latest_runner = message
            self.up.set()
        elif isinstance(message, m.Failed):
            self.failure = message.cause
            self.down.set()

    @contextlib.asynccontextmanager
    async def started(self):
        async with trio.open_nursery() as self.nursery:
            self.nursery.start_soon(self.run, {m.Address(name): worker.host for name, worker in self.workers.items()})
            await self.up.wait()
            yield self
            self.nursery.cancel_scope.cancel()

    def inject(self, fault):
        if fault.worker == "trainer":
            self.nursery.start_soon(self.trainer.run, fault.kind)
        else:
            self.workers[fault.worker].inject(fault.kind)

    def oldest_weights(self):
        return self.trainer.weights

    def explains(self, _error):
        return self.runners.history.total() >= 3

    def check_drained(self):
        self.checker.drained(runner_is_back=not self.failure)
