"""Reading this rank's share of a layer's routed experts, in the layouts that checkpoints have."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ...protocol.errors import ConfigError
from ..kernels.interface import Matrix
from ..kernels.options import Experts
from ..weights.stored import Stored
from .context import LoadContext
from .linear import LinearWeights, Outputs, column_parallel, row_parallel, share

ByExpert = Callable[[int], LinearWeights]


class ExpertLayout(NamedTuple):
    """How a family stores a mixture of experts.

    The experts are published separately, or fused into two tensors for all of them, `gate_up_proj` and `down_proj`.
    The fused form is how transformers holds them, and saves them on request.
    """

    router: str = "gate"
    choice_bias: str = "gate.e_score_correction_bias"  # a router that scores by sigmoid has one
    shared: str = "shared_experts"
    # The names of a separate expert's matrices.
    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"
    # Of the fused tensors.
    interleaved: bool = False  # each gate's output is followed by its up's; otherwise all gates come first
    transposed: bool = False  # a matrix is [inputs, outputs]


USUAL_LAYOUT = ExpertLayout()


@dataclass(frozen=True)
class ExpertReader:
    context: LoadContext
    name: str
    layout: ExpertLayout
    experts: Experts
    hidden_size: int
    bias: bool

    def pack(self) -> tuple[Matrix, Matrix]:
        """The stack of the gate and up matrices, and that of the down matrices."""
        if f"{self.name}.gate_up_proj" in self.context.weights:
            return self._pack(self._fused_gate_ups(), gated=True), self._pack(self._fused_downs(), gated=False)
        return self._pack(self._separate_gate_up, gated=True), self._pack(self._separate_down, gated=False)

    def pack_without_gates(self) -> tuple[Matrix, Matrix]:
        """The stack of the up matrices, and that of the down matrices."""
        return self._pack(self._separate_up, gated=False), self._pack(self._separate_down, gated=False)

    def _pack(self, by_expert: ByExpert, gated: bool) -> Matrix:
        ops = self.context.ops
        local = [by_expert(expert) for expert in self.context.peers.shard.experts.of(self.experts.count)]
        if len({expert.weight.schemes for expert in local}) > 1:
            raise ConfigError(
                f"{self.name} are not all quantised alike; use a checkpoint in which a layer's experts are"
            )
        stack = ops.pack_stack(len(local), lambda index: local[index].weight, gated=gated)
        biases = [expert.bias for expert in local if expert.bias is not None]
        return ops.with_biases(stack, torch.stack(biases), gated=gated) if biases else stack

    def _separate_gate_up(self, expert: int) -> LinearWeights:
        cut = self.context.peers.shard.expert_tensor
        parts = self.layout.gate, self.layout.up
        layers = [Outputs(f"{self.name}.{expert}.{part}", self.experts.size, cut) for part in parts]
        return column_parallel(self.context, layers, self.hidden_size, self.bias)

    def _separate_up(self, expert: int) -> LinearWeights:
        cut = self.context.peers.shard.expert_tensor
        up = Outputs(f"{self.name}.{expert}.{self.layout.up}", self.experts.size, cut)
        return column_parallel(self.context, [up], self.hidden_size, self.bias)

    def _separate_down(self, expert: int) -> LinearWeights:
        cut = self.context.peers.shard.expert_tensor
        name = f"{self.name}.{expert}.{self.layout.down}"
        return row_parallel(self.context, name, self.hidden_size, self.experts.size, cut, self.bias)

    def _fused_gate_ups(self) -> ByExpert:
        size = self.experts.size
        matrices, biases = self._fused("gate_up_proj", 2 * size, self.hidden_size)
        units = torch.arange(size)[share(self.context.peers.shard.expert_tensor, size)]
        rows = torch.cat([2 * units, 2 * units + 1] if self.layout.interleaved else [units, size + units])
        if biases is not None:
            biases = self.context.ops.device.put(biases[:, rows])
        return lambda expert: LinearWeights(matrices(expert)[rows], None if biases is None else biases[expert])

    def _fused_downs(self) -> ByExpert:
        cut = self.context.peers.shard.expert_tensor
        matrices, biases = self._fused("down_proj", self.hidden_size, self.experts.size)
        units = share(cut, self.experts.size)
        if biases is not None:  # a bias must count once in the sum
            biases = self.context.ops.device.put(biases * 0 if cut.index else biases)
        return lambda expert: LinearWeights(matrices(expert)[:, units], None if biases is None else biases[expert])

    def _fused(self, part: str, outputs: int, inputs: int) -> tuple[Callable[[int], Stored], Tensor | None]:
        weights = self.context.weights
        name = f"{self.name}.{part}"
        count = self.experts.count
        matrices = weights.stack(name, count, outputs, inputs, transposed=self.layout.transposed)
        return matrices, weights.tensor(f"{name}_bias", count, outputs).float() if self.bias else None
