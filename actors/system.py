"""The actors, wired together in one tree of tasks."""

from collections import Counter
from collections.abc import Callable

import trio
from msgspec import structs

from ..protocol.config.engine import EngineConfig
from ..protocol.config.router import RouterConfig
from ..protocol.marks import Mark
from ..protocol.messages import Abort, Address, Message, Submit
from ..protocol.messages.grammar import Vocabulary
from ..protocol.model_info import ModelInfo
from .attention_dp.coordinator import Coordinator
from .beams.actor import Beams
from .cache import CacheManager
from .clients import Clients
from .cluster.router import Router
from .cluster.transfers import Transfers
from .control import Control
from .core import Core, Hosts, Inbox, Post, serve
from .grammar.guide import Guide
from .output.output import Output, TokenBytes
from .processors import Processors
from .scheduler.scheduler import Scheduler
from .statistics import RouterStatistics, Statistics
from .tracer import Tracer
from .workers.supervisor import Supervisor

# A sender waits while an inbox is full. That cannot deadlock, because every cycle of actors passes through a worker's
# host, which never waits, or through one of the large inboxes, which cannot fill. Clients write to those too.
INBOX_SIZE = 256
LARGE_INBOXES = {Address.SCHEDULER, Address.BEAMS, Address.TRANSFERS, Address.PROCESSORS}
# The scheduler is owed the most: a Submit, two MaskReady, a Recall, a Transferred and four Aborts for each open
# sequence, and as many again while those of ended sequences are still queued.
MESSAGES_PER_SEQUENCE = 18
MAX_ROUTED = 2**16  # open sequences; a router takes no more than its servers would, either


class ActorSystem:
    """Runs some cores and workers' hosts, and carries the messages between them and to the clients."""

    def __init__(
        self, cores: dict[Address, Core], max_sequences: int, notify: Callable[[Message], None], max_probes: int = 0
    ) -> None:
        self.cores = cores
        self.clients = Clients(max_sequences, self.tell_scheduler, notify)
        large = MESSAGES_PER_SEQUENCE * (max_sequences + max_probes) + INBOX_SIZE
        self._channels = {
            address: trio.open_memory_channel[Message](large if address in LARGE_INBOXES else INBOX_SIZE)
            for address in Address
        }

    async def run(self, hosts: Hosts) -> None:
        async with trio.open_nursery() as nursery:
            for address, core in self.cores.items():
                nursery.start_soon(serve, core, self._inbox(address), self.post_from(address), name=address)
            for address, host in hosts.items():
                nursery.start_soon(host, self._inbox(address), self.post_from(address))
            nursery.start_soon(self.clients.run, self._inbox(Address.CLIENTS))

    def post_from(self, sender: Address) -> Post:
        return self.deliver

    async def deliver(self, address: Address, message: Message) -> None:
        channel = self._channels[address][0]
        try:
            channel.send_nowait(message)  # without yielding, so that a core's messages leave in one turn
        except trio.WouldBlock:
            await channel.send(message)

    def tell_scheduler(self, message: Message) -> None:
        self._channels[Address.SCHEDULER][0].send_nowait(message)

    @property
    def marks(self) -> Counter[Mark]:
        return sum((core.marks for core in self.cores.values()), Counter())

    def _inbox(self, address: Address) -> Inbox:
        return self._channels[address][1]


class EngineActors(ActorSystem):
    """The actors of an engine."""

    def __init__(
        self,
        model: ModelInfo,
        config: EngineConfig,
        token_bytes: TokenBytes,
        vocabulary: Callable[[], Vocabulary],
        notify: Callable[[Message], None],
        tracer: Tracer | None = None,
    ) -> None:
        self.beams = Beams(config, token_bytes)
        self.supervisor = Supervisor(model, config)
        self.output = Output(token_bytes)
        self.guide = Guide(config.guided_decoding_backend, vocabulary)
        self.processors = Processors()
        self.transfers = Transfers(config)
        cores: dict[Address, Core] = {
            Address.BEAMS: self.beams,
            **self._make_schedulers(config),
            Address.SUPERVISOR: self.supervisor,
            Address.OUTPUT: self.output,
            Address.GUIDE: self.guide,
            Address.PROCESSORS: self.processors,
            Address.TRANSFERS: self.transfers,
        }
        max_probes = max(config.most_running, config.max_beam_width)
        super().__init__(
            cores | ({Address.TRACER: tracer} if tracer else {}), config.max_open_sequences, notify, max_probes
        )
        self.control = Control(self._inbox(Address.CONTROL), self.post_from(Address.CONTROL))

    def _make_schedulers(self, config: EngineConfig) -> dict[Address, Core]:
        """With attention data parallelism there is one for each rank, and its cache, within a coordinator."""
        if config.attention_ranks == 1:
            self.schedulers = [Scheduler(config)]
            self.caches = [CacheManager(config)]
            self._step_counters = self.scheduler.counters
            return {Address.SCHEDULER: self.scheduler, Address.CACHE: self.cache}
        coordinator = Coordinator(config)
        self.schedulers = [rank.scheduler for rank in coordinator.ranks]
        self.caches = [rank.cache for rank in coordinator.ranks]
        self._step_counters = coordinator.counters
        return {Address.SCHEDULER: coordinator}

    @property
    def scheduler(self) -> Scheduler:
        """Of an engine that has only one."""
        (scheduler,) = self.schedulers
        return scheduler

    @property
    def cache(self) -> CacheManager:
        """Of an engine that has only one."""
        (cache,) = self.caches
        return cache

    @property
    def marks(self) -> Counter[Mark]:
        return sum((core.marks for core in {*self.cores.values(), *self.schedulers, *self.caches}), Counter())

    def tell_scheduler(self, message: Message) -> None:
        """A search goes to the beams actor instead. An abort goes to both, since either may have its sequence."""
        is_search = isinstance(message, Submit) and message.task.beams
        if is_search or isinstance(message, Abort):
            self._channels[Address.BEAMS][0].send_nowait(message)
        if not is_search:
            super().tell_scheduler(message)

    def statistics(self) -> Statistics:
        """Once a runner has been up."""
        pools = [cache.pool for cache in self.caches]
        layout = pools[0].layout
        running = sum(len(scheduler.running) for scheduler in self.schedulers)
        return Statistics(
            counters=structs.replace(
                self._step_counters,
                reused_tokens=sum(scheduler.counters.reused_tokens for scheduler in self.schedulers),
                missed_tokens=sum(scheduler.counters.missed_tokens for scheduler in self.schedulers),
            ),
            traffic=structs.replace(self.transfers.traffic),
            running=running,
            waiting=sum(len(scheduler.sequences) for scheduler in self.schedulers) - running,
            preemptions=sum(scheduler.marks[Mark.PREEMPTED] for scheduler in self.schedulers),
            restarts=self.supervisor.epoch - 1,
            tokens_per_block=layout.tokens_per_block,
            blocks=layout.blocks_in(layout.pages) * len(pools),
            used_blocks=sum(layout.blocks_in(sum(pool.held)) for pool in pools),
            evictions=sum(pool.evictions for pool in pools),
            pool_bytes=sum(pool.untouched for pool in pools) * layout.rank_page_bytes,
        )


class RouterActors(ActorSystem):
    """The actors of a router. To its clients it looks like an engine, but it has servers in place of a runner."""

    def __init__(self, config: RouterConfig, name: str, token_bytes: TokenBytes) -> None:
        self.router = Router(config, name)
        self.output = Output(token_bytes)
        super().__init__({Address.SCHEDULER: self.router, Address.OUTPUT: self.output}, MAX_ROUTED, lambda _: None)

    def statistics(self) -> RouterStatistics:
        router = self.router
        loads = {server.index: len(server.subrequests) for server in router.servers.values()}
        return RouterStatistics(
            running=len(router.subrequests),
            waiting=len(router.waiting),
            servers={url: loads.get(index) for index, (url, _) in enumerate(router.config.servers)},
            handed_over=router.marks[Mark.HANDED_OVER],
            context_skipped=router.marks[Mark.CONTEXT_SKIPPED],
            context_given_up=router.marks[Mark.CONTEXT_GIVEN_UP],
            resumed=router.marks[Mark.RESUMED_ELSEWHERE],
        )
