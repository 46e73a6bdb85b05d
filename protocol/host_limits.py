"""How much of its host this process may use, within the limits of its container or its systemd unit."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil


class MemoryFiles(NamedTuple):
    limit: str
    usage: str
    file_cache: tuple[str, ...]  # lines of memory.stat; the cache gives way, so it counts as free


# As versions 2 and 1 of control groups name them.
MEMORY_FILES = (
    MemoryFiles("memory.max", "memory.current", ("active_file", "inactive_file")),
    MemoryFiles("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
)
QUOTA_FILES = (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])


def free_memory(root: Path = Path("/")) -> int:
    """The bytes that this process can still take."""
    return min([psutil.virtual_memory().available, *_memory_headrooms(root)])


def usable_cores(root: Path = Path("/")) -> int:
    """Physical cores, within this process's affinity and its quota."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1, *_cpu_quotas(root)]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    return min(limits)


def _memory_headrooms(root: Path) -> Iterator[int]:
    for group in _control_groups(root, "memory"):
        for files in MEMORY_FILES:
            with contextlib.suppress(OSError, ValueError):  # the other version's files, or a limit of "max"
                statistics = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
                file_cache = sum(int(statistics.get(name, 0)) for name in files.file_cache)
                used = int((group / files.usage).read_text()) - file_cache
                yield max(int((group / files.limit).read_text()) - used, 0)


def _cpu_quotas(root: Path) -> Iterator[int]:
    for group in _control_groups(root, "cpu"):
        for files in QUOTA_FILES:
            with contextlib.suppress(OSError, ValueError):  # the other version's files, or a quota of "max"
                quota, period = map(int, " ".join((group / file).read_text() for file in files).split())
                if quota > 0:
                    yield math.ceil(quota / period)


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's control group and of its ancestors, whose limits bind it too."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers:  # version 2 has one tree for all
            tree = root / "sys/fs/cgroup"
        elif controller in controllers.split(","):
            tree = root / "sys/fs/cgroup" / controller
        else:
            continue
        group = Path(path.lstrip("/"))
        yield from (tree / ancestor for ancestor in (group, *group.parents))
