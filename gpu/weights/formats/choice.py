"""Which reader a matrix needs. Its tensors show that, whichever modules config.json lists."""

from collections.abc import Container
from functools import partial

from ....protocol.errors import ConfigError
from ....protocol.quantization import Quantization
from . import compressed_tensors, fp4, fp8, gptq_awq
from .matrix import FLOATS, MatrixReader, WantedMatrix


def codes_name(name: str, names: Container[str]) -> str | None:
    """The tensor that has the values or the codes of a matrix, if there is one."""
    candidates = name, f"{name}_packed", f"{name}_blocks", f"{name.removesuffix('.weight')}.qweight"
    return next((candidate for candidate in candidates if candidate in names), None)


def reader_for(matrix: WantedMatrix, declared: Quantization | None) -> MatrixReader:
    name = matrix.name
    found = codes_name(name, matrix.names) or name
    codes = matrix.find(found)
    if found == f"{name}_blocks":
        return fp4.mxfp4_in_blocks(matrix)
    if found == name and codes.dtype in FLOATS:
        values = matrix.tensor(name, FLOATS, matrix.outputs, matrix.inputs)
        return MatrixReader(None, partial(values.read, *matrix.stack_index))
    if found == name and codes.dtype == "F8_E4M3":
        return fp8.reader(matrix)
    if not matrix.stack_shape:
        if found == f"{name}_packed":
            return compressed_tensors.packed_reader(matrix, declared)
        if found != name:
            return gptq_awq.reader(matrix, declared)
        if codes.dtype == "I8":
            return compressed_tensors.int8_reader(matrix, declared)
        if codes.dtype == "U8" and f"{name}_scale_2" in matrix.names:
            return fp4.nvfp4_of_modelopt(matrix)
    raise ConfigError(
        f"{codes} is quantised ({codes.dtype}), but not in a format that docs/quantization.md lists; "
        "use a 16-bit checkpoint"
    )
