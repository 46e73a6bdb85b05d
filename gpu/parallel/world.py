"""One rank's view of all the ranks."""

import os
import socket
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import msgspec

from ...protocol.config.engine import EngineConfig
from ...protocol.errors import ConfigError, EngineError
from ...protocol.parallel import Shard
from .process_group import ProcessGroup, distributed
from .store import Store

Result = TypeVar("Result")
NEVER = timedelta(days=7)  # it is the supervisor that gives up on a rank


class World:
    """`address` is one at which the other ranks can reach this host."""

    def __init__(self, config: EngineConfig, rank: int, store: Store, address: str) -> None:
        self.config = config
        self.rank = rank
        self.store = store
        self._address = address
        self.shard = Shard.of_rank(rank, config)
        self._round = 0
        places = self.all_gather_object([socket.gethostname(), os.environ.get("CUDA_VISIBLE_DEVICES")])
        self.hosts: list[str] = [host for host, _ in places]  # by rank
        self.on_this_host = self.hosts.count(self.hosts[rank])
        self.index_on_host = self.hosts[:rank].count(self.hosts[rank])
        self.device_index = places[:rank].count(places[rank])
        self.devices_needed = places.count(places[rank])

    def all_gather_object(self, value: Any) -> list[Any]:
        """Returns each rank's value, in the order of the ranks. It waits for the slowest."""
        if self.config.ranks == 1:
            return [value]
        self._round += 1
        self.store.set(f"gather {self._round} of {self.rank}", msgspec.msgpack.encode(value))
        keys = (f"gather {self._round} of {rank}" for rank in range(self.config.ranks))
        return [msgspec.msgpack.decode(self.store.pop(key)) for key in keys]

    def on_all_ranks(self, attempt: Callable[[], Result]) -> Result:
        """Returns this rank's result. If any rank's attempt is refused, all raise that error, and so stay in step."""
        try:
            result = attempt()
        except EngineError as error:
            self.all_gather_object(str(error))
            raise
        if refusal := next(filter(None, self.all_gather_object(None)), None):
            raise ConfigError(refusal)
        return result

    def tensor_parallel_group(self, on_gpu: bool, purpose: str = "tensor") -> ProcessGroup:
        size = self.config.tensor_parallel_size
        first = self.rank // size * size
        return self.new_group(purpose, range(first, first + size), on_gpu)

    def pipeline_parallel_group(self, on_gpu: bool) -> ProcessGroup:
        size = self.config.tensor_parallel_size
        return self.new_group("pipeline", range(self.rank % size, self.config.ranks, size), on_gpu)

    def new_group(self, purpose: str, ranks: Sequence[int], on_gpu: bool) -> ProcessGroup:
        prefixed = distributed.PrefixStore(f"{purpose} {ranks[0]}", self.store)
        if on_gpu:
            backend = distributed.ProcessGroupNCCL
            options = backend.Options()
        else:
            backend = distributed.ProcessGroupGloo
            options = backend._Options()
            options._devices = [backend.create_device(hostname=self._address)]
            options._threads = 1
        options._timeout = NEVER
        return ProcessGroup(backend(prefixed, ranks.index(self.rank), len(ranks), options))
