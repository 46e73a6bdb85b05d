"""Mistral: Llama without biases, and with a sliding window in all layers or in those that `layer_types` names."""

from dataclasses import replace

from ..layers.attention import AttentionSpec
from .llama import LlamaLikeSpec
from .spec import FULL_ATTENTION, SLIDING_ATTENTION, Size


class MistralSpec(LlamaLikeSpec, frozen=True, kw_only=True):
    model_type = "mistral"

    sliding_window: Size | None
    layer_types: list[str] | None = None

    def layer_type(self, layer: int) -> str:
        if not self.sliding_window:
            return FULL_ATTENTION
        return SLIDING_ATTENTION if self.layer_types is None else self.listed_layer_type(self.layer_types, layer)

    def attention(self, layer: int) -> AttentionSpec:
        return replace(super().attention(layer), cache_kind=self.cache_kind(layer, self.sliding_window))
