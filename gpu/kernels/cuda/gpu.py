"""A device with memory of its own, as far as that can be said without a driver."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from triton import cdiv

from ...device import Device, Download, Writer
from .tiles import Card
from .uploads import WORDS_TO_A_PROGRAM, Words, scatter

NUMPY_TYPES = {torch.int32: np.int32, torch.int64: np.int64, torch.float32: np.float32}


class Gpu(Device, ABC):
    has_own_memory = True
    card: Card
    name: str
    gathered: Words | None = None  # within `one_upload`

    def __init__(self) -> None:
        self._spare_staging: list[NDArray[np.uint8]] = []  # pinning is slow, so it is kept

    def zeros(self, shape: Sequence[int], dtype: torch.dtype, *, huge_pages: bool = False) -> Tensor:
        return torch.zeros(tuple(shape), dtype=dtype, device=self.place)

    def writer(self, tensor: Tensor) -> Writer:
        return Uploader(self, tensor)

    @contextlib.contextmanager
    def one_upload(self) -> Iterator[None]:
        self.gathered = words = Words()
        try:
            yield
        finally:
            self.gathered = None
        if words:
            writes = words.for_scatter()
            count = writes.shape[1]
            grid = (cdiv(count, WORDS_TO_A_PROGRAM),)
            self.launch(scatter, grid, self.upload(writes), count, CHUNK=WORDS_TO_A_PROGRAM)

    def download(self, *tensors: Tensor) -> Download:
        copies = [self.read(tensor) for tensor in tensors]
        return lambda: copies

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

    @property
    def launch_options(self) -> dict[str, bool]:
        """No fused multiply-adds of the compiler's choosing: one formula must round alike in two kernels."""
        return {"enable_fp_fusion": False, "CHAINED": self.chains_launches, "launch_pdl": self.chains_launches}

    @property
    def chains_launches(self) -> bool:
        return self.card.capability >= 90

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        kernel[grid](*arguments, **constants, **self.launch_options)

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
    def seconds(self, operations: Callable[[], object]) -> float:
        """How long they take, as part of a graph."""


class Uploader:
    def __init__(self, gpu: Gpu, target: Tensor) -> None:
        self._gpu = gpu
        self._target = target

    def __setitem__(self, index: Any, values: Any) -> None:
        array = np.array(values, NUMPY_TYPES[self._target.dtype], order="C")
        if not array.size:
            return
        if self._gpu.gathered is not None:
            self._gpu.gathered.add(self._target, index, array)
            return
        # Left to torch, a list would be uploaded by a copy that waits for the queue.
        parts = index if isinstance(index, tuple) else (index,)
        index = tuple(self._gpu.upload(np.array(part)) if isinstance(part, list) else part for part in parts)
        self._target[index] = self._gpu.upload(array)
