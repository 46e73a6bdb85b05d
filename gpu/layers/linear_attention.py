"""What the gated delta net and Mamba2 have in common: a convolution, and then a scan. Ranks split them by key heads.

One matmul makes all of a row's inputs, in this order: the output's gates, the queries, the keys, the values, each
head's step, and for the delta rule each head's strength.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ...protocol.cache_kinds import Recurrent
from ...protocol.errors import ConfigError
from ...protocol.model_info import CachedLayer, RecurrentState, SplitSize, StatePart
from ..buffers import Buffers
from ..kernels.interface import Kernels, Matrix, Rows
from ..kernels.recurrences import Convolution, Scan, UpdateRule
from ..kernels.states import StateRuns, StateUnits
from .context import LoadContext
from .convolution import ConvolutionSpec
from .linear import share
from .state_cache import StateCache


@dataclass(frozen=True, kw_only=True)
class LinearAttentionSpec:
    hidden_size: int
    heads: int
    key_heads: int  # Mamba2's groups
    key_dim: int  # Mamba2's state size
    value_dim: int
    convolution_width: int
    convolution_bias: bool = False
    bias: bool = False  # in the projections
    norm_eps: float
    step_limits: tuple[float, float] = (0.0, math.inf)

    def __post_init__(self) -> None:
        if self.heads % self.key_heads:
            raise ConfigError(
                f"config.json: {self.heads} recurrent heads do not make {self.key_heads} equal groups; correct it"
            )

    @property
    def rule(self) -> UpdateRule:
        raise NotImplementedError

    @property
    def key_size(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def value_size(self) -> int:
        return self.heads * self.value_dim

    @property
    def input_width(self) -> int:
        """Of all that the convolution and the scan read."""
        gates = 2 if self.rule is UpdateRule.DELTA else 1
        return self.convolution.channels + gates * self.heads

    @property
    def convolution(self) -> ConvolutionSpec:
        return ConvolutionSpec(
            sections=(self.key_size, self.key_size, self.value_size),
            shares=self.key_heads,
            width=self.convolution_width,
            bias=self.convolution_bias,
            silu=True,
        )

    @property
    def cached_layer(self) -> CachedLayer:
        matrices = StatePart(self.heads, self.key_dim * self.value_dim, self.key_heads)
        return CachedLayer(Recurrent(), RecurrentState((matrices, *self.convolution.state_parts), self.input_width))

    @property
    def split_sizes(self) -> list[SplitSize]:
        return [SplitSize(f"{self.key_heads} groups of recurrent heads", self.key_heads)]

    def load(self, context: LoadContext, name: str) -> "LinearAttention":
        raise NotImplementedError

    def load_scan(self, context: LoadContext, name: str, skips: Tensor) -> Scan:
        cut = context.tensor_cut

        def local(by_head: Tensor) -> Tensor:
            return context.ops.device.put(by_head[share(cut, self.heads)].to(torch.float32, copy=True))

        # In float32, torch's exp rounds differently from one kind of CPU to another.
        decay_rates = context.weights.tensor(f"{name}.A_log", self.heads).double().exp()
        return Scan(
            rule=self.rule,
            key_heads=self.key_heads // cut.count,
            key_dim=self.key_dim,
            value_dim=self.value_dim,
            decay_rates=local(decay_rates),
            step_biases=local(context.weights.tensor(f"{name}.dt_bias", self.heads)),
            skips=local(skips),
            step_limits=self.step_limits,
        )


class LinearAttention:
    """It is used as `Attention` is. A subclass loads these, and says how the scan's results are gated."""

    ops: Kernels
    input_matrix: Matrix
    convolution: Convolution
    scan: Scan
    output: Matrix

    def __call__(self, x: Tensor, rows: Rows, cache: StateCache, buffers: Buffers) -> Tensor:
        """Returns the heads' results, which the caller puts through `output`."""
        value_size = self.scan.heads * self.scan.value_dim
        projected = buffers("recurrent inputs", len(x), self.input_matrix.outputs)
        scanned = buffers("scanned", len(x), value_size)
        attended = buffers("attended", len(x), value_size, self.ops.operand_dtype)
        self.ops.linear(x, self.input_matrix, projected)
        cache.run(self._recur, projected[:, value_size:], scanned, rows, buffers)
        self._norm_and_gate(scanned, projected[:, :value_size], attended)
        return attended

    def _recur(self, inputs: Tensor, runs: StateRuns, units: StateUnits, out: Tensor, buffers: Buffers) -> None:
        heads = self.scan.heads
        channels = len(self.convolution.bias)
        qkv = buffers("convolved", len(inputs), channels)
        self.ops.convolve(inputs[:, :channels], self.convolution, runs, units[heads:], qkv)
        self._prepare(qkv[:, : 2 * self.scan.key_heads * self.scan.key_dim])
        self.ops.scan(qkv, inputs[:, channels:], self.scan, runs, units[:heads], out)

    def _prepare(self, queries_and_keys: Tensor) -> None:
        """In place, between the convolution and the scan."""

    def _norm_and_gate(self, scanned: Tensor, gates: Tensor, out: Tensor) -> None:
        """It may overwrite `scanned`."""
        raise NotImplementedError
