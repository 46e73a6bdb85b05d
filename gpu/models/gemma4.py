"""Gemma 4's text model. Its full-attention layers have fewer and larger KV heads than those with a window.

The large models may have experts beside the MLP. In the small ones, the later layers read the KV cache of earlier
ones, and each layer gets an embedding of its own.
"""

import re
from typing import Any

from msgspec import Struct
from torch import Tensor

from ...protocol.errors import ConfigError
from ..buffers import Buffers
from ..kernels.interface import Rows
from ..kernels.options import Experts
from ..layers.activations import parse_activation, parse_plain_activation
from ..layers.attention import AttentionSpec
from ..layers.context import LoadContext
from ..layers.experts import ExpertRouter, MoeSpec, RoutedExperts
from ..layers.linear import replicated
from ..layers.mlp import MlpSpec
from ..layers.rope import Positive
from .decoder import padded
from .gemma3 import Gemma3Layer
from .interface import Layer, Prologue
from .spec import FULL_ATTENTION, Count, LayerPart, ModelSpec, Size

KV_TENSOR = re.compile(r"\.layers\.(\d+)\.self_attn\.[kv]_")


class HeadOverrides(Struct, frozen=True, forbid_unknown_fields=True):
    """An entry of `per_layer_config`."""

    head_dim: Size | None = None
    num_key_value_heads: Size | None = None


class Gemma4Spec(ModelSpec, frozen=True, kw_only=True):
    model_type = "gemma4_text"
    rotates_part_of_heads = True
    keys_read_as_given = "global_head_dim", "num_global_key_value_heads", "per_layer_config"

    head_dim: Size
    hidden_activation: str
    attention_bias: bool
    attention_k_eq_v: bool
    sliding_window: Size
    layer_types: list[str] | None
    use_bidirectional_attention: str | None
    final_logit_softcapping: Positive | None
    # Google's files give the heads of the full-attention layers by the first two keys, and transformers' by the third.
    global_head_dim: Size = 512
    num_global_key_value_heads: Size | None = None
    per_layer_config: dict[int, HeadOverrides] | None = None

    num_kv_shared_layers: Count
    use_double_wide_mlp: bool  # in the layers that read another's KV
    hidden_size_per_layer_input: Count
    vocab_size_per_layer_input: Count

    enable_moe_block: bool
    num_experts: Size | None
    top_k_experts: Size | None
    moe_intermediate_size: Size | None

    def __post_init__(self) -> None:
        if self.use_bidirectional_attention not in (None, "vision"):
            raise ValueError(
                f"use_bidirectional_attention is {self.use_bidirectional_attention!r}, which is not causal"
            )
        if self.hidden_size_per_layer_input and self.vocab_size_per_layer_input < self.vocab_size:
            raise ValueError("vocab_size_per_layer_input is less than vocab_size")

    def layer_type(self, layer: int) -> str:
        return self.listed_layer_type(self.layer_types or [], layer)

    def cache_owner(self, layer: int) -> int:
        """The last `num_kv_shared_layers` read the cache of the last layer of their type before them."""
        first_shared = self.num_hidden_layers - self.num_kv_shared_layers
        if layer < first_shared:
            return layer
        alike = [earlier for earlier in range(first_shared) if self.layer_type(earlier) == self.layer_type(layer)]
        if not alike or self._heads(alike[-1]) != self._heads(layer):
            raise ConfigError(
                f"config.json: with num_kv_shared_layers {self.num_kv_shared_layers}, no layer writes the KV that "
                f"layer {layer} would read; correct it"
            )
        return alike[-1]

    def _heads(self, layer: int) -> tuple[int, int]:
        """How many KV heads the layer has, and their size."""
        if self.per_layer_config is not None:
            overrides = self.per_layer_config.get(layer, HeadOverrides())
        elif self.layer_type(layer) == FULL_ATTENTION:
            kv_heads = self.num_global_key_value_heads if self.attention_k_eq_v else None
            overrides = HeadOverrides(self.global_head_dim, kv_heads)
        else:
            overrides = HeadOverrides()
        usual_kv_heads = self.num_key_value_heads or self.num_attention_heads
        return overrides.num_key_value_heads or usual_kv_heads, overrides.head_dim or self.head_dim

    def attention(self, layer: int) -> AttentionSpec:
        kv_heads, head_dim = self._heads(layer)
        return AttentionSpec(
            hidden_size=self.hidden_size,
            heads=self.num_attention_heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            cache_kind=self.cache_kind(layer, self.sliding_window),
            rope=self.rope(layer),
            scale=1.0,
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
            qk_norm=self.norm(head_dim),
            value_norm_eps=self.rms_norm_eps,
            values_from_keys=self.attention_k_eq_v and self.layer_type(layer) == FULL_ATTENTION,
            reads_shared_kv=self.cache_owner(layer) != layer,
        )

    def mlp(self, layer: int) -> MlpSpec:
        is_wide = self.use_double_wide_mlp and self.cache_owner(layer) != layer
        return MlpSpec(
            hidden_size=self.hidden_size,
            intermediate_size=self.intermediate_size * (2 if is_wide else 1),
            activation=parse_activation(self.hidden_activation),
        )

    @property
    def experts_beside_mlp(self) -> MoeSpec | None:
        if not self.enable_moe_block:
            return None
        if not (self.num_experts and self.top_k_experts and self.moe_intermediate_size):
            raise ConfigError(
                "config.json: enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size; correct it"
            )
        experts = Experts(count=self.num_experts, chosen=self.top_k_experts, size=self.moe_intermediate_size)
        return MoeSpec(
            hidden_size=self.hidden_size, experts=experts, activation=parse_activation(self.hidden_activation)
        )

    def layer_parts(self, layer: int) -> list[LayerPart]:
        experts = self.experts_beside_mlp
        return super().layer_parts(layer) + ([experts] if experts else [])

    def load_layer(self, context: LoadContext, name: str, layer: int) -> Layer:
        return Gemma4Layer(context, name, self, layer)

    def load_prologue(self, context: LoadContext, embeddable_ids: int) -> Prologue | None:
        return PerLayerEmbeddings(context, self, embeddable_ids) if self.hidden_size_per_layer_input else None

    @property
    def embedding_scale(self) -> float:
        return float(self.hidden_size**0.5)

    @property
    def logit_soft_cap(self) -> float | None:
        return self.final_logit_softcapping

    @property
    def why_no_pipeline(self) -> str | None:
        by_embeddings = "each of its layers reads the embeddings" if self.hidden_size_per_layer_input else None
        return super().why_no_pipeline or by_embeddings

    def is_idle_tensor(self, name: str, drafts_by_mtp: bool) -> bool:
        """Google's files have matrices for keys and values even in the layers that read another's."""
        match = KV_TENSOR.search(name)
        return bool(match and self.num_hidden_layers - self.num_kv_shared_layers <= int(match[1]))

    def true_anyway(self) -> dict[str, Any]:
        return super().true_anyway() | {"hidden_act": self.hidden_activation}


class Gemma4Layer(Gemma3Layer):
    """It may add experts and an input of its own. A learnt factor then scales the whole state."""

    def __init__(self, context: LoadContext, name: str, spec: Gemma4Spec, layer: int) -> None:
        super().__init__(context, name, spec, layer, spec.mlp(layer))
        self.factor = context.vector(f"{name}.layer_scalar", 1)
        experts = spec.experts_beside_mlp
        self.experts = ExpertsBesideMlp(context, name, spec, experts) if experts else None
        self.own_input = PerLayerInput(context, name, spec, layer) if spec.hidden_size_per_layer_input else None

    def add_mlp_result(self, update: Tensor, hidden: Tensor, buffers: Buffers) -> None:
        if self.experts:
            self.experts.join(update, hidden, buffers)
        super().add_mlp_result(update, hidden, buffers)
        if self.own_input:
            self.own_input.add_to(hidden, buffers)
        self.ops.scale_rows(hidden, self.factor)


class ExpertsBesideMlp:
    """The router and the experts each normalise the state in their own way, and each expert has a learnt factor."""

    def __init__(self, context: LoadContext, name: str, spec: Gemma4Spec, moe: MoeSpec) -> None:
        self.ops = context.ops
        self.peers = context.peers
        self.eps = spec.rms_norm_eps
        size = spec.hidden_size
        self.router_norm_weight = context.vector(f"{name}.router.scale", size) * size**-0.5
        self.router = ExpertRouter(context, f"{name}.router.proj", moe, factors=f"{name}.router.per_expert_scale")
        self.experts = RoutedExperts(context, f"{name}.experts", moe, self.router)
        norm = spec.norm(size)
        self.after_dense = norm.load(context, f"{name}.post_feedforward_layernorm_1")
        self.before_experts = norm.load(context, f"{name}.pre_feedforward_layernorm_2")
        self.after_experts = norm.load(context, f"{name}.post_feedforward_layernorm_2")

    def join(self, update: Tensor, hidden: Tensor, buffers: Buffers) -> None:
        """`update` is the dense MLP's result. It becomes the sum of that and the experts', each after a norm."""
        ops = self.ops
        normed = buffers("normed", len(hidden), hidden.shape[1], ops.operand_dtype)
        mixed = buffers("mixed experts", len(hidden), hidden.shape[1])

        ops.rms_norm(hidden, self.router_norm_weight, self.eps, normed)
        router_logits = self.router.logits(normed, buffers)
        ops.copy(buffers.zeros_like(mixed), mixed)
        with self.peers.summing(mixed, buffers):
            self.experts.add_to(mixed, self.before_experts(hidden, normed), router_logits, buffers)
        self.after_dense(update, update)
        self.after_experts(mixed, update, add=True)


class PerLayerEmbeddings:
    """Makes each layer's own input: a second embedding of the token, plus a projection of the first."""

    def __init__(self, context: LoadContext, spec: Gemma4Spec, embeddable_ids: int) -> None:
        self.ops = context.ops
        self.spec = spec
        size = spec.hidden_size_per_layer_input
        width = spec.num_hidden_layers * size
        table = context.weights.matrix("model.embed_tokens_per_layer.weight", spec.vocab_size_per_layer_input, width)
        self.table = self.ops.pack_embedding(padded(table, embeddable_ids))
        self.projection = replicated(context, "model.per_layer_model_projection", width, spec.hidden_size)
        # The sum of the two is divided by the root of 2, so each of its terms is.
        self.table_scale = (size / 2) ** 0.5
        self.norm_weight = context.vector("model.per_layer_projection_norm.weight", size) * 2**-0.5
        # The projection is divided by the root of the hidden size before its norm. That only enlarges epsilon.
        self.eps = spec.rms_norm_eps * spec.hidden_size

    def __call__(self, tokens: Tensor, rows: Rows, hidden: Tensor, buffers: Buffers) -> None:
        ops = self.ops
        inputs = _per_layer_inputs(self.spec, len(hidden), buffers)
        operand = buffers("normed", len(hidden), hidden.shape[1], ops.operand_dtype)
        projected = buffers("projected embeddings", len(hidden), self.projection.outputs)
        ops.embed(tokens, rows, self.table, self.table_scale, inputs)
        ops.copy(hidden, operand)
        ops.linear(operand, self.projection, projected)
        ops.rms_norm(projected, self.norm_weight, self.eps, inputs, add=True)


class PerLayerInput:
    """Adds a layer's own input to the state, through a gate that the state opens. Every rank holds all of it."""

    def __init__(self, context: LoadContext, name: str, spec: Gemma4Spec, layer: int) -> None:
        self.ops = context.ops
        self.spec = spec
        size = spec.hidden_size_per_layer_input
        self.columns = slice(layer * size, (layer + 1) * size)
        self.activation = parse_plain_activation(spec.hidden_activation)
        self.gate = replicated(context, f"{name}.per_layer_input_gate", size, spec.hidden_size)
        self.projection = replicated(context, f"{name}.per_layer_projection", spec.hidden_size, size)
        self.norm = spec.norm(spec.hidden_size).load(context, f"{name}.post_per_layer_input_norm")

    def add_to(self, hidden: Tensor, buffers: Buffers) -> None:
        ops = self.ops
        own_input = _per_layer_inputs(self.spec, len(hidden), buffers)[:, self.columns]
        operand = buffers("normed", len(hidden), hidden.shape[1], ops.operand_dtype)
        gates = buffers("input gates", len(hidden), self.gate.outputs)
        gated = buffers("gated input", len(hidden), self.gate.outputs, ops.operand_dtype)
        update = buffers("update", len(hidden), hidden.shape[1])
        ops.copy(hidden, operand)
        ops.linear(operand, self.gate, gates)
        ops.activate(gates, self.activation, gates)
        ops.multiply(gates, own_input, gated)
        ops.linear(gated, self.projection, update)
        self.norm(update, hidden, add=True)


def _per_layer_inputs(spec: Gemma4Spec, rows: int, buffers: Buffers) -> Tensor:
    """All layers' own inputs, side by side."""
    return buffers("per-layer inputs", rows, spec.num_hidden_layers * spec.hidden_size_per_layer_input)
