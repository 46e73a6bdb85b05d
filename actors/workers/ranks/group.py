"""Several ranks that look like one runner. A request is answered once all that it went to have replied.

All ranks get the same plan, or with attention data parallelism, each its part of a joint one.
They live and die together: when one ends, the others are killed, and the supervisor starts them all again.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import cycle
from typing import Any, TypeVar

import trio
from msgspec import structs

from ....protocol import messages as m
from ....protocol.config.engine import EngineConfig
from ....protocol.parallel import ranks_of_pool
from ...core import Inbox, Post
from ..process import RUNNER, LocalProcess, WorkerProcess

MakeRank = Callable[[int], WorkerProcess]
Reply = TypeVar("Reply", bound=m.Message)
START_ID = 0  # `Ready` is counted like a reply to this request; the supervisor's ids begin at 1


class RankGroup:
    """The last rank is the leader. It alone transfers KV blocks, and its replies stand for those of all."""

    def __init__(self, config: EngineConfig, ranks: list[WorkerProcess]) -> None:
        self.ranks = ranks
        self._config = config
        self._leader = ranks[-1]
        first_of_last_stage = len(ranks) - config.tensor_parallel_size
        self._earlier_stages = ranks[:first_of_last_stage]
        self._last_stage = ranks[first_of_last_stage:]
        # By request and rank. A reply that is still missing is None.
        self._replies: dict[int, dict[WorkerProcess, Any]] = {START_ID: dict.fromkeys(ranks)}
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
        work = self._divide(request.body)
        self._replies[request.id] = dict.fromkeys(work)
        for rank, body in work.items():
            if isinstance(body, m.Step) and rank in self._earlier_stages:  # these do not sample
                body = structs.replace(body, masked=False, processed=False)
            rank.send(m.RunnerRequest(request.id, body))

    def _divide(self, body: m.RequestBody) -> dict[WorkerProcess, m.RequestBody]:
        """What each rank is to do for a request, in the order of the ranks."""
        match body:
            case m.Lend() | m.Pull():
                return {self._leader: body}
            case m.Swap():
                return {self.ranks[number]: body for number in ranks_of_pool(body.rank, self._config)}
            case m.JointStep(plans=plans):
                return dict(zip(self.ranks, cycle(plans)))
        return dict.fromkeys(self.ranks, body)

    def receive(self, rank: WorkerProcess, message: m.Message) -> m.Message | None:
        """Returns what goes on to the supervisor, if anything."""
        match message:
            case m.RunnerReply(request_id):
                bodies = self._once_all_have_replied(rank, request_id, message.body)
                return m.RunnerReply(request_id, self._join_replies(bodies)) if bodies else None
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
                readies = self._once_all_have_replied(rank, START_ID, message)
                return readies[-1] if readies else None
            case m.Loading() if rank is not self._leader:
                return m.Heartbeat()
            case m.Exited(cause):
                self._exit_causes.append(f"rank {self.ranks.index(rank)} {cause}")
                self._kill_all()
                return m.Exited(self._exit_causes[0]) if len(self._exit_causes) == len(self.ranks) else None
        return message

    def _once_all_have_replied(self, rank: WorkerProcess, request_id: int, reply: Reply) -> list[Reply]:
        """All their replies, in the order of the ranks. Until then, none."""
        replies = self._replies[request_id]
        replies[rank] = reply
        if not all(replies.values()):
            return []
        return list(self._replies.pop(request_id).values())

    def _join_replies(self, bodies: list[m.ReplyBody]) -> m.ReplyBody:
        """The last stands for all, except that each rank with its own sequences has its own report."""
        pools = self._config.attention_ranks
        reports = [body for body in bodies[-pools:] if isinstance(body, m.StepDone)]
        for earlier, report in zip(self._earlier_stages, cycle(reports)):
            earlier.send(report)  # ahead of any plan that goes on from these tokens
        return m.JointStepDone(tuple(reports)) if len(reports) > 1 else bodies[-1]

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
