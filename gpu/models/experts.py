"""A mixture of experts in place of the MLP: DeepSeek's, Qwen3-MoE's and Mixtral's."""

from collections.abc import Callable
from functools import partial

import torch
from msgspec import structs
from torch import Tensor

from ...protocol.errors import ConfigError
from ...protocol.model import ModelSpec
from ..kernels.interface import Kernels, Matrix, Routes
from ..step.buffers import Buffers
from ..weights.stored import Stored
from ..weights.tensors import Weights
from .layers import GatedMlp


class ExpertMlp:
    sole_reader = None  # several matrices read its input

    def __init__(self, ops: Kernels, weights: Weights, layer: str, spec: ModelSpec) -> None:
        assert spec.experts
        self.ops = ops
        self.activation = spec.activation
        self.peers = weights.peers
        self.experts = experts = spec.experts
        name = f"{layer}.mlp"
        projections = ("gate_proj", "up_proj", "down_proj")
        if f"{layer}.block_sparse_moe.gate.weight" in weights:  # as Mistral names them
            name = f"{layer}.block_sparse_moe"
            projections = ("w1", "w3", "w2")
        self.router = ops.pack(weights.matrix(f"{name}.gate.weight", experts.count, spec.hidden_size).plain)
        self.bias = ops.device.put(torch.zeros(experts.count))
        if experts.scoring == "sigmoid":
            self.bias = weights.vector(f"{name}.gate.e_score_correction_bias", experts.count)
        self.gate_up, self.down = self._load(weights, f"{name}.experts", projections, spec.hidden_size)
        self.shared = None
        if experts.shared_size:
            wide = structs.replace(spec, intermediate_size=experts.shared_size)
            self.shared = GatedMlp(ops, weights, f"{name}.shared_experts", wide)

    def _load(self, weights: Weights, name: str, projections: tuple[str, ...], width: int) -> tuple[Matrix, Matrix]:
        count = self.experts.count
        size = self.experts.size
        (gate, up, down) = projections

        def apart(*parts: str, outputs: int, inputs: int) -> Callable[[int], Stored]:
            return lambda expert: weights.joined({f"{name}.{expert}.{part}": outputs for part in parts}, inputs)[0]

        if f"{name}.gate_up_proj" in weights:  # as transformers holds them, and saves them on request
            gate_ups = weights.stack(f"{name}.gate_up_proj", count, 2 * size, width)
            downs = weights.stack(f"{name}.down_proj", count, width, size)
        else:
            gate_ups = apart(gate, up, outputs=size, inputs=width)
            downs = apart(down, outputs=width, inputs=size)
        own = self.peers.shard.experts.of(count)
        if any(len({stack(expert).scheme for expert in own}) > 1 for stack in (gate_ups, downs)):
            raise ConfigError(f"{name} are not all quantised alike; use a checkpoint in which a layer's experts are")
        pack = partial(self.ops.pack_stack, len(own))
        return pack(lambda at: gate_ups(own[at]), gated=True), pack(lambda at: downs(own[at]))

    def add_to(self, hidden: Tensor, x: Tensor, buffers: Buffers) -> None:
        ops = self.ops
        (rows, width) = x.shape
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
        gated = per_choice("expert gated", self.experts.size, ops.operand_dtype)
        results = per_choice("expert results", width, torch.float32)

        ops.linear(x, self.router, logits)
        ops.route(logits, self.bias, self.experts, routes)
        self.peers.keep_own_experts(routes, results)
        ops.gather(x, routes.sources, inputs)
        ops.gated_linear(inputs, self.gate_up, self.activation, gated, batches=routes.batches)
        ops.linear(gated, self.down, results, batches=routes.batches)
        ops.combine(results, routes, hidden)
        if self.shared:
            self.shared.add_to(hidden, x, buffers)
