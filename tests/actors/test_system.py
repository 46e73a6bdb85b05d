"""Full inboxes make senders wait, but never for ever."""

import math

import trio

from actors_engine.actors.cluster.transfers import Transfers
from actors_engine.actors.system import INBOX_SIZE, ActorSystem
from actors_engine.actors.workers.supervisor import Supervisor
from actors_engine.protocol import messages as m
from actors_engine.protocol.messages import Address
from simulation.scenario import plain_scenario


async def test_many_leases_can_time_out_at_once(autojump_clock):
    """The cancellations go from the transfer actor to the supervisor, while their answers come the other way."""
    leases = 8 * INBOX_SIZE
    scenario = plain_scenario(cache_transceiver_config={"backend": "DEFAULT", "kv_transfer_timeout_ms": 1000})
    config = scenario.config
    cores = {Address.SUPERVISOR: Supervisor(scenario.model, config), Address.TRANSFERS: Transfers(config)}
    system = ActorSystem(cores, config.max_open_sequences, notify=lambda _: None)
    returned = []

    async def runner(inbox, post):
        async def write():
            async for reply in unsent:
                await post(Address.SUPERVISOR, m.Incoming(1, reply))

        replies, unsent = trio.open_memory_channel(math.inf)
        nursery.start_soon(write)
        request_ids = {}
        async for message in inbox:
            match message:
                case m.Start():
                    replies.send_nowait(m.Ready(scenario.layout))
                case m.RunnerRequest(request_id, m.Lend(name=name)):
                    request_ids[name] = request_id
                case m.Cancel(name=name):
                    replies.send_nowait(m.RunnerReply(request_ids[name], m.Transferred(name, False, "cancelled")))

    async def scheduler(inbox, post):
        up = await inbox.receive()
        for number in range(leases):
            await post(Address.TRANSFERS, m.Lend(up.epoch, str(number), ()))
        async for message in inbox:
            returned.append(message)

    with trio.move_on_after(1.5):
        async with trio.open_nursery() as nursery:
            await system.run({Address.RUNNER: runner, Address.SCHEDULER: scheduler})
    assert len(returned) == leases
