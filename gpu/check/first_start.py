"""The short form of the check, which a runner runs at each start until a kind of card has passed it once."""

import contextlib
import gc
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

import torch

from ...protocol.config.engine import EngineConfig
from ...protocol.errors import ConfigError
from ...protocol.home import cache_home
from ...protocol.messages import Loading, Start, Warned
from ...protocol.parallel import Shard
from ..kernels.interface import Kernels
from .effort import AT_THE_FIRST_START
from .shapes import Shapes, foreign_shapes, model_shapes
from .suite import Finding, list_checks, promises_same_bits, run_check
from .versions import describe_device

Report = Callable[[Loading | Warned], None]


def check_at_first_start(start: Start, ops: Kernels, load_spare: Callable[[], Kernels], report: Report) -> None:
    """Checks a second set of kernels like `ops`, so that the check's workspaces are freed with that set."""
    model = start.model
    config = start.config
    shapes = foreign_shapes(config) if model.foreign else model_shapes(model, config, Shard.of_rank(start.rank, config))
    passed = _pass_marker(ops, shapes, config)
    if os.path.exists(passed):  # which, unlike Path's, is false for a folder that may not be read
        return
    findings = _run(load_spare(), shapes, config, report)

    command = "`actors-engine check`" if model.foreign else f"`actors-engine check {config.model}`"
    if findings is None:
        report(Warned(f"the GPU has too little free memory to check its kernels; run {command} when it has more"))
    elif any(finding.failed for finding in findings):
        _report_failures(findings, f"run {command} with the same options and report its output", config, report)
    else:
        # It is empty, so ranks that write it at once cannot spoil it. Without it, the next start checks again.
        with contextlib.suppress(OSError):
            passed.parent.mkdir(parents=True, exist_ok=True)
            passed.touch()

    # Last, because after a kernel's fault this raises too, and would not name the kernel.
    gc.collect()
    ops.device.free_bytes()  # which hands the memory back


def _pass_marker(ops: Kernels, shapes: Shapes, config: EngineConfig) -> Path:
    """The file's name is a hash of everything that the result depends on."""
    key = ops.arithmetic, describe_device(ops.device), ops.dtype, shapes, promises_same_bits(config), torch.__version__
    digest = hashlib.sha256(repr(key).encode())
    here = Path(__file__).parent
    for source in sorted([*here.glob("*.py"), *(here.parent / "kernels").rglob("*.py")]):
        digest.update(source.read_bytes())
    return cache_home() / "checks" / digest.hexdigest()[:32]


def _run(ops: Kernels, shapes: Shapes, config: EngineConfig, report: Report) -> list[Finding] | None:
    """None if memory ran out before anything wrong was found."""
    checks = list_checks(ops, shapes, AT_THE_FIRST_START)
    findings: list[Finding] = []
    try:
        for name, check in checks.items():
            report(Loading("Checking kernels", len(findings), len(checks)))
            findings.append(run_check(name, check, promises_same_bits(config)))
    except torch.OutOfMemoryError:
        return findings if any(finding.failed for finding in findings) else None
    return findings


def _report_failures(findings: list[Finding], remedy: str, config: EngineConfig, report: Report) -> None:
    if wrong := [finding for finding in findings if finding.wrong]:
        cause = f"{_name_kernels(wrong)} fails its check on this GPU ({wrong[0].wrong}); {remedy}"
        if not config.allow_failed_kernel_check:
            raise ConfigError(f"{cause}, or set allow_failed_kernel_check to start anyway")
        report(Warned(cause))
    if broken := [finding for finding in findings if finding.broken]:
        cause = f"{_name_kernels(broken)} gives other bits {broken[0].broken}"
        report(Warned(f"the same-bits promise does not hold on this GPU: {cause}; {remedy}"))


def _name_kernels(findings: list[Finding]) -> str:
    others = len(findings) - 1
    return f"the kernel `{findings[0].name}`" + (f", like {others} more," if others else "")
