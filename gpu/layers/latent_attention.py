"""DeepSeek's latent attention. The pool holds one short entry per position; every head's key and value follow from it.

They are never made. The keys' matrix is absorbed into the queries, and the values' is applied after attention, to the
weighted sum of entries. Prefill takes this form too: expanding would be cheaper there, but would round differently.

Ranks split it by heads. Each of them computes and caches the whole entry.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...protocol.cache_kinds import Full
from ...protocol.errors import ConfigError
from ...protocol.model_info import CachedLayer, LatentEntry, SplitSize
from ..buffers import Buffers
from ..kernels.interface import LayerCache, Rows
from .context import LoadContext
from .linear import Outputs, column_parallel, row_parallel, share
from .norm import NormSpec
from .rope import Rope

INNER_NORM_EPS = 1e-6  # whatever config.json says of the other norms


@dataclass(frozen=True, kw_only=True)
class LatentAttentionSpec:
    hidden_size: int
    heads: int
    query_rank: int  # 0 if the queries are not compressed
    kv_rank: int  # an entry is so many values, and then a rotary key
    plain_dim: int  # the start of each head's query and key, which is not rotated
    rope_dim: int  # their end, which is
    value_dim: int
    rope: Rope
    interleaved: bool  # whether RoPE pairs neighbours, not the two halves
    scale: float  # of the scores
    bias: bool

    def __post_init__(self) -> None:
        if self.rope_dim % 2:
            raise ConfigError(f"config.json: qk_rope_head_dim is {self.rope_dim}, but RoPE turns pairs; correct it")

    @property
    def entry_size(self) -> int:
        return self.kv_rank + self.rope_dim

    @property
    def cached_layer(self) -> CachedLayer:
        return CachedLayer(Full(), LatentEntry(self.entry_size))

    @property
    def split_sizes(self) -> list[SplitSize]:
        return [SplitSize(f"{self.heads} heads", self.heads)]

    def load(self, context: LoadContext, name: str) -> "LatentAttention":
        return LatentAttention(context, name, self)


class LatentAttention:
    input_matrix = None  # several matrices read its input

    def __init__(self, context: LoadContext, name: str, spec: LatentAttentionSpec) -> None:
        self.ops = context.ops
        self.spec = spec
        self.rotations = context.rotations(spec.rope, spec.rope_dim)
        self.heads = spec.heads // context.tensor_cut.count
        self._load_compression(context, name)
        self._load_queries(context, name)
        self._load_keys_and_values(context, name)
        inputs = spec.heads * spec.value_dim
        output = row_parallel(context, f"{name}.o_proj", spec.hidden_size, inputs, context.tensor_cut, spec.bias)
        self.output = self.ops.pack(*output)

    def _load_compression(self, context: LoadContext, name: str) -> None:
        """One matmul compresses a row into its entry and, if the model does that, its queries."""
        spec = self.spec
        layers = [Outputs(f"{name}.q_a_proj", spec.query_rank)] if spec.query_rank else []
        layers.append(Outputs(f"{name}.kv_a_proj_with_mqa", spec.entry_size))
        weight, bias = column_parallel(context, layers, spec.hidden_size, spec.bias)
        order = _rotary_order(weight.shape[0], spec)
        self.compress = self.ops.pack(weight[order], None if bias is None else bias[order])
        self.entry_norm = NormSpec(spec.kv_rank, INNER_NORM_EPS).load(context, f"{name}.kv_a_layernorm")
        self.query_norm = None
        if spec.query_rank:
            self.query_norm = NormSpec(spec.query_rank, INNER_NORM_EPS).load(context, f"{name}.q_a_layernorm")

    def _load_queries(self, context: LoadContext, name: str) -> None:
        spec = self.spec
        head_dim = spec.plain_dim + spec.rope_dim
        projection = "q_b_proj" if spec.query_rank else "q_proj"
        outputs = Outputs(f"{name}.{projection}", spec.heads * head_dim, context.tensor_cut)
        queries = column_parallel(context, [outputs], spec.query_rank or spec.hidden_size).weight
        by_head = torch.arange(self.heads)[:, None] * head_dim + _rotary_order(head_dim, spec)
        self.plain_queries = self.ops.pack(queries[by_head[:, : spec.plain_dim].flatten()])
        self.rotary_queries = self.ops.pack(queries[by_head[:, spec.plain_dim :].flatten()])

    def _load_keys_and_values(self, context: LoadContext, name: str) -> None:
        """One matrix would expand an entry into each head's key, and then its value."""
        spec = self.spec
        per_head = spec.plain_dim + spec.value_dim
        whole = context.weights.matrix(f"{name}.kv_b_proj.weight", spec.heads * per_head, spec.kv_rank)
        expand = whole[share(context.tensor_cut, spec.heads * per_head)].plain
        by_head = [expand[head * per_head : (head + 1) * per_head] for head in range(self.heads)]
        self.absorb = self.ops.pack_stack(self.heads, lambda head: by_head[head][: spec.plain_dim].T)
        self.values = self.ops.pack_stack(self.heads, lambda head: by_head[head][spec.plain_dim :])

    def __call__(self, x: Tensor, rows: Rows, cache: LayerCache, buffers: Buffers) -> Tensor:
        """Returns the heads' results, which the caller puts through `output`."""
        ops = self.ops
        count = len(x)
        operand = self.ops.operand_dtype
        query_rank = self.spec.query_rank
        kv_rank = self.spec.kv_rank
        compressed = buffers("compressed", count, self.compress.outputs)
        plain = buffers("plain queries", count, self.plain_queries.outputs, operand)
        rotary = buffers("rotary queries", count, self.rotary_queries.outputs)
        absorbed = buffers("absorbed queries", count, self.heads * kv_rank)
        mixed = buffers("mixed entries", count, self.heads * kv_rank, operand)
        attended = buffers("attended", count, self.heads * self.spec.value_dim, operand)

        ops.linear(x, self.compress, compressed)
        entries = compressed[:, query_rank:]
        self.entry_norm(entries[:, :kv_rank], entries[:, :kv_rank])
        if self.query_norm:
            x = self.query_norm(compressed[:, :query_rank], buffers("compressed queries", count, query_rank, operand))
        ops.linear(x, self.plain_queries, plain)
        ops.linear(x, self.rotary_queries, rotary)
        ops.linear_per_head(plain, self.absorb, absorbed)
        ops.rotate_and_store_latent(rotary, entries, self.rotations, rows, cache)
        ops.latent_attention(absorbed, rotary, self.spec.scale, rows, cache, mixed)
        ops.linear_per_head(mixed, self.values, attended)
        return attended


def _rotary_order(size: int, spec: LatentAttentionSpec) -> Tensor:
    """The kernels' RoPE pairs the halves of what it rotates. Reordering outputs so leaves every score as it was."""
    plain, rotary = torch.arange(size).split_with_sizes([size - spec.rope_dim, spec.rope_dim])
    return torch.cat([plain, rotary[0::2], rotary[1::2]] if spec.interleaved else [plain, rotary])
