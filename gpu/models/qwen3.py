"""Qwen3: Qwen2 with a norm on each head's query and key, and with biases only on request."""

from dataclasses import replace

from ..layers.attention import AttentionSpec
from .qwen2 import Qwen2Spec


class Qwen3Spec(Qwen2Spec, frozen=True, kw_only=True):
    model_type = "qwen3"

    attention_bias: bool

    def attention(self, layer: int) -> AttentionSpec:
        attention = super().attention(layer)
        return replace(
            attention,
            qk_norm=self.norm(attention.head_dim),
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
        )
