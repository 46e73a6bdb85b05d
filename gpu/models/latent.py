"""DeepSeek's latent attention. The pool holds one short entry per position; every head's key and value follow from it.

They are never made. The keys' matrix is absorbed into the queries, and the values' is applied after attention, to the
weighted sum of entries. Prefill takes this form too: expanding would be cheaper there, but would round differently.
"""

import torch
from msgspec import structs
from torch import Tensor

from ...protocol.model import Latent, ModelSpec
from ..kernels.interface import Kernels, LayerCache, Rows
from ..step.buffers import Buffers
from ..weights.tensors import Weights
from .layers import Norm

INNER_NORM_EPS = 1e-6  # whatever config.json says of the other norms


class LatentAttention:
    sole_reader = None  # several matrices read its input

    def __init__(self, ops: Kernels, weights: Weights, name: str, spec: ModelSpec, rotations: Tensor) -> None:
        assert spec.latent
        self.ops = ops
        self.rotations = rotations
        self.scale = spec.attention_scale
        self.latent, self.heads = latent, heads = spec.latent, spec.heads
        plain_dim = spec.head_dim - latent.rope_dim
        inner = structs.replace(spec, norm_eps=INNER_NORM_EPS)

        # One product compresses a row into its entry and, if the model does that, its queries.
        parts = {f"{name}.q_a_proj": latent.query_rank} if latent.query_rank else {}
        parts[f"{name}.kv_a_proj_with_mqa"] = spec.kv_width
        weight, bias = weights.joined(parts, spec.hidden_size, bias=spec.qkv_bias)
        order = _rotary_order(weight.shape[0], latent)
        self.compress = ops.pack(weight[order], None if bias is None else bias[order])
        self.entry_norm = Norm(ops, weights, f"{name}.kv_a_layernorm", latent.kv_rank, inner)
        self.query_norm = None
        if latent.query_rank:
            self.query_norm = Norm(ops, weights, f"{name}.q_a_layernorm", latent.query_rank, inner)

        source, inputs = ("q_b_proj", latent.query_rank) if latent.query_rank else ("q_proj", spec.hidden_size)
        queries = weights.matrix(f"{name}.{source}.weight", heads * spec.head_dim, inputs)
        by_head = torch.arange(heads)[:, None] * spec.head_dim + _rotary_order(spec.head_dim, latent)
        self.plain_queries = ops.pack(queries[by_head[:, :plain_dim].flatten()])
        self.rotary_queries = ops.pack(queries[by_head[:, plain_dim:].flatten()])

        each = plain_dim + latent.value_dim
        expand = weights.matrix(f"{name}.kv_b_proj.weight", heads * each, latent.kv_rank).plain
        self.absorb = ops.pack_stack(heads, lambda head: expand[head * each :][:plain_dim].T)
        self.values = ops.pack_stack(heads, lambda head: expand[head * each :][plain_dim:each])
        parts = {f"{name}.o_proj": spec.hidden_size}
        self.output = weights.linear(parts, heads * latent.value_dim, bias=spec.output_bias)

    def __call__(self, x: Tensor, rows: Rows, cache: LayerCache, buffers: Buffers) -> Tensor:
        """Returns the heads' results, to go through `output`."""
        ops = self.ops
        count = len(x)
        operand = self.ops.operand_dtype
        query_rank = self.latent.query_rank
        kv_rank = self.latent.kv_rank
        compressed = buffers("compressed", count, self.compress.outputs)
        plain = buffers("plain queries", count, self.plain_queries.outputs, operand)
        rotary = buffers("rotary queries", count, self.rotary_queries.outputs)
        absorbed = buffers("absorbed queries", count, self.heads * kv_rank)
        mixed = buffers("mixed entries", count, self.heads * kv_rank, operand)
        attended = buffers("attended", count, self.heads * self.latent.value_dim, operand)

        ops.linear(x, self.compress, compressed)
        entries = compressed[:, query_rank:]
        self.entry_norm(entries[:, :kv_rank], entries[:, :kv_rank])
        if self.query_norm:
            x = self.query_norm(compressed[:, :query_rank], buffers("compressed queries", count, query_rank, operand))
        ops.linear(x, self.plain_queries, plain)
        ops.linear(x, self.rotary_queries, rotary)
        ops.linear_per_head(plain, self.absorb, absorbed)
        ops.rotate_and_store_latent(rotary, entries, self.rotations, rows, cache)
        ops.latent_attention(absorbed, rotary, self.scale, rows, cache, mixed)
        ops.linear_per_head(mixed, self.values, attended)
        return attended


def _rotary_order(size: int, latent: Latent) -> Tensor:
    """The kernels' RoPE pairs the halves of what it rotates. Reordering outputs so leaves every score as it was."""
    plain, rotary = torch.arange(size).split_with_sizes([size - latent.rope_dim, latent.rope_dim])
    return torch.cat([plain, rotary[0::2], rotary[1::2]] if latent.interleaved else [plain, rotary])
