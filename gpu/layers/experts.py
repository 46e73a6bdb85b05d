"""A mixture of experts in place of the MLP. Ranks split it by experts, by each expert's hidden units, or both."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...protocol.errors import ConfigError
from ...protocol.model_info import SplitSize
from ..buffers import Buffers
from ..kernels.interface import Routes
from ..kernels.options import Activation, Experts, GatedActivation, Scoring
from .context import LoadContext
from .expert_weights import USUAL_LAYOUT, ExpertLayout, ExpertReader
from .mlp import MlpSpec


@dataclass(frozen=True, kw_only=True)
class MoeSpec:
    hidden_size: int
    experts: Experts
    activation: GatedActivation
    bias: bool = False  # in the router and the routed experts
    shared_size: int = 0  # of a further expert, which takes every token

    def __post_init__(self) -> None:
        count = self.experts.count
        groups = self.experts.groups
        kept = self.experts.kept_groups
        if count % groups or (kept < groups and count < 2 * groups):
            raise ConfigError(
                f"config.json: {count} experts do not make {groups} equal groups of two or more; correct it"
            )
        if kept > groups:
            raise ConfigError(f"config.json: topk_group is {kept}, but n_group is only {groups}; correct it")
        eligible = count // groups * kept
        if self.experts.chosen > eligible:
            raise ConfigError(
                f"config.json: a token cannot choose {self.experts.chosen} of {eligible} experts; correct it"
            )

    @property
    def shared_expert(self) -> MlpSpec | None:
        if not self.shared_size:
            return None
        assert isinstance(self.activation, Activation)
        return MlpSpec(hidden_size=self.hidden_size, intermediate_size=self.shared_size, activation=self.activation)

    @property
    def split_sizes(self) -> list[SplitSize]:
        """The routed experts are not among them, since `ep_size` has a say in how those are split."""
        return [SplitSize(f"shared experts' size of {self.shared_size}", self.shared_size)]

    def load(self, context: LoadContext, name: str, layout: ExpertLayout = USUAL_LAYOUT) -> "MixtureOfExperts":
        return MixtureOfExperts(context, name, self, layout)


class MixtureOfExperts:
    """A router, its experts, and perhaps a shared expert, which all read the same input."""

    input_matrix = None  # several matrices read its input

    def __init__(self, context: LoadContext, name: str, spec: MoeSpec, layout: ExpertLayout) -> None:
        choice_bias = f"{name}.{layout.choice_bias}" if spec.experts.scoring is Scoring.SIGMOID else None
        self.router = ExpertRouter(context, f"{name}.{layout.router}", spec, choice_bias)
        self.routed = RoutedExperts(context, f"{name}.experts", spec, layout)
        self.shared = spec.shared_expert.load(context, f"{name}.{layout.shared}") if spec.shared_expert else None

    def add_to(self, hidden: Tensor, x: Tensor, buffers: Buffers) -> None:
        self.routed.add_to(hidden, x, self.router(x, buffers), buffers)
        if self.shared:
            self.shared.add_to(hidden, x, buffers)


class ExpertRouter:
    """Chooses each row's experts. Every rank holds all of it."""

    def __init__(self, context: LoadContext, name: str, spec: MoeSpec, choice_bias: str | None = None) -> None:
        """`choice_bias` names a vector that is added to the scores for the choice, but not for the weights."""
        ops = self.ops = context.ops
        self.experts = spec.experts
        count = spec.experts.count
        self.matrix = ops.pack(
            context.weights.matrix(f"{name}.weight", count, spec.hidden_size).plain,
            context.vector(f"{name}.bias", count) if spec.bias else None,
        )
        self.choice_bias = context.vector(choice_bias, count) if choice_bias else ops.device.put(torch.zeros(count))

    def __call__(self, x: Tensor, buffers: Buffers) -> Routes:
        rows = len(x)
        chosen = self.experts.chosen
        logits = buffers("router logits", rows, self.experts.count)
        routes = Routes(
            experts=buffers("chosen experts", rows, chosen, torch.int32),
            weights=buffers("expert weights", rows, chosen),
            places=buffers("sorted places", rows, chosen, torch.int32),
            sources=buffers("sorted sources", rows, chosen, torch.int32).view(-1),
            batches=buffers("expert batches", 1, 3 * self.experts.count, torch.int32).view(-1, 3),
        )
        self.ops.linear(x, self.matrix, logits)
        self.ops.route(logits, self.choice_bias, self.experts, routes)
        return routes


class RoutedExperts:
    """This rank's share of a layer's experts."""

    def __init__(self, context: LoadContext, name: str, spec: MoeSpec, layout: ExpertLayout = USUAL_LAYOUT) -> None:
        self.ops = context.ops
        self.peers = context.peers
        self.activation = spec.activation
        self.gate_up, self.down = ExpertReader(context, name, layout, spec.experts, spec.hidden_size, spec.bias).pack()

    def add_to(self, hidden: Tensor, x: Tensor, routes: Routes, buffers: Buffers) -> None:
        ops = self.ops
        rows, width = x.shape
        chosen = routes.experts.shape[1]

        def per_choice(name: str, size: int, dtype: torch.dtype) -> Tensor:
            return buffers(name, rows, chosen * size, dtype).view(-1, size)

        inputs = per_choice("expert inputs", width, ops.operand_dtype)
        gated = per_choice("expert gated", self.gate_up.outputs, ops.operand_dtype)
        results = per_choice("expert results", width, torch.float32)

        self.peers.keep_local_experts(routes, results)
        ops.gather(x, routes.sources, inputs)
        ops.gated_linear(inputs, self.gate_up, self.activation, gated, batches=routes.batches)
        ops.linear(gated, self.down, results, batches=routes.batches)
        ops.combine(results, routes, hidden)
