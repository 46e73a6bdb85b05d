"""Mamba2, as Nemotron-H has it. `Scan` says what its names stand for in the terms of attention."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..kernels.options import Gating
from ..kernels.recurrences import UpdateRule
from .context import LoadContext
from .convolution import share_of_each
from .linear import Outputs, column_parallel, row_parallel, share
from .linear_attention import LinearAttention, LinearAttentionSpec


@dataclass(frozen=True, kw_only=True)
class Mamba2Spec(LinearAttentionSpec):
    @property
    def rule(self) -> UpdateRule:
        return UpdateRule.MAMBA2

    def load(self, context: LoadContext, name: str) -> "Mamba2":
        return Mamba2(context, name, self)


class Mamba2(LinearAttention):
    def __init__(self, context: LoadContext, name: str, spec: Mamba2Spec) -> None:
        ops = self.ops = context.ops
        cut = context.tensor_cut
        size = spec.value_size

        sections = size, size, spec.key_size, spec.key_size, spec.heads  # z, x, B, C and dt
        gates, values, keys, queries, steps = share_of_each(sections, cut)
        rows = torch.cat([gates, queries, keys, values, steps])
        whole = column_parallel(context, [Outputs(f"{name}.in_proj", sum(sections))], spec.hidden_size, spec.bias)
        self.input_matrix = ops.pack(*whole.take(rows))
        self.convolution = spec.convolution.load(context, f"{name}.conv1d", torch.cat([queries, keys, values]) - size)
        self.scan = spec.load_scan(context, name, skips=context.weights.tensor(f"{name}.D", spec.heads))
        self.output = ops.pack(*row_parallel(context, f"{name}.out_proj", spec.hidden_size, size, cut, spec.bias))

        # Each group of heads is normalised by itself, but has weights of its own.
        self.ones = ops.device.put(torch.ones(size // spec.key_heads))
        self.norm_weights = context.vector(f"{name}.norm.weight", size)[share(cut, size)]
        self.norm_eps = spec.norm_eps

    def _norm_and_gate(self, scanned: Tensor, gates: Tensor, out: Tensor) -> None:
        self.ops.multiply(scanned, gates, scanned, gating=Gating.SILU)
        self.ops.rms_norm(scanned, self.ones, self.norm_eps, scanned)
        self.ops.multiply(scanned, self.norm_weights.expand_as(scanned), out)
