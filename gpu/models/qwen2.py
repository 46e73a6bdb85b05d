"""Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values, and perhaps a window in the later layers."""

from dataclasses import replace

from ..layers.attention import AttentionSpec
from .llama import LlamaLikeSpec
from .spec import FULL_ATTENTION, Size


class Qwen2Spec(LlamaLikeSpec, frozen=True, kw_only=True):
    model_type = "qwen2"

    sliding_window: Size | None
    layer_types: list[str] | None
    # From these two, transformers derives the two above.
    use_sliding_window: bool
    max_window_layers: int

    def layer_type(self, layer: int) -> str:
        return self.listed_layer_type(self.layer_types or [], layer) if self.sliding_window else FULL_ATTENTION

    def attention(self, layer: int) -> AttentionSpec:
        return replace(super().attention(layer), cache_kind=self.cache_kind(layer, self.sliding_window), qkv_bias=True)
