"""Qwen3.5-MoE: Qwen3.5 with experts in every layer, and a shared expert that has a gate of its own."""

from typing import Any

from ..kernels.options import Experts
from ..layers.activations import parse_activation
from ..layers.context import LoadContext
from ..layers.expert_weights import ExpertLayout
from ..layers.experts import MixtureOfExperts, MoeSpec
from ..layers.mlp import GatedMlp, MlpSpec
from ..weights.gguf_weights import GgufWeights
from ..weights.stored import MatrixSource, Stored
from .gguf_config import GgufConfig
from .gguf_layout import EXPERT_NAMES, LAYER
from .gguf_recurrent import read_whole, split_rows
from .qwen3_5 import Qwen35Spec
from .spec import Count, Size

LAYOUT = ExpertLayout(shared="shared_expert")
GGUF_NAMES = {
    "blk.*.ffn_gate_up_exps": f"{LAYER}.mlp.experts.{{expert}}.gate_and_up_proj",
    "blk.*.ffn_gate_shexp": f"{LAYER}.mlp.shared_expert.gate_proj",
    "blk.*.ffn_up_shexp": f"{LAYER}.mlp.shared_expert.up_proj",
    "blk.*.ffn_down_shexp": f"{LAYER}.mlp.shared_expert.down_proj",
    "blk.*.ffn_gate_inp_shexp": f"{LAYER}.mlp.shared_expert_gate",
}


class Qwen35MoeSpec(Qwen35Spec, frozen=True, kw_only=True):
    model_type = "qwen3_5_moe_text"
    gguf_names = Qwen35Spec.gguf_names | EXPERT_NAMES | GGUF_NAMES

    intermediate_size: Size = 1  # it has no dense MLP
    num_experts: Count
    num_experts_per_tok: Size
    moe_intermediate_size: Size
    shared_expert_intermediate_size: Count

    def mlp(self, layer: int) -> MlpSpec | MoeSpec:
        return self.moe(normalised=True)

    def load_mlp(self, context: LoadContext, layer_name: str, layer: int) -> GatedMlp | MixtureOfExperts:
        mlp = self.mlp(layer)
        name = f"{layer_name}.mlp"
        return mlp.load(context, name, LAYOUT) if isinstance(mlp, MoeSpec) else mlp.load(context, name)

    def moe(self, normalised: bool) -> MoeSpec:
        experts = Experts(
            count=self.num_experts,
            chosen=self.num_experts_per_tok,
            size=self.moe_intermediate_size,
            normalised=normalised,
        )
        return MoeSpec(
            hidden_size=self.hidden_size,
            experts=experts,
            activation=parse_activation(self.hidden_act),
            shared_size=self.shared_expert_intermediate_size,
            shared_gate=True,
        )

    @classmethod
    def config_from_gguf(cls, gguf: GgufConfig) -> dict[str, Any]:
        gguf.keys.setdefault("feed_forward_length", 1)
        return super().config_from_gguf(gguf) | {
            "num_experts": gguf.get("expert_count"),
            "num_experts_per_tok": gguf.get("expert_used_count"),
            "moe_intermediate_size": gguf.get("expert_feed_forward_length"),
            "shared_expert_intermediate_size": gguf.get("expert_shared_feed_forward_length"),
        }

    def rearrange_gguf_layer(self, weights: GgufWeights, name: str, layer: int) -> None:
        super().rearrange_gguf_layer(weights, name, layer)
        size = self.hidden_size
        router = weights.entry(f"{name}.mlp.gate.weight", self.num_experts, size)  # checks the count, so it comes first
        assert isinstance(router.value, Stored)
        for number in range(self.num_experts):
            expert = f"{name}.mlp.experts.{number}"
            parts = {f"{expert}.{part}_proj.weight": self.moe_intermediate_size for part in ("gate", "up")}
            split_rows(weights, f"{expert}.gate_and_up_proj.weight", parts, size)

        # llama-quantize turns a matrix of one row into a vector.
        gate_name = f"{name}.mlp.shared_expert_gate.weight"
        gate = read_whole(weights, gate_name, 1, size)
        matrix = Stored.of(MatrixSource(1, size, None, lambda rows, columns: gate[rows, columns]), router.value.dtype)
        weights.entries[gate_name] = weights.entries[gate_name]._replace(value=matrix)
