"""From a `Start` message to a stage that is ready: no request will wait for a compile."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from msgspec import structs

from ..protocol.config.engine import EngineConfig
from ..protocol.errors import ConfigError
from ..protocol.host_limits import free_memory, usable_cores
from ..protocol.layout import KvLayout, plan_layout
from ..protocol.messages import Loading, Start, Warned
from ..protocol.model_info import ModelInfo
from ..protocol.replicas import HostShare
from .blueprint import Blueprint, Models
from .check.first_start import check_at_first_start
from .kernels import choose_kernels, load_kernels
from .kernels.interface import Kernels
from .memory import release_freed_memory
from .parallel.world import World
from .step.connections import connect_ranks
from .step.executor import Executor
from .step.pooler import EncoderPooler, Pooler
from .step.stage import Setting, Stage
from .step.warm_up import warm_up
from .weights.files import list_tensors


class CheckedWeights(NamedTuple):
    """A checkpoint that fits the model, and that has not been read yet."""

    nbytes: int  # on this rank
    build: Callable[[int], Models]  # takes max_seq_len


def load_stage(start: Start, report: Callable[[Loading | Warned], None], world: World) -> Stage:
    return StageLoader(start, report, world).load()[1]


class StageLoader:
    """It holds what lasts as long as the runner: the kernels, and the connections to the other ranks."""

    def __init__(self, start: Start, report: Callable[[Loading | Warned], None], world: World) -> None:
        self._start = start
        self._config = config = start.config
        self._report = report
        self._world = world
        self.kernels = kernels = _load_kernels(start.model, config, world)
        self.on_gpu = kernels.device.place.type == "cuda"
        if self.on_gpu and not start.layout:  # a replacement must compute as its predecessor did, which was checked
            check_at_first_start(start, kernels, lambda: _load_kernels(start.model, config, world), report)
        self._connections = connect_ranks(world, start.model, kernels, self.on_gpu)
        self.arithmetic = self._connections.arithmetic

    def load(self) -> tuple[Models, Stage]:
        """At the runner's start. The first runner also decides how large the pool is."""
        start = self._start
        device = self.kernels.device
        weights = self.check(start.model)
        host_share = self._host_share()
        left = self.check_room(weights)

        # A foreign model must be loaded before the pool can be planned. A native one needs the plan's max_seq_len.
        models = weights.build(start.model.max_positions) if start.model.foreign else None
        plan = partial(self._plan, models.info if models else start.model, host_share)
        layout = start.layout or plan(left)
        models = models or weights.build(layout.max_seq_len)

        if device.has_own_memory and not start.layout:
            # Every buffer has its full size from its first use, so one small step shows what the largest will take.
            with _short_of_memory("a step's buffers", "lower max_num_tokens, max_batch_size or max_seq_len"):
                probe = self._warm_stage(models, structs.replace(layout, pages=0, host_pages=0))
            layout = plan(min(device.free_bytes(), left))
            del probe
            gc.collect()
            device.free_bytes()  # which hands the probe's memory back
        return models, self.build_stage(models, layout)

    def check(self, info: ModelInfo) -> CheckedWeights:
        if info.foreign:
            return self._check_foreign(info)
        blueprint = Blueprint(info, self._config, self.kernels, self._connections.peers, self._report)

        def build(positions: int) -> Models:
            with _short_of_memory("the weights", "use a smaller model, or lower max_seq_len"):
                return blueprint.build(positions)

        return CheckedWeights(blueprint.weigh(), build)

    def _check_foreign(self, info: ModelInfo) -> CheckedWeights:
        from .models.foreign.decoder import ForeignDecoder, weigh_foreign  # transformers takes seconds to import

        def build(_positions: int) -> Models:
            decoder = ForeignDecoder(self.kernels, info, self._config)
            return Models(decoder.info, decoder)

        list_tensors(info.weight_files)  # which names a damaged file
        return CheckedWeights(weigh_foreign(info, self._config, self.kernels.dtype), build)

    def check_room(self, weights: CheckedWeights) -> int:
        """Returns how many bytes the weights will leave free."""
        config = self._config
        device = self.kernels.device
        is_foreign = self._start.model.foreign
        free = device.free_bytes() if device.has_own_memory else self._host_share()
        if weights.nbytes > free:
            raise ConfigError(
                f"the weights need {weights.nbytes / 2**30:.1f} GiB{' on each rank' * (config.ranks > 1)}, but only "
                f"{free / 2**30:.1f} GiB of memory is free; use a smaller model"
                + (", more devices" if self.on_gpu and not is_foreign else "")
                + ("" if config.quantization or is_foreign else " or --quantization int8")
            )
        return free - weights.nbytes

    def build_stage(self, models: Models, layout: KvLayout) -> Stage:
        with _short_of_memory("the KV cache", "lower kv_cache_config.free_gpu_memory_fraction"):
            return self._warm_stage(models, layout)

    def _warm_stage(self, models: Models, layout: KvLayout) -> Stage:
        release_freed_memory()
        self._report(Loading("Preparing kernels", 0, 0))
        setting = Setting(models.info, self._config, layout, self._world.shard, self._connections, models.images)
        stage = _make_stage(models, setting)
        with self.kernels.warming_up():
            warm_up(stage, setting)
        return stage

    def _host_share(self) -> int:
        replica = HostShare.inherited()
        return (min(free_memory(), replica.memory) if replica else free_memory()) // self._world.on_this_host

    def _plan(self, info: ModelInfo, host_share: int, left: int) -> KvLayout:
        """All ranks have as many pages as the one with the least room."""
        by_rank = self._world.all_gather_object([left, host_share])
        left = min(rank_left for rank_left, _ in by_rank)
        on_host = min(rank_share for _, rank_share in by_rank)
        if self.kernels.device.has_own_memory:
            return plan_layout(info, self._config, on_host, left)
        return plan_layout(info, self._config, left)


def _make_stage(models: Models, setting: Setting) -> Stage:
    if not setting.shard.is_last:
        return Stage(models.target, setting)
    if models.info.is_encoder:
        return EncoderPooler(models.target, setting)
    if models.info.pooling:
        return Pooler(models.target, setting)
    return Executor(models.target, models.drafter, setting)


def _choose_gpu(world: World, replica: HostShare | None, visible: int) -> int:
    needed = world.devices_needed
    if replica and visible < replica.count * needed:
        raise ConfigError(
            f"data_parallel_size is {replica.count} and each replica needs {needed} of the GPUs, but this host has "
            f"{visible} visible ones; lower " + (f"it to {visible // needed}" if visible >= needed else "tp_size")
        )
    if visible < needed:
        raise ConfigError(
            f"tp_size times pp_size is {needed}, but this host has {visible} visible GPUs; "
            "lower them, or use more hosts with orchestrator_type ray"
        )
    return (replica.index * needed if replica else 0) + world.device_index


def _load_kernels(info: ModelInfo, config: EngineConfig, world: World) -> Kernels:
    replica = HostShare.inherited()
    if (config.ranks > 1 or replica) and choose_kernels(config.kernels, config.device) == "cuda":
        torch.cuda.set_device(_choose_gpu(world, replica, torch.cuda.device_count()))
    threads = config.num_threads or max(usable_cores() // world.on_this_host, 1)
    return load_kernels(
        config.kernels,
        getattr(torch, info.dtype),
        threads,
        config.device,
        config.deterministic,
        config.bf16_dot_products,
    )


@contextlib.contextmanager
def _short_of_memory(purpose: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise ConfigError(f"the GPU has too little memory for {purpose}; {remedy}") from None
