"""LFM2 and LFM2.5: Llama's layer under other names, in which most attentions are a short convolution."""

from dataclasses import replace
from typing import Any

from ..layers.attention import AttentionNames, AttentionSpec
from ..layers.context import LoadContext
from ..layers.mlp import GatedMlp, MlpSpec
from ..layers.norm import NormSpec
from ..layers.rope import Positive
from ..layers.short_convolution import ShortConvolutionSpec
from ..weights.gguf_weights import GgufWeights
from .gguf_config import GgufConfig, head_dim
from .gguf_layout import LAYER, SHARED_NAMES
from .gguf_recurrent import merge_layers, read_whole
from .llama import LlamaLayerSpec
from .spec import FULL_ATTENTION, Size

CONVOLUTION = "conv"
ATTENTION_NAMES = AttentionNames(output="out_proj", query_norm="q_layernorm", key_norm="k_layernorm")
GGUF_NAMES = {
    "token_embd_norm": "model.embedding_norm",
    "blk.*.attn_norm": f"{LAYER}.operator_norm",
    "blk.*.attn_q_norm": f"{LAYER}.self_attn.q_layernorm",
    "blk.*.attn_k_norm": f"{LAYER}.self_attn.k_layernorm",
    "blk.*.attn_output": f"{LAYER}.self_attn.out_proj",
    "blk.*.shortconv.in_proj": f"{LAYER}.conv.in_proj",
    "blk.*.shortconv.conv": f"{LAYER}.conv.conv",
    "blk.*.shortconv.out_proj": f"{LAYER}.conv.out_proj",
    "blk.*.ffn_norm": f"{LAYER}.ffn_norm",
    "blk.*.ffn_gate": f"{LAYER}.feed_forward.w1",
    "blk.*.ffn_up": f"{LAYER}.feed_forward.w3",
    "blk.*.ffn_down": f"{LAYER}.feed_forward.w2",
}


class Lfm2Spec(LlamaLayerSpec, frozen=True, kw_only=True):
    model_type = "lfm2"
    final_norm_name = "model.embedding_norm"
    first_norm_name = "operator_norm"
    mlp_norm_name = "ffn_norm"
    gguf_names = SHARED_NAMES | GGUF_NAMES
    inert_keys = "block_mlp_init_scale", "block_out_init_scale", "block_use_xavier_init", "conv_use_xavier_init"

    hidden_act: str = "silu"
    rms_norm_eps: float = 0.0  # it reads `norm_eps` instead
    norm_eps: float
    head_dim: Size | None = None
    conv_L_cache: Size  # the convolution's width
    conv_bias: bool
    layer_types: list[str] | None
    block_auto_adjust_ff_dim: bool
    block_ffn_dim_multiplier: Positive | None
    block_multiple_of: Size
    # Older spellings, which transformers moves into `layer_types`, `intermediate_size` and `tie_word_embeddings`.
    full_attn_idxs: list[int] | None
    block_ff_dim: Size | None = None
    tie_embedding: bool | None = None

    def is_recurrent(self, layer: int) -> bool:
        return self.listed_layer_type(self.layer_types or [], layer, (CONVOLUTION, FULL_ATTENTION)) == CONVOLUTION

    def attention_name(self, layer: int) -> str:
        return "conv" if self.is_recurrent(layer) else "self_attn"

    def attention(self, layer: int) -> AttentionSpec | ShortConvolutionSpec:
        if self.is_recurrent(layer):
            return ShortConvolutionSpec(hidden_size=self.hidden_size, width=self.conv_L_cache, bias=self.conv_bias)
        attention = self.plain_attention(layer, self.head_dim)
        return replace(attention, qk_norm=self.norm(attention.head_dim), names=ATTENTION_NAMES)

    def dense_mlp(self) -> MlpSpec:
        size = self.intermediate_size
        if self.block_auto_adjust_ff_dim:
            size = int(2 * size / 3)
            if self.block_ffn_dim_multiplier:
                size = -(-int(self.block_ffn_dim_multiplier * size) // self.block_multiple_of) * self.block_multiple_of
        return replace(super().dense_mlp(), intermediate_size=size, gate_name="w1", up_name="w3", down_name="w2")

    def load_mlp(self, context: LoadContext, layer_name: str, layer: int) -> GatedMlp:
        return self.dense_mlp().load(context, f"{layer_name}.feed_forward")

    def norm(self, size: int) -> NormSpec:
        return NormSpec(size, self.norm_eps)

    def true_anyway(self) -> dict[str, Any]:
        return super().true_anyway() | {
            **dict.fromkeys(["block_dim", "conv_dim", "conv_dim_out"], self.hidden_size),
            "block_norm_eps": self.norm_eps,
            "block_use_swiglu": True,
            "num_heads": self.num_attention_heads,
            "use_pos_enc": True,
        }

    @classmethod
    def config_from_gguf(cls, gguf: GgufConfig) -> dict[str, Any]:
        has_attention = merge_layers(gguf, "attention.head_count_kv")
        config = super().config_from_gguf(gguf)
        return config | {
            "norm_eps": config.pop("rms_norm_eps"),
            "head_dim": head_dim(gguf),
            "layer_types": [FULL_ATTENTION if each else CONVOLUTION for each in has_attention],
            "conv_L_cache": gguf.get("shortconv.l_cache"),
            "conv_bias": any(name.endswith(".shortconv.conv.bias") for name in gguf.tensors),
            "block_auto_adjust_ff_dim": False,  # the converter has done so
        }

    def rearrange_gguf(self, weights: GgufWeights) -> None:
        super().rearrange_gguf(weights)
        for layer in filter(self.is_recurrent, range(self.num_hidden_layers)):
            read_whole(weights, f"{self.layers_name}.{layer}.conv.conv.weight", self.hidden_size, 1, self.conv_L_cache)
