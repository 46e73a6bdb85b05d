"""One rank's view of all the ranks."""

import os
import socket
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import msgspec
import torch
from torch import Tensor

from ...protocol.config.engine import EngineConfig
from ...protocol.parallel import Shard
from .board import Board

distributed: Any = torch.distributed  # which back ends it has depends on the build
NEVER = timedelta(days=7)  # it is the supervisor that gives up on a rank
BLAME_DELAY = 2.0


class World:
    """`address` is one at which the other ranks can reach this host."""

    def __init__(self, config: EngineConfig, rank: int, board: Board, address: str) -> None:
        self.config = config
        self.rank = rank
        self.board = board
        self._address = address
        self.shard = Shard.of_rank(rank, config)
        self._round = 0
        places = self.ask_all([socket.gethostname(), os.environ.get("CUDA_VISIBLE_DEVICES")])
        self.hosts: list[str] = [host for host, _ in places]  # by rank
        self.on_this_host = self.hosts.count(self.hosts[rank])
        self.index_on_host = self.hosts[:rank].count(self.hosts[rank])
        self.device_index = places[:rank].count(places[rank])
        self.devices_needed = places.count(places[rank])

    def ask_all(self, own: Any) -> list[Any]:
        """Each rank's answer to the same question. It waits for the slowest."""
        if self.config.ranks == 1:
            return [own]
        self._round += 1
        self.board.set(f"answer {self._round} of {self.rank}", msgspec.msgpack.encode(own))
        keys = (f"answer {self._round} of {rank}" for rank in range(self.config.ranks))
        return [msgspec.msgpack.decode(self.board.get(key)) for key in keys]

    def layer_mates(self, on_gpu: bool) -> "Circle":
        size = self.config.tensor_parallel_size
        return self.circle("tensor", range(self.rank // size * size, self.rank // size * size + size), on_gpu)

    def pipeline(self, on_gpu: bool) -> "Circle":
        size = self.config.tensor_parallel_size
        return self.circle("pipeline", range(self.rank % size, self.config.ranks, size), on_gpu)

    def circle(self, purpose: str, ranks: Sequence[int], on_gpu: bool) -> "Circle":
        store = distributed.PrefixStore(f"{purpose} {ranks[0]}", self.board)
        if on_gpu:
            kind = distributed.ProcessGroupNCCL
            options = kind.Options()
        else:
            kind = distributed.ProcessGroupGloo
            options = kind._Options()
            options._devices = [kind.create_device(hostname=self._address)]
            options._threads = 1
        options._timeout = NEVER
        return Circle(kind(store, ranks.index(self.rank), len(ranks), options))


class Circle:
    """Some of the ranks. These only move bytes; a library's own sums would depend on the tensor's length."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend

    def gather(self, own: Tensor, of_all: Tensor) -> None:
        _finish(self._backend._allgather_base(of_all.view(-1), own.view(-1)))

    def deal(self, for_each: Tensor, from_each: Tensor) -> None:
        _finish(self._backend.alltoall_base(from_each.view(-1), for_each, [], [], distributed.AllToAllOptions()))

    def send(self, tensor: Tensor, receiver: int) -> None:
        _finish(self._backend.send([tensor], receiver, 0))

    def receive(self, tensor: Tensor, sender: int) -> None:
        _finish(self._backend.recv([tensor], sender, 0))


def _finish(work: Any) -> None:
    try:
        work.wait()
    except RuntimeError:
        time.sleep(BLAME_DELAY)  # a peer has died, and its end, not ours, should be the one that is reported
        raise
