"""The gated delta net of Qwen3-Next and Qwen3.5."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ...protocol.parallel import Cut
from ..kernels.options import Gating
from ..kernels.recurrences import UpdateRule
from ..weights.stored import Stored
from .context import LoadContext
from .convolution import share_of_each
from .linear import WHOLE, Outputs, column_parallel, row_parallel, share
from .linear_attention import LinearAttention, LinearAttentionSpec

LENGTH_EPS = 1e-6  # is added to the squared length of each query and key


class InterleavedRows(NamedTuple):
    """Where Qwen3-Next has each input: the first four in `in_proj_qkvz`, and the others in `in_proj_ba`."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    gates: Tensor
    strengths: Tensor
    steps: Tensor


@dataclass(frozen=True, kw_only=True)
class DeltaNetSpec(LinearAttentionSpec):
    interleaved: bool = False  # whether the projections are stored key head by key head, and not kind by kind

    @property
    def rule(self) -> UpdateRule:
        return UpdateRule.DELTA

    def interleaved_rows(self) -> InterleavedRows:
        def kinds(*sizes: int) -> list[Tensor]:
            by_key_head = torch.arange(self.key_heads * sum(sizes)).view(self.key_heads, -1)
            return [rows.flatten() for rows in by_key_head.split_with_sizes(sizes, dim=1)]

        group = self.heads // self.key_heads
        values = group * self.value_dim
        return InterleavedRows(*kinds(self.key_dim, self.key_dim, values, values), *kinds(group, group))

    def load(self, context: LoadContext, name: str) -> "DeltaNet":
        return DeltaNet(context, name, self)


class DeltaNet(LinearAttention):
    def __init__(self, context: LoadContext, name: str, spec: DeltaNetSpec) -> None:
        ops = self.ops = context.ops
        cut = context.tensor_cut
        channels = torch.cat(share_of_each(spec.convolution.sections, cut))
        if spec.interleaved:
            self.input_matrix = ops.pack(_interleaved_projections(context, name, spec))
        else:
            self.input_matrix = ops.pack(_separate_projections(context, name, spec, channels))
        self.convolution = spec.convolution.load(context, f"{name}.conv1d", channels)
        self.scan = spec.load_scan(context, name, skips=torch.zeros(spec.heads))
        self.output = ops.pack(*row_parallel(context, f"{name}.out_proj", spec.hidden_size, spec.value_size, cut))

        # With these, an RMSNorm gives a vector the length 1.
        self.unit_weight = ops.device.put(torch.full([spec.key_dim], spec.key_dim**-0.5))
        self.unit_eps = LENGTH_EPS / spec.key_dim
        # The model also divides its queries by sqrt(key_dim). The norm undoes that, so only its epsilon shows it.
        self.norm_weight = context.vector(f"{name}.norm.weight", spec.value_dim)
        self.norm_eps = spec.norm_eps * spec.key_dim

    def _prepare(self, queries_and_keys: Tensor) -> None:
        self.ops.rms_norm(queries_and_keys, self.unit_weight, self.unit_eps, queries_and_keys)

    def _norm_and_gate(self, scanned: Tensor, gates: Tensor, out: Tensor) -> None:
        self.ops.rms_norm(scanned, self.norm_weight, self.norm_eps, scanned)
        self.ops.multiply(scanned, gates, out, gating=Gating.SILU)


def _separate_projections(context: LoadContext, name: str, spec: DeltaNetSpec, channels: Tensor) -> Stored:
    cut = context.tensor_cut

    def read(part: str, outputs: int, cut: Cut) -> Stored:
        return column_parallel(context, [Outputs(f"{name}.in_proj_{part}", outputs, cut)], spec.hidden_size).weight

    gates = read("z", spec.value_size, cut)
    qkv = read("qkv", spec.convolution.channels, WHOLE)[channels]
    return Stored.cat(gates, qkv, read("a", spec.heads, cut), read("b", spec.heads, cut))


def _interleaved_projections(context: LoadContext, name: str, spec: DeltaNetSpec) -> Stored:
    def local(*kinds: Tensor) -> Tensor:
        return torch.cat([rows[share(context.tensor_cut, len(rows))] for rows in kinds])

    rows = spec.interleaved_rows()
    outputs = spec.convolution.channels + spec.value_size
    wide = column_parallel(context, [Outputs(f"{name}.in_proj_qkvz", outputs)], spec.hidden_size).weight
    by_head = column_parallel(context, [Outputs(f"{name}.in_proj_ba", 2 * spec.heads)], spec.hidden_size).weight
    return Stored.cat(
        wide[local(rows.gates, rows.queries, rows.keys, rows.values)], by_head[local(rows.steps, rows.strengths)]
    )
