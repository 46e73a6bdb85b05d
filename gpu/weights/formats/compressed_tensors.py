"""The integers of compressed-tensors: a `weight_packed` of int32 words, or a `weight` of int8."""

import math
from collections.abc import Collection

from msgspec import structs
from torch import Tensor

from ....protocol.errors import ConfigError
from ....protocol.quantization import IntegerScheme, Quantization
from ..files import FileTensor
from ..quantised import Quantised
from . import fp4
from .integers import (
    WORD_BITS,
    as_int8,
    check_even_columns,
    check_group_index,
    codes_along_rows,
    codes_down_columns,
    fitting_schemes,
    groups_in_a_row,
    packed_scheme,
)
from .matrix import SCALE_DTYPES, MatrixReader, WantedMatrix, covering, finite, parts


def packed_reader(matrix: WantedMatrix, declared: Quantization | None) -> MatrixReader:
    name = matrix.name
    _check_declared_shape(matrix)
    if matrix.tensor(f"{name}_packed", ["I32", "U8"]).dtype == "I32":
        return _integer_reader(matrix, declared, f"{name}_packed")
    is_mxfp4 = matrix.find(f"{name}_scale").dtype == "U8"
    reader = fp4.mxfp4_of_compressed_tensors(matrix) if is_mxfp4 else fp4.nvfp4_of_compressed_tensors(matrix)
    assert reader.scheme
    check_group_index(matrix, f"{name}_g_idx", reader.scheme.group)
    return reader


def int8_reader(matrix: WantedMatrix, declared: Quantization | None) -> MatrixReader:
    """Codes of four bits can be stored like this too, and are then held in eight."""
    return _integer_reader(matrix, declared, matrix.name)


def _integer_reader(matrix: WantedMatrix, declared: Quantization | None, codes_name: str) -> MatrixReader:
    name = matrix.name
    codes = matrix.find(codes_name)
    in_words = codes.dtype == "I32"
    integers = _integer_scheme(matrix, declared, codes)
    bits = integers.bits
    groups = groups_in_a_row(matrix, integers)
    matrix.find(codes_name, *_codes_shape(matrix, codes, integers))
    scales = _by_group(matrix, f"{name}_scale", groups)
    scheme = packed_scheme(integers, SCALE_DTYPES[scales.dtype])
    zeros = None if integers.symmetric else _zero_points(matrix, bits, groups)
    check_even_columns(matrix, codes, integers)
    check_group_index(matrix, f"{name}_g_idx", scheme.group)

    def read(rows: slice, columns: slice) -> Quantised:
        if in_words:
            row_codes = codes_along_rows(codes.read(rows, covering(columns, WORD_BITS // bits)), bits, columns)
        else:
            row_codes = codes.read(rows, columns)
        groups = covering(columns, scheme.group)
        row_scales = finite(_read_by_group(scales, rows, groups), scales)
        zero_points = _read_zero_points(zeros, bits, rows, groups) if zeros else None
        return Quantised(scheme, row_codes, row_scales, zero_points=zero_points)

    return MatrixReader(scheme, read)


def _integer_scheme(matrix: WantedMatrix, declared: Quantization | None, codes: FileTensor) -> IntegerScheme:
    def fits(integers: IntegerScheme) -> bool:
        scales = matrix.find(f"{matrix.name}_scale")
        has_groups = math.prod(scales.shape[1:]) == groups_in_a_row(matrix, integers)
        return has_groups and codes.shape == _codes_shape(matrix, codes, integers)

    fitting = fitting_schemes(codes, declared, fits)
    has_zero_points = f"{matrix.name}_zero_point" in matrix.names
    integers = next((integers for integers in fitting if integers.symmetric != has_zero_points), fitting[0])
    return integers if codes.dtype == "I32" else structs.replace(integers, bits=8)


def _codes_shape(matrix: WantedMatrix, codes: FileTensor, integers: IntegerScheme) -> tuple[int, int]:
    return matrix.outputs, parts(matrix.inputs, WORD_BITS // integers.bits if codes.dtype == "I32" else 1)


def _check_declared_shape(matrix: WantedMatrix) -> None:
    """The last word of a row may be only partly used, so the shape of the codes does not tell."""
    if f"{matrix.name}_shape" not in matrix.names:
        return
    entry = matrix.tensor(f"{matrix.name}_shape", ["I32", "I64"], 2)
    if (shape := entry.read().tolist()) != [matrix.outputs, matrix.inputs]:
        raise ConfigError(
            f"{entry} is {shape}, but config.json implies {[matrix.outputs, matrix.inputs]}; "
            "use the config.json that belongs to these weights"
        )


def _by_group(matrix: WantedMatrix, name: str, groups: int, dtypes: Collection[str] = SCALE_DTYPES) -> FileTensor:
    """A number for each group of each row, or one for all."""
    entry = matrix.tensor(name, dtypes)
    if groups == 1 and math.prod(entry.shape) == 1:
        return entry
    return matrix.find(name, matrix.outputs, groups)


def _read_by_group(entry: FileTensor, rows: slice, groups: slice) -> Tensor:
    if math.prod(entry.shape) == 1:
        return entry.read().reshape(1, 1).expand(rows.stop - rows.start, 1)
    return entry.read(rows, groups)


def _zero_points(matrix: WantedMatrix, bits: int, groups: int) -> FileTensor:
    """Either words of adjacent rows, or a signed byte for each."""
    name = f"{matrix.name}_zero_point"
    if matrix.tensor(name, ["I32", "I8"]).dtype == "I8":
        return _by_group(matrix, name, groups, ["I8"])
    return matrix.find(name, parts(matrix.outputs, WORD_BITS // bits), groups)


def _read_zero_points(zeros: FileTensor, bits: int, rows: slice, groups: slice) -> Tensor:
    if zeros.dtype == "I8":
        signed = _read_by_group(zeros, rows, groups)
        return signed + 8 if bits == 4 else signed
    words = zeros.read(covering(rows, WORD_BITS // bits), groups)
    return as_int8(codes_down_columns(words, bits, rows), bits)
