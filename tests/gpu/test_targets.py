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

# LLVM splits wide vectors to fit any CPU, so AVX-512's shapes can run anywhere. Only the dot product is imitated.
AS_IF = """
import sys, pytest
from actors_engine.gpu.kernels.cpu import target
target.LANES, target.PANEL, target.TILE_ROWS, target.BF16_DOT = {lanes}, 2 * {lanes}, {rows}, {dot}
from actors_engine.gpu.kernels.cpu import simd, tile

def dot_pairs(b, left, right, addend):
    for half in (lambda w: b.and_(w, w.type(-65536)), lambda w: b.shl(w, w.type(16))):
        addend = simd.multiply_add(b, b.bitcast(half(left), addend.type), b.bitcast(half(right), addend.type), addend)
    return addend

tile.dot_pairs = dot_pairs
sys.exit(pytest.main(["-v", "-p", "no:cacheprovider", *sys.argv[1:]]))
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
    ("lanes", "rows", "dot", "tests"),
    [
        (16, 12, True, ["test_kernels.py::test_matmul[bf16]"]),
        *(pytest.param(16, 12, dot, ["test_lossless.py"], marks=pytest.mark.soak) for dot in (True, False)),
        pytest.param(16, 12, True, ["test_quantised_kernels.py"], marks=pytest.mark.soak),
        pytest.param(16, 12, True, ["test_speculation.py::test_in_bf16"], marks=pytest.mark.soak),
        *(
            pytest.param(
                *shape,
                ["test_kernels.py", "test_sparse_kernels.py", "test_sampler.py", "test_same_bits.py", "test_models.py"],
                marks=pytest.mark.soak,
            )
            for shape in [(16, 12, True), (16, 12, False), (8, 6, False)]
        ),
    ],
)
def test_each_shape_of_tile_passes_the_kernel_tests(lanes, rows, dot, tests, tmp_path):
    arguments = [str(HERE / test) for test in tests]
    # A cache of its own, so that the imitation is never taken for the real thing.
    home = {"XDG_CACHE_HOME": str(tmp_path), "HF_HOME": constants.HF_HOME}
    assert " passed" in python(AS_IF.format(lanes=lanes, rows=rows, dot=dot), *arguments, **home)


@pytest.mark.skipif(not X86, reason="LLVM compiles only for the machine's own architecture here")
@pytest.mark.parametrize(
    ("cpu", "features", "left", "right", "instruction", "register", "sums"),
    [
        ("haswell", "", "float32", "bfloat16", "vfmadd", "%ymm", 12),
        pytest.param("skylake-avx512", "+avx512f", "float32", "bfloat16", "vfmadd", "%zmm", 24, marks=pytest.mark.soak),
        ("znver5", "+avx512f,+avx512bf16", "bfloat16", "int32", "vdpbf16ps", "%zmm", 24),
    ],
)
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
