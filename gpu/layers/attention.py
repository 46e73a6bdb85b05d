"""Grouped-query attention. Ranks split it by heads."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ...protocol.cache_kinds import CacheKind, Full
from ...protocol.errors import ConfigError
from ...protocol.model_info import CachedLayer, KeysAndValues, SplitSize
from ..buffers import Buffers
from ..kernels.interface import LayerCache, Matrix, Rows
from ..kernels.options import AttentionOptions, Gating
from .context import LoadContext
from .head_steps import HeadStep, NormAcrossHeads, NormOnEachHead, ProjectedHeads, ScaleByPosition, ValueNorm
from .image_rows import ImageRows
from .linear import Outputs, column_parallel, row_parallel, share
from .norm import NormSpec
from .rope import QueryScaling, Rope


class AttentionNames(NamedTuple):
    """Of the parts that some families call otherwise."""

    output: str = "o_proj"
    query_norm: str = "q_norm"
    key_norm: str = "k_norm"


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    hidden_size: int
    heads: int
    kv_heads: int
    head_dim: int
    cache_kind: CacheKind = field(default_factory=Full)
    rope: Rope | None  # without one, queries and keys are not rotated
    scale: float | None = None  # of the scores; the default is 1 / sqrt(head_dim)
    soft_cap: float | None = None  # on the scores
    sinks: bool = False  # whether each head has a learnt score that competes with those of the keys
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: NormSpec | None = None  # on each head's query and key
    norms_across_heads: bool = False  # whether `qk_norm` takes all heads as one vector instead
    value_norm_eps: float | None = None  # with one, each head's value goes through a norm that has no weights
    values_from_keys: bool = False  # whether that norm reads what `k_proj` gives, and there is no `v_proj`
    query_scaling: QueryScaling | None = None
    reads_shared_kv: bool = False  # whether it has only queries, and an earlier layer writes its cache
    output_gate: bool = False  # whether `q_proj` has, after each head's query, the sigmoid gates of its results
    names: AttentionNames = field(default_factory=AttentionNames)

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads or self.head_dim % 2 or not self.head_dim:
            raise ConfigError(
                f"config.json: {self.heads} heads of size {self.head_dim} cannot share {self.kv_heads} KV heads; "
                "correct it"
            )
        if self.rope:
            self.rope.rotated_dims(self.head_dim)  # which refuses a share that makes no whole pairs

    @property
    def cached_layer(self) -> CachedLayer:
        return CachedLayer(self.cache_kind, KeysAndValues(self.kv_heads, self.head_dim))

    @property
    def split_sizes(self) -> list[SplitSize]:
        return [
            SplitSize(f"{self.heads} heads", self.heads),
            SplitSize(f"{self.kv_heads} KV heads", self.kv_heads, may_be_shared=True),
        ]

    def load(self, context: LoadContext, name: str) -> "Attention | SharedKvAttention":
        if self.reads_shared_kv:
            return SharedKvAttention(context, name, self)
        return Attention(context, name, self, inputs=self.hidden_size)


class Attention:
    def __init__(self, context: LoadContext, name: str, spec: AttentionSpec, inputs: int) -> None:
        self.ops = context.ops
        self.rotations = context.rotations(spec.rope, spec.head_dim)
        cut = context.tensor_cut
        self.options = _options(context, name, spec)

        kv_cut = cut.within(spec.kv_heads)
        query_size = spec.heads * spec.head_dim
        kv_size = spec.kv_heads * spec.head_dim
        projections = [
            Outputs(f"{name}.q_proj", query_size * (1 + spec.output_gate), cut),
            Outputs(f"{name}.k_proj", kv_size, kv_cut),
        ]
        if not spec.values_from_keys:
            projections.append(Outputs(f"{name}.v_proj", kv_size, kv_cut))
        self.qkv_sizes = [query_size // cut.count, kv_size // kv_cut.count, kv_size // kv_cut.count]
        self.has_output_gate = spec.output_gate
        qkv = column_parallel(context, projections, inputs, spec.qkv_bias)
        if spec.output_gate:
            qkv = qkv.take(_gates_last(qkv.weight.shape[0], spec.heads // cut.count, spec.head_dim))
        self.qkv = self.ops.pack(*qkv)
        self.input_matrix = self.qkv
        self.output = _output_matrix(context, name, spec)
        self.steps = _steps_before_rope(context, name, spec)

    def __call__(self, x: Tensor, rows: Rows, cache: LayerCache, buffers: Buffers) -> Tensor:
        """Returns the heads' results, which the caller puts through `output`."""
        projected = buffers("qkv", len(x), max(self.qkv.outputs, sum(self.qkv_sizes)))
        qkv = projected[:, : sum(self.qkv_sizes)]
        attended = buffers("attended", len(x), self.qkv_sizes[0], self.ops.operand_dtype)
        self.ops.linear(x, self.qkv, projected[:, : self.qkv.outputs])
        for step in self.steps:
            step(ProjectedHeads(*qkv.split_with_sizes(self.qkv_sizes, dim=1)), rows, buffers)
        rotations = self.rotations
        if isinstance(rows, ImageRows) and rows.rope:
            rows.rope.by_row.apply(self.ops, qkv[:, : sum(self.qkv_sizes[:2])], cache.head_dim)
            rotations = rows.rope.unrotated
        if not self.has_output_gate:
            return self.ops.attention_for(self.output, qkv, rotations, self.options, rows, cache, attended)
        self.ops.attention_for(None, qkv, rotations, self.options, rows, cache, attended)
        self.ops.multiply(attended, projected[:, qkv.shape[1] :], attended, gating=Gating.SIGMOID)
        return attended


class SharedKvAttention:
    """Its own queries over the keys and values that an earlier layer has put into the cache."""

    def __init__(self, context: LoadContext, name: str, spec: AttentionSpec) -> None:
        self.ops = context.ops
        self.rotations = context.rotations(spec.rope, spec.head_dim)
        self.options = _options(context, name, spec)
        queries = Outputs(f"{name}.q_proj", spec.heads * spec.head_dim, context.tensor_cut)
        self.input_matrix = self.ops.pack(*column_parallel(context, [queries], spec.hidden_size, spec.qkv_bias))
        self.output = _output_matrix(context, name, spec)
        self.query_norm = spec.qk_norm.load(context, f"{name}.{spec.names.query_norm}") if spec.qk_norm else None

    def __call__(self, x: Tensor, rows: Rows, cache: LayerCache, buffers: Buffers) -> Tensor:
        """Returns the heads' results, which the caller puts through `output`."""
        queries = buffers("queries", len(x), self.input_matrix.outputs)
        attended = buffers("attended", len(x), self.input_matrix.outputs, self.ops.operand_dtype)
        self.ops.linear(x, self.input_matrix, queries)
        if self.query_norm:
            self.query_norm(queries, queries)
        self.ops.rotate(queries, cache.head_dim, self.rotations, rows)
        self.ops.attention(queries, self.options, rows, cache, attended)
        return attended


def _options(context: LoadContext, name: str, spec: AttentionSpec) -> AttentionOptions:
    sinks = context.vector(f"{name}.sinks", spec.heads)[share(context.tensor_cut, spec.heads)] if spec.sinks else None
    return AttentionOptions(spec.scale or spec.head_dim**-0.5, spec.soft_cap, sinks)


def _output_matrix(context: LoadContext, name: str, spec: AttentionSpec) -> Matrix:
    name = f"{name}.{spec.names.output}"
    inputs = spec.heads * spec.head_dim
    return context.ops.pack(
        *row_parallel(context, name, spec.hidden_size, inputs, context.tensor_cut, spec.output_bias)
    )


def _steps_before_rope(context: LoadContext, name: str, spec: AttentionSpec) -> list[HeadStep]:
    steps: list[HeadStep] = []
    if spec.value_norm_eps is not None:
        steps.append(ValueNorm(context, spec.head_dim, spec.value_norm_eps, spec.values_from_keys))
    query_norm = f"{name}.{spec.names.query_norm}"
    key_norm = f"{name}.{spec.names.key_norm}"
    if spec.qk_norm and spec.norms_across_heads:
        queries = Outputs(query_norm, spec.heads * spec.head_dim, context.tensor_cut)
        keys = Outputs(key_norm, spec.kv_heads * spec.head_dim, context.tensor_cut.within(spec.kv_heads))
        steps.append(NormAcrossHeads(context, spec.qk_norm, queries, keys))
    elif spec.qk_norm:
        steps.append(NormOnEachHead(context, spec.qk_norm, query_norm, key_norm))
    if spec.query_scaling:
        steps.append(ScaleByPosition(context, spec.query_scaling))
    return steps


def _gates_last(outputs: int, heads: int, head_dim: int) -> Tensor:
    """The order of outputs that moves the gates from among the queries to behind the keys and values."""
    gated_size = 2 * heads * head_dim
    queries, gates = torch.arange(gated_size).view(heads, 2, head_dim).unbind(1)
    return torch.cat([queries.flatten(), torch.arange(gated_size, outputs), gates.flatten()])
