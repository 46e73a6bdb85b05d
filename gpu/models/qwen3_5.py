"""Qwen3.5 and 3.6: Llama's layer, in which three of four attentions are a gated delta net, and an MTP layer.

The other attentions gate their results and rotate a quarter of each head. A norm's weights are stored less one.
"""

from typing import Any

from ...protocol.errors import ConfigError
from ..kernels.options import Activation
from ..layers.attention import AttentionSpec
from ..layers.delta_net import DeltaNetSpec
from ..layers.norm import NormSpec
from .llama import LlamaLayerSpec
from .spec import FULL_ATTENTION, LINEAR_ATTENTION, Count, MtpNames, Size, parse_activation

MTP_NAMES = MtpNames("mtp.layers.0", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm")


class Qwen35Spec(LlamaLayerSpec, frozen=True, kw_only=True):
    model_type = "qwen3_5_text"
    rotates_part_of_heads = True
    extra_rope_keys = "mrope_section", "mrope_interleaved"  # a text has the same position in all sections

    head_dim: Size
    attention_bias: bool
    attn_output_gate: bool = True
    layer_types: list[str] | None
    full_attention_interval: Size = 4  # without `layer_types`, transformers derives them from this

    linear_num_value_heads: Size
    linear_num_key_heads: Size
    linear_key_head_dim: Size
    linear_value_head_dim: Size
    linear_conv_kernel_dim: Size

    mtp_num_hidden_layers: Count = 1

    def is_recurrent(self, layer: int) -> bool:
        if layer >= self.num_hidden_layers:
            return False
        known = LINEAR_ATTENTION, FULL_ATTENTION
        return self.listed_layer_type(self.layer_types or [], layer, known) == LINEAR_ATTENTION

    def attention_name(self, layer: int) -> str:
        return "linear_attn" if self.is_recurrent(layer) else "self_attn"

    def attention(self, layer: int) -> AttentionSpec | DeltaNetSpec:
        if self.is_recurrent(layer):
            return self.delta_net()
        return AttentionSpec(
            hidden_size=self.hidden_size,
            heads=self.num_attention_heads,
            kv_heads=self.num_key_value_heads or self.num_attention_heads,
            head_dim=self.head_dim,
            rope=self.rope(layer),
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
            qk_norm=self.norm(self.head_dim),
            output_gate=self.attn_output_gate,
        )

    def delta_net(self) -> DeltaNetSpec:
        if parse_activation(self.hidden_act) is not Activation.SILU:
            raise ConfigError(f"a delta net with {self.hidden_act!r} is not supported; use a model with silu")
        return DeltaNetSpec(
            hidden_size=self.hidden_size,
            heads=self.linear_num_value_heads,
            key_heads=self.linear_num_key_heads,
            key_dim=self.linear_key_head_dim,
            value_dim=self.linear_value_head_dim,
            convolution_width=self.linear_conv_kernel_dim,
            norm_eps=self.rms_norm_eps,
        )

    def norm(self, size: int) -> NormSpec:
        return NormSpec(size, self.rms_norm_eps, offset=1.0)

    @property
    def mtp_layers(self) -> int:
        return self.mtp_num_hidden_layers

    @property
    def mtp_names(self) -> MtpNames:
        return MTP_NAMES

    def is_idle_mtp_tensor(self, name: str, drafts_by_mtp: bool) -> bool:
        if not drafts_by_mtp:
            return name.startswith("mtp.")
        return name.startswith("mtp.layers.") and not name.startswith(f"{MTP_NAMES.layer}.")

    def true_anyway(self) -> dict[str, Any]:
        return super().true_anyway() | {"mamba_ssm_dtype": "float32", "mtp_use_dedicated_embeddings": False}
