"""Kernels that treat each row by itself. A task is one row."""

import math

from .functions import sigmoid, tanh
from .jit import Kernel
from .simd import Ptr, count_from, fma, lane_sum, load, splat, store, where
from .target import LANES


@Kernel
def gather(row: int, _: Ptr, x: Ptr, indices: Ptr, out: Ptr, width: int, add: int) -> None:
    for at in range(0, width, LANES):
        target = out + (row * width + at)
        values = load(x + (indices[row] * width + at), width - at)
        store(target, values + load(target, width - at) if add else values, width - at)


@Kernel
def copy(row: int, _: Ptr, x: Ptr, x_stride: int, out: Ptr, out_stride: int, width: int) -> None:
    for at in range(0, width, LANES):
        store(out + (row * out_stride + at), load(x + (row * x_stride + at), width - at), width - at)


@Kernel
def multiply(
    row: int, _: Ptr, x: Ptr, x_stride: int, by: Ptr, by_stride: int, by_step: int, by_itself: int, by_sigmoid: int,
    out: Ptr, out_stride: int, width: int,
) -> None:  # fmt: skip
    """`by_step` goes from one column to the next, and is 1 or 0."""
    for at in range(0, width, LANES):
        left = width - at
        factor = load(by + (row * by_stride + at), left) if by_step else splat(by[row * by_stride])
        product = load(x + (row * x_stride + at), left)
        if by_itself:
            product = product * factor
        if by_sigmoid:
            product = product * sigmoid(factor)
        store(out + (row * out_stride + at), product, left)


@Kernel
def scale_rows(row: int, _: Ptr, x: Ptr, x_stride: int, width: int, factors: Ptr, indices: Ptr, indexed: int) -> None:
    factor = factors[indices[row] if indexed else 0]
    for at in range(0, width, LANES):
        place = x + (row * x_stride + at)
        store(place, load(place, width - at) * factor, width - at)


@Kernel
def soft_cap(row: int, _: Ptr, x: Ptr, x_stride: int, width: int, cap: float) -> None:
    for at in range(0, width, LANES):
        place = x + (row * x_stride + at)
        values = load(place, width - at)
        store(place, tanh(values / cap) * cap + values * 0.0, width - at)  # infinity times zero is NaN


@Kernel
def rms_norm(
    row: int, _: Ptr, x: Ptr, x_stride: int, width: int, weight: Ptr, run: int, out: Ptr, out_stride: int,
    add: int, eps: float,
) -> None:  # fmt: skip
    for start in range(0, width, run):
        source = x + (row * x_stride + start)
        target = out + (row * out_stride + start)
        squares = splat(0.0)
        for at in range(0, run, LANES):
            values = load(source + at, run - at)
            squares = fma(values, values, squares)
        scale = 1 / math.sqrt(lane_sum(squares) / run + eps)
        for at in range(0, run, LANES):
            normed = load(source + at, run - at) * scale * load(weight + at, run - at)
            store(target + at, normed + load(target + at, run - at) if add else normed, run - at)


@Kernel
def layer_norm(
    row: int, _: Ptr, x: Ptr, x_stride: int, width: int, weight: Ptr, bias: Ptr, out: Ptr, out_stride: int, eps: float
) -> None:
    source = x + row * x_stride
    sums = splat(0.0)
    for at in range(0, width, LANES):
        sums = sums + load(source + at, width - at)
    mean = lane_sum(sums) / width
    squares = splat(0.0)
    for at in range(0, width, LANES):
        centred = where(count_from(at) < width, load(source + at, width - at) - mean, 0.0)
        squares = fma(centred, centred, squares)
    scale = 1 / math.sqrt(lane_sum(squares) / width + eps)
    for at in range(0, width, LANES):
        normed = (load(source + at, width - at) - mean) * scale
        result = fma(normed, load(weight + at, width - at), load(bias + at, width - at))
        store(out + (row * out_stride + at), result, width - at)
