"""The operations that models are made of, and their implementations."""

import torch

from .interface import Kernels


def load_kernels(name: str, dtype: torch.dtype, threads: int) -> Kernels:
    if name == "reference":
        from .reference import ReferenceKernels

        return ReferenceKernels(dtype, threads)
    from .cpu.kernels import CpuKernels

    return CpuKernels(dtype, threads)
