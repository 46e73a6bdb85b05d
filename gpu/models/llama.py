"""Llama. Many other families use its layer, and most of its config."""

from dataclasses import replace
from typing import Any, ClassVar

from torch import Tensor

from ..buffers import Buffers
from ..kernels.interface import Rows
from ..layers.activations import parse_activation
from ..layers.attention import AttentionSpec
from ..layers.context import LoadContext
from ..layers.experts import MixtureOfExperts, MoeSpec
from ..layers.mlp import GatedMlp, MlpSpec
from ..layers.rope import Positive
from .gguf_config import GgufConfig, head_dim
from .gguf_layout import ROPE_FACTOR_NAMES, SHARED_NAMES
from .interface import Layer
from .spec import ModelSpec, Size


class LlamaLayerSpec(ModelSpec, frozen=True, kw_only=True):
    """For every family whose layer is a `LlamaLayer`. It has yet to say what its attention is."""

    mlp_norm_name: ClassVar[str] = "post_attention_layernorm"

    hidden_act: str
    original_max_position_embeddings: Positive | None = None  # transformers moves it into `rope_parameters`

    def attention_name(self, layer: int) -> str:
        return "self_attn"

    def dense_mlp(self) -> MlpSpec:
        activation = parse_activation(self.hidden_act)
        return MlpSpec(hidden_size=self.hidden_size, intermediate_size=self.intermediate_size, activation=activation)

    def mlp(self, layer: int) -> MlpSpec | MoeSpec:
        return self.dense_mlp()

    def load_mlp(self, context: LoadContext, layer_name: str, layer: int) -> GatedMlp | MixtureOfExperts:
        return self.mlp(layer).load(context, f"{layer_name}.mlp")

    def load_layer(self, context: LoadContext, name: str, layer: int) -> Layer:
        return LlamaLayer(context, name, self, layer)


class LlamaLikeSpec(LlamaLayerSpec, frozen=True, kw_only=True):
    """For those that also have Llama's attention. It has no biases and no window until a family adds them."""

    head_dim: Size | None = None

    def attention(self, layer: int) -> AttentionSpec:
        return self.plain_attention(layer, self.head_dim)

    @classmethod
    def config_from_gguf(cls, gguf: GgufConfig) -> dict[str, Any]:
        return super().config_from_gguf(gguf) | {
            "head_dim": head_dim(gguf),
            "attention_bias": "blk.0.attn_output.bias" in gguf.tensors,
            "mlp_bias": "blk.0.ffn_up.bias" in gguf.tensors,
        }


class LlamaSpec(LlamaLikeSpec, frozen=True, kw_only=True):
    model_type = "llama"
    gguf_names = SHARED_NAMES | ROPE_FACTOR_NAMES
    gguf_interleaves_rope = True

    attention_bias: bool
    mlp_bias: bool

    def attention(self, layer: int) -> AttentionSpec:
        return replace(super().attention(layer), qkv_bias=self.attention_bias, output_bias=self.attention_bias)

    def mlp(self, layer: int) -> MlpSpec:
        return replace(self.dense_mlp(), bias=self.mlp_bias)


class LlamaLayer:
    """Attention and then an MLP, each with a norm before it, and each added to the residual stream."""

    def __init__(self, context: LoadContext, name: str, spec: LlamaLayerSpec, layer: int) -> None:
        self.ops = context.ops
        self.peers = context.peers
        norm = spec.norm(spec.hidden_size)
        self.attention_norm = norm.load(context, f"{name}.{spec.first_norm_name}")
        self.attention = spec.attention(layer).load(context, f"{name}.{spec.attention_name(layer)}")
        self.mlp_norm = norm.load(context, f"{name}.{spec.mlp_norm_name}")
        self.mlp = spec.load_mlp(context, name, layer)

    def __call__(self, hidden: Tensor, rows: Rows, cache: Any, buffers: Buffers) -> None:
        normed = buffers("normed", len(hidden), hidden.shape[1], self.ops.operand_dtype)

        x = self.attention_norm.as_input_of(self.attention.input_matrix, hidden, normed)
        attended = self.attention(x, rows, cache, buffers)
        with self.peers.summing(hidden, buffers):
            self.ops.linear(attended, self.attention.output, hidden, add=True)

        x = self.mlp_norm.as_input_of(self.mlp.input_matrix, hidden, normed)
        with self.peers.summing(hidden, buffers):
            self.mlp.add_to(hidden, x, buffers)
