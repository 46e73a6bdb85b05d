"""Attention data parallelism, as a layer sees it: every rank has its own rows, and only the experts are split."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from ...protocol.parallel import Shard
from ..buffers import Buffers
from ..kernels.interface import Kernels
from .peers import AddExperts, Peers
from .process_group import ProcessGroup


class ExpertExchange(Peers):
    """All ranks' rows go to every rank, and each rank's experts make one term of the sum for each row.

    A row's owner adds the terms in the order of the ranks. Its own comes at its turn like any other, so the sum does
    not depend on who the owner is.
    """

    def __init__(self, shard: Shard, ops: Kernels, group: ProcessGroup, tokens_per_step: int) -> None:
        super().__init__(shard)
        self._ops = ops
        self._group = group
        self._count = shard.attention.count
        self._rows_per_round = -(-tokens_per_step // self._count)

    def add_experts(self, add: AddExperts, total: Tensor, inputs: Sequence[Tensor], buffers: Buffers) -> None:
        """It goes in rounds, so that the experts' buffers are no larger than without attention data parallelism."""
        assert buffers.rank_rows[self.shard.attention.index] == len(total)
        each = min(self._rows_per_round, buffers.capacity)
        shared = buffers.for_all_ranks(each * self._count)
        for first in range(0, max(buffers.rank_rows), each):
            counts = [min(max(rows - first, 0), each) for rows in buffers.rank_rows]
            ours = slice(first, first + each)
            gathered = [self._gather(f"input {number}", x[ours], counts, shared) for number, x in enumerate(inputs)]
            term = shared("term", sum(counts), total.shape[1])
            self._ops.copy(shared.zeros_like(term), term)
            add(term, *gathered, shared)
            terms = shared("terms", self._count * len(total[ours]), total.shape[1])
            self._ops.interpose(partial(self._add_terms, term, counts, terms, total[ours]))

    def _gather(self, name: str, local: Tensor, counts: list[int], shared: Buffers) -> Tensor:
        """An all-gather takes equally many rows of each rank, so this is an all-to-all of copies."""

        def gather() -> None:
            copies.view(self._count, *local.shape).copy_(local)
            self._group.exchange_rows(copies, [len(local)] * self._count, gathered, counts)

        copies = shared("copies", self._count * len(local), local.shape[1], local.dtype)
        gathered = shared(name, sum(counts), local.shape[1], local.dtype)
        self._ops.interpose(gather)
        return gathered

    def _add_terms(self, term: Tensor, counts: list[int], terms: Tensor, total: Tensor) -> None:
        self._group.exchange_rows(term, counts, terms, [len(total)] * self._count)
        by_rank = terms.view(self._count, *total.shape)
        self._ops.add_in_order(by_rank, by_rank[0])
        total.add_(by_rank[0])
