"""Activations' buffers. They never move, so a recorded step can be replayed."""

import torch
from torch import Tensor

from .device import Device


class Buffers:
    def __init__(self, device: Device, capacity: int) -> None:
        self._device = device
        self.capacity = capacity
        # With attention data parallelism: how many rows each rank has in the pass that is using these buffers.
        self.rank_rows: tuple[int, ...] = ()
        self._for_all_ranks: Buffers | None = None
        self._tensors: dict[tuple[str, int, torch.dtype], Tensor] = {}

    def __call__(self, name: str, rows: int, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        key = name, width, dtype
        if key not in self._tensors:
            self._tensors[key] = self._device.zeros([self.capacity, width], dtype)
        assert rows <= self.capacity
        return self._tensors[key][:rows]

    def for_all_ranks(self, capacity: int) -> "Buffers":
        """Those for the rows that ranks exchange. They last as long as these."""
        self._for_all_ranks = self._for_all_ranks or Buffers(self._device, capacity)
        return self._for_all_ranks

    def zeros_like(self, x: Tensor) -> Tensor:
        """To be copied from, and never written."""
        return self("zeros", 1, x.shape[1]).expand_as(x)
