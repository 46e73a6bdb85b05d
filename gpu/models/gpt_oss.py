"""gpt-oss: attention with sinks, a short window in every other layer, and experts with biases and a clamped SwiGLU."""

from dataclasses import replace
from typing import Any

from ...protocol.errors import ConfigError
from ..kernels.options import ClampedSwiglu, Experts
from ..layers.attention import AttentionSpec
from ..layers.context import LoadContext
from ..layers.expert_weights import ExpertLayout
from ..layers.experts import MixtureOfExperts, MoeSpec
from ..layers.rope import Positive
from .gguf_config import GgufConfig
from .gguf_layout import EXPERT_NAMES, LAYER, SHARED_NAMES
from .llama import LlamaLikeSpec
from .spec import Size

GGUF_NAMES = {
    "blk.*.attn_sinks.weight": f"{LAYER}.self_attn.sinks",
    "blk.*.post_attention_norm": f"{LAYER}.post_attention_layernorm",
    "blk.*.ffn_gate_inp": f"{LAYER}.mlp.router",
}


class GptOssSpec(LlamaLikeSpec, frozen=True, kw_only=True):
    model_type = "gpt_oss"
    default_dtype = "bfloat16"  # as the published weights are
    gguf_names = SHARED_NAMES | EXPERT_NAMES | GGUF_NAMES

    attention_bias: bool
    sliding_window: Size | None
    layer_types: list[str] | None
    num_local_experts: Size
    num_experts_per_tok: Size
    swiglu_alpha: Positive
    swiglu_limit: Positive

    def layer_type(self, layer: int) -> str:
        return self.listed_layer_type(self.layer_types or [], layer)

    def attention(self, layer: int) -> AttentionSpec:
        return replace(
            super().attention(layer),
            cache_kind=self.cache_kind(layer, self.sliding_window),
            sinks=True,
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
        )

    def mlp(self, layer: int) -> MoeSpec:
        if self.hidden_act not in ("silu", "swish"):
            raise ConfigError(f"config.json: hidden_act is {self.hidden_act!r}, but gpt-oss has 'silu'; correct it")
        # A softmax over the chosen experts' logits is one over all logits, divided by the chosen experts' sum.
        experts = Experts(count=self.num_local_experts, chosen=self.num_experts_per_tok, size=self.intermediate_size)
        activation = ClampedSwiglu(self.swiglu_alpha, self.swiglu_limit)
        return MoeSpec(hidden_size=self.hidden_size, experts=experts, activation=activation, bias=True)

    def load_mlp(self, context: LoadContext, layer_name: str, layer: int) -> MixtureOfExperts:
        """The experts' matrices are stored as [inputs, outputs], unless they are in MXFP4."""
        name = f"{layer_name}.mlp"
        transposed = f"{name}.experts.gate_up_proj_blocks" not in context.weights
        return self.mlp(layer).load(context, name, ExpertLayout("router", interleaved=True, transposed=transposed))

    def true_anyway(self) -> dict[str, Any]:
        """OpenAI's own code reads these two under other names."""
        return super().true_anyway() | {
            "experts_per_token": self.num_experts_per_tok,
            "initial_context_length": self.rope_section(0).get("original_max_position_embeddings"),
        }

    @classmethod
    def config_from_gguf(cls, gguf: GgufConfig) -> dict[str, Any]:
        """The file has neither the order of the layers' types nor the activation's numbers, so the defaults hold."""
        config = super().config_from_gguf(gguf)
        config["rope_parameters"].setdefault("truncate", False)  # as in every published model; most files do not say
        return config | {
            "sliding_window": gguf.get("attention.sliding_window"),
            "num_local_experts": gguf.get("expert_count"),
            "num_experts_per_tok": gguf.get("expert_used_count"),
            "intermediate_size": gguf.get("expert_feed_forward_length"),
        }
