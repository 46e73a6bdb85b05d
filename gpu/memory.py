"""Host memory: how much there is, and tensors that take it only as they are written."""

import contextlib
import math
import mmap
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil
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


class Arena:
    """Lays tensors end to end on huge pages, so that a step reads the weights as one stream."""

    CHUNK = 256 * 2**20

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._rest):
            self._rest = lazy_zeros([max(size, self.CHUNK)], torch.uint8, huge_pages=True)
        taken, self._rest = self._rest[:size], self._rest[-(-size // 64) * 64 :]
        return taken.view(dtype).view(tuple(shape))


def free_memory(root: Path = Path("/")) -> int:
    """The bytes that this process can still take, within the limits of its container."""
    return min([psutil.virtual_memory().available, *_cgroup_headroom(root)])


def _cgroup_headroom(root: Path) -> Iterator[int]:
    for folder, limit, usage, reclaimable in _cgroups(root):
        with contextlib.suppress(OSError, ValueError):  # no such controller, or a limit of "max"
            statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            used = int((folder / usage).read_text()) - sum(int(statistics.get(name, 0)) for name in reclaimable)
            yield max(int((folder / limit).read_text()) - used, 0)


def _cgroups(root: Path) -> Iterator[tuple[Path, str, str, tuple[str, ...]]]:
    """This process's control groups and their ancestors, in both versions. File cache gives way, so it is free."""
    for group in _own_groups(root):
        for path in (group, *group.parents):
            yield root / "sys/fs/cgroup" / path, "memory.max", "memory.current", ("active_file", "inactive_file")
            cache = ("total_active_file", "total_inactive_file")
            yield root / "sys/fs/cgroup/memory" / path, "memory.limit_in_bytes", "memory.usage_in_bytes", cache


def _own_groups(root: Path) -> set[Path]:
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return set()
    return {Path(line.split(":", 2)[2].lstrip("/")) for line in lines}
