"""SmolLM3: Llama in which every fourth layer has no RoPE. Those layers may have a sliding window."""

from dataclasses import replace
from typing import Any

from ...protocol.errors import ConfigError
from ..layers.attention import AttentionSpec
from .gguf_config import GgufConfig
from .llama import LlamaSpec
from .spec import Size


class SmolLM3Spec(LlamaSpec, frozen=True, kw_only=True):
    model_type = "smollm3"

    no_rope_layers: list[int] | None  # despite its name, it has a 1 for each layer with RoPE
    sliding_window: Size | None
    layer_types: list[str] | None
    # If the lists above are missing, transformers derives them from these.
    no_rope_layer_interval: Size
    use_sliding_window: bool

    def layer_type(self, layer: int) -> str:
        return self.listed_layer_type(self.layer_types or [], layer)

    def attention(self, layer: int) -> AttentionSpec:
        has_rope = self.no_rope_layers or []
        if layer >= len(has_rope):
            raise ConfigError(f"config.json: no_rope_layers has no entry for layer {layer}; correct it")
        return replace(
            super().attention(layer),
            rope=self.rope(layer) if has_rope[layer] else None,
            cache_kind=self.cache_kind(layer, self.sliding_window),
        )

    @classmethod
    def config_from_gguf(cls, gguf: GgufConfig) -> dict[str, Any]:
        has_rope = gguf.get("attention.rope_pattern", list[bool], None)
        return super().config_from_gguf(gguf) | {"no_rope_layers": has_rope and list(map(int, has_rope))}
