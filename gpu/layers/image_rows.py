"""A step's rows as a model sees them if images matter to any. Other steps have plain `Rows`, and do none of this."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..kernels.interface import Kernels, Rows
from .row_rotations import RowRotations


class StepRope(NamedTuple):
    """Multimodal RoPE. Attention applies it first, and then goes on as ever with a table that turns nothing."""

    by_row: RowRotations
    unrotated: Tensor


@dataclass(frozen=True, kw_only=True)
class ImageRows(Rows):
    # [levels, rows, hidden size], from the encoder. Level 0 is a row's embedding, and level n is added after n layers.
    features: Tensor
    moves: Tensor  # [rows, 2] each row's number twice, or -1 for a row of text
    sources: Tensor  # [rows] each row's number, or for a row of text that of a row of `features` which adds nothing
    rope: StepRope | None

    def replace_embeddings(self, ops: Kernels, hidden: Tensor) -> None:
        ops.copy_rows(self.features[0], self.moves, hidden)

    def add_after(self, layer: int, ops: Kernels, hidden: Tensor) -> None:
        if layer + 1 < len(self.features):
            ops.gather(self.features[layer + 1], self.sources, hidden, add=True)
