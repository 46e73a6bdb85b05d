"""What GPTQ, AWQ and compressed-tensors share: unsigned codes in int32 words, from the lowest bits up."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from ....protocol.errors import ConfigError
from ....protocol.quantization import IntegerScheme, Quantization
from ..codes import Bytes, Codes
from ..files import FileTensor
from ..quantised import WHOLE_ROW, Offset, Scheme
from .matrix import WantedMatrix, parts

WORD_BITS = 32


def packed_scheme(integers: IntegerScheme, scales: torch.dtype) -> Scheme:
    codes = Codes.UINT4 if integers.bits == 4 else Codes.INT8
    offset = Offset.NONE if integers.symmetric else Offset.ZERO_POINT
    return Scheme(codes, integers.group or WHOLE_ROW, scales, offset=offset)


def groups_in_a_row(matrix: WantedMatrix, integers: IntegerScheme) -> int:
    return parts(matrix.inputs, integers.group or WHOLE_ROW)


def fitting_schemes(
    codes: FileTensor, declared: Quantization | None, fits: Callable[[IntegerScheme], bool]
) -> list[IntegerScheme]:
    """The declared schemes that a matrix's shapes allow. If there is none, the first will show which shape is wrong."""
    schemes = [scheme for scheme in (declared.schemes if declared else ()) if isinstance(scheme, IntegerScheme)]
    if not schemes:
        raise undeclared(codes)
    return list(filter(fits, schemes)) or schemes[:1]


def undeclared(codes: FileTensor) -> ConfigError:
    return ConfigError(
        f"{codes} is quantised ({codes.dtype}), but config.json has no quantization_config that says how; "
        "use the config.json that belongs to these weights"
    )


def check_even_columns(matrix: WantedMatrix, codes: FileTensor, integers: IntegerScheme) -> None:
    if integers.bits == 4 and matrix.inputs % 2:
        raise ConfigError(f"{codes} has an odd number of 4-bit columns, which is not supported; use 8 or 16 bits")


def check_group_index(matrix: WantedMatrix, name: str, group: int) -> None:
    """The tensor of this name, if there is one, says which group each column is in."""
    if name not in matrix.names:
        return
    entry = matrix.tensor(name, ["I32", "I64"], matrix.inputs)
    index = entry.read()
    is_unset = name.endswith("weight_g_idx") and bool((index == -1).all())  # in early compressed-tensors
    if not is_unset and (index != torch.arange(matrix.inputs) // group).any():
        raise ConfigError(
            f"{entry} puts the columns into other groups than config.json says, as desc_act and actorder: group do, "
            "which is not supported; use a checkpoint that is quantised without act-order"
        )


def codes_along_rows(words: Tensor, bits: int, columns: slice) -> Tensor:
    """`words` is [rows, the words that cover the columns]. Their bytes are our codes already, but for the sign."""
    per_byte = 8 // bits
    first = columns.start % (WORD_BITS // bits) // per_byte
    codes = _bytes_of(words)[:, first : first + (columns.stop - columns.start) // per_byte]
    return as_int8(codes, bits) if bits == 8 else torch.from_numpy(codes)


def codes_down_columns(words: Tensor, bits: int, rows: slice, places: Sequence[int] | None = None) -> Bytes:
    """`words` is [the words that cover the rows, columns], and `places` says where in a word each of its rows is."""
    per_word = WORD_BITS // bits
    unsigned = np.ascontiguousarray(words.numpy()).view(np.uint32)
    codes = np.empty((len(words), per_word, words.shape[1]), np.uint8)
    for row, place in enumerate(places or range(per_word)):
        codes[:, row] = unsigned >> bits * place & 2**bits - 1
    first = rows.start % per_word
    return codes.reshape(-1, words.shape[1])[first : first + rows.stop - rows.start]


def as_int8(codes: Bytes, bits: int) -> Tensor:
    """Our codes and zero points of four bits are unsigned, and those of eight bits are signed."""
    return torch.from_numpy((codes ^ 0x80 if bits == 8 else codes).view(np.int8))


def _bytes_of(words: Tensor) -> Bytes:
    return np.ascontiguousarray(words.numpy()).view(np.uint8)
