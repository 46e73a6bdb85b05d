"""RoPE where a row's angles do not follow from one position: in an image, and in the text after one."""

from typing import NamedTuple

from torch import Tensor

from ..kernels.interface import Kernels, Rows


class RowRotations(NamedTuple):
    table: Tensor  # a line for each row: the cosines, then the sines
    row_numbers: Tensor  # 0, 1, 2, ...

    def apply(self, ops: Kernels, heads: Tensor, head_dim: int) -> None:
        """In place."""
        numbers = self.row_numbers
        ops.rotate(heads, head_dim, self.table, Rows(slots=numbers, positions=numbers, tiles=numbers))
