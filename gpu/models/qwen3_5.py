"""Qwen3.5 and 3.6: Llama's layer, in which three of four attentions are a gated delta net, and an MTP layer.

The other attentions gate their results and rotate a quarter of each head. A norm's weights are stored less one.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...protocol.errors import ConfigError
from ..kernels.options import Activation
from ..layers.activations import parse_activation
from ..layers.attention import AttentionSpec
from ..layers.delta_net import DeltaNetSpec
from ..layers.norm import NormSpec
from ..weights.gguf_weights import GgufWeights
from ..weights.stored import Stored
from .gguf_config import GgufConfig, partly_rotated_heads
from .gguf_layout import LAYER, SHARED_NAMES
from .gguf_recurrent import recurrent_head_dim, rename, reorder_columns, restore_recurrence, split_rows
from .llama import LlamaLayerSpec
from .spec import FULL_ATTENTION, LINEAR_ATTENTION, Count, MtpNames, Size

MTP_NAMES = MtpNames("mtp.layers.0", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm")
GGUF_NAMES = {
    "blk.*.post_attention_norm": f"{LAYER}.post_attention_layernorm",
    "blk.*.attn_qkv": f"{LAYER}.linear_attn.in_proj_qkv",
    "blk.*.attn_gate": f"{LAYER}.linear_attn.in_proj_z",
    "blk.*.attn_qkv_gate": f"{LAYER}.linear_attn.in_proj_qkv_and_z",
    "blk.*.ssm_alpha": f"{LAYER}.linear_attn.in_proj_a",
    "blk.*.ssm_beta": f"{LAYER}.linear_attn.in_proj_b",
    "blk.*.ssm_beta_alpha": f"{LAYER}.linear_attn.in_proj_b_and_a",
    "blk.*.ssm_conv1d": f"{LAYER}.linear_attn.conv1d",
    "blk.*.ssm_a": f"{LAYER}.linear_attn.A_log",
    "blk.*.ssm_dt.bias": f"{LAYER}.linear_attn.dt_bias",
    "blk.*.ssm_norm": f"{LAYER}.linear_attn.norm",
    "blk.*.ssm_out": f"{LAYER}.linear_attn.out_proj",
    "blk.*.nextn.enorm": MTP_NAMES.embedding_norm,
    "blk.*.nextn.hnorm": MTP_NAMES.state_norm,
    "blk.*.nextn.eh_proj": MTP_NAMES.merge,
    "blk.*.nextn.shared_head_norm": MTP_NAMES.final_norm,
}


class Qwen35Spec(LlamaLayerSpec, frozen=True, kw_only=True):
    model_type = "qwen3_5_text"
    rotates_part_of_heads = True
    extra_rope_keys = "mrope_section", "mrope_interleaved"  # a text has the same position in all sections
    gguf_names = SHARED_NAMES | GGUF_NAMES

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
        return replace(
            self.plain_attention(layer, self.head_dim),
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

    def is_idle_tensor(self, name: str, drafts_by_mtp: bool) -> bool:
        if not drafts_by_mtp:
            return name.startswith("mtp.")
        return name.startswith("mtp.layers.") and not name.startswith(f"{MTP_NAMES.layer}.")

    def true_anyway(self) -> dict[str, Any]:
        return super().true_anyway() | {"mamba_ssm_dtype": "float32", "mtp_use_dedicated_embeddings": False}

    @classmethod
    def config_from_gguf(cls, gguf: GgufConfig) -> dict[str, Any]:
        config = super().config_from_gguf(gguf) | partly_rotated_heads(gguf)
        if sections := gguf.get("rope.dimension_sections", list[Count], []):
            config["rope_parameters"] |= {"mrope_section": sections[:3], "mrope_interleaved": True}
        mtp_layers = gguf.get("nextn_predict_layers", Count, 0)
        layers = config["num_hidden_layers"] - mtp_layers
        if recurrent := gguf.get("attention.recurrent_layers", list[bool], []):
            config["layer_types"] = [LINEAR_ATTENTION if each else FULL_ATTENTION for each in recurrent[:layers]]
        return config | {
            "num_hidden_layers": layers,
            "mtp_num_hidden_layers": mtp_layers,
            "full_attention_interval": gguf.get("full_attention_interval", Size, 4),
            "attention_bias": any(name.endswith(".attn_output.bias") for name in gguf.tensors),
            "linear_num_value_heads": gguf.get("ssm.time_step_rank"),
            "linear_num_key_heads": gguf.get("ssm.group_count"),
            "linear_key_head_dim": gguf.get("ssm.state_size"),
            "linear_value_head_dim": recurrent_head_dim(gguf),
            "linear_conv_kernel_dim": gguf.get("ssm.conv_kernel"),
        }

    def rearrange_gguf(self, weights: GgufWeights) -> None:
        for layer in range(self.num_hidden_layers + self.mtp_layers):
            self.rearrange_gguf_layer(weights, f"{self.layers_name}.{layer}", layer)
        for number in range(self.mtp_layers):
            rename(weights, f"{self.layers_name}.{self.num_hidden_layers + number}.", f"mtp.layers.{number}.")
        # The converter has added the norms' 1 already.
        for name, entry in weights.entries.items():
            if "norm" in name and "linear_attn" not in name and isinstance(entry.value, Tensor):
                weights.entries[name] = entry._replace(value=entry.value - 1)

    def rearrange_gguf_layer(self, weights: GgufWeights, name: str, layer: int) -> None:
        attention = self.attention(layer)
        if isinstance(attention, DeltaNetSpec):
            restore_recurrence(weights, f"{name}.linear_attn", attention)
            self.rearrange_gguf_delta_net(weights, f"{name}.linear_attn", attention)
            return
        # With --fuse-qkv, attention's joined matrix has the same name as a delta net's.
        kv_size = attention.kv_heads * attention.head_dim
        sizes = {"q": 2 * attention.heads * attention.head_dim, "k": kv_size, "v": kv_size}
        parts = {f"{name}.self_attn.{part}_proj.weight": size for part, size in sizes.items()}
        split_rows(weights, f"{name}.linear_attn.in_proj_qkv.weight", parts, self.hidden_size)

    def rearrange_gguf_delta_net(self, weights: GgufWeights, name: str, spec: DeltaNetSpec) -> None:
        """The converter may have joined projections. It has put the first head of every key head first, and so on."""
        size = self.hidden_size
        channels = spec.convolution.channels
        qkv, z, b, a = (f"{name}.in_proj_{part}.weight" for part in ("qkv", "z", "b", "a"))
        split_rows(weights, f"{name}.in_proj_qkv_and_z.weight", {qkv: channels, z: spec.value_size}, size)
        split_rows(weights, f"{name}.in_proj_b_and_a.weight", {b: spec.heads, a: spec.heads}, size)

        def reorder(tensor: str, order: Tensor, *other_dimensions: int) -> None:
            weights.entries[tensor] = weights.entry(tensor, len(order), *other_dimensions).take_rows(order)

        output = weights.entry(f"{name}.out_proj.weight", size, spec.value_size)  # checks the sizes, so it comes first
        assert isinstance(output.value, Stored)
        heads = torch.arange(spec.heads).view(-1, spec.key_heads).T.flatten()
        values = torch.arange(spec.value_size).view(spec.heads, -1)[heads].flatten()
        convolved = torch.cat([torch.arange(2 * spec.key_size), 2 * spec.key_size + values])
        reorder(qkv, convolved, size)
        reorder(z, values, size)
        reorder(b, heads, size)
        reorder(a, heads, size)
        reorder(f"{name}.conv1d.weight", convolved, 1, spec.convolution_width)
        reorder(f"{name}.A_log", heads)
        reorder(f"{name}.dt_bias", heads)
        if spec.heads > spec.key_heads:
            weights.entries[f"{name}.out_proj.weight"] = output._replace(value=reorder_columns(output.value, heads))
