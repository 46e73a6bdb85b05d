"""A mixture of experts in place of the MLP. Ranks split it by experts, by each expert's hidden units, or both."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ...protocol.errors import ConfigError
from ...protocol.model_info import SplitSize
from ..buffers import Buffers
from ..kernels.interface import Routes
from ..kernels.options import Activation, Experts, Scoring
from ..weights.stored import Stored
from .context import LoadContext
from .linear import Outputs, column_parallel, row_parallel, share
from .mlp import MlpSpec

ByExpert = Callable[[int], Stored]


class ProjectionNames(NamedTuple):
    """Of an expert's three matrices."""

    gate: str
    up: str
    down: str


USUAL_NAMES = ProjectionNames("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True, kw_only=True)
class MoeSpec:
    hidden_size: int
    experts: Experts
    activation: Activation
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
        return MlpSpec(hidden_size=self.hidden_size, intermediate_size=self.shared_size, activation=self.activation)

    @property
    def split_sizes(self) -> list[SplitSize]:
        """The routed experts are not among them, since `ep_size` has a say in how those are split."""
        return [SplitSize(f"shared experts' size of {self.shared_size}", self.shared_size)]

    def load(self, context: LoadContext, name: str, projections: ProjectionNames = USUAL_NAMES) -> "MixtureOfExperts":
        return MixtureOfExperts(context, name, self, projections)


class MixtureOfExperts:
    input_matrix = None  # several matrices read its input

    def __init__(self, context: LoadContext, name: str, spec: MoeSpec, projections: ProjectionNames) -> None:
        ops = self.ops = context.ops
        self.peers = context.peers
        self.activation = spec.activation
        self.experts = spec.experts
        count = spec.experts.count

        self.router = ops.pack(context.weights.matrix(f"{name}.gate.weight", count, spec.hidden_size).plain)
        if spec.experts.scoring is Scoring.SIGMOID:
            self.bias = context.vector(f"{name}.gate.e_score_correction_bias", count)
        else:
            self.bias = ops.device.put(torch.zeros(count))

        if f"{name}.experts.gate_up_proj" in context.weights:
            gate_ups, downs = _fused_experts(context, f"{name}.experts", spec)
        else:
            gate_ups, downs = _separate_experts(context, f"{name}.experts", spec, projections)
        local = self.peers.shard.experts.of(count)
        if any(len({matrices(expert).schemes for expert in local}) > 1 for matrices in (gate_ups, downs)):
            raise ConfigError(
                f"{name}.experts are not all quantised alike; use a checkpoint in which a layer's experts are"
            )
        self.gate_up = ops.pack_stack(len(local), lambda index: gate_ups(local[index]), gated=True)
        self.down = ops.pack_stack(len(local), lambda index: downs(local[index]))

        self.shared = spec.shared_expert.load(context, f"{name}.shared_experts") if spec.shared_expert else None

    def add_to(self, hidden: Tensor, x: Tensor, buffers: Buffers) -> None:
        ops = self.ops
        rows, width = x.shape
        chosen = self.experts.chosen

        def per_choice(name: str, size: int, dtype: torch.dtype) -> Tensor:
            return buffers(name, rows, chosen * size, dtype).view(-1, size)

        logits = buffers("router logits", rows, self.experts.count)
        routes = Routes(
            experts=buffers("chosen experts", rows, chosen, torch.int32),
            weights=buffers("expert weights", rows, chosen),
            places=buffers("sorted places", rows, chosen, torch.int32),
            sources=buffers("sorted sources", rows, chosen, torch.int32).view(-1),
            batches=buffers("expert batches", 1, 3 * self.experts.count, torch.int32).view(-1, 3),
        )
        inputs = per_choice("expert inputs", width, ops.operand_dtype)
        gated = per_choice("expert gated", self.gate_up.outputs, ops.operand_dtype)
        results = per_choice("expert results", width, torch.float32)

        ops.linear(x, self.router, logits)
        ops.route(logits, self.bias, self.experts, routes)
        self.peers.keep_local_experts(routes, results)
        ops.gather(x, routes.sources, inputs)
        ops.gated_linear(inputs, self.gate_up, self.activation, gated, batches=routes.batches)
        ops.linear(gated, self.down, results, batches=routes.batches)
        ops.combine(results, routes, hidden)
        if self.shared:
            self.shared.add_to(hidden, x, buffers)


def _separate_experts(
    context: LoadContext, name: str, spec: MoeSpec, projections: ProjectionNames
) -> tuple[ByExpert, ByExpert]:
    """This rank's share of each expert's gate and up matrices, and of its down matrix, as they are published."""
    cut = context.peers.shard.expert_tensor
    size = spec.experts.size

    def gate_up(expert: int) -> Stored:
        layers = [Outputs(f"{name}.{expert}.{part}", size, cut) for part in (projections.gate, projections.up)]
        return column_parallel(context, layers, spec.hidden_size).weight

    def down(expert: int) -> Stored:
        return row_parallel(context, f"{name}.{expert}.{projections.down}", spec.hidden_size, size, cut).weight

    return gate_up, down


def _fused_experts(context: LoadContext, name: str, spec: MoeSpec) -> tuple[ByExpert, ByExpert]:
    """The same from two tensors for all experts, which is how transformers holds them, and saves them on request."""
    size = spec.experts.size
    units = share(context.peers.shard.expert_tensor, size)
    gate_ups = context.weights.stack(f"{name}.gate_up_proj", spec.experts.count, 2 * size, spec.hidden_size)
    downs = context.weights.stack(f"{name}.down_proj", spec.experts.count, spec.hidden_size, size)

    def gate_up(expert: int) -> Stored:
        both = gate_ups(expert)
        return Stored.cat(both[:size][units], both[size:][units])

    def down(expert: int) -> Stored:
        return downs(expert)[:, units]

    return gate_up, down
