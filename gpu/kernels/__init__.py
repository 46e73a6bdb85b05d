"""The operations that models are made of, their implementations, and the choice among those."""

import importlib.util
import logging
import os
import shutil
from pathlib import Path

import torch

from ...protocol.errors import ConfigError
from .interface import Kernels

log = logging.getLogger("actors_engine")

OLDEST_CARD = (8, 0)  # the first with bfloat16
NVIDIA_DRIVER = Path("/dev/nvidiactl")


def load_kernels(
    name: str,
    dtype: torch.dtype,
    threads: int,
    device: str = "auto",
    deterministic: bool = True,
    bf16_dot_products: bool = True,
) -> Kernels:
    match choose_kernels(name, device):
        case "reference":
            from .reference import ReferenceKernels

            return ReferenceKernels(dtype, threads)
        case "cpu":
            from .cpu.kernels import CpuKernels

            return CpuKernels(dtype, threads, bf16_dot_products)
        case "interpreted":
            from .cuda.interpreter import InterpretedGpu as Gpu
        case _:
            from .cuda.driver import NvidiaGpu as Gpu  # type: ignore[assignment]
    from .cuda.kernels import CudaKernels

    return CudaKernels(dtype, Gpu(), deterministic)


def choose_kernels(name: str, device: str) -> str:
    if name in ("cpu", "reference"):
        if device == "cuda":
            raise ConfigError(f"the {name} kernels do not run on device cuda; drop one of the two options")
        return name
    if name == "cuda" and device != "cuda" and _interpreting() and importlib.util.find_spec("triton"):
        return "interpreted"
    obstacle = "device is cpu" if device == "cpu" else why_no_gpu()
    if not obstacle:
        return "cuda"
    if "cuda" in (name, device):
        raise ConfigError(f"cannot run on a GPU: {obstacle}")
    if device == "auto" and NVIDIA_DRIVER.exists():
        log.warning("running on the CPU, although there is an NVIDIA driver: %s", obstacle)
    return "cpu"


def why_no_gpu() -> str | None:
    if _interpreting():
        return "TRITON_INTERPRET is set; unset it"
    if not torch.version.cuda:
        return f"torch {torch.__version__} was built without CUDA; install a build with it"
    if not torch.cuda.is_available():
        return f"torch finds no GPU; check CUDA_VISIBLE_DEVICES, and that the driver has CUDA {torch.version.cuda}"
    if (capability := torch.cuda.get_device_capability(0)) < OLDEST_CARD:
        return f"the {torch.cuda.get_device_name(0)} is sm_{capability[0]}{capability[1]}; use sm_80 (Ampere) or newer"
    if not importlib.util.find_spec("triton"):
        return "Triton is missing; install the extra `cuda`"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler; install gcc, or set CC"
    return None


def _interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")
