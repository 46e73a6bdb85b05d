"""The host's writes to a GPU's tensors. A step makes dozens of small ones, which go up as one list of words."""

from functools import cache
from typing import Any

import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor
from triton.language import constexpr, tensor

from .chaining import await_earlier_kernels

WORD_BYTES = 4
WORDS_TO_A_PROGRAM = 1024


@triton.jit(do_not_specialize=["count"])
def scatter(addresses_and_words: tensor, count: tensor, CHUNK: constexpr, CHAINED: constexpr) -> None:
    await_earlier_kernels(CHAINED)
    at = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    addresses = tl.load(addresses_and_words + at, at < count, other=0)
    words = tl.load(addresses_and_words + count + at, at < count)
    tl.store(addresses.to(tl.pointer_type(tl.int32)), words.to(tl.int32), at < count)


class Words:
    """Writes that have not been sent yet."""

    def __init__(self) -> None:
        self._addresses: list[NDArray[np.int64]] = []
        self._words: list[NDArray[np.int32]] = []

    def add(self, target: Tensor, index: Any, values: NDArray[Any]) -> None:
        offsets = np.asarray(sum(along[index] for along in _offsets_by_axis(target.shape, target.stride())))
        addresses = target.data_ptr() + offsets.reshape(-1, 1) * values.itemsize
        self._addresses.append((addresses + np.arange(0, values.itemsize, WORD_BYTES)).ravel())
        self._words.append(np.broadcast_to(values, offsets.shape).ravel().view(np.int32))

    def __bool__(self) -> bool:
        return bool(self._words)

    def for_scatter(self) -> NDArray[np.int64]:
        """A row of addresses, and a row of their words."""
        # The kernel writes in no order, so of two writes to one place only the later is sent.
        addresses, latest = np.unique(np.concatenate(self._addresses)[::-1], return_index=True)
        words = np.concatenate(self._words)[::-1][latest]
        return np.stack([addresses, words])


@cache
def _offsets_by_axis(shape: tuple[int, ...], strides: tuple[int, ...]) -> list[NDArray[np.int64]]:
    """They add up to each element's offset. Each has the tensor's shape, but takes the memory of only one axis."""
    coordinates = np.indices(shape, np.int64, sparse=True)
    return [np.broadcast_to(along * stride, shape) for along, stride in zip(coordinates, strides, strict=True)]
