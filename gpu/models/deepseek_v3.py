"""DeepSeek V3 and R1, and Kimi K2: Llama's layer with latent attention, experts after the first few, and MTP."""

import math
from typing import Any

import torch
from torch import Tensor

from ...protocol.errors import ConfigError
from ..kernels.options import Experts, Scoring
from ..layers.activations import parse_activation
from ..layers.experts import MoeSpec
from ..layers.latent_attention import LatentAttentionSpec
from ..layers.mlp import MlpSpec
from ..layers.rope import PlainRope, Positive
from ..weights.gguf_weights import GgufWeights
from ..weights.quantised import unpack
from ..weights.stored import MatrixSource, Stored
from .gguf_config import GgufConfig
from .gguf_layout import EXPERT_NAMES, LAYER, SHARED_NAMES
from .llama import LlamaLayerSpec
from .spec import Count, Size

GGUF_MOE_NAMES = EXPERT_NAMES | {
    "blk.*.exp_probs_b.bias": f"{LAYER}.mlp.gate.e_score_correction_bias",
    "blk.*.ffn_gate_shexp": f"{LAYER}.mlp.shared_experts.gate_proj",
    "blk.*.ffn_up_shexp": f"{LAYER}.mlp.shared_experts.up_proj",
    "blk.*.ffn_down_shexp": f"{LAYER}.mlp.shared_experts.down_proj",
    "blk.*.nextn.enorm": f"{LAYER}.enorm",
    "blk.*.nextn.hnorm": f"{LAYER}.hnorm",
    "blk.*.nextn.eh_proj": f"{LAYER}.eh_proj",
    "blk.*.nextn.shared_head_norm": f"{LAYER}.shared_head.norm",
    "blk.*.nextn.embed_tokens": f"{LAYER}.embed_tokens",
    "blk.*.nextn.shared_head_head": f"{LAYER}.shared_head.head",
}
GGUF_ATTENTION_NAMES = {
    "blk.*.attn_q_a": f"{LAYER}.self_attn.q_a_proj",
    "blk.*.attn_q_a_norm": f"{LAYER}.self_attn.q_a_layernorm",
    "blk.*.attn_q_b": f"{LAYER}.self_attn.q_b_proj",
    "blk.*.attn_kv_a_mqa": f"{LAYER}.self_attn.kv_a_proj_with_mqa",
    "blk.*.attn_kv_a_norm": f"{LAYER}.self_attn.kv_a_layernorm",
    "blk.*.attn_kv_b": f"{LAYER}.self_attn.kv_b_proj",
    "blk.*.attn_k_b": f"{LAYER}.self_attn.k_b_proj",
    "blk.*.attn_v_b": f"{LAYER}.self_attn.v_b_proj",
}
GGUF_SCORING = {1: "softmax", 2: "sigmoid"}


class DeepseekMoeSpec(LlamaLayerSpec, frozen=True, kw_only=True):
    """For every family with DeepSeek's experts and MTP layer. It has yet to say what its attention is."""

    first_k_dense_replace: Count
    moe_layer_freq: Size = 1
    n_routed_experts: Count
    n_shared_experts: Count | None
    num_experts_per_tok: Size
    moe_intermediate_size: Size
    n_group: Size | None
    topk_group: Size | None
    norm_topk_prob: bool | None
    routed_scaling_factor: Positive
    scoring_func: str = "sigmoid"
    topk_method: str = "noaux_tc"

    num_nextn_predict_layers: Count

    def has_experts(self, layer: int) -> bool:
        return layer >= self.first_k_dense_replace and layer % self.moe_layer_freq == 0

    def mlp(self, layer: int) -> MlpSpec | MoeSpec:
        is_mtp = layer >= self.num_hidden_layers
        if not is_mtp and not self.has_experts(layer):
            return self.dense_mlp()
        if (self.scoring_func, self.topk_method) != ("sigmoid", "noaux_tc"):
            raise ConfigError(
                f"routing by {self.scoring_func!r} and {self.topk_method!r} is not supported; "
                "use a model whose scoring_func is 'sigmoid' and whose topk_method is 'noaux_tc'"
            )
        experts = Experts(
            count=self.n_routed_experts,
            chosen=self.num_experts_per_tok,
            size=self.moe_intermediate_size,
            scoring=Scoring.SIGMOID,
            groups=self.n_group or 1,
            kept_groups=self.topk_group or self.n_group or 1,
            normalised=bool(self.norm_topk_prob),
            scale=self.routed_scaling_factor,
        )
        return MoeSpec(
            hidden_size=self.hidden_size,
            experts=experts,
            activation=parse_activation(self.hidden_act),
            shared_size=(self.n_shared_experts or 0) * self.moe_intermediate_size,
        )

    @property
    def mtp_layers(self) -> int:
        return self.num_nextn_predict_layers

    @classmethod
    def config_from_gguf(cls, gguf: GgufConfig) -> dict[str, Any]:
        config = super().config_from_gguf(gguf)
        mtp_layers = gguf.get("nextn_predict_layers", Count, 0)
        has_correction = any(name.endswith(".exp_probs_b.bias") for name in gguf.tensors)
        scoring = gguf.get("expert_gating_func", Count, 0) or (2 if has_correction else 1)
        return config | {
            "num_hidden_layers": config["num_hidden_layers"] - mtp_layers,
            "num_nextn_predict_layers": mtp_layers,
            "first_k_dense_replace": gguf.get("leading_dense_block_count", Count, 0),
            "n_routed_experts": gguf.get("expert_count"),
            "n_shared_experts": gguf.get("expert_shared_count", Count),
            "num_experts_per_tok": gguf.get("expert_used_count"),
            "moe_intermediate_size": gguf.get("expert_feed_forward_length"),
            "n_group": gguf.get("expert_group_count", Count, 0) or None,
            "topk_group": gguf.get("expert_group_used_count", Count, 0) or None,
            "norm_topk_prob": gguf.get("expert_weights_norm", bool, False),
            "routed_scaling_factor": gguf.get("expert_weights_scale", float, 0) or 1.0,
            "scoring_func": GGUF_SCORING.get(scoring, f"expert_gating_func {scoring}"),
        }

    def rearrange_gguf(self, weights: GgufWeights) -> None:
        super().rearrange_gguf(weights)
        for layer in range(self.num_hidden_layers, self.num_hidden_layers + self.mtp_layers):
            for copy_of_the_models in ("embed_tokens", "shared_head.head"):
                weights.entries.pop(f"{self.layers_name}.{layer}.{copy_of_the_models}.weight", None)


class DeepseekV3Spec(DeepseekMoeSpec, frozen=True, kw_only=True):
    model_type = "deepseek_v3"
    extra_rope_keys = ("mscale_all_dim",)
    gguf_names = SHARED_NAMES | GGUF_MOE_NAMES | GGUF_ATTENTION_NAMES

    attention_bias: bool
    q_lora_rank: Size | None
    kv_lora_rank: Size
    qk_nope_head_dim: Size
    qk_rope_head_dim: Size
    v_head_dim: Size
    rope_interleave: bool | None

    def attention(self, layer: int) -> LatentAttentionSpec:
        return LatentAttentionSpec(
            hidden_size=self.hidden_size,
            heads=self.num_attention_heads,
            query_rank=self.q_lora_rank or 0,
            kv_rank=self.kv_lora_rank,
            plain_dim=self.qk_nope_head_dim,
            rope_dim=self.qk_rope_head_dim,
            value_dim=self.v_head_dim,
            rope=self.rope(layer),
            interleaved=bool(self.rope_interleave),
            scale=(self.qk_nope_head_dim + self.qk_rope_head_dim) ** -0.5 * self._yarn_temperature(layer),
            bias=self.attention_bias,
        )

    def _yarn_temperature(self, layer: int) -> float:
        """DeepSeek applies it to the whole score, since RoPE reaches only a part of that."""
        rope = self.rope(layer)
        factor = 1 if isinstance(rope, PlainRope) else max(rope.factor, 1)
        strength = self.rope_section(layer).get("mscale_all_dim", 0)
        try:
            return (1 + 0.1 * float(strength) * math.log(factor)) ** 2
        except (TypeError, ValueError):
            raise ConfigError(f"config.json: mscale_all_dim is {strength!r}, not a number; correct it") from None

    def true_anyway(self) -> dict[str, Any]:
        return super().true_anyway() | {
            "head_dim": self.qk_rope_head_dim,
            "qk_head_dim": self.qk_nope_head_dim + self.qk_rope_head_dim,
            "qkv_bias": self.attention_bias,
        }

    @classmethod
    def config_from_gguf(cls, gguf: GgufConfig) -> dict[str, Any]:
        config = super().config_from_gguf(gguf)
        if strength := gguf.get("rope.scaling.yarn_log_multiplier", float, 0) * 10:
            config["rope_parameters"] |= {"mscale": strength, "mscale_all_dim": strength}
        rope_dim = gguf.get("rope.dimension_count")
        # Newer files give the sizes of the cached entry under the plain keys.
        key_dim = gguf.get("attention.key_length_mla", Size, gguf.get("attention.key_length"))
        value_dim = gguf.get("attention.value_length_mla", Size, gguf.get("attention.value_length"))
        return config | {
            "q_lora_rank": gguf.get("attention.q_lora_rank", Count, 0) or None,
            "kv_lora_rank": gguf.get("attention.kv_lora_rank"),
            "qk_nope_head_dim": key_dim - rope_dim,
            "qk_rope_head_dim": rope_dim,
            "v_head_dim": value_dim,
        }

    def rearrange_gguf(self, weights: GgufWeights) -> None:
        super().rearrange_gguf(weights)
        for layer in range(self.num_hidden_layers + self.mtp_layers):
            name = f"{self.layers_name}.{layer}.self_attn"
            if f"{name}.k_b_proj.weight" in weights:
                self._join_keys_and_values(weights, name)

    def _join_keys_and_values(self, weights: GgufWeights, name: str) -> None:
        """The converter has split `kv_b_proj` in two, and transposed each head's part of the keys' half."""
        heads = self.num_attention_heads
        rank = self.kv_lora_rank
        per_head = self.qk_nope_head_dim + self.v_head_dim
        keys = weights.entry(f"{name}.k_b_proj.weight", heads * rank, self.qk_nope_head_dim)
        values = weights.entry(f"{name}.v_b_proj.weight", heads * self.v_head_dim, rank)
        del weights.entries[f"{name}.k_b_proj.weight"], weights.entries[f"{name}.v_b_proj.weight"]

        def read_head(stack: Tensor | Stored, head: int) -> Tensor:
            assert isinstance(stack, Stored)
            rows = stack.shape[0] // heads
            return unpack(stack[head * rows : (head + 1) * rows].plain.read()).float()

        def read(rows: slice, columns: slice) -> Tensor:
            needed = range(rows.start // per_head, -(-rows.stop // per_head))
            joined = torch.cat(
                [part for head in needed for part in (read_head(keys.value, head).T, read_head(values.value, head))]
            )
            skipped = needed.start * per_head
            return joined[rows.start - skipped : rows.stop - skipped, columns]

        joined = Stored.of(MatrixSource(heads * per_head, rank, None, read), keys.value.dtype)
        weights.entries[f"{name}.kv_b_proj.weight"] = keys._replace(value=joined)
