"""The full check, from the versions to the speeds."""

import torch

from ...protocol.config.engine import EngineConfig
from ...protocol.host_limits import usable_cores
from ...protocol.model_info import ModelInfo
from ...protocol.parallel import Shard
from ..kernels import load_kernels
from . import report, speeds
from .effort import ON_A_CPU, ON_A_GPU
from .shapes import default_shapes, model_shapes
from .suite import list_checks, promises_same_bits, run_check
from .versions import describe_device, nvidia_driver, versions

DEFAULT_DTYPE = "bfloat16"


def check_and_report(config: EngineConfig, model: ModelInfo | None) -> bool:
    """Returns whether all is well. Without a `model`, the shapes are the default ones."""
    chosen_dtype = DEFAULT_DTYPE if config.dtype == "auto" else config.dtype
    dtype = model.dtype if model else chosen_dtype
    threads = config.num_threads or usable_cores()
    ops = load_kernels(
        config.kernels, getattr(torch, dtype), threads, config.device, config.deterministic, config.bf16_dot_products
    )
    on_gpu = ops.device.place.type == "cuda"
    shapes = model_shapes(model, config, Shard.of_rank(0, config)) if model else default_shapes(config, on_gpu)

    setup = versions() | {"Device": describe_device(ops.device)}
    setup |= {"Driver": nvidia_driver()} if on_gpu else {"Threads": str(threads)}
    setup |= {"Kernels": ops.arithmetic, "Shapes": config.model if model else "the default ones", "dtype": dtype}
    report.print_setup(setup)

    promised = promises_same_bits(config)
    checks = list_checks(ops, shapes, ON_A_GPU if on_gpu else ON_A_CPU)
    findings = report.print_findings((run_check(*check, promised) for check in checks.items()), promised)
    report.print_verdict(findings, promised)

    if all(finding.comparison for finding in findings):  # after a fault, a GPU runs nothing more
        sizes = speeds.GPU_SIZES if on_gpu else speeds.CPU_SIZES
        report.print_speeds(speeds.measure_limits(ops, sizes, threads), speeds.time_kernels(ops, shapes, sizes))
    return not any(finding.failed for finding in findings)
