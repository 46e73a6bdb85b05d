"""What a layer needs of the ranks that hold its other parts."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from ...protocol.parallel import Shard
from ..buffers import Buffers
from ..kernels.interface import Kernels, Matrix, Routes
from .process_group import ProcessGroup

SCRATCH = 2**24  # floats
SMALL = 2**16  # up to so many, one exchange of everything is quicker than two that move less
AddExperts = Callable[..., None]  # takes a total, then the inputs for its rows, then buffers


class Peers:
    """This base class is for a layer that is whole."""

    def __init__(self, shard: Shard = Shard()) -> None:  # noqa: B008
        self.shard = shard

    def summing(self, total: Tensor, buffers: Buffers) -> contextlib.AbstractContextManager[None]:
        """Within this, each rank adds its part to `total`, or sets it. Afterwards all have the sum."""
        return contextlib.nullcontext()

    def add_experts(self, add: AddExperts, total: Tensor, inputs: Sequence[Tensor], buffers: Buffers) -> None:
        """`add` runs this rank's experts, on any rows."""
        add(total, *inputs, buffers)

    def keep_local_experts(self, ops: Kernels, routes: Routes, results: Tensor) -> None:
        """The choices of other ranks' experts are not computed here, and count as zero."""

        def keep() -> None:
            ops.keep_experts(routes.batches, local)
            results.zero_()

        if len(local := self.shard.experts.of(len(routes.batches))) < len(routes.batches):
            ops.interpose(keep)

    def logits(self, ops: Kernels, x: Tensor, head: Matrix, out: Tensor, buffers: Buffers) -> None:
        """`head` has this rank's `vocabulary`."""
        ops.linear(x, head, out)

    def vocabulary(self, size: int, rank: int | None = None) -> slice:
        """All are equally long, so the last may overlap the one before."""
        width = -(-size // self.shard.tensor.count)
        first = min((self.shard.tensor.index if rank is None else rank) * width, size - width)
        return slice(first, first + width)


class TensorPeers(Peers):
    def __init__(self, shard: Shard, ops: Kernels, group: ProcessGroup) -> None:
        super().__init__(shard)
        self._ops = ops
        self._group = group
        self._count = shard.tensor.count
        self._scratch = ops.device.zeros([SCRATCH], torch.float32)

    @contextlib.contextmanager
    def summing(self, total: Tensor, buffers: Buffers) -> Iterator[None]:
        if self.shard.tensor.index:  # what it held before must count once
            self._ops.copy(buffers.zeros_like(total), total)
        yield
        self._ops.interpose(partial(self._sum, total.view(-1)))

    def _sum(self, total: Tensor) -> None:
        """Each value is added up in the order of the ranks, whichever of them does it."""
        for values in total.split(SCRATCH // self._count):
            scattered = len(values) // self._count * self._count if len(values) > SMALL and self._count > 2 else 0
            if scattered:
                self._group.all_to_all(values[:scattered], parts := self._parts(scattered // self._count))
                self._ops.add_in_order(parts, parts[0])
                self._group.all_gather(parts[0], values[:scattered])
            if len(rest := values[scattered:]):
                self._group.all_gather(rest, parts := self._parts(len(rest)))
                self._ops.add_in_order(parts, rest)

    def logits(self, ops: Kernels, x: Tensor, head: Matrix, out: Tensor, buffers: Buffers) -> None:
        def join() -> None:
            at_once = SCRATCH // (self._count * head.outputs)
            for local_rows, rows in zip(local.split(at_once), out.split(at_once), strict=True):
                self._group.all_gather(local_rows, parts := self._parts(local_rows.numel()))
                for rank, part in enumerate(parts):
                    rows[:, self.vocabulary(out.shape[1], rank)] = part.view_as(local_rows)

        ops.linear(x, head, local := buffers("logits of this rank", len(x), head.outputs))
        ops.interpose(join)

    def _parts(self, length: int) -> Tensor:
        return self._scratch[: self._count * length].view(self._count, length)
