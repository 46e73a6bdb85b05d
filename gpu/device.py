"""Where tensors live, and the only ways in which the host may touch them. This base class is the CPU.

On a GPU, writes and kernels join one queue in the order in which they are made, and the host goes on.
Only `read`, `wait` and the end of a `download` wait for the queue.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..protocol.host_limits import free_memory
from .memory import lazy_zeros

Page = Tensor | NDArray[np.uint8]  # of the pool, or in host memory
Download = Callable[[], list[NDArray[Any]]]  # waits, on any thread, for what was launched before it and for no more


class Writer(Protocol):
    def __setitem__(self, index: Any, values: Any, /) -> None: ...


class Device:
    place = torch.device("cpu")
    has_own_memory = False

    def zeros(self, shape: Sequence[int], dtype: torch.dtype, *, huge_pages: bool = False) -> Tensor:
        return lazy_zeros(shape, dtype, huge_pages=huge_pages)

    def put(self, tensor: Tensor) -> Tensor:
        """While loading."""
        return tensor.to(self.place)

    def writer(self, tensor: Tensor) -> Writer:
        """Takes assignments as an array of numpy does."""
        return tensor.numpy()

    def one_upload(self) -> AbstractContextManager[None]:
        """What is written within this may reach the device only at its end, all together."""
        return nullcontext()

    def read(self, tensor: Tensor) -> NDArray[Any]:
        return tensor.numpy()

    def download(self, *tensors: Tensor) -> Download:
        """Start to read buffers that never move. The result holds until the same buffer is downloaded again."""
        return lambda: [tensor.numpy() for tensor in tensors]

    def enqueue(self, operation: Callable[[], None]) -> None:
        operation()

    def wait(self) -> None:
        """For all that has been launched."""

    def free_bytes(self) -> int:
        return free_memory()

    def staging(self, pages: int, page_bytes: int) -> NDArray[np.uint8]:
        """Host memory that `move` can reach at full speed."""
        return lazy_zeros([pages, page_bytes], torch.uint8, huge_pages=True).numpy()

    def move(self, sources: Sequence[Page], targets: Sequence[Page]) -> None:
        """Copy pages beside the steps, from any thread, and wait for just that. numpy frees the GIL meanwhile."""
        for source, target in zip(sources, targets, strict=True):
            np.asarray(target)[:] = np.asarray(source)

    def visit(self, pages: Iterable[Tensor], *, writing: bool) -> Iterator[memoryview]:
        """Each page as host memory, to read or to fill, until the next is asked for. From any thread."""
        return (page.numpy().data for page in pages)
