"""Tensors that take host memory only as they are written."""

import contextlib
import ctypes
import math
import mmap
import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..protocol.errors import ConfigError

SLACK = 4096  # after every tensor, because vector loads may run a little past the last element


def lazy_zeros(shape: Sequence[int], dtype: torch.dtype, *, huge_pages: bool = False) -> Tensor:
    count = math.prod(shape)
    memory = _reserve(count * dtype.itemsize, huge_pages)
    return torch.frombuffer(memory, dtype=dtype, count=count).view(tuple(shape))


def _reserve(nbytes: int, huge_pages: bool) -> mmap.mmap:
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | getattr(mmap, "MAP_NORESERVE", 0)
    try:
        memory = mmap.mmap(-1, nbytes + SLACK, flags=flags)
    except OSError:
        raise ConfigError(
            f"cannot set aside {nbytes / 2**30:.1f} GiB of memory; "
            "lower max_batch_size, max_num_tokens, max_seq_len or the size of the KV cache"
        ) from None
    if huge_pages:
        with contextlib.suppress(AttributeError, OSError):  # not every system has them
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def release_freed_memory() -> None:
    """glibc keeps much of what loading has freed: after a GGUF file, a tenth of that file's size."""
    with contextlib.suppress(AttributeError):  # other C libraries lack the function
        ctypes.CDLL(None).malloc_trim(0)


class Arena:
    """Lays tensors end to end on huge pages, so that a step reads the weights as one stream.

    Only the tensors keep a chunk alive, so a model that is given up takes all its memory with it.
    """

    CHUNK = 256 * 2**20

    def __init__(self) -> None:
        self._latest_chunk: Callable[[], mmap.mmap | None] = lambda: None
        self._used = 0

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        chunk = self._latest_chunk()
        if chunk is None or self._used + size + SLACK > len(chunk):
            chunk = _reserve(max(size, self.CHUNK), huge_pages=True)
            self._latest_chunk = weakref.ref(chunk)
            self._used = 0
        taken = torch.frombuffer(chunk, dtype=torch.uint8).narrow(0, self._used, size)
        self._used += -(-size // 64) * 64
        return taken.view(dtype).view(tuple(shape))
