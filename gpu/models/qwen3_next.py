"""Qwen3-Next: Qwen3.5-MoE with a delta net's projections in two tensors, and perhaps with some dense MLPs."""

from dataclasses import replace

from ..layers.delta_net import DeltaNetSpec
from ..layers.experts import MoeSpec
from ..layers.mlp import MlpSpec
from .qwen3_5_moe import Qwen35MoeSpec
from .spec import Size


class Qwen3NextSpec(Qwen35MoeSpec, frozen=True, kw_only=True):
    model_type = "qwen3_next"

    norm_topk_prob: bool | None
    decoder_sparse_step: Size
    mlp_only_layers: list[int] | None

    def delta_net(self) -> DeltaNetSpec:
        return replace(super().delta_net(), interleaved=True)

    def mlp(self, layer: int) -> MlpSpec | MoeSpec:
        number = layer if layer < self.num_hidden_layers else 0  # the MTP layers are counted by themselves
        is_dense = number in (self.mlp_only_layers or ()) or (number + 1) % self.decoder_sparse_step
        return self.dense_mlp() if is_dense or not self.num_experts else self.moe(bool(self.norm_topk_prob))
