"""Qwen3.5-MoE: Qwen3.5 with experts in every layer, and a shared expert that has a gate of its own."""

from ..kernels.options import Experts
from ..layers.context import LoadContext
from ..layers.expert_weights import ExpertLayout
from ..layers.experts import MixtureOfExperts, MoeSpec
from ..layers.mlp import GatedMlp, MlpSpec
from .qwen3_5 import Qwen35Spec
from .spec import Count, Size, parse_activation

LAYOUT = ExpertLayout(shared="shared_expert")


class Qwen35MoeSpec(Qwen35Spec, frozen=True, kw_only=True):
    model_type = "qwen3_5_moe_text"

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
