"""Activations' buffers. They never move, so a recorded step can be replayed."""

import torch
from torch import Tensor

from .device import Device


class Buffers:
    def __init__(self, device: Device, capacity: int) -> None:
        self._device = device
        self._capacity = capacity
        self._tensors: dict[tuple[str, int, torch.dtype], Tensor] = {}

    def __call__(self, name: str, rows: int, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        key = name, width, dtype
        if key not in self._tensors:
            self._tensors[key] = self._device.zeros([self._capacity, width], dtype)
        assert rows <= self._capacity
        return self._tensors[key][:rows]

    def zeros_like(self, x: Tensor) -> Tensor:
        """To be copied from, and never written."""
        return self("zeros", 1, x.shape[1]).expand_as(x)
