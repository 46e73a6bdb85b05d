"""From a `Start` message to an executor that is ready: no request will wait for a compile."""

import contextlib
import gc
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil
import torch
from msgspec import structs

from ..protocol.config import EngineConfig
from ..protocol.errors import ConfigError
from ..protocol.layout import KvLayout, plan_layout
from ..protocol.messages import Grant, Join, Loading, Start, Step, TableEdit
from ..protocol.model import ModelSpec
from ..protocol.sampling import Sampling
from .drafters import DraftModel
from .drafters.models import DRAFT_MODELS
from .executor import Executor
from .kernels import load_kernels
from .kernels.interface import Kernels
from .kernels.weighing import Weighing
from .memory import free_memory
from .models.decoder import Decoder
from .random_weights import RandomWeights
from .weights import Weights


def load_executor(start: Start, report: Callable[[Loading], None]) -> Executor:
    spec, config = start.model, start.config
    threads = config.num_threads or usable_cores()
    kernels = load_kernels(config.kernels, getattr(torch, spec.dtype), threads, config.device, config.deterministic)
    weights, draft_weights = _open_weights(spec, config, kernels, report)

    def build(ops: Kernels, positions: int) -> tuple[Decoder, DraftModel | None]:
        model = Decoder(ops, weights.packed_by(ops), spec, positions)
        if not spec.drafter:
            return model, None
        kind = DRAFT_MODELS[str(config.speculative_config.decoding_type)]
        return model, kind(model, draft_weights.packed_by(ops), spec.drafter, positions)

    device, needed = kernels.device, weights.elements * kernels.dtype.itemsize
    if not spec.foreign:
        build(weighing := Weighing(kernels.dtype), 1)
        needed = weighing.nbytes
    if needed > (free := device.free_bytes()):
        raise ConfigError(
            f"the weights need {needed / 2**30:.1f} GiB, but only {free / 2**30:.1f} GiB of memory is free; "
            "use a smaller model" + ("" if config.quantization or spec.foreign else " or --quantization int8")
        )

    foreign = None
    if spec.foreign:
        from .models.foreign import ForeignDecoder  # transformers' models take seconds to import

        foreign = ForeignDecoder(kernels, spec, config)
        spec = foreign.spec

    def plan(left: int) -> KvLayout:
        return (
            plan_layout(spec, config, free_memory(), left) if device.has_own_memory else plan_layout(spec, config, left)
        )

    layout = start.layout or plan(free - needed)
    with _short_of_memory("the weights", "use a smaller model, or lower max_seq_len"):
        model, drafter = (foreign, None) if foreign else build(kernels, layout.max_seq_len)
    report(Loading("Compiling kernels", 0, 0))

    def ready(layout: KvLayout) -> Executor:
        executor = Executor(model, drafter, config, layout)
        with kernels.warming_up():
            _warm_up(executor, config.speculative_config.most_drafts)
        return executor

    if device.has_own_memory and not start.layout:
        # Every buffer has its full size from its first use, so one small step shows what the largest will take.
        with _short_of_memory("a step's buffers", "lower max_num_tokens, max_batch_size or max_seq_len"):
            probe = ready(structs.replace(layout, pages=0, host_pages=0))
        layout = plan(min(device.free_bytes(), free - needed))
        del probe
        gc.collect()
        device.free_bytes()  # which hands the probe's memory back
    with _short_of_memory("the KV cache", "lower kv_cache_config.free_gpu_memory_fraction"):
        return ready(layout)


@contextlib.contextmanager
def _short_of_memory(purpose: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise ConfigError(f"the GPU has too little memory for {purpose}; {remedy}") from None


def _open_weights(
    spec: ModelSpec, config: EngineConfig, kernels: Kernels, report: Callable[[Loading], None]
) -> tuple[Weights, Weights]:
    """The model's, and its drafter's."""
    kind, drafter, int8 = config.speculative_config.decoding_type, spec.drafter, config.quantization == "int8"

    def open_weights(own: ModelSpec) -> Weights:
        if config.load_format == "dummy":
            return RandomWeights(own.quantization, kernels, int8)
        return Weights(own.weight_files, kernels, lambda *counts: report(Loading("Loading weights", *counts)), int8)

    weights = draft_weights = open_weights(spec)
    if kind == "MTP" and spec.weight_files and f"model.layers.{spec.layers}.eh_proj.weight" not in weights:
        raise ConfigError(f"{config.model} has no MTP layer in its weights; use another decoding_type, such as NGram")
    if drafter and kind != "MTP":
        draft_weights = open_weights(drafter)
    return weights, draft_weights


def _warm_up(executor: Executor, most_drafts: int) -> None:
    """A scored prompt, then a token and its drafts, through every kernel, on the page that is there for padding."""
    layout = executor.layout
    proposals = min(2, most_drafts, layout.max_seq_len - 2)
    edits = tuple(
        TableEdit(index, 0, (layout.pages,) * layout.blocks(2 + proposals) * group.pages_per_block)
        for index, group in enumerate(layout.groups)
    )
    for tokens, drafts in [((0, 0), 0), ((0,), proposals)]:
        join = Join(-1, tokens, len(tokens), Sampling(prompt_logprobs=0), 1)
        grant = Grant(join.sequence, 0, 1, edits, proposals=drafts)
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
