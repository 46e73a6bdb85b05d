"""The short causal convolution that every recurrent layer has. Ranks split it by channels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...protocol.errors import ConfigError
from ...protocol.model_info import StatePart
from ...protocol.parallel import Cut
from ..kernels.recurrences import WIDEST_CONVOLUTION, Convolution
from .context import LoadContext
from .linear import share

MOST_CHANNELS = 128  # in a unit of state, which is also what one task of the kernel takes


@dataclass(frozen=True, kw_only=True)
class ConvolutionSpec:
    sections: tuple[int, ...]  # of the channels, such as queries, keys and values; a rank has its share of each
    shares: int  # the most ranks that could split it
    width: int
    bias: bool
    silu: bool

    def __post_init__(self) -> None:
        if not 2 <= self.width <= WIDEST_CONVOLUTION:
            raise ConfigError(
                f"a convolution of width {self.width} is not supported; "
                f"use a model whose width is from 2 to {WIDEST_CONVOLUTION}"
            )

    @property
    def channels(self) -> int:
        return sum(self.sections)

    @property
    def unit_channels(self) -> int:
        """The same in every section, so that one launch serves them all, and for every number of ranks."""
        common = math.gcd(*(section // self.shares for section in self.sections))
        return max(size for size in range(1, MOST_CHANNELS + 1) if common % size == 0)

    @property
    def state_parts(self) -> tuple[StatePart, ...]:
        size = (self.width - 1) * self.unit_channels
        return tuple(StatePart(section // self.unit_channels, size, self.shares) for section in self.sections)

    def load(self, context: LoadContext, name: str, channels: Tensor) -> Convolution:
        """`channels` are this rank's, as the checkpoint numbers them, in the order of `sections`."""
        weights = context.weights.tensor(f"{name}.weight", self.channels, 1, self.width)[channels, 0]
        bias = context.weights.tensor(f"{name}.bias", self.channels)[channels] if self.bias else weights[:, 0] * 0
        put = context.ops.device.put
        return Convolution(put(weights.float().T.contiguous()), put(bias.float()), self.silu)


def share_of_each(sections: Sequence[int], cut: Cut) -> list[Tensor]:
    """The sections lie one after another. Returns the indices of this rank's share of each."""
    return [section[share(cut, len(section))] for section in torch.arange(sum(sections)).split_with_sizes(sections)]
