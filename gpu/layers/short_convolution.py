"""LFM2's mixer: a short convolution with a gate before it and a gate after it. Ranks split it by channels."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ...protocol.cache_kinds import Recurrent
from ...protocol.model_info import CachedLayer, RecurrentState, SplitSize
from ..buffers import Buffers
from ..kernels.interface import Rows
from ..kernels.states import StateRuns, StateUnits
from .context import LoadContext
from .convolution import ConvolutionSpec, share_of_each
from .linear import Outputs, column_parallel, row_parallel
from .state_cache import StateCache

MOST_RANKS = 16


@dataclass(frozen=True, kw_only=True)
class ShortConvolutionSpec:
    hidden_size: int
    width: int
    bias: bool  # in the convolution and in both projections

    @property
    def convolution(self) -> ConvolutionSpec:
        shares = math.gcd(self.hidden_size, MOST_RANKS)
        return ConvolutionSpec(
            sections=(self.hidden_size,), shares=shares, width=self.width, bias=self.bias, silu=False
        )

    @property
    def cached_layer(self) -> CachedLayer:
        return CachedLayer(Recurrent(), RecurrentState(self.convolution.state_parts, self.hidden_size))

    @property
    def split_sizes(self) -> list[SplitSize]:
        shares = self.convolution.shares
        return [SplitSize(f"{shares} groups of convolved channels", shares)]

    def load(self, context: LoadContext, name: str) -> "ShortConvolution":
        return ShortConvolution(context, name, self)


class ShortConvolution:
    """It is used as `Attention` is."""

    def __init__(self, context: LoadContext, name: str, spec: ShortConvolutionSpec) -> None:
        self.ops = context.ops
        cut = context.tensor_cut
        size = spec.hidden_size
        rows = share_of_each([size] * 3, cut)
        whole = column_parallel(context, [Outputs(f"{name}.in_proj", 3 * size)], size, spec.bias)
        self.input_matrix = self.ops.pack(*whole.take(torch.cat(rows)))
        self.convolution = spec.convolution.load(context, f"{name}.conv", channels=rows[0])
        self.output = self.ops.pack(*row_parallel(context, f"{name}.out_proj", size, size, cut, spec.bias))

    def __call__(self, x: Tensor, rows: Rows, cache: StateCache, buffers: Buffers) -> Tensor:
        """Returns the gated channels, which the caller puts through `output`."""
        channels = len(self.convolution.bias)
        projected = buffers("recurrent inputs", len(x), 3 * channels)
        convolved = buffers("convolved", len(x), channels)
        gated = buffers("attended", len(x), channels, self.ops.operand_dtype)
        input_gates, output_gates, values = projected.chunk(3, dim=1)
        self.ops.linear(x, self.input_matrix, projected)
        self.ops.multiply(values, input_gates, values)
        cache.run(self._recur, values, convolved, rows, buffers)
        self.ops.multiply(convolved, output_gates, gated)
        return gated

    def _recur(self, inputs: Tensor, runs: StateRuns, units: StateUnits, out: Tensor, buffers: Buffers) -> None:
        self.ops.convolve(inputs, self.convolution, runs, units, out)
