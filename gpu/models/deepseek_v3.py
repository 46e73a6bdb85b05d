"""DeepSeek V3 and R1: Llama's layer with latent attention, experts after the first few layers, and an MTP layer."""

import math
from typing import Any

from ...protocol.errors import ConfigError
from ..kernels.options import Experts, Scoring
from ..layers.experts import MoeSpec
from ..layers.latent_attention import LatentAttentionSpec
from ..layers.mlp import MlpSpec
from ..layers.rope import PlainRope, Positive
from .llama import LlamaLayerSpec
from .spec import Count, Size, parse_activation


class DeepseekV3Spec(LlamaLayerSpec, frozen=True, kw_only=True):
    model_type = "deepseek_v3"
    extra_rope_keys = ("mscale_all_dim",)

    attention_bias: bool
    q_lora_rank: Size | None
    kv_lora_rank: Size
    qk_nope_head_dim: Size
    qk_rope_head_dim: Size
    v_head_dim: Size
    rope_interleave: bool | None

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

    def mlp(self, layer: int) -> MlpSpec | MoeSpec:
        is_mtp = layer >= self.num_hidden_layers
        if not is_mtp and (layer < self.first_k_dense_replace or layer % self.moe_layer_freq):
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

    def true_anyway(self) -> dict[str, Any]:
        return super().true_anyway() | {
            "head_dim": self.qk_rope_head_dim,
            "qk_head_dim": self.qk_nope_head_dim + self.qk_rope_head_dim,
            "qkv_bias": self.attention_bias,
        }
