"""Several ranks that look like one runner. All get the same plan, and work is done once all have said so.

They live and die together: when one ends, the others are killed, and the supervisor starts them all again.
"""

import math
from collections import Counter
from collections.abc import Callable
from functools import partial

import trio
from msgspec import structs

from ....protocol import messages as m
from ....protocol.config.engine import EngineConfig
from ...core import Inbox, Post
from ..process import RUNNER, LocalProcess, Process

MakeRank = Callable[[int], Process]


class Group:
    def __init__(self, config: EngineConfig, ranks: list[Process]) -> None:
        self.ranks = ranks
        self._leader = ranks[-1]
        last = len(ranks) - config.tensor_parallel_size
        self._earlier_stages = ranks[:last]
        self._last_stage = ranks[last:]
        self._reports: Counter[object] = Counter()  # of the work that some ranks have yet to finish
        self._leaders_word: dict[object, m.Message] = {}
        self._arithmetics: set[str] = set()
        self._ends: list[str] = []

    def tell(self, order: m.Message) -> None:
        match order:
            case m.Start():
                for number, rank in enumerate(self.ranks):
                    rank.send(structs.replace(order, rank=number))
            case m.Kill():
                for rank in self.ranks:
                    rank.kill()
            case m.Lend() | m.Pull() | m.Cancel():
                self._leader.send(order)
            case m.Step(masked=True):
                for rank in self.ranks:
                    rank.send(structs.replace(order, masked=rank in self._last_stage))
            case _:
                for rank in self._last_stage if isinstance(order, m.Sample) else self.ranks:
                    rank.send(order)

    def hear(self, rank: Process, word: m.Message) -> m.Message | None:
        """Returns what the supervisor is to hear."""
        match word:
            case m.Note():
                for other in self.ranks:
                    if other is not rank:
                        other.send(word)
                return None
            case m.Ready():
                self._arithmetics.add(word.arithmetic)
                if len(self._arithmetics) > 1:  # each computes the tokens for itself, and they would drift apart
                    return m.Failed(f"the ranks round differently ({'; '.join(sorted(self._arithmetics))})")
                return self._once_all_have(rank, m.Ready, word)
            case m.Alive():
                return self._once_all_have(rank, m.Alive, word)
            case m.Swapped(swap):
                return self._once_all_have(rank, (m.Swapped, swap), word)
            case m.StepDone(step):
                if done := self._once_all_have(rank, step, word):
                    for earlier in self._earlier_stages:  # ahead of any plan that goes on from these tokens
                        earlier.send(done)
                return done
            case m.Loading() if rank is not self._leader:
                return m.Heartbeat()
            case m.Exited(cause):
                self._ends.append(f"rank {self.ranks.index(rank)} {cause}")
                self.tell(m.Kill(0))
                return m.Exited(self._ends[0]) if len(self._ends) == len(self.ranks) else None
        return word

    def _once_all_have(self, rank: Process, work: object, word: m.Message) -> m.Message | None:
        self._reports[work] += 1
        if rank is self._leader:
            self._leaders_word[work] = word
        if self._reports[work] < len(self.ranks):
            return None
        del self._reports[work]
        return self._leaders_word.pop(work)


def on_this_host(_rank: int) -> Process:
    return LocalProcess(RUNNER)


async def host_group(make_rank: MakeRank, inbox: Inbox, post: Post) -> None:
    """Stands at the runner's address."""

    async def hear(group: Group, epoch: int, rank: Process, word: m.Message) -> None:
        if news := group.hear(rank, word):
            words.send_nowait(m.Heard(epoch, news))  # at once, which keeps the ranks' words in order

    async def live(group: Group, epoch: int, rank: Process) -> None:
        await hear(group, epoch, rank, m.Exited(await rank.run(partial(hear, group, epoch, rank))))

    async def report() -> None:
        async for heard in unreported:
            await post(m.Address.SUPERVISOR, heard)

    words, unreported = trio.open_memory_channel[m.Heard](math.inf)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(report)
        async for order in inbox:
            if isinstance(order, m.Start):
                group = Group(order.config, [make_rank(rank) for rank in range(order.config.ranks)])
                for rank in group.ranks:
                    nursery.start_soon(live, group, order.epoch, rank)
            group.tell(order)
