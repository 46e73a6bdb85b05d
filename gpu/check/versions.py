"""What a bug report must say of the software and the hardware."""

import contextlib
import platform
from importlib import metadata
from pathlib import Path

import torch

from ..device import Device


def versions() -> dict[str, str]:
    return {
        "actors-engine": _installed("actors-engine"),
        "Python": platform.python_version(),
        "torch": torch.__version__,
        "Triton": _installed("triton"),
        "Numba": _installed("numba"),
        "CUDA": torch.version.cuda or "none in this build of torch",
        "System": platform.platform(),
    }


def describe_device(device: Device) -> str:
    if device.place.type != "cuda":
        return _cpu_name()
    card = torch.cuda.get_device_properties(device.place)
    memory = f"{card.total_memory / 2**30:.0f} GiB"
    return f"{card.name}, sm_{card.major}{card.minor}, {card.multi_processor_count} SMs, {memory}"


def nvidia_driver() -> str:
    with contextlib.suppress(OSError):
        return " ".join(Path("/proc/driver/nvidia/version").read_text().partition("\n")[0].split())
    return "unknown"


def _installed(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _cpu_name() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
