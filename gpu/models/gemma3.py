"""Gemma 3's text model: a norm on each side of attention and the MLP, and most layers with a short window."""

from dataclasses import replace
from typing import Any

from msgspec import UNSET, UnsetType
from torch import Tensor

from ..buffers import Buffers
from ..kernels.interface import Rows
from ..layers.activations import parse_activation
from ..layers.attention import AttentionSpec
from ..layers.context import LoadContext
from ..layers.mlp import MlpSpec
from ..layers.norm import NormSpec
from ..layers.rope import Positive
from ..weights.gguf_weights import GgufWeights
from .gguf_config import DEFAULT_ROPE_THETA, GgufConfig, head_dim
from .gguf_layout import LAYER, SHARED_NAMES
from .interface import Layer
from .spec import FULL_ATTENTION, SLIDING_ATTENTION, Count, ModelSpec, Size

LAYERS_OF_27B = 62


class Gemma3Spec(ModelSpec, frozen=True, kw_only=True):
    model_type = "gemma3_text"
    gguf_names = SHARED_NAMES | {
        "blk.*.post_attention_norm": f"{LAYER}.post_attention_layernorm",
        "blk.*.ffn_norm": f"{LAYER}.pre_feedforward_layernorm",
        "blk.*.post_ffw_norm": f"{LAYER}.post_feedforward_layernorm",
    }

    head_dim: Size | None
    hidden_activation: str
    attention_bias: bool
    query_pre_attn_scalar: Positive | None
    sliding_window: Size | None
    layer_types: list[str] | None
    # Older spellings, which transformers moves into `layer_types` and `rope_parameters`.
    sliding_window_pattern: Size = 6
    rope_local_base_freq: float | UnsetType = UNSET

    def layer_type(self, layer: int) -> str:
        return self.listed_layer_type(self.layer_types or [], layer)

    def attention(self, layer: int) -> AttentionSpec:
        attention = self.plain_attention(layer, self.head_dim)
        return replace(
            attention,
            cache_kind=self.cache_kind(layer, self.sliding_window),
            scale=self.query_pre_attn_scalar**-0.5 if self.query_pre_attn_scalar else None,
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
            qk_norm=self.norm(attention.head_dim),
        )

    def mlp(self, layer: int) -> MlpSpec:
        activation = parse_activation(self.hidden_activation)
        return MlpSpec(hidden_size=self.hidden_size, intermediate_size=self.intermediate_size, activation=activation)

    def load_layer(self, context: LoadContext, name: str, layer: int) -> Layer:
        return Gemma3Layer(context, name, self, layer, self.mlp(layer))

    def norm(self, size: int) -> NormSpec:
        return NormSpec(size, self.rms_norm_eps, offset=1.0)

    @property
    def embedding_scale(self) -> float:
        return float(self.hidden_size**0.5)

    def true_anyway(self) -> dict[str, Any]:
        return super().true_anyway() | {"hidden_act": self.hidden_activation}

    @classmethod
    def config_from_gguf(cls, gguf: GgufConfig) -> dict[str, Any]:
        config = super().config_from_gguf(gguf)
        layers = config["num_hidden_layers"]
        window = gguf.get("attention.sliding_window", Count, 0)
        pattern = gguf.get("attention.sliding_window_pattern", Size | list[bool], 6)
        has_window = pattern if isinstance(pattern, list) else [(layer + 1) % pattern for layer in range(layers)]
        local_rope = {
            "rope_type": "default",
            "rope_theta": gguf.get("rope.freq_base_swa", Positive, DEFAULT_ROPE_THETA),
        }
        # The file lacks query_pre_attn_scalar. Only in the 27B model is that not the size of a head.
        is_27b = layers == LAYERS_OF_27B
        scalar = config["hidden_size"] // config["num_attention_heads"] if is_27b else head_dim(gguf)
        return config | {
            "head_dim": head_dim(gguf),
            "query_pre_attn_scalar": scalar,
            "sliding_window": window or None,
            "layer_types": [SLIDING_ATTENTION if window and slides else FULL_ATTENTION for slides in has_window],
            "rope_parameters": {FULL_ATTENTION: config["rope_parameters"], SLIDING_ATTENTION: local_rope},
        }

    def rearrange_gguf(self, weights: GgufWeights) -> None:
        """The converter has added the norms' 1 already. In float32, taking it off and adding it again is exact."""
        super().rearrange_gguf(weights)
        for name, entry in weights.entries.items():
            if name.endswith("norm.weight") and isinstance(entry.value, Tensor):
                weights.entries[name] = entry._replace(value=entry.value - 1)


class Gemma3Layer:
    """Attention and then an MLP, each between two norms, and each added to the residual stream."""

    def __init__(self, context: LoadContext, name: str, spec: ModelSpec, layer: int, mlp: MlpSpec) -> None:
        self.ops = context.ops
        self.peers = context.peers
        self.attention = spec.attention(layer).load(context, f"{name}.self_attn")
        self.mlp = mlp.load(context, f"{name}.mlp")
        norm = spec.norm(spec.hidden_size)
        self.before_attention = norm.load(context, f"{name}.input_layernorm")
        self.after_attention = norm.load(context, f"{name}.post_attention_layernorm")
        self.before_mlp = norm.load(context, f"{name}.pre_feedforward_layernorm")
        self.after_mlp = norm.load(context, f"{name}.post_feedforward_layernorm")

    def __call__(self, hidden: Tensor, rows: Rows, cache: Any, buffers: Buffers) -> None:
        normed = buffers("normed", len(hidden), hidden.shape[1], self.ops.operand_dtype)
        update = buffers("update", len(hidden), hidden.shape[1])

        x = self.before_attention.as_input_of(self.attention.input_matrix, hidden, normed)
        attended = self.attention(x, rows, cache, buffers)
        with self.peers.summing(update, buffers):
            self.ops.linear(attended, self.attention.output, update)
        self.after_attention(update, hidden, add=True)

        x = self.before_mlp.as_input_of(self.mlp.input_matrix, hidden, normed)
        gated = self.mlp(x, buffers)
        with self.peers.summing(update, buffers):
            self.ops.linear(gated, self.mlp.down, update)
        self.add_mlp_result(update, hidden, buffers)

    def add_mlp_result(self, update: Tensor, hidden: Tensor, buffers: Buffers) -> None:
        self.after_mlp(update, hidden, add=True)
