"""Weights as a GPU holds them. They keep the packed form's tensors, with their rows in the matmul's order."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from triton import cdiv

from ...weights.codes import Codes
from ...weights.quantised import EXPONENT, NVFP4, WHOLE_ROW, Mixed, Offset, Quantised, Scheme, parts_of, unpack
from ...weights.stored import Packable, read
from ..interface import Matrix
from . import matmul
from .launcher import Launcher
from .packed import PackedFields

PAIRED = matmul.PAIRED.value
LARGE_GROUP = 64  # columns; the sums of smaller groups would take longer to scale than to compute


@dataclass(frozen=True)
class PackedMatrix(Matrix):
    """A `Quantised`. Its `weight` is the codes."""

    scheme: Scheme
    fields: PackedFields


@dataclass(frozen=True)
class MatrixInParts(Matrix):
    """A `Mixed`. Each part is multiplied by a launch of its own."""

    parts: tuple[Matrix, ...]


def scaling_of(scheme: Scheme) -> str:
    """Where the matmul applies the scales. `matmul.multiply` explains the three ways."""
    if scheme._replace(group=NVFP4.group) == NVFP4:
        return "nvfp4"
    is_one_scale = scheme.offset is not Offset.MINIMUM and scheme.block == WHOLE_ROW and scheme.scales != EXPONENT
    return "sums" if is_one_scale and (scheme.group >= LARGE_GROUP or scheme.codes is Codes.FP8) else "weights"


def described(matrix: Matrix) -> tuple[PackedFields, dict[str, Any]]:
    """The arguments and constants with which the functions of `packed.py` read it."""
    if not isinstance(matrix, PackedMatrix):
        return PackedFields(), {"CODES": None, "GROUP": None, "BLOCK": None, "EXPONENTS": False}
    scheme = matrix.scheme
    exponents = scheme.scales == EXPONENT
    return matrix.fields, {
        "CODES": scheme.codes.value,
        "GROUP": scheme.group,
        "BLOCK": scheme.block,
        "EXPONENTS": exponents,
    }


class Packer:
    def __init__(self, launch: Launcher, dtype: torch.dtype) -> None:
        self._launch = launch
        self._gpu = launch.gpu
        self._dtype = dtype

    def pack_stack(self, count: int, weight: Callable[[int], Packable], gated: bool) -> Matrix:
        stacks: list[dict[str, Tensor]] = []  # for each part
        for index in range(count):
            matrix = read(weight(index))
            if gated and isinstance(matrix, Mixed):  # a gate and its up must be in one tile
                matrix = unpack(matrix)
            parts = [self._tensors(part, gated) for part in parts_of(matrix)]
            if index == 0:
                stacks = [{name: self._room(count, tensor) for name, tensor in part.items()} for part in parts]
            for stack, part in zip(stacks, parts, strict=True):
                for name, tensor in part.items():
                    stack[name][index] = tensor
        packed = [self._matrix(part, stack, gated) for part, stack in zip(parts_of(matrix), stacks, strict=True)]
        return packed[0] if len(packed) == 1 else MatrixInParts(packed[0].weight, None, matrix.shape[0], tuple(packed))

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

    def _tensors(self, part: Tensor | Quantised, gated: bool) -> dict[str, Tensor]:
        tensors = part.tensors if isinstance(part, Quantised) else {"codes": self._gpu.put(part).to(self._dtype)}
        return {name: self.lines(tensor, gated) for name, tensor in tensors.items()}

    def _room(self, count: int, like: Tensor) -> Tensor:
        return self._gpu.zeros([count, *like.shape], like.dtype)

    def _matrix(self, part: Tensor | Quantised, stack: dict[str, Tensor], gated: bool) -> Matrix:
        outputs = part.shape[0] // (1 + gated)
        tensors = {name: self._launch.as_card_takes(tensor) for name, tensor in stack.items()}
        codes = tensors.pop("codes")
        if isinstance(part, Tensor):
            return Matrix(codes, None, outputs)
        return PackedMatrix(codes, None, outputs, part.scheme, PackedFields(**tensors))
