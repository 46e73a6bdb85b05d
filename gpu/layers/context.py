"""What a layer needs in order to load."""

import torch
from torch import Tensor

from ...protocol.parallel import Cut
from ..kernels.interface import Kernels
from ..parallel.peers import Peers
from ..weights.tensors import Weights
from .rope import ROPE_FACTORS, Rope, rotation_table


class LoadContext:
    def __init__(self, ops: Kernels, weights: Weights, peers: Peers, positions: int) -> None:
        """`peers` are the ranks that hold the rest of each layer. No sequence will have more than `positions`."""
        self.ops = ops
        self.weights = weights
        self.peers = peers
        self.positions = positions
        self._rotations: dict[tuple[Rope | None, int], Tensor] = {}

    @property
    def tensor_cut(self) -> Cut:
        """This rank's share under tensor parallelism."""
        return self.peers.shard.tensor

    def vector(self, name: str, size: int) -> Tensor:
        """A tensor of one dimension, in float32 and on the device."""
        return self.ops.device.put(self.weights.tensor(name, size).to(torch.float32, copy=True))

    def table(self, name: str, rows: int, columns: int) -> Tensor:
        """A small one for `gather`, likewise."""
        return self.ops.device.put(self.weights.tensor(name, rows, columns).to(torch.float32, copy=True))

    def rotations(self, rope: Rope | None, head_dim: int) -> Tensor:
        """Layers with the same RoPE share one table."""
        if (rope, head_dim) not in self._rotations:
            factors = self.weights.tensor(ROPE_FACTORS, head_dim // 2) if ROPE_FACTORS in self.weights else None
            table = rotation_table(rope, head_dim, self.positions, factors)
            self._rotations[rope, head_dim] = self.ops.device.put(table)
        return self._rotations[rope, head_dim]
