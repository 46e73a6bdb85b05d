"""From a `Start` message to an executor that is ready: no request will wait for a compile."""

import math
import os
from collections.abc import Callable
from pathlib import Path

import psutil
import torch

from ..protocol.errors import ConfigError
from ..protocol.layout import DTYPE_BYTES, plan_layout
from ..protocol.messages import Grant, Join, Loading, Start, Step, TableEdit
from ..protocol.sampling import Sampling
from .executor import Executor
from .kernels import load_kernels
from .memory import free_memory
from .models.decoder import Decoder
from .weights import Weights


def load_executor(start: Start, report: Callable[[Loading], None]) -> Executor:
    spec, config = start.model, start.config
    kernels = load_kernels(config.kernels, getattr(torch, spec.dtype), config.num_threads or usable_cores())
    weights = Weights(
        spec.weight_files, spec.layers, kernels, lambda done, total: report(Loading("Loading weights", done, total))
    )
    needed, free = weights.elements * DTYPE_BYTES[spec.dtype], free_memory()
    if needed > free:
        raise ConfigError(
            f"the weights need {needed / 2**30:.1f} GiB in {spec.dtype}, but only {free / 2**30:.1f} GiB of memory is "
            "free; use a smaller model" + (" or --dtype bfloat16" if spec.dtype == "float32" else "")
        )
    layout = start.layout or plan_layout(spec, config, free - needed)
    executor = Executor(Decoder(kernels, weights, spec, layout.max_seq_len), config, layout)
    report(Loading("Compiling kernels", 0, 0))
    _warm_up(executor)
    return executor


def _warm_up(executor: Executor) -> None:
    """One token through every kernel. The pages that it writes are free, and nobody reads a free page."""
    pages = iter(range(executor.layout.pages))
    edits = tuple(
        TableEdit(index, 0, tuple(next(pages) for _ in range(group.pages_per_block)))
        for index, group in enumerate(executor.layout.groups)
    )
    join = Join(-1, (0,), 1, Sampling(logprobs=0), 1)
    executor.sample(executor.forward(Step(0, 0, (), (join,), (Grant(join.sequence, 0, 1, edits),))), {})
    executor.leave(join.sequence)


def usable_cores() -> int:
    """Physical cores, within this process's affinity and its container's quota."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = map(int, " ".join(Path("/sys/fs/cgroup", file).read_text() for file in files).split())
        except (OSError, ValueError):  # no such controller, or a quota of "max"
            continue
        if quota > 0:
            limits.append(math.ceil(quota / period))
    return min(limits)
