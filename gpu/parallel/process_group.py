"""Collectives and point-to-point transfers among some of the ranks."""

import time
from typing import Any

import torch
from torch import Tensor

distributed: Any = torch.distributed  # which back ends it has depends on the build
BLAME_DELAY = 2.0


class ProcessGroup:
    """There is no all-reduce, because the order of a library's sums depends on the tensor's length."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend

    def all_gather(self, local: Tensor, gathered: Tensor) -> None:
        _wait_for(self._backend._allgather_base(gathered.view(-1), local.view(-1)))

    def all_to_all(self, for_each: Tensor, from_each: Tensor) -> None:
        _wait_for(self._backend.alltoall_base(from_each.view(-1), for_each, [], [], distributed.AllToAllOptions()))

    def exchange_rows(self, outgoing: Tensor, sent: list[int], incoming: Tensor, received: list[int]) -> None:
        """An all-to-all in which so many rows go to each rank, and so many come from each."""
        options = distributed.AllToAllOptions()
        _wait_for(self._backend.alltoall_base(incoming, outgoing, received, sent, options))

    def send(self, tensor: Tensor, receiver: int) -> None:
        _wait_for(self._backend.send([tensor], receiver, 0))

    def receive(self, tensor: Tensor, sender: int) -> None:
        _wait_for(self._backend.recv([tensor], sender, 0))


def _wait_for(work: Any) -> None:
    try:
        work.wait()
    except RuntimeError:
        time.sleep(BLAME_DELAY)  # a peer has died, and its end, not ours, should be the one that is reported
        raise
