"""Compiling kernels, and keeping the machine code on disk."""

import hashlib
import shutil
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import numba
from filelock import FileLock
from llvmlite import ir
from numba import types
from torch import Tensor

from ....protocol.home import cache_home
from ...weights import codes, quantised
from . import target
from .simd import Builder, Pointer, Value, primitive

Function = TypeVar("Function", bound=Callable[..., Any])
Argument = Tensor | int | float

# The C calling convention passes words and floats apart, and a function ignores those beyond its own.
# So one call with this many of each can start any kernel.
WORD_ARGUMENTS = 34
FLOAT_ARGUMENTS = 3


def helper(function: Function) -> Function:
    """A function that kernels call."""
    return cast(Function, numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)(function))


def inline(function: Function) -> Function:
    """A helper for inner loops."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "forceinline": True}
    return cast(Function, numba.njit(error_model="numpy", **options)(function))


@primitive(types.Integer, types.none)
def call_address(b: Builder, address: Value, *arguments: Value) -> None:
    """In a kernel, call a function from `compile_native`. Each of the two is then compiled only for its own types."""
    signature = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    b.call(b.inttoptr(address, signature.as_pointer()), arguments)


@cache
def cache_folder() -> Path:
    """Named after all that the code depends on: Numba itself notices a change only in a kernel's own file."""
    here = Path(__file__).parent
    shapes = target.REGISTER_LANES, target.TILE_ROWS, target.BF16_DOT, target.BYTE_DOT
    digest = hashlib.sha256(repr((numba.__version__, shapes)).encode())
    packed_form = [Path(module.__file__ or "") for module in (codes, quantised)]
    for source in packed_form + sorted(here.parent.glob("*.py")) + sorted(here.glob("*.py")):
        digest.update(source.read_bytes())
    folder = cache_home() / "kernels" / digest.hexdigest()[:16]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:  # a read-only home: compile at every start
        return Path(tempfile.mkdtemp(prefix="actors-engine-"))
    return folder


@cache
def compile_native(function: Callable[..., None], *arguments: Any) -> Any:
    """The function as a C function of these argument types."""
    folder = cache_folder() / f"{function.__module__}.{function.__qualname__}"
    checksum_file = folder.with_name(f"{folder.name}.sha256")
    numba.config.CACHE_DIR = str(folder)
    # Two processes that add to Numba's index at once can leave it pointing at each other's code.
    with FileLock(cache_folder() / "lock"):
        # Numba would run whatever a crash or a full disk has left there.
        if not checksum_file.exists() or checksum_file.read_bytes() != _checksum(folder):
            shutil.rmtree(folder, ignore_errors=True)
        compiled = numba.cfunc(types.none(*arguments), cache=True, error_model="numpy")(function)
        if not compiled.cache_hits:
            checksum_file.write_bytes(_checksum(folder))
    return compiled


def _checksum(folder: Path) -> bytes:
    digest = hashlib.sha256()
    for path in sorted(folder.rglob("*.nb[ic]")):
        digest.update(path.read_bytes())
    return digest.hexdigest().encode()


class KernelCall(NamedTuple):
    """A kernel with its arguments, ready to run as `tasks` independent calls."""

    address: int
    tasks: int
    scratch: int  # how many floats a task needs for itself
    words: list[int]
    floats: list[float]
    arguments: tuple[Argument, ...]  # keeps alive what `words` points to


class Kernel:
    """Decorates `function(task, scratch, ...)`. It is compiled for each set of dtypes that it is launched with."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function
        self._addresses: dict[tuple[object, ...], int] = {}

    def __call__(self, *arguments: Argument, tasks: int, scratch: int = 0) -> KernelCall:
        kinds = tuple([value.dtype if isinstance(value, Tensor) else type(value) for value in arguments])
        if kinds not in self._addresses:
            signature = types.int64, Pointer("float32"), *map(numba_type, kinds)
            self._addresses[kinds] = compile_native(self.function, *signature).address
        words = [_as_word(value) for value in arguments if not isinstance(value, float)]
        floats = [value for value in arguments if isinstance(value, float)]
        return KernelCall(self._addresses[kinds], tasks, scratch, words, floats, arguments)


def _as_word(value: Tensor | int) -> int:
    return value.data_ptr() if isinstance(value, Tensor) else value


def numba_type(kind: object) -> Any:
    if kind is float:
        return types.float32
    return types.int64 if kind in (int, bool) else Pointer(str(kind).removeprefix("torch."))
