"""Qwen3-Next: Qwen3.5-MoE with a delta net's projections in two tensors, and perhaps with some dense MLPs."""

from dataclasses import replace

import torch

from ..layers.delta_net import DeltaNetSpec
from ..layers.experts import MoeSpec
from ..layers.mlp import MlpSpec
from ..weights.gguf_weights import GgufWeights
from ..weights.stored import Stored
from .gguf_layout import LAYER
from .qwen3_5_moe import Qwen35MoeSpec
from .spec import Size

GGUF_NAMES = {
    "blk.*.ssm_in": f"{LAYER}.linear_attn.in_proj_qkvz",
    "blk.*.ssm_ba": f"{LAYER}.linear_attn.in_proj_ba",
}


class Qwen3NextSpec(Qwen35MoeSpec, frozen=True, kw_only=True):
    model_type = "qwen3_next"
    gguf_names = Qwen35MoeSpec.gguf_names | GGUF_NAMES

    norm_topk_prob: bool | None
    decoder_sparse_step: Size
    mlp_only_layers: list[int] | None

    def delta_net(self) -> DeltaNetSpec:
        return replace(super().delta_net(), interleaved=True)

    def mlp(self, layer: int) -> MlpSpec | MoeSpec:
        number = layer if layer < self.num_hidden_layers else 0  # the MTP layers are counted by themselves
        is_dense = number in (self.mlp_only_layers or ()) or (number + 1) % self.decoder_sparse_step
        return self.dense_mlp() if is_dense or not self.num_experts else self.moe(bool(self.norm_topk_prob))

    def rearrange_gguf_delta_net(self, weights: GgufWeights, name: str, spec: DeltaNetSpec) -> None:
        """Newer converters sort `in_proj_qkvz` by kind, and take the gates out of it. The heads keep their order."""
        if f"{name}.in_proj_qkvz.weight" in weights:
            return
        qkv = weights.entry(f"{name}.in_proj_qkv.weight", spec.convolution.channels, self.hidden_size)
        gates = weights.entry(f"{name}.in_proj_z.weight", spec.value_size, self.hidden_size)
        del weights.entries[f"{name}.in_proj_qkv.weight"], weights.entries[f"{name}.in_proj_z.weight"]
        assert isinstance(qkv.value, Stored) and isinstance(gates.value, Stored)
        rows = spec.interleaved_rows()
        order = torch.cat([rows.queries, rows.keys, rows.values, rows.gates]).argsort()
        weights.entries[f"{name}.in_proj_qkvz.weight"] = qkv._replace(value=Stored.cat(qkv.value, gates.value)[order])
