"""GGUF's quantised blocks, brought into the packed form. No weight changes its value."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .codes import Bytes, Codes, pack_codes
from .quantised import MXFP4, Offset, Quantised, Scheme

HALF = torch.float16
WEIGHTS_AT_ONCE = 2**21  # fewer would cost more calls, and the arrays of more would not stay in the cache

# Each function below takes [blocks, bytes], and returns its scheme's tensors with a row for each block.
Tensors = dict[str, Tensor]


class BlockType(NamedTuple):
    scheme: Scheme
    weights: int  # in a block
    nbytes: int
    convert: Callable[[Bytes], Tensors]


def from_blocks(type_name: str, rows: Bytes) -> Quantised:
    """[rows, bytes] of whole blocks of one of BLOCK_TYPES. The result shares no memory with them."""
    kind = BLOCK_TYPES[type_name]
    inputs = rows.shape[1] // kind.nbytes * kind.weights
    fields = kind.scheme.fields
    tensors = {name: torch.empty(len(rows), field.width(inputs), dtype=field.dtype) for name, field in fields.items()}
    step = max(WEIGHTS_AT_ONCE // inputs, 1)
    for first in range(0, len(rows), step):
        blocks = rows[first : first + step].reshape(-1, kind.nbytes)
        for name, converted in kind.convert(blocks).items():
            tensors[name][first : first + step] = converted.view(-1, tensors[name].shape[1])
    return Quantised(kind.scheme, **tensors)


def _q4_0(blocks: Bytes) -> Tensors:
    return {"scales": _tensor(blocks[:, :2], HALF), **pack_codes(Codes.UINT4, _split(blocks[:, 2:], 4, run=16))}


def _q4_1(blocks: Bytes) -> Tensors:
    codes = pack_codes(Codes.UINT4, _split(blocks[:, 4:], 4, run=16))
    return {"scales": _tensor(blocks[:, :2], HALF), "minimums": _tensor(blocks[:, 2:4], HALF), **codes}


def _q5_0(blocks: Bytes) -> Tensors:
    return {"scales": _tensor(blocks[:, :2], HALF), **_five_bit_codes(blocks[:, 2:])}


def _q5_1(blocks: Bytes) -> Tensors:
    codes = _five_bit_codes(blocks[:, 4:])
    return {"scales": _tensor(blocks[:, :2], HALF), "minimums": _tensor(blocks[:, 2:4], HALF), **codes}


def _five_bit_codes(data: Bytes) -> Tensors:
    fifth_bits = np.unpackbits(_contiguous(data[:, :4]).ravel(), bitorder="little").reshape(-1, 32)
    return pack_codes(Codes.UINT5, _split(data[:, 4:], 4, run=16) | fifth_bits * 16)


def _q8_0(blocks: Bytes) -> Tensors:
    return {"scales": _tensor(blocks[:, :2], HALF), "codes": _tensor(blocks[:, 2:], torch.int8)}


def _q4_k(blocks: Bytes) -> Tensors:
    return _scales_and_minimums(blocks) | pack_codes(Codes.UINT4, _split(blocks[:, 16:], 4, run=32))


def _q5_k(blocks: Bytes) -> Tensors:
    codes = _split(blocks[:, 48:], 4, run=32) | _split(blocks[:, 16:48], 1, run=32) * 16
    return _scales_and_minimums(blocks) | pack_codes(Codes.UINT5, codes)


def _scales_and_minimums(blocks: Bytes) -> Tensors:
    """Two float16, and then three words with eight scales and eight minimums of six bits each.

    The first word's bytes have the first four scales, and the second's the first four minimums. The other scales and
    minimums have their low bits in the halves of the third word's bytes, and their high bits above the first four.
    """
    first, second, third = _contiguous(blocks[:, 4:16]).view(np.uint32).T

    def six_bit_numbers(word: Bytes, low_bits: Bytes) -> Tensor:
        words = np.stack([word & 0x3F3F3F3F, low_bits & 0x0F0F0F0F | word >> 2 & 0x30303030], 1)
        return torch.from_numpy(words.view(np.int8))

    return {
        "scales": six_bit_numbers(first, third),
        "minimums": six_bit_numbers(second, third >> 4),
        "factors": _tensor(blocks[:, :2], HALF),
        "minimum_factors": -_tensor(blocks[:, 2:4], HALF),  # GGUF subtracts these minimums
    }


def _q6_k(blocks: Bytes) -> Tensors:
    codes = pack_codes(Codes.UINT6, _split(blocks[:, :128], 4, run=64) | _split(blocks[:, 128:192], 2, run=32) * 16)
    return {"scales": _tensor(blocks[:, 192:208], torch.int8), "factors": _tensor(blocks[:, 208:], HALF), **codes}


def _iq4_xs(blocks: Bytes) -> Tensors:
    scales = _split(blocks[:, 4:8], 4, run=1) | _split(blocks[:, 2:4], 2, run=1) * 16
    codes = pack_codes(Codes.IQ4, _split(blocks[:, 8:], 4, run=16))
    return {"scales": _tensor(scales, torch.int8) - 32, "factors": _tensor(blocks[:, :2], HALF), **codes}


def _mxfp4(blocks: Bytes) -> Tensors:
    return {"scales": _tensor(blocks[:, :1], torch.uint8), **pack_codes(Codes.FP4, _split(blocks[:, 1:], 4, run=16))}


def _split(data: Bytes, bits: int, run: int) -> Bytes:
    """Numbers of so many bits, a byte each. Each run of bytes gives all its lowest numbers, then all the next."""
    runs = _contiguous(data).reshape(-1, run)
    whole_run = np.dtype((np.void, run))  # copied as one element, which is much faster
    words = runs.view(f"u{min(run, 8)}")
    mask = int.from_bytes([2**bits - 1] * words.itemsize)
    numbers = np.empty((len(runs), 8 // bits), whole_run)
    for index in range(8 // bits):
        numbers[:, index] = (words >> bits * index & mask).view(whole_run)[:, 0]
    return numbers.view(np.uint8).reshape(len(data), -1)


def _contiguous(data: Bytes) -> Bytes:
    """A copy, made a row at a time."""
    return data.view(np.dtype((np.void, data.shape[1]))).copy().view(np.uint8)


def _tensor(data: Bytes, dtype: torch.dtype) -> Tensor:
    return torch.from_numpy(_contiguous(data)).view(dtype)


# By the names of `gguf.GGMLQuantizationType`.
BLOCK_TYPES = {
    "Q4_0": BlockType(Scheme(Codes.UINT4, 32, HALF), 32, 18, _q4_0),
    "Q4_1": BlockType(Scheme(Codes.UINT4, 32, HALF, offset=Offset.MINIMUM), 32, 20, _q4_1),
    "Q5_0": BlockType(Scheme(Codes.UINT5, 32, HALF), 32, 22, _q5_0),
    "Q5_1": BlockType(Scheme(Codes.UINT5, 32, HALF, offset=Offset.MINIMUM), 32, 24, _q5_1),
    "Q8_0": BlockType(Scheme(Codes.INT8, 32, HALF), 32, 34, _q8_0),
    "Q4_K": BlockType(Scheme(Codes.UINT4, 32, torch.int8, HALF, 256, Offset.MINIMUM), 256, 144, _q4_k),
    "Q5_K": BlockType(Scheme(Codes.UINT5, 32, torch.int8, HALF, 256, Offset.MINIMUM), 256, 176, _q5_k),
    "Q6_K": BlockType(Scheme(Codes.UINT6, 16, torch.int8, HALF, 256), 256, 210, _q6_k),
    "IQ4_NL": BlockType(Scheme(Codes.IQ4, 32, HALF), 32, 18, _q4_0),
    "IQ4_XS": BlockType(Scheme(Codes.IQ4, 32, torch.int8, HALF, 256), 256, 136, _iq4_xs),
    "MXFP4": BlockType(MXFP4, 32, 17, _mxfp4),
}
