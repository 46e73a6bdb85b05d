"""What attention may do to its queries, keys and values between their projection and RoPE. Each works in place."""

import math
from dataclasses import replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..buffers import Buffers
from ..kernels.interface import Rows
from .context import LoadContext
from .linear import WHOLE, Outputs, share
from .norm import NormSpec
from .rope import QueryScaling


class ProjectedHeads(NamedTuple):
    """This rank's."""

    queries: Tensor
    keys: Tensor
    values: Tensor


class HeadStep(Protocol):
    def __call__(self, heads: ProjectedHeads, rows: Rows, buffers: Buffers) -> None: ...


class NormOnEachHead:
    def __init__(self, context: LoadContext, spec: NormSpec, query_name: str, key_name: str) -> None:
        self.query_norm = spec.load(context, query_name)
        self.key_norm = spec.load(context, key_name)

    def __call__(self, heads: ProjectedHeads, rows: Rows, buffers: Buffers) -> None:
        self.query_norm(heads.queries, heads.queries)
        self.key_norm(heads.keys, heads.keys)


class NormAcrossHeads:
    """One norm over all heads' queries, and one over all their keys. So ranks must first pool their heads."""

    def __init__(self, context: LoadContext, spec: NormSpec, queries: Outputs, keys: Outputs) -> None:
        """`queries` and `keys` have the names of the norms."""
        self.ops = context.ops
        self.peers = context.peers
        self.query_norm = replace(spec, size=queries.size).load(context, queries.name)
        self.key_norm = replace(spec, size=keys.size).load(context, keys.name)
        self.sizes = [queries.size, keys.size]
        self.query_share = share(queries.cut, queries.size)
        self.key_share = share(keys.cut, keys.size)
        self.is_whole = queries.cut == WHOLE
        # Of several ranks that hold the same KV head, only the first may put it into the sum.
        self.contributes_keys = queries.cut.index % (queries.cut.count // keys.cut.count) == 0

    def __call__(self, heads: ProjectedHeads, rows: Rows, buffers: Buffers) -> None:
        if self.is_whole:
            self.query_norm(heads.queries, heads.queries)
            self.key_norm(heads.keys, heads.keys)
            return
        ops = self.ops
        pooled = buffers("pooled heads", len(heads.queries), sum(self.sizes))
        queries, keys = pooled.split_with_sizes(self.sizes, dim=1)
        ops.copy(buffers.zeros_like(pooled), pooled)
        with self.peers.summing(pooled, buffers):
            ops.copy(heads.queries, queries[:, self.query_share])
            if self.contributes_keys:
                ops.copy(heads.keys, keys[:, self.key_share])
        self.query_norm(queries, queries)
        self.key_norm(keys, keys)
        ops.copy(queries[:, self.query_share], heads.queries)
        ops.copy(keys[:, self.key_share], heads.keys)


class ValueNorm:
    """It has no weights. With `from_keys` it makes the values of the keys, and must come before their own norm."""

    def __init__(self, context: LoadContext, head_dim: int, eps: float, from_keys: bool) -> None:
        self.ops = context.ops
        self.ones = self.ops.device.put(torch.ones(head_dim))
        self.eps = eps
        self.from_keys = from_keys

    def __call__(self, heads: ProjectedHeads, rows: Rows, buffers: Buffers) -> None:
        self.ops.rms_norm(heads.keys if self.from_keys else heads.values, self.ones, self.eps, heads.values)


class ScaleByPosition:
    def __init__(self, context: LoadContext, scaling: QueryScaling) -> None:
        self.ops = context.ops
        period = scaling.original_max_position_embeddings
        periods = range(-(-context.positions // period))
        by_period = torch.tensor([1 + scaling.llama_4_scaling_beta * math.log(1 + passed) for passed in periods])
        self.factors = self.ops.device.put(by_period[torch.arange(context.positions) // period])

    def __call__(self, heads: ProjectedHeads, rows: Rows, buffers: Buffers) -> None:
        self.ops.scale_rows(heads.queries, self.factors, rows.positions)
