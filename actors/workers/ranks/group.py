"""Several ranks that look like one runner. All get the same plan, and a request is answered once all have replied.

They live and die together: when one ends, the others are killed, and the supervisor starts them all again.
"""

import math
from collections.abc import Callable
from functools import partial

import trio
from msgspec import structs

from ....protocol import messages as m
from ....protocol.config.engine import EngineConfig
from ...core import Inbox, Post
from ..process import RUNNER, LocalProcess, WorkerProcess

MakeRank = Callable[[int], WorkerProcess]
START_ID = 0  # `Ready` is counted like a reply to this request; the supervisor's ids begin at 1


class RankGroup:
    """The last rank is the leader. It alone transfers KV blocks, and its replies stand for those of all."""

    def __init__(self, config: EngineConfig, ranks: list[WorkerProcess]) -> None:
        self.ranks = ranks
        self._leader = ranks[-1]
        first_of_last_stage = len(ranks) - config.tensor_parallel_size
        self._earlier_stages = ranks[:first_of_last_stage]
        self._last_stage = ranks[first_of_last_stage:]
        self._missing_replies = {START_ID: len(ranks)}  # by request
        self._leader_replies: dict[int, m.Message] = {}
        self._raw_logits: dict[int, list[m.RawLogits]] = {}  # by step
        self._arithmetics: set[str] = set()
        self._exit_causes: list[str] = []

    def send(self, message: m.Message) -> None:
        match message:
            case m.RunnerRequest():
                self._send_request(message)
            case m.Sample() | m.ProcessedLogits():
                for rank in self._last_stage:
                    rank.send(message)
            case m.Cancel():
                self._leader.send(message)
            case m.Start():
                for number, rank in enumerate(self.ranks):
                    rank.send(structs.replace(message, rank=number))
            case m.Kill():
                self._kill_all()
            case _:
                raise TypeError(message)

    def _send_request(self, request: m.RunnerRequest) -> None:
        body = request.body
        receivers = [self._leader] if isinstance(body, m.Lend | m.Pull) else self.ranks
        self._missing_replies[request.id] = len(receivers)
        for rank in receivers:
            if isinstance(body, m.Step) and rank in self._earlier_stages:  # these do not sample
                rank.send(m.RunnerRequest(request.id, structs.replace(body, masked=False, processed=False)))
            else:
                rank.send(request)

    def receive(self, rank: WorkerProcess, message: m.Message) -> m.Message | None:
        """Returns what goes on to the supervisor, if anything."""
        match message:
            case m.RunnerReply(request_id):
                reply = self._once_all_have_replied(rank, request_id, message)
                if isinstance(reply, m.RunnerReply) and isinstance(reply.body, m.StepDone):
                    for earlier in self._earlier_stages:  # ahead of any plan that goes on from these tokens
                        earlier.send(reply.body)
                return reply
            case m.RawLogits():
                return self._join_logits(message)
            case m.StoreEntry():
                for other in self.ranks:
                    if other is not rank:
                        other.send(message)
                return None
            case m.Ready():
                self._arithmetics.add(message.arithmetic)
                if len(self._arithmetics) > 1:  # each computes the tokens for itself, and they would drift apart
                    return m.Failed(f"the ranks round differently ({'; '.join(sorted(self._arithmetics))})")
                return self._once_all_have_replied(rank, START_ID, message)
            case m.Loading() if rank is not self._leader:
                return m.Heartbeat()
            case m.Exited(cause):
                self._exit_causes.append(f"rank {self.ranks.index(rank)} {cause}")
                self._kill_all()
                return m.Exited(self._exit_causes[0]) if len(self._exit_causes) == len(self.ranks) else None
        return message

    def _once_all_have_replied(self, rank: WorkerProcess, request_id: int, reply: m.Message) -> m.Message | None:
        if rank is self._leader:
            self._leader_replies[request_id] = reply
        self._missing_replies[request_id] -= 1
        if self._missing_replies[request_id]:
            return None
        del self._missing_replies[request_id]
        return self._leader_replies.pop(request_id)

    def _join_logits(self, raw: m.RawLogits) -> m.RawLogits | None:
        parts = self._raw_logits.setdefault(raw.step, [])
        parts.append(raw)
        if len(parts) < len(self._last_stage):
            return None
        del self._raw_logits[raw.step]
        return m.RawLogits(raw.step, {sequence: row for part in parts for sequence, row in part.rows.items()})

    def _kill_all(self) -> None:
        for rank in self.ranks:
            rank.kill()


def on_this_host(_rank: int) -> WorkerProcess:
    return LocalProcess(RUNNER)


async def host_group(make_rank: MakeRank, inbox: Inbox, post: Post) -> None:
    """Stands at the runner's address."""

    async def on_message(group: RankGroup, epoch: int, rank: WorkerProcess, message: m.Message) -> None:
        if merged := group.receive(rank, message):
            outbox.send_nowait(m.Incoming(epoch, merged))  # at once, which keeps the ranks' messages in order

    async def run_rank(group: RankGroup, epoch: int, rank: WorkerProcess) -> None:
        cause = await rank.run(partial(on_message, group, epoch, rank))
        await on_message(group, epoch, rank, m.Exited(cause))

    async def forward_to_supervisor() -> None:
        async for incoming in unsent:
            await post(m.Address.SUPERVISOR, incoming)

    outbox, unsent = trio.open_memory_channel[m.Incoming](math.inf)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(forward_to_supervisor)
        async for message in inbox:
            if isinstance(message, m.Start):
                group = RankGroup(message.config, [make_rank(rank) for rank in range(message.config.ranks)])
                for rank in group.ranks:
                    nursery.start_soon(run_rank, group, message.epoch, rank)
            group.send(message)
