"""From a `Start` message to a stage that is ready: no request will wait for a compile."""

import contextlib
import gc
from collections.abc import Callable, Iterator

import torch
from msgspec import structs

from ..protocol.config.engine import EngineConfig
from ..protocol.errors import ConfigError
from ..protocol.layout import KvLayout, plan_layout
from ..protocol.messages import Generate, Grant, Join, Loading, Prompt, Start, Step, TableEdit, Warned
from ..protocol.model_info import ModelInfo
from ..protocol.sampling import Sampling
from .blueprint import Blueprint
from .check.first_start import check_at_first_start
from .kernels import choose_kernels, load_kernels
from .kernels.interface import Kernels
from .limits import free_memory, usable_cores
from .memory import release_freed_memory
from .parallel.peers import Peers, TensorPeers
from .parallel.world import World
from .step.executor import Executor
from .step.stage import Setting, Stage
from .weights.files import list_tensors


def load_stage(start: Start, report: Callable[[Loading | Warned], None], world: World) -> Stage:
    info = start.model
    config = start.config
    shard = world.shard
    kernels = _load_kernels(info, config, world)
    device = kernels.device
    on_gpu = device.place.type == "cuda"
    if on_gpu and not start.layout:  # a replacement must compute as its predecessor did, which was checked
        check_at_first_start(start, kernels, lambda: _load_kernels(start.model, config, world), report)
    peers = TensorPeers(shard, kernels, world.tensor_parallel_group(on_gpu)) if shard.tensor.count > 1 else Peers(shard)
    pipeline = world.pipeline_parallel_group(on_gpu) if shard.stage.count > 1 else None

    if info.foreign:
        from .models.foreign.decoder import ForeignDecoder, weigh_foreign  # transformers takes seconds to import

        list_tensors(info.weight_files)  # which names a damaged file
        weight_bytes = weigh_foreign(info, config, kernels.dtype)
    else:
        blueprint = Blueprint(info, config, kernels, peers, report)
        weight_bytes = blueprint.weigh()
    host_share = free_memory() // world.on_this_host
    free = device.free_bytes() if device.has_own_memory else host_share
    if weight_bytes > free:
        raise ConfigError(
            f"the weights need {weight_bytes / 2**30:.1f} GiB{' on each rank' * (config.ranks > 1)}, but only "
            f"{free / 2**30:.1f} GiB of memory is free; use a smaller model"
            + (", more devices" if on_gpu and not info.foreign else "")
            + ("" if config.quantization or info.foreign else " or --quantization int8")
        )

    # A foreign model must be loaded before the pool can be planned. A native one needs the plan's max_seq_len.
    foreign = ForeignDecoder(kernels, info, config) if info.foreign else None
    if foreign:
        info = foreign.info

    def plan(left: int) -> KvLayout:
        """All ranks have as many pages as the one with the least room."""
        left, on_host = map(min, zip(*world.all_gather_object([left, host_share]), strict=True))
        return plan_layout(info, config, on_host, left) if device.has_own_memory else plan_layout(info, config, left)

    layout = start.layout or plan(free - weight_bytes)
    with _short_of_memory("the weights", "use a smaller model, or lower max_seq_len"):
        model, drafter = (foreign, None) if foreign else blueprint.build(layout.max_seq_len)
    release_freed_memory()
    report(Loading("Preparing kernels", 0, 0))

    def ready(layout: KvLayout) -> Stage:
        setting = Setting(info, config, layout, shard, pipeline)
        stage = Executor(model, drafter, setting) if shard.is_last else Stage(model, setting)
        with kernels.warming_up():
            _warm_up(stage, config.speculative_config.most_drafts)
        return stage

    if device.has_own_memory and not start.layout:
        # Every buffer has its full size from its first use, so one small step shows what the largest will take.
        with _short_of_memory("a step's buffers", "lower max_num_tokens, max_batch_size or max_seq_len"):
            probe = ready(structs.replace(layout, pages=0, host_pages=0))
        layout = plan(min(device.free_bytes(), free - weight_bytes))
        del probe
        gc.collect()
        device.free_bytes()  # which hands the probe's memory back
    with _short_of_memory("the KV cache", "lower kv_cache_config.free_gpu_memory_fraction"):
        return ready(layout)


def _load_kernels(info: ModelInfo, config: EngineConfig, world: World) -> Kernels:
    if config.ranks > 1 and choose_kernels(config.kernels, config.device) == "cuda":
        if (count := torch.cuda.device_count()) < world.devices_needed:
            raise ConfigError(
                f"tp_size times pp_size is {world.devices_needed}, but this host has {count} visible GPUs; "
                "lower them, or use more hosts with orchestrator_type ray"
            )
        torch.cuda.set_device(world.device_index)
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


def _warm_up(stage: Stage, most_drafts: int) -> None:
    """A scored prompt, then a token and its drafts, through every kernel, on the page that is there for padding."""
    layout = stage.layout
    proposals = min(2, most_drafts, layout.max_seq_len - 2)
    edits = tuple(
        TableEdit(index, 0, (layout.pages,) * layout.blocks(2 + proposals) * group.pages_per_block)
        for index, group in enumerate(layout.groups)
    )
    for tokens, drafts in [((0, 0), 0), ((0,), proposals)]:
        join = Join(-1, Prompt(tokens), Generate(1, Sampling(prompt_logprobs=0)))
        grant = Grant(join.sequence, 0, 1, edits, proposals=drafts)
        collect = stage.sample(stage.launch(Step(0, 0, (), (join,), (grant,))), {})
        collect()
        stage.leave(join.sequence)
