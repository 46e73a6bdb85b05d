"""A device with memory of its own, as far as that can be said without a driver."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...device import Device, Writer
from .tiles import Card

NUMPY_TYPES = {torch.int32: np.int32, torch.int64: np.int64, torch.float32: np.float32}


class Gpu(Device, ABC):
    has_own_memory = True
    card: Card
    name: str

    def __init__(self) -> None:
        self._spare_staging: list[NDArray[np.uint8]] = []  # pinning is slow, so it is kept

    def zeros(self, shape: Sequence[int], dtype: torch.dtype, *, huge_pages: bool = False) -> Tensor:
        return torch.zeros(tuple(shape), dtype=dtype, device=self.place)

    def writer(self, tensor: Tensor) -> Writer:
        return _Uploader(self, tensor)

    def read(self, tensor: Tensor) -> NDArray[Any]:
        return tensor.to("cpu", copy=True).numpy()

    def visit(self, pages: Iterable[Tensor], *, writing: bool) -> Iterator[memoryview]:
        """No copy is under way while this is suspended, so it may be dropped at any page."""
        for page in pages:
            try:
                staging = self._spare_staging.pop()
            except IndexError:
                staging = self.staging(1, page.nbytes)
            if not writing:
                self.move([page], [staging[0]])
            yield staging[0].data
            if writing:
                self.move([staging[0]], [page])
            self._spare_staging.append(staging)

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        """Never with fused multiply-adds of the compiler's choosing: one formula must round alike in two kernels."""
        kernel[grid](*arguments, **constants, enable_fp_fusion=False)

    def multiply(self, x: Tensor, weight: Tensor, out: Tensor) -> None:
        """By the vendor's library."""
        torch.mm(x, weight.T, out=out)

    @abstractmethod
    def upload(self, array: NDArray[Any]) -> Tensor:
        """Without waiting."""

    @abstractmethod
    def capture(self, operations: Callable[[], None]) -> Callable[[], None]:
        """A graph of operations that have run before, and so neither compile nor allocate. They do not run now."""

    @abstractmethod
    def seconds(self, operations: Callable[[], None]) -> float:
        """How long they take, as part of a graph."""


class _Uploader:
    def __init__(self, gpu: Gpu, tensor: Tensor) -> None:
        self._gpu, self._tensor = gpu, tensor

    def __setitem__(self, index: Any, values: Any) -> None:
        array = np.array(values, NUMPY_TYPES[self._tensor.dtype], order="C")
        if array.size:
            # Left to torch, a list would be uploaded by a copy that waits for the queue.
            parts = index if isinstance(index, tuple) else (index,)
            index = tuple(self._gpu.upload(np.array(part)) if isinstance(part, list) else part for part in parts)
            self._tensor[index] = self._gpu.upload(array)
