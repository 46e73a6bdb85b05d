"""GPTQ and AWQ. Both store `qweight`, `qzeros` and `scales` with a row for each input, or each group of inputs.

A word of `qweight` has adjacent inputs in GPTQ, and adjacent outputs in AWQ. A word of `qzeros` has adjacent outputs.
"""

from torch import Tensor

from ....protocol.errors import ConfigError
from ....protocol.quantization import IntegerScheme, Quantization
from ..codes import Bytes, Codes, pack_codes
from ..files import DAMAGED
from ..quantised import Quantised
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
    undeclared,
)
from .matrix import SCALE_DTYPES, MatrixReader, WantedMatrix, covering, finite, parts

AWQ_PLACES = 0, 4, 1, 5, 2, 6, 3, 7  # of eight adjacent outputs in their word
# GPTQ v1 stores zero points less one. GPTQModel takes this from the whole word, so a zero borrows from its neighbour.
ONES = {4: 0x11111111, 8: 0x01010101}


def reader(matrix: WantedMatrix, declared: Quantization | None) -> MatrixReader:
    module = matrix.module
    codes = matrix.tensor(f"{module}.qweight", ["I32"])
    scales = matrix.tensor(f"{module}.scales", SCALE_DTYPES)
    if not declared or not (packing := declared.packing):
        raise undeclared(codes)
    is_awq = packing == "awq"

    def codes_shape(integers: IntegerScheme) -> tuple[int, int]:
        per_word = WORD_BITS // integers.bits
        if is_awq:
            return matrix.inputs, parts(matrix.outputs, per_word)
        return parts(matrix.inputs, per_word), matrix.outputs

    def fits(integers: IntegerScheme) -> bool:
        return codes.shape == codes_shape(integers) and scales.shape[:1] == (groups_in_a_row(matrix, integers),)

    # A symmetric matrix has zero points too, so it is always right to read them.
    integers = min(fitting_schemes(codes, declared, fits), key=lambda integers: integers.symmetric)
    bits = integers.bits
    per_word = WORD_BITS // bits
    groups = groups_in_a_row(matrix, integers)
    scheme = packed_scheme(integers, SCALE_DTYPES[scales.dtype])
    matrix.find(f"{module}.qweight", *codes_shape(integers))
    matrix.find(f"{module}.scales", groups, matrix.outputs)
    zeros = matrix.tensor(f"{module}.qzeros", ["I32"], groups, parts(matrix.outputs, per_word))
    check_even_columns(matrix, codes, integers)
    check_group_index(matrix, f"{module}.g_idx", scheme.group)

    def read_codes(rows: slice, columns: slice) -> Tensor:
        if not is_awq:
            return codes_along_rows(codes.read(covering(columns, per_word), rows).T, bits, columns)
        words = codes.read(columns, covering(rows, per_word)).T
        return pack_codes(Codes.UINT4, codes_down_columns(words, bits, rows, AWQ_PLACES))["codes"]

    def read_zero_points(rows: slice, groups: slice) -> Bytes:
        words = zeros.read(groups, covering(rows, per_word)).T
        if packing == "gptq":
            words = words + ONES[bits]
        return codes_down_columns(words, bits, rows, AWQ_PLACES if is_awq else None)

    def read(rows: slice, columns: slice) -> Quantised:
        groups = covering(columns, scheme.group)
        row_scales = finite(scales.read(groups, rows).T.contiguous(), scales)
        zero_points = read_zero_points(rows, groups)
        if not integers.symmetric:
            return Quantised(scheme, read_codes(rows, columns), row_scales, zero_points=as_int8(zero_points, bits))
        if (zero_points != 2 ** (bits - 1)).any():
            raise ConfigError(
                f"{zeros} has zero points that a symmetric {packing} checkpoint cannot have: either its config has "
                f"the wrong sym, zero_point or checkpoint_format, or {DAMAGED}"
            )
        return Quantised(scheme, read_codes(rows, columns), row_scales)

    return MatrixReader(scheme, read)
