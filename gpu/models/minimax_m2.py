"""MiniMax-M2: Mixtral's layout, with a sigmoid router, one norm across all heads, and part of each head rotated."""

from dataclasses import replace
from typing import Any

from ..kernels.options import Experts, Scoring
from ..layers.activations import parse_activation
from ..layers.attention import AttentionSpec
from ..layers.context import LoadContext
from ..layers.expert_weights import ExpertLayout
from ..layers.experts import MixtureOfExperts, MoeSpec
from .gguf_config import GgufConfig, partly_rotated_heads, shared_config
from .gguf_layout import EXPERT_NAMES, LAYER, SHARED_NAMES
from .llama import LlamaLikeSpec
from .mixtral import load_under_either_name
from .spec import Count, Size

CHOICE_BIAS = "e_score_correction_bias"


class MiniMaxM2Spec(LlamaLikeSpec, frozen=True, kw_only=True):
    model_type = "minimax_m2"
    default_dtype = "bfloat16"  # as all that is not quantised in the published files is
    rotates_part_of_heads = True
    gguf_names = SHARED_NAMES | EXPERT_NAMES | {"blk.*.exp_probs_b.bias": f"{LAYER}.mlp.{CHOICE_BIAS}"}

    num_local_experts: Count
    num_experts_per_tok: Size
    rotary_dim: Size | None = None  # transformers turns it into a `partial_rotary_factor`

    def attention(self, layer: int) -> AttentionSpec:
        attention = super().attention(layer)
        return replace(attention, qk_norm=self.norm(attention.head_dim), norms_across_heads=True)

    def mlp(self, layer: int) -> MoeSpec:
        experts = Experts(
            count=self.num_local_experts,
            chosen=self.num_experts_per_tok,
            size=self.intermediate_size,
            scoring=Scoring.SIGMOID,
        )
        return MoeSpec(hidden_size=self.hidden_size, experts=experts, activation=parse_activation(self.hidden_act))

    def load_mlp(self, context: LoadContext, layer_name: str, layer: int) -> MixtureOfExperts:
        return load_under_either_name(self.mlp(layer), context, layer_name, ExpertLayout(choice_bias=CHOICE_BIAS))

    def true_anyway(self) -> dict[str, Any]:
        return super().true_anyway() | {
            "qk_norm_type": "per_layer",
            "scoring_func": "sigmoid",
            "use_routing_bias": True,
            "shared_intermediate_size": 0,
            "attn_type_list": [1] * self.num_hidden_layers,  # all have softmax attention
        }

    @classmethod
    def config_from_gguf(cls, gguf: GgufConfig) -> dict[str, Any]:
        gguf.expect("expert_gating_func", 2)  # the sigmoid
        return (
            shared_config(gguf)
            | partly_rotated_heads(gguf)
            | {
                "num_local_experts": gguf.get("expert_count"),
                "num_experts_per_tok": gguf.get("expert_used_count"),
                "intermediate_size": gguf.get("expert_feed_forward_length"),
            }
        )
