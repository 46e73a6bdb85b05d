"""The host's side of matrix products: which kernel and tile a product gets."""

from dataclasses import replace
from typing import NamedTuple, assert_never

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2
from triton.tools.tensor_descriptor import TensorDescriptor

from ...weights.codes import Codes
from ...weights.quantised import FP8, WHOLE_ROW
from ..interface import Matrix
from ..options import Activation, ClampedSwiglu, GatedActivation
from . import matmul, rowwise
from .formats import Rounded
from .launcher import CHUNK, Launcher, strided, warps_for
from .matrices import MatrixInParts, PackedMatrix, described, scaling_of
from .tiles import SCALED_DEPTH, MatmulTile, Operands, Tiles
from .vendor import Vendor

BULK_ALIGNMENT = 16  # bytes, of what the copy engine reads
TALLEST_TILE = 256  # rows
USUAL_EXPERTS = 8  # that a row chooses


class Rounding(NamedTuple):
    """Where activations go as fp8, and how many columns share a scale."""

    target: Rounded
    group: int

    @property
    def chunk(self) -> int:
        """Columns to a program, which must see all that share a scale."""
        return max(self.group, CHUNK)


class Epilogue(NamedTuple):
    activation: GatedActivation | None = None
    add: bool = False


class Products:
    def __init__(self, launch: Launcher, dtype: torch.dtype, tiles: Tiles, deterministic: bool) -> None:
        self._launch = launch
        self._gpu = launch.gpu
        self._dtype = dtype
        self._tiles = tiles
        self._vendor = None if deterministic else Vendor(launch.gpu, dtype)

    def race_the_vendor(self, matrix: Matrix, gated: bool) -> None:
        def multiply(x: Tensor, out: Tensor, by_vendor: bool) -> None:
            self._dense(x, matrix, out, Epilogue(Activation.SILU if gated else None), by_vendor)

        if self._vendor and type(matrix) is Matrix:
            self._vendor.race(matrix, gated, multiply)

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor, epilogue: Epilogue, batches: Tensor | None) -> None:
        if isinstance(matrix, MatrixInParts):
            self._in_parts(x, matrix, out, epilogue, batches)
            return
        # cuBLAS was raced against whole matrices only, and a part is held as a stack of one.
        if self._vendor and batches is None and type(matrix) is Matrix and matrix.weight.dim() == 2:
            by_vendor = self._vendor.wins(matrix, bool(epilogue.activation), len(x))
            if self._launch.warming_up:
                self._dense(x, matrix, out[:0], epilogue, not by_vendor)
            self._dense(x, matrix, out, epilogue, by_vendor)
            return
        if x.dtype != FP8 and (rounding := self.rounding(matrix, x)):
            x = self.round(x, rounding)
        self.multiply(x, matrix, out, epilogue, batches)

    def _in_parts(
        self, x: Tensor, matrix: MatrixInParts, out: Tensor, epilogue: Epilogue, batches: Tensor | None
    ) -> None:
        first = 0
        for part in matrix.parts:
            columns = slice(first, first + part.outputs)
            bias = None if matrix.bias is None else matrix.bias[columns]
            self.linear(x, replace(part, bias=bias), out[:, columns], epilogue, batches)
            first = columns.stop

    def gate(self, gates_and_ups: Tensor, activation: GatedActivation, out: Tensor) -> None:
        arguments = gates_and_ups, out.shape[1], *strided(out)
        self._launch.by_chunks(matmul.gate, out, *arguments, **_activation_constants(activation))

    def rounding(self, matrix: Matrix | None, x: Tensor) -> Rounding | None:
        """None unless the matrix takes activations in fp8."""
        if not isinstance(matrix, PackedMatrix):
            return None
        if matrix.scheme.codes is not Codes.FP8 or matrix.scheme.group < SCALED_DEPTH:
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
                **_activation_constants(epilogue.activation), ADD=epilogue.add,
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
        if not isinstance(matrix, PackedMatrix):
            return Operands.FLOAT32 if self._dtype == torch.float32 else Operands.HALF
        if self._dtype == torch.float32:
            return Operands.PACKED_FLOAT32
        if x.dtype == FP8:
            return Operands.FP8 if matrix.scheme.group == WHOLE_ROW else Operands.FP8_BLOCKS
        return Operands.FP4 if matrix.scheme.codes.per_byte == 2 else Operands.BYTES

    def _launch_tile(
        self, tile: MatmulTile, grid: tuple[int, int], x: Tensor, matrix: Matrix, out: Tensor, epilogue: Epilogue,
        batches: Tensor | None, heads: int,
    ) -> None:  # fmt: skip
        rounded = Rounded(x, *self._scales_of(x)) if x.dtype == FP8 else None
        fields, form = described(matrix)
        scaling = None
        per_byte = 1
        if isinstance(matrix, PackedMatrix):
            per_byte = matrix.scheme.codes.per_byte
            if self._operands(x, matrix) == Operands.FP8:
                scaling = "at the end"
            else:
                scaling = scaling_of(matrix.scheme)
                # All tiles have the depth at which sums are scaled.
                tile = tile._replace(
                    DEPTH=min(matrix.scheme.group, SCALED_DEPTH) if scaling == "sums" else SCALED_DEPTH
                )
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
            matmul.multiply, grid, sources[0], x.stride(0), rounded, len(out), batches, sources[1], weight, fields,
            matrix.bias, matrix.weight.shape[-2], matrix.outputs, x.shape[1] // heads, *strided(out),
            **_activation_constants(epilogue.activation), ADD=epilogue.add,
            SCALING=scaling, PER_BYTE=per_byte, **form, **tile._asdict(),
        )  # fmt: skip


def _suits_copy_engine(matrix: Tensor) -> bool:
    return matrix.data_ptr() % BULK_ALIGNMENT == 0 and matrix.stride(0) * matrix.element_size() % BULK_ALIGNMENT == 0


def _activation_constants(activation: GatedActivation | None) -> dict[str, str | float | None]:
    """As the Triton kernels take it. Only those that `matmul._activate` computes may be listed."""
    match activation:
        case None:
            name = None
        case Activation.SILU:
            name = "silu"
        case Activation.GELU_TANH:
            name = "gelu_tanh"
        case ClampedSwiglu(alpha, limit):
            return {"ACTIVATION": "clamped_swiglu", "ALPHA": float(alpha), "LIMIT": float(limit)}
        case _:
            assert_never(activation)
    return {"ACTIVATION": name, "ALPHA": None, "LIMIT": None}
