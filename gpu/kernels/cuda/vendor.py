"""`deterministic: false`: cuBLAS takes the products at which it is faster. Its order of summation follows the batch."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..interface import Matrix
from .gpu import Gpu

RACED_ROWS = (16, 64, 256, 1024)
WORKSPACE = 2**26  # values


class Vendor:
    def __init__(self, gpu: Gpu, dtype: torch.dtype) -> None:
        self._gpu = gpu
        self._workspace = gpu.zeros([WORKSPACE], dtype)
        self._wins: dict[tuple[torch.Size, bool], list[bool]] = {}

    def race(self, matrix: Matrix, gated: bool, multiply: Callable[[Tensor, Tensor, bool], None]) -> None:
        """Time `multiply(x, out, by_vendor)` both ways, once for each shape of matrix."""
        weight = matrix.weight
        if (key := (weight.shape, gated)) not in self._wins:
            x = torch.randn(RACED_ROWS[-1], weight.shape[1], dtype=weight.dtype, device=weight.device)
            out = self._gpu.zeros([len(x), matrix.outputs], weight.dtype if gated else torch.float32)

            def seconds(rows: int, by_vendor: bool) -> float:
                return self._gpu.seconds(partial(multiply, x[:rows], out[:rows], by_vendor))

            self._wins[key] = [seconds(rows, True) < seconds(rows, False) for rows in RACED_ROWS]

    def wins(self, matrix: Matrix, gated: bool, rows: int) -> bool:
        return self._wins[matrix.weight.shape, gated][bisect_left(RACED_ROWS[:-1], rows)]

    def multiply(self, x: Tensor, weight: Tensor, out: Tensor, finish: Callable[[Tensor, Tensor], None]) -> None:
        band = WORKSPACE // len(weight)
        for rows, results in zip(x.split(band), out.split(band), strict=True):
            products = self._workspace[: len(rows) * len(weight)].view(len(rows), len(weight))
            self._gpu.multiply(rows, weight, products)
            finish(products, results)
