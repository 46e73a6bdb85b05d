"""Ministral 3 and Devstral 2: Mistral, with queries that grow beyond the context in which it was first trained."""

from dataclasses import replace
from typing import Any

import msgspec

from ...protocol.errors import ConfigError
from ..layers.attention import AttentionSpec
from ..layers.rope import QueryScaling
from .gguf_config import GgufConfig
from .gguf_layout import ROPE_FACTOR_NAMES, SHARED_NAMES
from .llama import LlamaLikeSpec
from .spec import FULL_ATTENTION, SLIDING_ATTENTION, Size


class Ministral3Spec(LlamaLikeSpec, frozen=True, kw_only=True):
    model_type = "ministral3"
    extra_rope_keys = (*QueryScaling.__struct_fields__, "max_position_embeddings")
    gguf_names = SHARED_NAMES | ROPE_FACTOR_NAMES
    gguf_interleaves_rope = True

    sliding_window: Size | None

    def layer_type(self, layer: int) -> str:
        return SLIDING_ATTENTION if self.sliding_window else FULL_ATTENTION

    def attention(self, layer: int) -> AttentionSpec:
        cache_kind = self.cache_kind(layer, self.sliding_window)
        return replace(super().attention(layer), cache_kind=cache_kind, query_scaling=self._query_scaling(layer))

    def _query_scaling(self, layer: int) -> QueryScaling | None:
        parameters = self.rope_section(layer)
        if not parameters.get("llama_4_scaling_beta"):
            return None
        try:
            return msgspec.convert(parameters, QueryScaling, strict=False)
        except msgspec.ValidationError as error:
            raise ConfigError(f"config.json: in rope_parameters: {error}; correct it") from None

    @classmethod
    def config_from_gguf(cls, gguf: GgufConfig) -> dict[str, Any]:
        config = super().config_from_gguf(gguf)
        if strength := gguf.get("rope.scaling.yarn_log_multiplier", float, 0):
            config["rope_parameters"] |= {"mscale": 1.0, "mscale_all_dim": strength}  # the file lacks the first
        config["rope_parameters"]["llama_4_scaling_beta"] = gguf.get("attention.temperature_scale", float, 0)
        return config
