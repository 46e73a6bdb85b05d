"""Kernels that read no matrix. A model that is built on them has been checked against its checkpoint, and weighed."""

from collections.abc import Callable

import torch

from ..weights.stored import Packable, Stored
from .interface import Matrix
from .reference import ReferenceKernels


class Weighing(ReferenceKernels):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__(dtype, torch.get_num_threads())
        self.nbytes = 0

    def pack_stack(self, count: int, weight: Callable[[int], Packable], *, gated: bool = False) -> Matrix:
        for matrix in map(weight, range(count)):
            assert isinstance(matrix, Stored)
            self.nbytes += matrix.nbytes
        return Matrix(torch.empty(count, 0), None, matrix.shape[0] // (1 + gated))
