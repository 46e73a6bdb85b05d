"""A cluster's run: the real router, its links and several engines, any of which may die or freeze, and come back."""

import contextlib
import math
from collections import Counter
from functools import partial

import trio

from actors_engine.actors.cluster.links import LinkLostError, Relay, host_links
from actors_engine.actors.scheduler.gate import OTHER_WEIGHTS
from actors_engine.actors.system import RouterActors
from actors_engine.protocol import messages as m
from actors_engine.protocol.config.server import ChatConfig
from actors_engine.protocol.marks import Mark
from actors_engine.protocol.messages import cluster as c

from .engine import SimulatedEngine
from .fake_model import token_bytes
from .harness import Harness
from .invariants import one_ending
from .kv_transports import Network
from .scenario import LONG_TIMEOUT_MS


class LinkEnd:
    """One end of a link. What is in flight when that breaks may or may not arrive."""

    def __init__(self, harness):
        self.harness = harness
        self.other = None
        self.is_frozen = False
        self.outbox, self.inbox = trio.open_memory_channel(math.inf)

    async def send(self, message):
        await trio.lowlevel.checkpoint()
        if not self.is_frozen:
            self.other.outbox.send_nowait(message)

    async def receive(self):
        message = await self.inbox.receive()
        await self.harness.random_delay()
        if message is None:
            raise LinkLostError
        return message

    def cut(self):
        for end in (self, self.other):
            end.outbox.send_nowait(None)


class SimulatedCluster(Harness, RouterActors):
    hits_its_earlier_blocks = True  # those that a lost subrequest has left behind

    def __init__(self, scenario, log=None):
        RouterActors.__init__(self, scenario.routing, "router", token_bytes)
        self.set_up(scenario, log)
        self.network = Network(self.rng)
        self.engines = {}  # those that are up, by index
        self.ends = {}  # both ends of each server's latest link
        self.all_engines = []  # also those that have died
        self.links_lost = 0
        self._ended = {address: set() for address in self.cores}

    @contextlib.asynccontextmanager
    async def started(self):
        async with trio.open_nursery() as self.nursery:
            servers = range(len(self.scenario.servers))
            for index in servers:
                await self.nursery.start(self._keep_alive, index)
            self.nursery.start_soon(self.run, {m.Address.SERVERS: partial(host_links, len(servers), self._connect)})
            yield self
            self.nursery.cancel_scope.cancel()

    async def _keep_alive(self, index, task_status):
        log = self.log and (lambda now, to, message: self.log(now, f"{index} {to}", message))
        while True:
            self.all_engines.append(engine := SimulatedEngine(self.scenario.servers[index], log, network=self.network))
            async with engine.started():
                self.engines[index] = engine
                first = task_status
                task_status = trio.TASK_STATUS_IGNORED
                first.started()
                await engine.down.wait()
                await self.random_delay()
                del self.engines[index]
            await trio.sleep(self.rng.uniform(0, 2))

    @contextlib.asynccontextmanager
    async def _connect(self, index):
        await self.random_delay()
        if not (engine := self.engines.get(index)):
            raise LinkLostError
        ours, theirs = self.ends[index] = LinkEnd(self), LinkEnd(self)
        ours.other = theirs
        theirs.other = ours

        def status():
            return c.ServerStatus(not engine.failure, engine.latest_runner.epoch, "", engine.latest_runner.kv_port)

        async def relay():
            try:
                await Relay(engine.clients, status).run(theirs)
            finally:
                theirs.cut()

        engine.nursery.start_soon(relay)
        try:
            yield ours, c.Joined(index, _profile(engine.scenario), "host")
        finally:
            self.links_lost += 1
            ours.cut()

    def inject(self, fault):
        engine = self.engines.get(fault.server)
        ends = self.ends.get(fault.server, ())
        if fault.worker not in ("server", "link"):
            if engine:
                engine.inject(fault)
        elif fault.kind == "freeze":
            for end in ends:
                end.is_frozen = True
        elif fault.worker == "link":
            for end in ends:
                end.cut()
        elif engine:
            engine.down.set()

    def explains(self, error):
        routing = self.scenario.routing
        if OTHER_WEIGHTS.cause in error:
            return any(engine.trainer.weights for engine in self.all_engines)
        if "lost its server" in error:
            return (
                self.links_lost
                + sum(bool(engine.failure) for engine in self.all_engines)
                + self.marks[Mark.SERVER_SILENT]
                > routing.max_retries
            )
        if "no generation server" in error:
            return routing.request_timeout < 1
        return any(engine.explains(error) for engine in self.all_engines)

    def totals(self):
        messages = self.messages + sum(engine.messages for engine in self.all_engines)
        return messages, sum((engine.marks for engine in self.all_engines), Counter(self.marks))

    def check(self, address, _message, sent):
        for _, outgoing in sent:
            if isinstance(outgoing, m.Deltas):
                one_ending(self._ended[address], outgoing.deltas)
        router = self.router
        assert {
            subrequest for server in router.servers.values() for subrequest in server.subrequests
        } == router.subrequests.keys()
        assert {*router.subrequests.values(), *router.waiting} == {*router.sequences.values()}, "a sequence is nowhere"
        for server in router.servers.values():
            assert server.expected == sum(routed.destination is server for routed in router.sequences.values())

    def check_drained(self):
        router = self.router
        assert not (router.sequences or router.deadlines or self.clients.streams or self.output.replies)
        assert len(router.servers) == len(self.scenario.servers), "a server that came back is not used"
        for engine in self.engines.values():
            engine.check_drained()
        timeout = self.scenario.servers[0].config.cache_transceiver_config.kv_transfer_timeout_ms
        if timeout == LONG_TIMEOUT_MS and not any(fault.worker in ("server", "link") for fault in self.scenario.faults):
            assert not self.totals()[1][Mark.TRANSFER_TIMED_OUT], "a transfer waited for its timeout"


def _profile(scenario):
    config = scenario.config
    layout = scenario.layout
    return c.ServerProfile(
        role=None,
        identity={},
        kv_identity={},
        arithmetic="",
        model=scenario.model,
        chat=ChatConfig(),
        max_seq_len=layout.max_seq_len,
        max_prompt=layout.max_seq_len if config.enable_chunked_prefill else layout.tokens_per_step,
        max_logprobs=config.max_logprobs,
        max_beam_width=config.max_beam_width,
        max_batch_size=config.max_batch_size,
        capacity=config.max_open_sequences,
        tokens_per_block=layout.tokens_per_block,
        blocks=layout.tokens // layout.tokens_per_block,
    )
