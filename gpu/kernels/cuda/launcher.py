"""What all the operations share: the card, scratch memory, and a count of launches."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from triton import cdiv

from ...weights.quantised import FP8
from .gpu import Gpu

CHUNK = 1024  # columns to a program, where nothing is added across them


class Launcher:
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.warming_up = False  # variants that a batch does not need are then launched on an empty grid
        self.count = 0
        self._workspaces = defaultdict[tuple[str, torch.dtype], list[Tensor]](list)

    def __call__(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        self.gpu.launch(kernel, grid, *arguments, **constants)
        self.count += 1

    def by_chunks(self, kernel: Any, like: Tensor, *arguments: Any, **constants: Any) -> None:
        """A program for each chunk of each row of `like`."""
        self(kernel, (len(like), cdiv(like.shape[1], CHUNK)), *arguments, **constants, CHUNK=CHUNK)

    def workspace(self, name: str, size: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """The first of this name that is large enough. None is ever freed, since graphs keep its address."""
        made = self._workspaces[name, dtype]
        if not made or len(made[-1]) < size:
            made.append(self.gpu.zeros([max(size, 2 * len(made[-1])) if made else size], dtype))
        return next(workspace for workspace in made if len(workspace) >= size)

    def scratch(self, name: str, like: Tensor, width: int, dtype: torch.dtype) -> Tensor:
        """As many rows as `like` has, from a workspace with room for all the rows of its buffer."""
        capacity = like.untyped_storage().nbytes() // (like.shape[1] * like.element_size())
        return self.workspace(name, capacity * width, dtype)[: len(like) * width].view(len(like), width)

    def as_card_takes(self, tensor: Tensor) -> Tensor:
        return tensor.view(torch.uint8) if tensor.dtype == FP8 and not self.gpu.card.has_fp8 else tensor


def strided(rows: Tensor) -> tuple[Tensor, int]:
    return rows, rows.stride(0)


def warps_for(values: int) -> int:
    """For a program that holds so many at once."""
    return min(max(values // 512, 1), 16)
