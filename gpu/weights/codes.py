"""The kinds of code that a quantised weight can be, and how a row of them is laid out.

Codes of eight bits take a byte each. Shorter ones have their low four bits two to a byte, with the even column in the
low half. The fifth and sixth bits are apart, in int32 words of 32 or 16 columns. A word's four bytes match those of
the low bits: byte `k` has the columns `2k` and `2k + 1` of every eight, in order from its lowest bit up. A kernel can
thus bring four codes' high bits into place with one shift.
"""

from enum import Enum

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Bytes = NDArray[np.uint8]


class Codes(Enum):
    UINT4 = "uint4"
    UINT5 = "uint5"
    UINT6 = "uint6"
    INT8 = "int8"
    FP4 = "fp4"  # E2M1
    IQ4 = "iq4"  # GGUF's unevenly spaced levels
    FP8 = "fp8"  # E4M3

    @property
    def bits(self) -> int:
        return int(self.value[-1])

    @property
    def is_unsigned(self) -> bool:
        return self in (Codes.UINT4, Codes.UINT5, Codes.UINT6)

    @property
    def is_integer(self) -> bool:
        """Whether its values are whole multiples of its unit, which fit int8."""
        return self is not Codes.FP8

    @property
    def unit(self) -> float:
        """What a value of 1 stands for."""
        return 0.5 if self is Codes.FP4 else 1.0

    @property
    def dtype(self) -> torch.dtype:
        return {Codes.INT8: torch.int8, Codes.FP8: torch.float8_e4m3fn}.get(self, torch.uint8)

    @property
    def per_byte(self) -> int:
        return 1 if self.bits == 8 else 2

    @property
    def high_bits(self) -> int:
        return self.bits % 4

    @property
    def alignment(self) -> int:
        """A row can be cut only at multiples of this."""
        return 32 // self.high_bits if self.high_bits else self.per_byte


# The value of each code, in its unit, where that is not the code itself.
TABLES = {
    Codes.FP4: (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12),
    Codes.IQ4: (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113),
}


def pack_codes(kind: Codes, codes: Bytes) -> dict[str, Tensor]:
    """[rows, columns] of codes shorter than a byte, as the `codes` and `high_bits` of a `Quantised`."""
    # NumPy is fast only on whole arrays, so neighbouring codes are handled together as wider integers.
    pairs = np.ascontiguousarray(codes).view(np.uint16)
    if not kind.high_bits:
        return {"codes": torch.from_numpy(_merge_pairs(pairs, 4))}
    low = _merge_pairs(pairs & 0x0F0F, 4)
    eights = _merge_pairs(pairs >> 4 & 0x0303, kind.high_bits).view(np.uint32)
    eights_to_a_word = kind.alignment // 8
    words = eights[:, ::eights_to_a_word].copy()
    for index in range(1, eights_to_a_word):
        words |= eights[:, index::eights_to_a_word] << 2 * kind.high_bits * index
    return {"codes": torch.from_numpy(low), "high_bits": torch.from_numpy(words.view(np.int32))}


def _merge_pairs(pairs: NDArray[np.integer], bits: int) -> Bytes:
    """Two bytes of so many bits each become one, with the first in its lowest bits."""
    return (pairs | pairs >> 8 - bits).astype(np.uint8)


def code_values(kind: Codes, codes: Tensor, high_bits: Tensor | None) -> Tensor:
    """[rows, columns] in float32, and in the codes' unit."""
    if kind.per_byte == 1:
        return codes.float()
    whole = torch.stack([codes & 15, codes >> 4], -1).flatten(1).int()
    if high_bits is not None:
        columns = torch.arange(kind.alignment, device=codes.device, dtype=torch.int32)
        shifts = columns % 8 // 2 * 8 + (columns // 8 * 2 + columns % 2) * kind.high_bits
        whole |= (high_bits[:, :, None] >> shifts & 2**kind.high_bits - 1).flatten(1) << 4
    if kind in TABLES:
        return torch.tensor(TABLES[kind], dtype=torch.float32, device=codes.device)[whole]
    return whole.float()
