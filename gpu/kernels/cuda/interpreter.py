"""A GPU played by the CPU, through Triton's interpreter. It is very slow, and is there to test the kernels.

The interpreter's own arithmetic is mended here, not avoided in the kernels, so that it runs the code that a card runs.
"""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor
from triton.runtime import interpreter

from .gpu import Gpu
from .tiles import SHORTEST_DOT, Card

# The interpreter holds those that numpy lacks as integers.
HELD = {
    tl.int8: (torch.int8, torch.int8),
    tl.float32: (torch.float32, torch.float32),
    tl.float16: (torch.float16, torch.float16),
    tl.bfloat16: (torch.bfloat16, torch.uint16),
    tl.float8e4nv: (torch.float8_e4m3fn, torch.uint8),
}


class InterpretedGpu(Gpu):
    name = "interpreted"
    chains_launches = False
    card = Card(90, 4, 227 * 1024)  # so few processors that small steps go both ways of sharing out work

    def __init__(self) -> None:
        super().__init__()
        torch.set_num_threads(1)
        self._graph: list[Callable[[], None]] | None = None

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        if all(grid):
            self.enqueue(partial(super().launch, kernel, grid, *arguments, **constants))

    def multiply(self, x: Tensor, weight: Tensor, out: Tensor) -> None:
        self.enqueue(partial(super().multiply, x, weight, out))

    def upload(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array)

    def capture(self, operations: Callable[[], None]) -> Callable[[], None]:
        """Like a graph, it keeps the launches and their arguments, and runs none of the Python around them again."""
        self._graph = []
        try:
            operations()
            return partial(_run, *self._graph)
        finally:
            self._graph = None

    def enqueue(self, launch: Callable[[], None]) -> None:
        if self._graph is None:
            _run(launch)
        else:
            self._graph.append(launch)

    def seconds(self, operations: Callable[[], object]) -> float:
        began = time.perf_counter()
        operations()
        return time.perf_counter() - began


def _run(*launches: Callable[[], None]) -> None:
    with np.errstate(all="ignore"):
        for launch in launches:
            launch()


class _Builder(interpreter.InterpreterBuilder):  # type: ignore[misc]
    def cast_impl(self, source: Any, kind: Any) -> Any:
        """The original truncates where a card rounds, and takes an integer for the bits of a bfloat16."""
        if source.dtype.scalar not in HELD or kind.scalar not in HELD or kind.scalar == tl.int8:
            return super().cast_impl(source, kind)
        dtype, held_as = HELD[kind.scalar]
        return interpreter.TensorHandle(_values(source).to(dtype).view(held_as).numpy(), kind.scalar)

    def binary_op(self, left: Any, right: Any, operation: Any) -> Any:
        """The original gives a comparison the type of what it compares."""
        result = super().binary_op(left, right, operation)
        return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == np.bool_ else result

    def create_fp_to_fp(self, source: Any, kind: Any, rounding: Any) -> Any:
        return self.cast_impl(source, kind)

    def create_dot(self, left: Any, right: Any, addend: Any, *precision: Any) -> Any:
        """As a tensor core goes: a few products at a time, all but exactly. numpy's order depends on the row."""
        sums = addend.data
        left = _values(left).double().numpy()
        right = _values(right).double().numpy()
        for at in range(0, len(right), SHORTEST_DOT):
            sums = (sums + left[:, at : at + SHORTEST_DOT] @ right[at : at + SHORTEST_DOT]).astype(np.float32)
        return interpreter.TensorHandle(sums, addend.dtype.scalar)


def _values(handle: Any) -> Tensor:
    return torch.from_numpy(np.array(handle.data)).view(HELD[handle.dtype.scalar][0])


def _call(function: Any, *arguments: Any, **keywords: Any) -> Any:
    """The original patches all of `triton.language` again for each call within a kernel, which is most of its time."""
    return function.rewrite()(*arguments, **keywords)


interpreter.interpreter_builder.__class__ = _Builder
interpreter.interpreter_builder.options = replace(interpreter.interpreter_builder.options, sanitize_overflow=False)
interpreter.InterpretedFunction.__call__ = _call
interpreter._patch_lang(tl.standard.cdiv.fn)  # for Triton's own functions, which see the language as `core`
