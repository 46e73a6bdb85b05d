"""Tensors that take host memory only as they are written."""

import contextlib
import ctypes
import math
import mmap
from collections.abc import Sequence

import torch
from torch import Tensor

from ..protocol.errors import ConfigError

SLACK = 4096  # after every tensor, because vector loads may run a little past the last element


def lazy_zeros(shape: Sequence[int], dtype: torch.dtype, *, huge_pages: bool = False) -> Tensor:
    count = math.prod(shape)
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | getattr(mmap, "MAP_NORESERVE", 0)
    try:
        memory = mmap.mmap(-1, count * dtype.itemsize + SLACK, flags=flags)
    except OSError:
        raise ConfigError(
            f"cannot set aside {count * dtype.itemsize / 2**30:.1f} GiB of memory; "
            "lower max_batch_size, max_num_tokens, max_seq_len or the size of the KV cache"
        ) from None
    if huge_pages:
        with contextlib.suppress(AttributeError, OSError):  # not every system has them
            memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype, count=count).view(tuple(shape))


def release_freed_memory() -> None:
    """glibc keeps much of what loading has freed: after a GGUF file, a tenth of that file's size."""
    with contextlib.suppress(AttributeError):  # other C libraries lack the function
        ctypes.CDLL(None).malloc_trim(0)


class Arena:
    """Lays tensors end to end on huge pages, so that a step reads the weights as one stream."""

    CHUNK = 256 * 2**20

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._rest):
            self._rest = lazy_zeros([max(size, self.CHUNK)], torch.uint8, huge_pages=True)
        taken = self._rest[:size]
        self._rest = self._rest[-(-size // 64) * 64 :]
        return taken.view(dtype).view(tuple(shape))
