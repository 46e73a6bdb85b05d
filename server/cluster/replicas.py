"""Data parallelism: a router that starts its servers itself, each as a process on this host.

A replica lives as long as its link. So the router's own way of reaching a lost server again is what restarts one.
"""

import contextlib
import math
import secrets
from collections.abc import AsyncIterator

import trio
from msgspec import structs

from ...actors.cluster.links import LinkLostError
from ...actors.workers.process import LocalProcess, WorkerSpec
from ...protocol import messages as m
from ...protocol.config.engine import EngineConfig
from ...protocol.config.router import RouterConfig
from ...protocol.config.server import ServerConfig
from ...protocol.errors import ConfigError
from ...protocol.host_limits import free_memory, usable_cores
from ...protocol.messages import cluster as c
from ...protocol.replicas import FromReplica, HostShare, LinkData, ReplicaUp, StartReplica, StopReplica
from .link import Link, TokenizerFiles
from .router_runtime import RouterRuntime

REPLICA = WorkerSpec("replica", f"{__package__}.replica", FromReplica, m.Address.SERVERS)
MAX_RETRIES = 3
WAIT_FOR_A_REPLICA = 600.0  # seconds for which a request waits while all are loading the model again
LONGEST_RESTART_DELAY = 60.0
STOP_GRACE = 3.0  # for a replica to end its workers and delete its files
BY_HAND = "start the servers yourself, behind `actors-engine disaggregated`"


class ReplicasRuntime(RouterRuntime):
    def __init__(self, config: EngineConfig, options: ServerConfig) -> None:
        _refuse_what_needs_one_engine(config, options)
        count = config.data_parallel_size
        secret = secrets.token_hex(32)
        routing = RouterConfig(
            generation_urls=tuple(f"replica {index}" for index in range(count)),
            generation_policy="kv_cache_aware",
            max_retries=MAX_RETRIES,
            server_start_timeout=math.inf,  # a download may take any time, and each replica watches its runner
            request_timeout=WAIT_FOR_A_REPLICA,
        )
        super().__init__(routing, secret, self._run_replica, config.seed)
        self.refusal = "the model is still loading"
        threads = config.num_threads or max(usable_cores() // (count * config.ranks), 1)
        self._replica_config = structs.replace(config, data_parallel_size=1, num_threads=threads, cluster_secret=secret)
        memory = free_memory() // count
        self._starts = [
            StartReplica(self._replica_config, options, HostShare(index, count, memory)) for index in range(count)
        ]
        self._failed_starts = [0] * count

    def describe(self) -> dict[str, object]:
        return {
            "family": self.input_processor.model.family,
            "replicas": len(self._starts),
            "ranks": self._replica_config.ranks,
            "dtype": self.input_processor.model.dtype,
            "max_seq_len": self.input_processor.max_seq_len,
        }

    def _name(self, index: int) -> str:
        return self.config.generation_urls[index]

    def _check_and_add(self, index: int, profile: c.ServerProfile, files: TokenizerFiles | None) -> None:
        super()._check_and_add(index, profile, files)
        self._failed_starts[index] = 0

    @contextlib.asynccontextmanager
    async def _run_replica(self, name: str) -> AsyncIterator[Link]:
        index = self.config.generation_urls.index(name)
        await trio.sleep(min(2 ** self._failed_starts[index] - 1, LONGEST_RESTART_DELAY))
        self._failed_starts[index] += 1  # until it has joined
        async with trio.open_nursery() as nursery:
            process = ReplicaProcess(self._starts[index])
            nursery.start_soon(process.run)
            try:
                await process.wait_until_up()
                yield Link(process.send, process.receive, c.FromServer)
            finally:
                await process.stop()
        if process.failure:
            raise LinkLostError(f"{process.failure}; starting another")


class ReplicaProcess:
    def __init__(self, start: StartReplica) -> None:
        self.failure: str | None = None
        self._process = LocalProcess(REPLICA)
        self._process.send(start)
        self._received, self._unread = trio.open_memory_channel[m.Message](math.inf)
        self._exited = trio.Event()

    async def run(self) -> None:
        with trio.CancelScope(shield=True):  # `stop` ends it
            cause = await self._process.run(self._received.send)
        self._received.send_nowait(m.Failed(f"it {cause}"))
        self._exited.set()

    async def wait_until_up(self) -> None:
        if isinstance(message := await self._unread.receive(), m.Failed):
            raise ConfigError(message.cause)
        assert isinstance(message, ReplicaUp)

    async def send(self, data: bytes) -> None:
        self._process.send(LinkData(data))
        await trio.lowlevel.checkpoint()

    async def receive(self) -> bytes:
        if isinstance(message := await self._unread.receive(), m.Failed):
            self.failure = message.cause
            raise LinkLostError(message.cause)
        assert isinstance(message, LinkData)
        return message.data

    async def stop(self) -> None:
        self._process.send(StopReplica())
        with trio.move_on_after(STOP_GRACE, shield=True):
            await self._exited.wait()
        self._process.kill()


def _refuse_what_needs_one_engine(config: EngineConfig, options: ServerConfig) -> None:
    conflicts = {
        "enable_weight_updates": (config.enable_weight_updates, f"{BY_HAND}, and update each of them"),
        "allow_runtime_lora_updating": (options.allow_runtime_lora_updating, "name the adapters in lora_modules"),
        "server_role": (options.server_role, BY_HAND),
        "cache_transceiver_config": (config.cache_transceiver_config.backend, BY_HAND),
        "orchestrator_type": (config.orchestrator_type, BY_HAND),
        "trace": (config.trace, "trace a single server"),
        "enable_iter_perf_stats": (config.enable_iter_perf_stats, "a router has no steps, so leave it out"),
    }
    for name, (is_given, remedy) in conflicts.items():
        if is_given:
            raise ConfigError(f"data_parallel_size cannot be combined with {name}; {remedy}")
