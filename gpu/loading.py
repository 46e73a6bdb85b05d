"""From a `Start` message to an executor that is ready: no request will wait for a compile."""

import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil
import torch

from ..protocol.errors import ConfigError
from ..protocol.layout import DTYPE_BYTES, plan_layout
from ..protocol.messages import Grant, Join, Loading, Start, Step, TableEdit
from ..protocol.sampling import Sampling
from .drafters.models import DRAFT_MODELS
from .executor import Executor
from .kernels import load_kernels
from .memory import free_memory
from .models.decoder import Decoder
from .weights import Weights


def load_executor(start: Start, report: Callable[[Loading], None]) -> Executor:
    spec, config = start.model, start.config
    kernels = load_kernels(config.kernels, getattr(torch, spec.dtype), config.num_threads or usable_cores())
    kind, drafter = config.speculative_config.decoding_type, spec.drafter

    def open_weights(files: Sequence[str], layers: int) -> Weights:
        return Weights(files, layers, kernels, lambda done, total: report(Loading("Loading weights", done, total)))

    weights = draft_weights = open_weights(spec.weight_files, spec.layers + (kind == "MTP"))
    if kind == "MTP" and f"model.layers.{spec.layers}.eh_proj.weight" not in weights:
        raise ConfigError(f"{config.model} has no MTP layer in its weights; use another decoding_type, such as NGram")
    if drafter and kind != "MTP":
        draft_weights = open_weights(drafter.weight_files, drafter.layers)
    needed, free = sum(own.elements for own in {weights, draft_weights}) * DTYPE_BYTES[spec.dtype], free_memory()
    if needed > free:
        raise ConfigError(
            f"the weights need {needed / 2**30:.1f} GiB in {spec.dtype}, but only {free / 2**30:.1f} GiB of memory is "
            "free; use a smaller model" + (" or --dtype bfloat16" if spec.dtype == "float32" else "")
        )
    layout = start.layout or plan_layout(spec, config, free - needed)
    model = Decoder(kernels, weights, spec, layout.max_seq_len)
    draft_model = DRAFT_MODELS[str(kind)](model, draft_weights, drafter, layout.max_seq_len) if drafter else None
    executor = Executor(model, draft_model, config, layout)
    report(Loading("Compiling kernels", 0, 0))
    _warm_up(executor, config.speculative_config.most_drafts)
    return executor


def _warm_up(executor: Executor, most_drafts: int) -> None:
    """One token and its drafts through every kernel, on the page that is there for padding."""
    layout = executor.layout
    proposals = min(2, most_drafts, layout.max_seq_len - 2)
    edits = tuple(
        TableEdit(index, 0, (layout.pages,) * layout.blocks(2 + proposals) * group.pages_per_block)
        for index, group in enumerate(layout.groups)
    )
    join = Join(-1, (0,), 1, Sampling(), 1)
    grant = Grant(join.sequence, 0, 1, edits, proposals=proposals)
    executor.sample(executor.forward(Step(0, 0, (), (join,), (grant,))), {})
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
