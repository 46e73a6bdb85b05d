"""Mixtral: Mistral with experts in every layer."""

from dataclasses import replace
from typing import Any

from ..kernels.options import Experts
from ..layers.activations import parse_activation
from ..layers.attention import AttentionSpec
from ..layers.context import LoadContext
from ..layers.expert_weights import USUAL_LAYOUT, ExpertLayout
from ..layers.experts import MixtureOfExperts, MoeSpec
from .gguf_config import GgufConfig
from .gguf_layout import EXPERT_NAMES, ROPE_FACTOR_NAMES, SHARED_NAMES
from .llama import LlamaLikeSpec
from .spec import FULL_ATTENTION, SLIDING_ATTENTION, Count, Size


class MixtralSpec(LlamaLikeSpec, frozen=True, kw_only=True):
    model_type = "mixtral"
    gguf_names = SHARED_NAMES | EXPERT_NAMES | ROPE_FACTOR_NAMES
    gguf_interleaves_rope = True

    sliding_window: Size | None
    num_local_experts: Count
    num_experts_per_tok: Size

    def layer_type(self, layer: int) -> str:
        return SLIDING_ATTENTION if self.sliding_window else FULL_ATTENTION

    def attention(self, layer: int) -> AttentionSpec:
        return replace(super().attention(layer), cache_kind=self.cache_kind(layer, self.sliding_window))

    def mlp(self, layer: int) -> MoeSpec:
        experts = Experts(count=self.num_local_experts, chosen=self.num_experts_per_tok, size=self.intermediate_size)
        return MoeSpec(hidden_size=self.hidden_size, experts=experts, activation=parse_activation(self.hidden_act))

    def load_mlp(self, context: LoadContext, layer_name: str, layer: int) -> MixtureOfExperts:
        return load_under_either_name(self.mlp(layer), context, layer_name)

    @classmethod
    def config_from_gguf(cls, gguf: GgufConfig) -> dict[str, Any]:
        return super().config_from_gguf(gguf) | {
            "num_local_experts": gguf.get("expert_count"),
            "num_experts_per_tok": gguf.get("expert_used_count"),
        }


def load_under_either_name(
    spec: MoeSpec, context: LoadContext, layer_name: str, layout: ExpertLayout = USUAL_LAYOUT
) -> MixtureOfExperts:
    """The experts are published under other names than transformers holds them."""
    published = f"{layer_name}.block_sparse_moe"
    if f"{published}.gate.weight" in context.weights:
        return spec.load(context, published, layout._replace(gate="w1", up="w3", down="w2"))
    return spec.load(context, f"{layer_name}.mlp", layout)
