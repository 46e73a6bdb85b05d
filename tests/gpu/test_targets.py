"""The kernels for CPUs other than this one. Each target needs an interpreter of its own."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import constants

X86 = platform.machine() == "x86_64"
HERE = Path(__file__).parent

AS_IF = """
import sys, pytest
from support.other_cpus import imitate
imitate("{cpu}")
sys.exit(pytest.main(["-v", "-p", "no:cacheprovider", *sys.argv[1:]]))
"""

INTEGERS = """
from numba import njit, types
from actors_engine.gpu.kernels.cpu.integer_matmul import multiply_rounded
from actors_engine.gpu.kernels.cpu.integer_strips import StripPointer
from actors_engine.gpu.kernels.cpu.simd import Pointer
from actors_engine.gpu.weights.gguf_blocks import BLOCK_TYPES
n, product = types.int64, njit(no_cpython_wrapper=True)(multiply_rounded)
product.compile((Pointer("float32"), Pointer("int8"), n, n, StripPointer(BLOCK_TYPES["{name}"].scheme), n, n))
print(*product.inspect_asm().values())
"""

ASSEMBLY = """
from numba import types
from actors_engine.gpu.kernels.cpu.simd import Pointer
from actors_engine.gpu.kernels.cpu.tile import multiply
n, left, right = types.int64, Pointer("{left}"), Pointer("{right}")
multiply.compile((Pointer("float32"), n, left, n, right, n, n, n, n, n, types.boolean, right))
print(*multiply.inspect_asm().values())
"""

DECOMPRESSING = """
from numba import types
from actors_engine.gpu.kernels.cpu.simd import Pointer
from actors_engine.gpu.kernels.cpu.lossless import multiply_strip
n = types.int64
multiply_strip.compile((Pointer("float32"), Pointer("{left}"), n, n, Pointer("uint32"), n))
print(*multiply_strip.inspect_asm().values())
"""


def python(source, *arguments, **environment):
    done = subprocess.run(
        [sys.executable, "-c", source, *arguments], env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("cpu", "tests"),
    [
        pytest.param("avx512-bf16", ["test_kernels.py::test_matmul[bf16]"], marks=pytest.mark.slow),
        *(
            pytest.param(cpu, ["test_every_cpu.py"], marks=pytest.mark.soak)
            for cpu in ("avx512", "avx512-bf16", "avx-vnni", "portable")
        ),
        *(pytest.param(cpu, ["test_lossless.py"], marks=pytest.mark.soak) for cpu in ("avx512", "avx512-bf16")),
        pytest.param("avx512-bf16", ["test_quantised_kernels.py"], marks=pytest.mark.soak),
        pytest.param("avx512-bf16", ["test_speculation.py::test_in_bf16"], marks=pytest.mark.soak),
        *(
            pytest.param(
                cpu,
                ["test_kernels.py", "test_sparse_kernels.py", "test_sampler.py", "test_same_bits.py", "test_models.py"],
                marks=pytest.mark.soak,
            )
            for cpu in ("avx512-bf16", "avx512", "avx2")
        ),
    ],
)
def test_each_kind_of_cpu_passes_the_kernel_tests(cpu, tests, tmp_path):
    arguments = [str(HERE / test) for test in tests]
    # A cache of its own, so that the imitation is never taken for the real thing.
    home = {"XDG_CACHE_HOME": str(tmp_path), "HF_HOME": constants.HF_HOME}
    path = os.pathsep.join([str(HERE.parent), os.environ.get("PYTHONPATH", "")]).rstrip(os.pathsep)
    assert " passed" in python(AS_IF.format(cpu=cpu), *arguments, PYTHONPATH=path, **home)


@pytest.mark.skipif(not X86, reason="LLVM compiles only for the machine's own architecture here")
@pytest.mark.parametrize(
    ("cpu", "features", "left", "right", "instruction", "register", "sums"),
    [
        ("haswell", "", "float32", "bfloat16", "vfmadd", "%ymm", 12),
        pytest.param("skylake-avx512", "+avx512f", "float32", "bfloat16", "vfmadd", "%zmm", 24, marks=pytest.mark.soak),
        ("znver5", "+avx512f,+avx512bf16", "bfloat16", "int32", "vdpbf16ps", "%zmm", 24),
    ],
)
@pytest.mark.slow
def test_the_tallest_tile_keeps_its_sums_in_registers(cpu, features, left, right, instruction, register, sums):
    assembly = python(ASSEMBLY.format(left=left, right=right), NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES=features)
    loops = [block.split("\tj")[0].splitlines() for block in assembly.split("\n.LBB")]
    (loop,) = [lines for lines in loops if sum(instruction in line and register in line for line in lines) == sums]
    assert not [line for line in loop if register in line and "%rsp" in line]


@pytest.mark.soak
@pytest.mark.skipif(not X86, reason="LLVM compiles only for the machine's own architecture here")
@pytest.mark.parametrize(
    ("cpu", "features", "left", "instruction"),
    [("skylake-avx512", "+avx512f", "float32", "vfmadd"), ("znver5", "+avx512f,+avx512bf16", "bfloat16", "vdpbf16ps")],
)
def test_weights_are_decompressed_in_the_loop_that_multiplies(cpu, features, left, instruction):
    assembly = python(DECOMPRESSING.format(left=left), NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES=features)
    loops = [block.split("\tj")[0] for block in assembly.split("\n.LBB")]
    assert sum("vpshufb" in loop and instruction in loop and "%zmm" in loop for loop in loops) == 12 + 4  # every shape


@pytest.mark.slow
@pytest.mark.skipif(not X86, reason="LLVM compiles only for the machine's own architecture here")
@pytest.mark.parametrize(
    ("cpu", "features", "instruction", "register", "rows"),
    [
        ("haswell", "", "vpmaddubsw", "%ymm", 2),
        pytest.param("alderlake", "+avxvnni", "vpdpbusd", "%ymm", 2, marks=pytest.mark.soak),
        pytest.param("skylake-avx512", "+avx512f", "vpmaddubsw", "%zmm", 4, marks=pytest.mark.soak),
        ("icelake-server", "+avx512f,+avx512vnni", "vpdpbusd", "%zmm", 4),
    ],
)
def test_the_integer_tile_keeps_its_sums_in_registers(cpu, features, instruction, register, rows):
    assembly = python(INTEGERS.format(name="Q4_K"), NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES=features)
    loops = [block.split("\tj")[0].splitlines() for block in assembly.split("\n.LBB")]
    products = rows * 4 * 8  # of four vectors, in eight steps
    (loop,) = [lines for lines in loops if sum(instruction in line and register in line for line in lines) == products]
    assert not [line for line in loop if register in line and line.endswith("(%rsp)")]
