"""The CPU that the kernels are compiled for. NUMBA_CPU_NAME and NUMBA_CPU_FEATURES choose a lesser one."""

import platform

from llvmlite import binding
from numba import config

from ....protocol.errors import ConfigError

X86 = platform.machine().lower() in ("x86_64", "amd64")
ARM = platform.machine().lower() in ("aarch64", "arm64")
_HOST = binding.get_host_cpu_features().flatten().split(",")
_FEATURES = _HOST if config.CPU_FEATURES is None else config.CPU_FEATURES.split(",")
if X86 and not {"+avx2", "+fma", "+f16c"} <= set(_HOST):
    raise ConfigError("the cpu kernels need AVX2 on x86, which this CPU lacks; use --kernels reference")

_AVX512 = "+avx512f" in _FEATURES

# The vectors of matmuls. Without AVX-512, eight lanes suit both AVX2 (16 registers) and NEON (32, two to a vector).
REGISTER_LANES = 16 if _AVX512 else 8
# The vectors of all other kernels. LLVM splits them to fit, so a sum across lanes has one order on every CPU.
LANES = 16
PANEL = 2 * REGISTER_LANES  # the columns of a tile
STRIP = 2 * PANEL  # the columns of a task
# The register tile holds two vectors for each of its rows, and leaves four for operands.
TILE_ROWS = 12 if _AVX512 else 6
BF16_DOT = _AVX512 and "+avx512bf16" in _FEATURES
# Whether one instruction adds four products of bytes to an int32: VNNI's vpdpbusd, or Arm's sdot.
BYTE_DOT = ("+avx512vnni" if _AVX512 else "+avxvnni" if X86 else "+dotprod") in _FEATURES
