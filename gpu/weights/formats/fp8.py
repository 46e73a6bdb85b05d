"""FP8, with a scale for the whole matrix, for each row, or for each square block."""

import torch

from ....protocol.errors import ConfigError
from ....protocol.quantization import FP8_BLOCK
from ..files import FileTensor
from ..quantised import FP8_BY_BLOCK, FP8_BY_ROW, Quantised
from .matrix import FLOATS, MatrixReader, WantedMatrix, covering, parts


def reader(matrix: WantedMatrix) -> MatrixReader:
    name = matrix.name
    outputs = matrix.outputs
    scales = matrix.find(f"{name}_scale_inv" if f"{name}_scale_inv" in matrix.names else f"{name}_scale")
    grid = _grid(scales, scales.shape[len(matrix.stack_shape) :], outputs, matrix.inputs)
    codes = matrix.find(name, *matrix.stack_shape, outputs, matrix.inputs)
    scheme = FP8_BY_BLOCK if grid[1] > 1 else FP8_BY_ROW
    height = 1 if grid[0] == outputs else outputs if grid[0] == 1 else FP8_BLOCK

    def read(rows: slice, columns: slice) -> Quantised:
        by_block = scales.read()[matrix.stack_index].float().reshape(grid)
        by_row = by_block[torch.arange(outputs)[rows] // height, covering(columns, scheme.group)]
        return Quantised(scheme, codes.read(*matrix.stack_index, rows, columns), by_row, torch.ones(len(by_row), 1))

    return MatrixReader(scheme, read)


def _grid(scales: FileTensor, shape: tuple[int, ...], outputs: int, inputs: int) -> tuple[int, int]:
    """How many scales an fp8 matrix has, down and across. Writers differ in the dimensions of size 1 that they add."""
    for grid in [(1, 1), (outputs, 1), (parts(outputs, FP8_BLOCK), parts(inputs, FP8_BLOCK))]:
        if scales.dtype in FLOATS and [n for n in shape if n > 1] == [n for n in grid if n > 1]:
            return grid
    raise ConfigError(
        f"{scales} is {scales.dtype} of shape {list(scales.shape)}; an fp8 matrix of {outputs} by {inputs} needs a "
        f"floating-point scale for all of it, for each row, or for each block of {FP8_BLOCK} by {FP8_BLOCK}"
    )
