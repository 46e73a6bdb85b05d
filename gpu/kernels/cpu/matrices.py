"""Packing matrices, and launching the kernels that read them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, cast

import torch
from numba import types
from torch import Tensor

from ...memory import Arena, lazy_zeros
from ...weights.quantised import Mixed, Quantised, parts_of
from ...weights.stored import Packable, read
from ..interface import Kernels, Matrix
from . import fp8_panels, integer_matmul, integer_strips, lossless, matmul, rounded_rows
from .jit import Argument, Kernel, KernelCall, compile_native, numba_type
from .target import PANEL, STRIP


@dataclass(frozen=True)
class StripMatrix(Matrix):
    """Its weight is [strips, ...], or a stack of those."""

    layout: Tensor  # the int64 that `matmul.Layout` names
    rounds_activations: bool

    def described(self) -> matmul.Layout:
        return matmul.Layout(*self.layout.tolist())


@dataclass(frozen=True)
class MixedMatrix(Matrix):
    """Its parts have the weights and the bias. None of them is gated, even if the whole is."""

    parts: tuple[StripMatrix, ...]


class _Operand(NamedTuple):
    """Activations as a matrix reads them."""

    values: Tensor
    row_stride: int
    head_stride: int
    row_block: int


class Matrices:
    def __init__(self, ops: Kernels, launch: Callable[[KernelCall], None]) -> None:
        self._dtype = ops.dtype
        self._operand_dtype = ops.operand_dtype
        self._rounds_to_int8 = ops.rounds_to_int8
        self._launch = launch
        self._arena = Arena()
        self._no_bias = torch.empty(0)
        self._buffers: dict[torch.dtype, Tensor] = {}

    # Packing.

    def pack_stack(self, count: int, weight: Callable[[int], Packable], gated: bool) -> Matrix:
        stacks = list[StripMatrix]()
        for index in range(count):
            matrix = read(weight(index))
            parts_gated = gated and not isinstance(matrix, Mixed)
            for number, part in enumerate(parts_of(matrix)):
                stack = stacks[number] if index else None
                if isinstance(part, Quantised) and part.scheme.codes.is_integer:
                    stack = stack or self._integer_stack(count, part, parts_gated)
                    integer_strips.pack(part, partial(matmul.as_strips, gated=parts_gated), stack.weight[index])
                else:
                    strips = self._float_strips(part, parts_gated, count)
                    stack = stack or self._float_stack(count, strips, part.shape[0] // (1 + parts_gated))
                    stack.weight[index] = strips
                if index == 0:
                    stacks.append(stack)
        if len(stacks) == 1:
            return stacks[0]
        return MixedMatrix(torch.empty(count, 0), None, matrix.shape[0] // (1 + gated), tuple(stacks))

    def single(self, stack: Matrix, bias: Tensor | None, gated: bool) -> Matrix:
        """A stack's only matrix, with this bias."""
        matrix = replace(stack, weight=stack.weight[0])
        return matrix if bias is None else self.with_biases(matrix, bias[None], gated)

    def with_biases(self, stack: Matrix, biases: Tensor, gated: bool) -> Matrix:
        if not isinstance(stack, MixedMatrix):
            return replace(stack, bias=torch.stack([matmul.as_strips(bias, gated) for bias in biases]))
        by_part = biases.split([part.outputs for part in stack.parts], dim=1)
        parts = [self.with_biases(part, each, gated=False) for part, each in zip(stack.parts, by_part, strict=True)]
        return replace(stack, parts=cast(tuple[StripMatrix, ...], tuple(parts)))

    def _float_strips(self, weight: Tensor | Quantised, gated: bool, count: int) -> Tensor:
        """[strips, 2, lines, PANEL], in a dtype that tells how they are stored."""
        if isinstance(weight, Quantised):
            return fp8_panels.as_panels(weight, partial(matmul.as_strips, gated=gated)).view(fp8_panels.TAG)
        plain = weight.to(self._dtype)
        if self._operand_dtype == torch.bfloat16 and plain.shape[1] % 2 == 0:
            plain = matmul.pair_up(plain)
        strips = matmul.as_strips(plain, gated).transpose(2, 3)
        # A stack's matrices would not all get the same size.
        may_compress = count == 1 and self._dtype == torch.bfloat16
        if may_compress and (smaller := lossless.compress(strips, self._launch)) is not None:
            return smaller.view(lossless.TAG)
        return strips

    def _float_stack(self, count: int, strips: Tensor, outputs: int) -> StripMatrix:
        product = matmul.multiply_compressed if strips.dtype == lossless.TAG else matmul.multiply_plain
        address = _compile_product(product, self._operand_dtype, numba_type(strips.dtype))
        layout = matmul.Layout(len(strips), strips[0].nbytes, strips.shape[2], address)
        weight = self._arena.empty([count, *strips.shape], strips.dtype)
        return StripMatrix(weight, None, outputs, torch.tensor(layout), rounds_activations=False)

    def _integer_stack(self, count: int, first: Quantised, gated: bool) -> StripMatrix:
        outputs = first.shape[0] // (1 + gated)
        depth = first.shape[1]
        strip = integer_strips.StripPointer(first.scheme)
        if self._rounds_to_int8:
            product = _compile_product(integer_matmul.multiply_rounded, torch.int8, strip)
        else:
            product = _compile_product(integer_matmul.multiply_unrounded, torch.float32, numba_type(torch.int8))
        word = types.int64
        decoder = compile_native(integer_matmul.decode, strip, word, word, word, numba_type(torch.float32)).address
        strips = -(-outputs // (PANEL if gated else STRIP))
        layout = matmul.Layout(strips, integer_strips.strip_bytes(first.scheme, depth), depth, product, decoder)
        weight = self._arena.empty([count, strips, layout.strip_bytes], torch.int8)
        return StripMatrix(weight, None, outputs, torch.tensor(layout), self._rounds_to_int8)

    # Launching.

    def embed(self, ids: tuple[Argument, ...], table: Matrix, scale: float, out: Tensor) -> None:
        """`ids` are the kernels' arguments that say which token each row has."""
        assert isinstance(table, StripMatrix)
        weight = table.weight
        layout = table.described()
        stored: tuple[Argument, ...]
        if layout.decoder:
            kernel = integer_matmul.embed
            stored = (weight, layout.strip_bytes, layout.decoder)
        elif weight.dtype == lossless.TAG:
            kernel = matmul.embed_compressed
            stored = (weight, weight.stride(1))
        else:
            kernel = matmul.embed
            stored = (weight.view(self._dtype), weight.element_size() // self._dtype.itemsize)
        scratch = integer_matmul.SCRATCH_FLOATS
        self._launch(kernel(*ids, *stored, out, out.shape[1], scale, tasks=len(out), scratch=scratch))

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor, add: bool, batches: Tensor | None) -> None:
        kernel = matmul.linear if batches is None else matmul.expert_linear
        operands: dict[bool, _Operand] = {}  # so that the parts share one rounding
        first = 0
        for part in matrix.parts if isinstance(matrix, MixedMatrix) else (matrix,):
            assert isinstance(part, StripMatrix)
            if part.rounds_activations not in operands:
                operands[part.rounds_activations] = self._operand(x, part, batches)
            self._multiply(kernel, x, operands[part.rounds_activations], part, batches, out[:, first:], add)
            first += part.outputs

    def gated_linear(
        self, x: Tensor, matrix: Matrix, activation: tuple[float, ...], out: Tensor, batches: Tensor | None
    ) -> None:
        if isinstance(matrix, StripMatrix):
            kernel = matmul.gated_linear if batches is None else matmul.expert_gated_linear
            self._multiply(kernel, x, self._operand(x, matrix, batches), matrix, batches, out, *activation)
            return
        gates_and_ups = self._buffer(len(x), 2 * matrix.outputs, torch.float32)
        self.linear(x, matrix, gates_and_ups, False, batches)
        self._launch(matmul.gate(gates_and_ups, out, out.stride(0), matrix.outputs, *activation, tasks=len(x)))

    def linear_per_head(self, x: Tensor, stack: Matrix, out: Tensor) -> None:
        assert isinstance(stack, StripMatrix)
        heads = len(stack.weight)
        first_head = x[:, : x.shape[1] // heads]
        operand = self._operand(first_head, stack, None, heads)
        self._multiply(matmul.linear_per_head, first_head, operand, stack, None, out, operand.head_stride, heads=heads)

    def _operand(self, x: Tensor, matrix: StripMatrix, batches: Tensor | None, heads: int = 1) -> _Operand:
        """With several heads, `x` is the first one's columns. Rounded rows are valid until the next are made."""
        assert x.dtype == self._operand_dtype
        rows, depth = x.shape
        if not matrix.rounds_activations:
            return _Operand(x, x.stride(0), depth, matmul.row_block_height(x))
        stride = rounded_rows.row_bytes(depth)
        rounded = self._buffer(heads * rows, stride, torch.int8)
        kernel = rounded_rows.round_rows if batches is None else rounded_rows.round_expert_rows
        launch = kernel(
            x, x.stride(0), rows if batches is None else batches, depth, rounded, stride,
            tasks=heads * rows if batches is None else min(rows, len(batches)), scratch=integer_strips.SLICE,
        )  # fmt: skip
        self._launch(launch)
        return _Operand(rounded, stride, rows * stride, rounded_rows.ROW_BLOCK)

    def _multiply(
        self, kernel: Kernel, x: Tensor, operand: _Operand, matrix: StripMatrix, batches: Tensor | None, out: Tensor,
        *options: Argument, heads: int = 1,
    ) -> None:  # fmt: skip
        rows, depth = x.shape
        bias = (self._no_bias, False) if matrix.bias is None else (matrix.bias, True)
        runs = heads * -(-rows // operand.row_block) if batches is None else min(rows, len(batches))
        # The sums, and then a decompressed panel or some decoded slices.
        scratch = operand.row_block * STRIP + max(depth * PANEL // 2, integer_matmul.SCRATCH_FLOATS)
        launch = kernel(
            operand.values, operand.row_stride, rows if batches is None else batches, operand.row_block,
            matrix.weight.view(torch.int8), matrix.layout, *bias, out, out.stride(0), matrix.outputs, *options,
            tasks=runs * matrix.described().strips, scratch=scratch,
        )  # fmt: skip
        self._launch(launch)

    def _buffer(self, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        """All operations share it. When it has to grow, the recordings that use the smaller one keep that alive."""
        size = rows * width
        if dtype not in self._buffers or len(self._buffers[dtype]) < size:
            self._buffers[dtype] = lazy_zeros([2 ** size.bit_length()], dtype)
        return self._buffers[dtype][:size].view(rows, width)


def _compile_product(product: Callable[..., None], operand_dtype: torch.dtype, strip: object) -> int:
    """The address of a function with the arguments that `matmul.Layout` lists."""
    word = types.int64
    sums = numba_type(torch.float32)
    address: int = compile_native(product, sums, numba_type(operand_dtype), word, word, strip, word, word).address
    return address
