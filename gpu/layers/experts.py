"""A mixture of experts in place of the MLP. Ranks split it by experts, by each expert's hidden units, or both."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...protocol.errors import ConfigError
from ...protocol.model_info import SplitSize
from ..buffers import Buffers
from ..kernels.interface import Routes
from ..kernels.options import Activation, Experts, GatedActivation, Gating, PlainActivation, Scoring
from .context import LoadContext
from .expert_weights import USUAL_LAYOUT, ExpertLayout, ExpertReader
from .linear import replicated
from .mlp import MlpSpec
from .plain_mlp import PlainMlpSpec


@dataclass(frozen=True, kw_only=True)
class MoeSpec:
    hidden_size: int
    experts: Experts
    activation: GatedActivation | PlainActivation  # with a plain one, the experts have no gate matrix
    bias: bool = False  # in the router and the routed experts
    shared_size: int = 0  # of a further expert, which takes every token
    shared_gate: bool = False  # whether a sigmoid of the input weighs that expert
    latent_size: int | None = None  # with one, the routed experts work in a space of this width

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
    def shared_expert(self) -> MlpSpec | PlainMlpSpec | None:
        if not self.shared_size:
            return None
        size = self.shared_size
        if isinstance(self.activation, PlainActivation):
            return PlainMlpSpec(hidden_size=self.hidden_size, intermediate_size=size, activation=self.activation)
        assert isinstance(self.activation, Activation)
        return MlpSpec(hidden_size=self.hidden_size, intermediate_size=size, activation=self.activation)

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
        self.ops = context.ops
        choice_bias = f"{name}.{layout.choice_bias}" if spec.experts.scoring is Scoring.SIGMOID else None
        self.router = ExpertRouter(context, f"{name}.{layout.router}", spec, choice_bias)
        self.routed: RoutedExperts | LatentExperts
        if spec.latent_size:
            self.routed = LatentExperts(context, name, spec, self.router, layout)
        else:
            self.routed = RoutedExperts(context, f"{name}.experts", spec, self.router, layout)
        self.shared = spec.shared_expert.load(context, f"{name}.{layout.shared}") if spec.shared_expert else None
        self.shared_gate = None
        if self.shared and spec.shared_gate:
            gate = context.weights.matrix(f"{name}.{layout.shared}_gate.weight", 1, spec.hidden_size)
            self.shared_gate = self.ops.pack(gate.plain)

    def add_to(self, hidden: Tensor, x: Tensor, buffers: Buffers) -> None:
        self.routed.add_to(hidden, x, self.router.logits(x, buffers), buffers)
        if not self.shared:
            return
        units = self.shared(x, buffers)
        if self.shared_gate:  # `down` is linear, so the gate may as well come before it
            gates = buffers("shared gate", len(x), 1)
            self.ops.linear(x, self.shared_gate, gates)
            self.ops.multiply(units, gates.expand_as(units), units, gating=Gating.SIGMOID)
        self.ops.linear(units, self.shared.down, hidden, add=True)


class ExpertRouter:
    """Chooses each row's experts. Every rank holds all of it."""

    def __init__(
        self, context: LoadContext, name: str, spec: MoeSpec, choice_bias: str | None = None, factors: str | None = None
    ) -> None:
        """`choice_bias` names a vector that is added to the scores for the choice, but not for the weights.

        `factors` names one that multiplies the chosen experts' weights.
        """
        ops = self.ops = context.ops
        self.experts = spec.experts
        count = spec.experts.count
        self.matrix = ops.pack(
            context.weights.matrix(f"{name}.weight", count, spec.hidden_size).plain,
            context.vector(f"{name}.bias", count) if spec.bias else None,
        )
        self.choice_bias = context.vector(choice_bias, count) if choice_bias else ops.device.put(torch.zeros(count))
        self.factors = context.vector(factors, count) if factors else None

    def logits(self, x: Tensor, buffers: Buffers) -> Tensor:
        logits = buffers("router logits", len(x), self.experts.count)
        self.ops.linear(x, self.matrix, logits)
        return logits

    def route(self, logits: Tensor, buffers: Buffers) -> Routes:
        rows = len(logits)
        chosen = self.experts.chosen
        routes = Routes(
            experts=buffers("chosen experts", rows, chosen, torch.int32),
            weights=buffers("expert weights", rows, chosen),
            places=buffers("sorted places", rows, chosen, torch.int32),
            sources=buffers("sorted sources", rows, chosen, torch.int32).view(-1),
            batches=buffers("expert batches", 1, 3 * self.experts.count, torch.int32).view(-1, 3),
        )
        self.ops.route(logits, self.choice_bias, self.experts, routes)
        if self.factors is not None:
            self.ops.scale_rows(routes.weights.view(-1, 1), self.factors, routes.experts.view(-1))
        return routes


class RoutedExperts:
    """This rank's share of a layer's experts."""

    def __init__(
        self, context: LoadContext, name: str, spec: MoeSpec, router: ExpertRouter, layout: ExpertLayout = USUAL_LAYOUT
    ) -> None:
        self.ops = context.ops
        self.router = router
        self.peers = context.peers
        self.activation = spec.activation
        reader = ExpertReader(context, name, layout, spec.experts, spec.latent_size or spec.hidden_size, spec.bias)
        is_plain = isinstance(spec.activation, PlainActivation)
        self.up, self.down = reader.pack_without_gates() if is_plain else reader.pack()

    def add_to(self, hidden: Tensor, x: Tensor, router_logits: Tensor, buffers: Buffers) -> None:
        self.peers.add_experts(self._add_local_experts, hidden, (x, router_logits), buffers)

    def _add_local_experts(self, hidden: Tensor, x: Tensor, router_logits: Tensor, buffers: Buffers) -> None:
        ops = self.ops
        routes = self.router.route(router_logits, buffers)
        rows, width = x.shape
        chosen = routes.experts.shape[1]

        def per_choice(name: str, size: int, dtype: torch.dtype) -> Tensor:
            return buffers(name, rows, chosen * size, dtype).view(-1, size)

        inputs = per_choice("expert inputs", width, ops.operand_dtype)
        activated = per_choice("expert units", self.up.outputs, ops.operand_dtype)
        results = per_choice("expert results", width, torch.float32)

        self.peers.keep_local_experts(ops, routes, results)
        ops.gather(x, routes.sources, inputs)
        if isinstance(self.activation, PlainActivation):
            units = per_choice("expert units", self.up.outputs, torch.float32)
            ops.linear(inputs, self.up, units, batches=routes.batches)
            ops.activate(units, self.activation, activated)
        else:
            ops.gated_linear(inputs, self.up, self.activation, activated, batches=routes.batches)
        ops.linear(activated, self.down, results, batches=routes.batches)
        ops.combine(results, routes, hidden)


class LatentExperts:
    """Routed experts between two projections, which every rank holds whole and applies to its own part of the sum."""

    def __init__(
        self, context: LoadContext, name: str, spec: MoeSpec, router: ExpertRouter, layout: ExpertLayout
    ) -> None:
        assert spec.latent_size
        self.ops = context.ops
        self.narrow = replicated(context, f"{name}.fc1_latent_proj", spec.latent_size, spec.hidden_size)
        self.routed = RoutedExperts(context, f"{name}.experts", spec, router, layout)
        self.widen = replicated(context, f"{name}.fc2_latent_proj", spec.hidden_size, spec.latent_size)

    def add_to(self, hidden: Tensor, x: Tensor, router_logits: Tensor, buffers: Buffers) -> None:
        ops = self.ops
        operand = buffers("latent operand", len(x), self.narrow.outputs, ops.operand_dtype)
        total = buffers("latent sum", len(x), self.narrow.outputs)
        ops.linear(x, self.narrow, total)
        ops.copy(total, operand)
        ops.copy(buffers.zeros_like(total), total)
        self.routed.add_to(total, operand, router_logits, buffers)
        ops.copy(total, operand)
        ops.linear(operand, self.widen, hidden, add=True)
