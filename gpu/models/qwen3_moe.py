"""Qwen3-MoE: Qwen3's attention, with experts in most layers. A sliding window holds for all layers or for none."""

from dataclasses import replace
from typing import Any

from ..kernels.options import Experts
from ..layers.activations import parse_activation
from ..layers.attention import AttentionSpec
from ..layers.experts import MoeSpec
from ..layers.mlp import MlpSpec
from .gguf_config import GgufConfig
from .gguf_layout import EXPERT_NAMES, SHARED_NAMES
from .llama import LlamaLikeSpec
from .spec import FULL_ATTENTION, SLIDING_ATTENTION, Count, Size


class Qwen3MoeSpec(LlamaLikeSpec, frozen=True, kw_only=True):
    model_type = "qwen3_moe"
    gguf_names = SHARED_NAMES | EXPERT_NAMES

    attention_bias: bool
    sliding_window: Size | None
    use_sliding_window: bool  # without it, transformers drops the window
    num_local_experts: Count
    num_experts_per_tok: Size
    moe_intermediate_size: Size
    norm_topk_prob: bool | None
    decoder_sparse_step: Size
    mlp_only_layers: list[int] | None

    def layer_type(self, layer: int) -> str:
        return SLIDING_ATTENTION if self.sliding_window else FULL_ATTENTION

    def attention(self, layer: int) -> AttentionSpec:
        attention = super().attention(layer)
        return replace(
            attention,
            cache_kind=self.cache_kind(layer, self.sliding_window),
            qk_norm=self.norm(attention.head_dim),
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
        )

    def mlp(self, layer: int) -> MlpSpec | MoeSpec:
        is_dense = layer in (self.mlp_only_layers or ()) or (layer + 1) % self.decoder_sparse_step
        if is_dense or not self.num_local_experts:
            return self.dense_mlp()
        experts = Experts(
            count=self.num_local_experts,
            chosen=self.num_experts_per_tok,
            size=self.moe_intermediate_size,
            normalised=bool(self.norm_topk_prob),
        )
        return MoeSpec(hidden_size=self.hidden_size, experts=experts, activation=parse_activation(self.hidden_act))

    @classmethod
    def config_from_gguf(cls, gguf: GgufConfig) -> dict[str, Any]:
        gguf.expect("expert_shared_feed_forward_length", 0)
        return super().config_from_gguf(gguf) | {
            "num_local_experts": gguf.get("expert_count"),
            "num_experts_per_tok": gguf.get("expert_used_count"),
            "moe_intermediate_size": gguf.get("expert_feed_forward_length"),
            "norm_topk_prob": True,  # the file does not say, and every published model has it
        }
