"""GLM-4.5 to 4.7: DeepSeek's experts and MTP layer, with grouped-query attention that rotates part of each head."""

from dataclasses import replace
from typing import Any

from ..layers.attention import AttentionSpec
from .deepseek_v3 import GGUF_MOE_NAMES, DeepseekMoeSpec
from .gguf_config import GgufConfig, partly_rotated_heads
from .gguf_layout import LAYER, SHARED_NAMES
from .spec import Size


class Glm4MoeSpec(DeepseekMoeSpec, frozen=True, kw_only=True):
    model_type = "glm4_moe"
    rotates_part_of_heads = True
    gguf_names = SHARED_NAMES | GGUF_MOE_NAMES | {"blk.*.post_attention_norm": f"{LAYER}.post_attention_layernorm"}

    head_dim: Size | None = None
    attention_bias: bool
    use_qk_norm: bool

    def attention(self, layer: int) -> AttentionSpec:
        attention = self.plain_attention(layer, self.head_dim)
        qk_norm = self.norm(attention.head_dim) if self.use_qk_norm else None
        return replace(attention, qkv_bias=self.attention_bias, qk_norm=qk_norm)

    @classmethod
    def config_from_gguf(cls, gguf: GgufConfig) -> dict[str, Any]:
        return (
            super().config_from_gguf(gguf)
            | partly_rotated_heads(gguf)
            | {
                "attention_bias": "blk.0.attn_q.bias" in gguf.tensors,
                "use_qk_norm": "blk.0.attn_q_norm.weight" in gguf.tensors,
            }
        )
