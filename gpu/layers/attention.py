"""Grouped-query attention. Ranks split it by heads."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ...protocol.cache_kinds import CacheKind, Full
from ...protocol.errors import ConfigError
from ...protocol.model_info import CachedLayer, KeysAndValues, SplitSize
from ..buffers import Buffers
from ..kernels.interface import LayerCache, Rows
from ..kernels.options import AttentionOptions, Gating
from .context import LoadContext
from .linear import Outputs, column_parallel, row_parallel, share
from .norm import NormSpec
from .rope import Rope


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
    output_gate: bool = False  # whether `q_proj` has, after each head's query, the sigmoid gates of its results
    names: AttentionNames = field(default_factory=AttentionNames)

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads or self.head_dim % 2 or not self.head_dim:
            raise ConfigError(
                f"config.json: {self.heads} heads of size {self.head_dim} cannot share {self.kv_heads} KV heads; "
                "correct it"
            )

    @property
    def cached_layer(self) -> CachedLayer:
        return CachedLayer(self.cache_kind, KeysAndValues(self.kv_heads, self.head_dim))

    @property
    def split_sizes(self) -> list[SplitSize]:
        return [
            SplitSize(f"{self.heads} heads", self.heads),
            SplitSize(f"{self.kv_heads} KV heads", self.kv_heads, may_be_shared=True),
        ]

    def load(self, context: LoadContext, name: str) -> "Attention":
        return Attention(context, name, self, inputs=self.hidden_size)


class Attention:
    def __init__(self, context: LoadContext, name: str, spec: AttentionSpec, inputs: int) -> None:
        self.ops = context.ops
        self.rotations = context.rotations(spec.rope, spec.head_dim)
        cut = context.tensor_cut
        sinks = context.vector(f"{name}.sinks", spec.heads)[share(cut, spec.heads)] if spec.sinks else None
        self.options = AttentionOptions(spec.scale or spec.head_dim**-0.5, spec.soft_cap, sinks)

        kv_cut = cut.within(spec.kv_heads)
        query_size = spec.heads * spec.head_dim
        kv_size = spec.kv_heads * spec.head_dim
        projections = [
            Outputs(f"{name}.q_proj", query_size * (1 + spec.output_gate), cut),
            Outputs(f"{name}.k_proj", kv_size, kv_cut),
            Outputs(f"{name}.v_proj", kv_size, kv_cut),
        ]
        self.qkv_sizes = [query_size // cut.count, kv_size // kv_cut.count, kv_size // kv_cut.count]
        self.has_output_gate = spec.output_gate
        qkv = column_parallel(context, projections, inputs, spec.qkv_bias)
        if spec.output_gate:
            qkv = qkv.take(_gates_last(qkv.weight.shape[0], spec.heads // cut.count, spec.head_dim))
        self.qkv = self.ops.pack(*qkv)
        self.input_matrix = self.qkv
        output = row_parallel(
            context, f"{name}.{spec.names.output}", spec.hidden_size, query_size, cut, spec.output_bias
        )
        self.output = self.ops.pack(*output)

        self.qk_norms = None
        if spec.qk_norm:
            query_norm = spec.qk_norm.load(context, f"{name}.{spec.names.query_norm}")
            self.qk_norms = query_norm, spec.qk_norm.load(context, f"{name}.{spec.names.key_norm}")

    def __call__(self, x: Tensor, rows: Rows, cache: LayerCache, buffers: Buffers) -> Tensor:
        """Returns the heads' results, which the caller puts through `output`."""
        projected = buffers("qkv", len(x), self.qkv.outputs)
        qkv = projected[:, : sum(self.qkv_sizes)]
        attended = buffers("attended", len(x), self.qkv_sizes[0], self.ops.operand_dtype)
        self.ops.linear(x, self.qkv, projected)
        if self.qk_norms:
            query_norm, key_norm = self.qk_norms
            queries, keys, _ = qkv.split_with_sizes(self.qkv_sizes, dim=1)
            query_norm(queries, queries)
            key_norm(keys, keys)
        if not self.has_output_gate:
            return self.ops.attention_for(self.output, qkv, self.rotations, self.options, rows, cache, attended)
        self.ops.attention_for(None, qkv, self.rotations, self.options, rows, cache, attended)
        self.ops.multiply(attended, projected[:, qkv.shape[1] :], attended, gating=Gating.SIGMOID)
        return attended


def _gates_last(outputs: int, heads: int, head_dim: int) -> Tensor:
    """The order of outputs that moves the gates from among the queries to behind the keys and values."""
    gated_size = 2 * heads * head_dim
    queries, gates = torch.arange(gated_size).view(heads, 2, head_dim).unbind(1)
    return torch.cat([queries.flatten(), torch.arange(gated_size, outputs), gates.flatten()])
