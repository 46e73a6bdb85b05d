"""GLM-4.7-Flash: DeepSeek V3, but for the way in which its config says which layers have experts."""

from typing import Literal

from ...protocol.errors import ConfigError
from .deepseek_v3 import DeepseekV3Spec
from .spec import Count


class Glm4MoeLiteSpec(DeepseekV3Spec, frozen=True, kw_only=True):
    model_type = "glm4_moe_lite"

    mlp_layer_types: list[Literal["dense", "sparse"]] | None
    # transformers' class lacks these two. It takes no notice of the first.
    first_k_dense_replace: Count = 0
    num_nextn_predict_layers: Count = 0

    def has_experts(self, layer: int) -> bool:
        types = self.mlp_layer_types or []
        if len(types) != self.num_hidden_layers:
            raise ConfigError(
                f"config.json has {len(types)} mlp_layer_types for {self.num_hidden_layers} layers; correct it"
            )
        if self.first_k_dense_replace not in (0, [*types, "sparse"].index("sparse")):
            raise ConfigError(
                f"config.json: first_k_dense_replace is {self.first_k_dense_replace}, which mlp_layer_types "
                "(by default, one dense layer) contradicts; correct one of them"
            )
        return types[layer] == "sparse"
