"""Attention in an encoder: each row sees its whole sequence, and nothing is cached. Ranks split it by heads."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

from ...protocol.errors import ConfigError
from ...protocol.model_info import SplitSize
from ..buffers import Buffers
from ..kernels.interface import ENCODER_TILE
from .context import LoadContext
from .linear import Outputs, column_parallel, row_parallel
from .row_rotations import RowRotations


def encoder_tiles(lengths: Iterable[int]) -> list[tuple[int, int, int, int]]:
    """The tiles that `Kernels.full_attention` takes, for sequences of these lengths that lie end to end."""
    tiles = []
    first_row = 0
    for length in lengths:
        for at in range(0, length, ENCODER_TILE):
            tiles.append((first_row + at, min(ENCODER_TILE, length - at), first_row, length))
        first_row += length
    return tiles


@dataclass(frozen=True, kw_only=True)
class FullAttentionSpec:
    hidden_size: int
    heads: int
    qkv_names: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")  # or that of one matrix for all three
    output_name: str = "out_proj"

    def __post_init__(self) -> None:
        if self.hidden_size % self.heads:
            raise ConfigError(
                f"config.json: {self.heads} heads do not divide the hidden size of {self.hidden_size}; correct it"
            )

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.heads

    @property
    def split_sizes(self) -> list[SplitSize]:
        return [SplitSize(f"{self.heads} heads", self.heads)]

    def load(self, context: LoadContext, name: str) -> "FullAttention":
        return FullAttention(context, name, self)


class FullAttention:
    def __init__(self, context: LoadContext, name: str, spec: FullAttentionSpec) -> None:
        self.ops = context.ops
        cut = context.tensor_cut
        size = spec.hidden_size
        assert len(spec.qkv_names) == 3 or cut.count == 1
        self.head_dim = spec.head_dim
        self.heads = spec.heads // cut.count
        self.scale = spec.head_dim**-0.5
        projections = [Outputs(f"{name}.{part}", 3 * size // len(spec.qkv_names), cut) for part in spec.qkv_names]
        self.qkv = self.ops.pack(*column_parallel(context, projections, size, bias=True))
        self.output = self.ops.pack(*row_parallel(context, f"{name}.{spec.output_name}", size, size, cut, bias=True))

    def __call__(self, x: Tensor, tiles: Tensor, buffers: Buffers, rotations: RowRotations | None = None) -> Tensor:
        """Returns the heads' results, which the caller puts through `output`."""
        qkv = buffers("qkv", len(x), self.qkv.outputs)
        attended = buffers("attended", len(x), self.qkv.outputs // 3, self.ops.operand_dtype)
        self.ops.linear(x, self.qkv, qkv)
        if rotations:
            rotations.apply(self.ops, qkv[:, : 2 * self.heads * self.head_dim], self.head_dim)
        self.ops.full_attention(qkv, self.heads, self.scale, tiles, attended)
        return attended
