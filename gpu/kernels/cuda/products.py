"""The host's side of matrix products: how weights are packed, and which kernel and tile a product gets."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, assert_never

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2
from triton.tools.tensor_descriptor import TensorDescriptor

from ...weights.codes import Codes
from ...weights.quantised import FP8, FP8_BY_ROW, INT8, NVFP4, WHOLE_ROW, Quantised, Scheme, Weight, unpack
from ...weights.stored import Packable, read
from ..interface import Matrix
from ..options import Activation
from . import matmul, rowwise
from .formats import Rounded
from .launcher import CHUNK, Launcher, strided, warps_for
from .tiles import SCALED_DEPTH, MatmulTile, Operands, Tiles
from .vendor import Vendor

PAIRED = matmul.PAIRED.value
BULK_ALIGNMENT = 16  # bytes, of what the copy engine reads
TALLEST_TILE = 256  # rows
USUAL_EXPERTS = 8  # that a row chooses


@dataclass(frozen=True)
class Scaled(Matrix):
    """A `Quantised`, on the device."""

    scheme: Scheme
    scales: Tensor
    factors: Tensor


class Rounding(NamedTuple):
    """Where activations go as fp8, and how many columns share a scale."""

    target: Rounded
    group: int

    @property
    def chunk(self) -> int:
        """Columns to a program, which must see all that share a scale."""
        return max(self.group, CHUNK)


class Epilogue(NamedTuple):
    activation: Activation | None = None
    add: bool = False


def _as_kernel_reads(weight: Weight) -> Tensor | Quantised:
    """The matmul reads three schemes, in groups of any size. Other matrices are held in the model's dtype."""
    if isinstance(weight, Quantised):
        for known in (INT8, NVFP4, FP8_BY_ROW):
            if weight.scheme._replace(group=known.group) == known:
                return weight
    return unpack(weight)


class Products:
    def __init__(self, launch: Launcher, dtype: torch.dtype, tiles: Tiles, deterministic: bool) -> None:
        self._launch = launch
        self._gpu = launch.gpu
        self._dtype = dtype
        self._tiles = tiles
        self._vendor = None if deterministic else Vendor(launch.gpu, dtype)

    def pack_stack(self, count: int, weight: Callable[[int], Packable], gated: bool) -> Matrix:
        for index in range(count):
            matrix = _as_kernel_reads(read(weight(index)))
            if isinstance(matrix, Quantised):
                tensors = list(matrix.tensors.values())
            else:
                tensors = [self._gpu.put(matrix).to(self._dtype)]
            parts = [self.lines(tensor, gated) for tensor in tensors]
            if index == 0:
                stacks = [self._gpu.zeros([count, *part.shape], part.dtype) for part in parts]
            for stack, part in zip(stacks, parts, strict=True):
                stack[index] = part
        outputs = matrix.shape[0] // (1 + gated)
        if isinstance(matrix, Tensor):
            return Matrix(stacks[0], None, outputs)
        codes, scales, factors = map(self._launch.as_card_takes, stacks)
        return Scaled(codes, None, outputs, matrix.scheme, scales, factors[..., 0])

    def lines(self, part: Tensor, gated: bool) -> Tensor:
        """On the device, in the kernel's order. Gates and ups that fill no whole turn are padded with zeros."""
        part = self._gpu.put(part)
        if not gated:
            return part
        outputs = len(part) // 2
        rest = part.shape[1:]
        padded = self._gpu.zeros([2, cdiv(outputs, PAIRED) * PAIRED, *rest], part.dtype)
        padded[:, :outputs] = part.reshape(2, outputs, *rest)
        return padded.view(2, -1, PAIRED, *rest).transpose(0, 1).flatten(0, 2)

    def race_the_vendor(self, matrix: Matrix, gated: bool) -> None:
        def multiply(x: Tensor, out: Tensor, by_vendor: bool) -> None:
            self._dense(x, matrix, out, Epilogue(Activation.SILU if gated else None), by_vendor)

        if self._vendor and not isinstance(matrix, Scaled):
            self._vendor.race(matrix, gated, multiply)

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor, epilogue: Epilogue, batches: Tensor | None) -> None:
        if self._vendor and batches is None and not isinstance(matrix, Scaled):
            by_vendor = self._vendor.wins(matrix, bool(epilogue.activation), len(x))
            if self._launch.warming_up:
                self._dense(x, matrix, out[:0], epilogue, not by_vendor)
            self._dense(x, matrix, out, epilogue, by_vendor)
            return
        if x.dtype != FP8 and (rounding := self.rounding(matrix, x)):
            x = self.round(x, rounding)
        self.multiply(x, matrix, out, epilogue, batches)

    def rounding(self, matrix: Matrix | None, x: Tensor) -> Rounding | None:
        """None unless the matrix takes activations in fp8."""
        if not isinstance(matrix, Scaled) or matrix.scheme.codes is not Codes.FP8 or matrix.scheme.group < SCALED_DEPTH:
            return None
        if not self._gpu.card.has_fp8 or self._dtype.itemsize != 2:
            return None
        depth = x.shape[1]
        group = next_power_of_2(depth) if matrix.scheme.group == WHOLE_ROW else matrix.scheme.group
        codes = self._launch.scratch("codes", x, depth, FP8)
        return Rounding(Rounded(codes, *self._scales_of(codes)), group)

    def round(self, x: Tensor, rounding: Rounding) -> Tensor:
        self._launch(
            rowwise.round_to_fp8, (len(x), cdiv(x.shape[1], rounding.chunk)), *strided(x), x.shape[1], rounding.target,
            SCALED=rounding.group, CHUNK=rounding.chunk, num_warps=warps_for(rounding.chunk),
        )  # fmt: skip
        codes: Tensor = rounding.target.codes
        return codes

    def _scales_of(self, codes: Tensor) -> tuple[Tensor, int]:
        """With their stride. There is room for the most that these codes' buffer can have."""
        depth = codes.shape[1]
        stride = codes.untyped_storage().nbytes() // depth + TALLEST_TILE
        return self._launch.workspace("scales", cdiv(depth, SCALED_DEPTH) * stride), stride

    def _dense(self, x: Tensor, matrix: Matrix, out: Tensor, epilogue: Epilogue, by_vendor: bool) -> None:
        def finish(products: Tensor, band: Tensor) -> None:
            self._launch.by_chunks(
                matmul.finish, products, products, matrix.bias, len(matrix.weight), matrix.outputs, *strided(band),
                ACTIVATION=_activation_name(epilogue.activation), ADD=epilogue.add,
            )  # fmt: skip

        if self._vendor and by_vendor:
            self._vendor.multiply(x[: len(out)], matrix.weight, out, finish)
        else:
            self.multiply(x, matrix, out, epilogue)

    def multiply(
        self, x: Tensor, matrix: Matrix, out: Tensor, epilogue: Epilogue, batches: Tensor | None = None, heads: int = 1
    ) -> None:
        """For as many rows as `out` has."""
        assert x.dtype in (self._dtype, FP8)
        lines = matrix.weight.shape[-2]
        stacked = len(matrix.weight) if matrix.weight.dim() == 3 else 1
        runs = 1 if batches is None else min(len(out), len(batches))
        by_rows = self._tiles.matmuls(self._operands(x, matrix), lines * min(stacked, USUAL_EXPERTS))
        best = by_rows.for_rows(cdiv(len(out), runs))
        for tile in by_rows.distinct if self._launch.warming_up else [best]:
            across = cdiv(lines, tile.LINES) if tile == best else 0
            grid = (across * cdiv(len(out), tile.ROWS), heads) if batches is None else (across, runs)
            self._launch_tile(tile, grid, x, matrix, out, epilogue, batches, heads)

    def _operands(self, x: Tensor, matrix: Matrix) -> Operands:
        if not isinstance(matrix, Scaled):
            return Operands.FLOAT32 if self._dtype == torch.float32 else Operands.HALF
        if self._dtype == torch.float32:
            return Operands.PACKED_FLOAT32
        if x.dtype == FP8:
            return Operands.FP8 if matrix.scheme.group == WHOLE_ROW else Operands.FP8_BLOCKS
        return Operands.FP4 if matrix.scheme.codes is Codes.FP4 else Operands.BYTES

    def _launch_tile(
        self, tile: MatmulTile, grid: tuple[int, int], x: Tensor, matrix: Matrix, out: Tensor, epilogue: Epilogue,
        batches: Tensor | None, heads: int,
    ) -> None:  # fmt: skip
        scales = matmul.Scales(None, None, None, None)
        group = None
        per_byte = 1
        if isinstance(matrix, Scaled):
            of_rows = self._scales_of(x) if x.dtype == FP8 else (None, None)
            scales = matmul.Scales(matrix.scales, matrix.factors, *of_rows)
            per_byte = matrix.scheme.codes.per_byte
            if self._operands(x, matrix) != Operands.FP8:
                group = matrix.scheme.group
                # All tiles have the depth at which sums are scaled.
                tile = tile._replace(DEPTH=SCALED_DEPTH if per_byte == 2 else min(group, SCALED_DEPTH))
        weight = matrix.weight.flatten(0, -2)
        sources: tuple[object, object] = x, weight
        if tile.BULK and heads == 1 and _suits_copy_engine(x) and _suits_copy_engine(weight):
            sources = (
                TensorDescriptor.from_tensor(x, [tile.ROWS, tile.DEPTH]),
                TensorDescriptor.from_tensor(weight, [tile.LINES, tile.DEPTH // per_byte]),
            )
        else:
            tile = tile._replace(BULK=False)
        self._launch(
            matmul.multiply, grid, sources[0], x.stride(0), len(out), batches, sources[1], weight, scales, matrix.bias,
            matrix.weight.shape[-2], matrix.outputs, x.shape[1] // heads, *strided(out),
            ACTIVATION=_activation_name(epilogue.activation), ADD=epilogue.add,
            GROUP=group, FP4=per_byte == 2, **tile._asdict(),
        )  # fmt: skip


def _suits_copy_engine(matrix: Tensor) -> bool:
    return matrix.data_ptr() % BULK_ALIGNMENT == 0 and matrix.stride(0) * matrix.element_size() % BULK_ALIGNMENT == 0


def _activation_name(activation: Activation | None) -> str | None:
    """As the Triton kernels take it. Only those that `matmul._activate` computes may be listed."""
    match activation:
        case None:
            return None
        case Activation.SILU:
            return "silu"
        case Activation.GELU_TANH:
            return "gelu_tanh"
        case _:
            assert_never(activation)
