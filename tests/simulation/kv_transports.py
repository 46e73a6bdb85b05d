"""Transfers between simulated runners: a block at a time, on a network that is slow and breaks."""

import math
from dataclasses import dataclass, field

import trio

from actors_engine.actors.workers.kv_transport import LEASE_DELAY, PEER_TIMEOUT
from actors_engine.protocol import messages as m

DAMAGED = 0xDEAD


@dataclass
class Network:
    rng: object
    kv_transports: list = field(default_factory=list)  # by port


@dataclass
class Wire:
    cut: trio.Event = field(default_factory=trio.Event)


class SimulatedKvTransport:
    def __init__(self, network, process, model_of, send):
        self.network = network
        self.process = process
        self.model = process.model
        self.model_of = model_of  # a rank
        self._send = send
        self.port = len(network.kv_transports)
        self.is_alive = True
        network.kv_transports.append(self)
        self.open = {}
        self.request_ids = {}
        self.moving = {}
        self._tasks, self._unstarted = trio.open_memory_channel(math.inf)

    async def run(self):
        try:
            async with trio.open_nursery() as nursery:
                async for task in self._unstarted:
                    nursery.start_soon(*task)
        finally:
            self.is_alive = False

    def begin(self, request_id, transfer):
        if self.process.frozen:
            return
        self.open[transfer.name] = transfer
        self.request_ids[transfer.name] = request_id
        if isinstance(transfer, m.Pull):
            self._tasks.send_nowait((self._pull, transfer))

    def cancel(self, name):
        if self.process.frozen:
            return
        if name in self.moving:
            self.moving[name].cut.set()
        else:
            self.finish(name, "cancelled")

    def answer_probe(self, request_id):
        if self.process.answers_probes:
            self._tasks.send_nowait((self._send, m.RunnerReply(request_id, m.Alive())))

    def finish(self, name, failure):
        self.moving.pop(name, None)
        if (transfer := self.open.pop(name, None)) and not self.process.frozen:
            done = m.Transferred(name, isinstance(transfer, m.Pull), failure)
            self._tasks.send_nowait((self._send, m.RunnerReply(self.request_ids.pop(name), done)))

    async def _pull(self, pull):
        rng = self.network.rng
        lender = self.network.kv_transports[pull.source.port]
        lease = pull.source.lease
        await trio.sleep(rng.uniform(0, 0.02))
        if pull.blocks and lease not in lender.open:
            await trio.sleep(LEASE_DELAY)
        if pull.name not in self.open:
            return
        if lease not in lender.open or lease in lender.moving or lender.model.weights != self.model.weights:
            self.finish(pull.name, "refused")
            return
        wire = self.moving[pull.name] = lender.moving[lease] = Wire()
        held = {(block.index, block.group): block for block in lender.open[lease].blocks}
        assert all((block.index, block.group) in held for block in pull.blocks), "a lease lacks a block"
        failure = "broken"
        pace = rng.choice([0.001, 0.001, 0.01, 0.2])
        breaks = rng.random() < 0.1
        try:
            for block in pull.blocks:
                if lender.process.frozen:
                    with trio.move_on_after(PEER_TIMEOUT):
                        await wire.cut.wait()  # a cancellation shuts the socket down, which ends the wait for data
                else:
                    await trio.sleep(rng.uniform(0, pace))
                if not lender.is_alive or lender.process.frozen or self.process.frozen:
                    break
                source = held[block.index, block.group]
                self._copy(lender, source, block, lender.open[lease].epoch, pull.epoch)  # it was under way
                if wire.cut.is_set() or (breaks and rng.random() < 0.3):
                    self.model_of(block.rank).memory.update({(page, 0): DAMAGED for page in block.pages})
                    break
            else:
                failure = None
        finally:
            lender.finish(lease, failure)
        self.finish(pull.name, failure)

    def _copy(self, lender, source, target, lender_epoch, epoch):
        theirs = lender.model_of(source.rank)
        ours = self.model_of(target.rank)
        theirs.on_access(lender_epoch, [(page, 0) for page in source.pages], [])
        ours.on_access(epoch, [], [(page, 0) for page in target.pages])
        ours.copy(theirs.device, ours.device, m.PageCopy(source.pages, target.pages))
