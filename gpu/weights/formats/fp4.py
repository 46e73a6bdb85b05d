"""NVFP4 and MXFP4. Every writer packs two codes to a byte as we do, so only the tensors' names and shapes differ."""

import math

from torch import Tensor

from ....protocol.errors import ConfigError
from ....protocol.quantization import FP4_GROUP, MXFP4_GROUP
from ..files import DAMAGED, FileTensor
from ..quantised import MXFP4, NVFP4, Quantised
from .matrix import FLOATS, MatrixReader, WantedMatrix, covering, finite

NOT_A_NUMBER = 255  # as an exponent


def nvfp4_of_modelopt(matrix: WantedMatrix) -> MatrixReader:
    return _nvfp4(matrix, matrix.name, f"{matrix.name}_scale_2", is_divisor=False)


def nvfp4_of_compressed_tensors(matrix: WantedMatrix) -> MatrixReader:
    return _nvfp4(matrix, f"{matrix.name}_packed", f"{matrix.name}_global_scale", is_divisor=True)


def _nvfp4(matrix: WantedMatrix, codes_name: str, global_name: str, is_divisor: bool) -> MatrixReader:
    codes = matrix.tensor(codes_name, ["U8"], matrix.outputs, matrix.inputs // 2)
    scales = matrix.find(f"{matrix.name}_scale", matrix.outputs, matrix.inputs // FP4_GROUP)
    global_scale = matrix.tensor(global_name, FLOATS)
    if scales.dtype != "F8_E4M3" or math.prod(global_scale.shape) != 1 or matrix.inputs % FP4_GROUP:
        raise ConfigError(f"{codes} is not NVFP4, with an fp8 scale for every {FP4_GROUP} and one for all")

    def read(rows: slice, columns: slice) -> Quantised:
        row_codes = codes.read(rows, covering(columns, 2))
        row_scales = scales.read(rows, covering(columns, FP4_GROUP))
        stored = global_scale.read().float().reshape(1, 1)
        factor = finite(1 / stored if is_divisor else stored, global_scale)
        return Quantised(NVFP4, row_codes, row_scales, factor.expand(len(row_codes), 1))

    return MatrixReader(NVFP4, read)


def mxfp4_of_compressed_tensors(matrix: WantedMatrix) -> MatrixReader:
    groups = _mxfp4_groups(matrix)
    codes = matrix.tensor(f"{matrix.name}_packed", ["U8"], matrix.outputs, matrix.inputs // 2)
    scales = matrix.tensor(f"{matrix.name}_scale", ["U8"], matrix.outputs, groups)

    def read(rows: slice, columns: slice) -> Quantised:
        exponents = _exponents(scales, rows, covering(columns, MXFP4_GROUP))
        return Quantised(MXFP4, codes.read(rows, covering(columns, 2)), exponents)

    return MatrixReader(MXFP4, read)


def mxfp4_in_blocks(matrix: WantedMatrix) -> MatrixReader:
    """As transformers stores experts: the codes have a dimension for the groups."""
    groups = _mxfp4_groups(matrix)
    codes = matrix.tensor(f"{matrix.name}_blocks", ["U8"], matrix.outputs, groups, MXFP4_GROUP // 2)
    scales = matrix.tensor(f"{matrix.name}_scales", ["U8"], matrix.outputs, groups)

    def read(rows: slice, columns: slice) -> Quantised:
        index: list[int | slice] = [*matrix.stack_index, rows, covering(columns, MXFP4_GROUP)]
        return Quantised(MXFP4, codes.read(*index).flatten(1), _exponents(scales, *index))

    return MatrixReader(MXFP4, read)


def _mxfp4_groups(matrix: WantedMatrix) -> int:
    if matrix.inputs % MXFP4_GROUP:
        raise ConfigError(
            f"{matrix.name} is in MXFP4, but config.json gives it {matrix.inputs} columns, which are not whole groups "
            f"of {MXFP4_GROUP}; use the config.json that belongs to these weights"
        )
    return matrix.inputs // MXFP4_GROUP


def _exponents(scales: FileTensor, *index: int | slice) -> Tensor:
    exponents = scales.read(*index)
    if (exponents == NOT_A_NUMBER).any():
        raise ConfigError(f"{scales} gives scales that are not finite: {DAMAGED}")
    return exponents
