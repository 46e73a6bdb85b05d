"""The cases of matmuls and norms."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..kernels.interface import Kernels, Matrix
from .comparison import tolerance
from .inputs import Inputs, to_device, unwritten
from .rowwise import DISTINCT_ROWS, RowwiseCase
from .shapes import LatentHeads, Projection

DISTINCT_OUTPUTS = 251
NORM_EPS = 1e-5


class RandomProjection:
    """Its outputs are random draws from a few distinct ones, so the reference has little to do at any size."""

    def __init__(self, inputs: Inputs, projection: Projection) -> None:
        self._projection = projection
        count = DISTINCT_OUTPUTS * (2 if projection.activation else 1)
        self._weight = inputs.weight(count, projection.inputs, projection.scheme)
        self._bias = inputs.normal(count) / 2
        self.outputs = inputs.integers(DISTINCT_OUTPUTS, projection.outputs)  # which distinct one each is

    def pack(self, ops: Kernels, outputs: Tensor) -> Matrix:
        pack = ops.pack
        if self._projection.activation:
            pack = ops.pack_gated
            outputs = torch.cat([outputs, outputs + DISTINCT_OUTPUTS])
        return pack(self._weight[outputs], ops.device.put(self._bias[outputs]) if self._projection.bias else None)


def result_dtype(ops: Kernels, projection: Projection) -> torch.dtype:
    return ops.operand_dtype if projection.activation else torch.float32


def project(ops: Kernels, projection: Projection, x: Tensor, matrix: Matrix, out: Tensor) -> None:
    if projection.activation:
        ops.gated_linear(x, matrix, projection.activation, out)
    else:
        ops.linear(x, matrix, out, add=projection.add)


def linear_case(ops: Kernels, reference: Kernels, projection: Projection) -> RowwiseCase:
    inputs = Inputs(ops.dtype)
    weights = RandomProjection(inputs, projection)
    x = inputs.activations(DISTINCT_ROWS, projection.inputs)
    residual = inputs.normal(DISTINCT_ROWS, DISTINCT_OUTPUTS) / 2

    def prepare(kernels: Kernels, outputs: Tensor) -> Callable[[Tensor], Tensor]:
        device = kernels.device
        matrix = weights.pack(kernels, outputs)
        device_x = device.put(x)
        device_residual = device.put(residual[:, outputs])

        def run(rows: Tensor) -> Tensor:
            out = unwritten(device, [len(rows), len(outputs)], result_dtype(kernels, projection))
            if projection.add:
                out.copy_(device_residual[rows])
            project(kernels, projection, to_device(device, device_x[rows], kernels.operand_dtype), matrix, out)
            return out

        return run

    expected = prepare(reference, torch.arange(DISTINCT_OUTPUTS))(torch.arange(DISTINCT_ROWS))[:, weights.outputs]
    matmuls = 2 if projection.activation else 1
    width = max(projection.inputs, projection.outputs)
    return RowwiseCase(prepare(ops, weights.outputs), expected, matmuls * tolerance(ops, projection.scheme), width)


def per_head_case(ops: Kernels, reference: Kernels, heads: LatentHeads) -> RowwiseCase:
    inputs = Inputs(ops.dtype)
    weights = [inputs.weight(heads.value_dim, heads.kv_rank, None) for _ in range(heads.heads)]
    x = inputs.activations(DISTINCT_ROWS, heads.heads * heads.kv_rank)

    def prepare(kernels: Kernels) -> Callable[[Tensor], Tensor]:
        device = kernels.device
        stack = kernels.pack_stack(heads.heads, lambda head: weights[head])
        device_x = device.put(x)

        def run(rows: Tensor) -> Tensor:
            out = unwritten(device, [len(rows), heads.heads * heads.value_dim], kernels.operand_dtype)
            kernels.linear_per_head(to_device(device, device_x[rows], kernels.operand_dtype), stack, out)
            return out

        return run

    expected = prepare(reference)(torch.arange(DISTINCT_ROWS))
    return RowwiseCase(prepare(ops), expected, tolerance(ops), x.shape[1])


def soft_cap_case(ops: Kernels, reference: Kernels, width: int, cap: float) -> RowwiseCase:
    logits = Inputs(ops.dtype).normal(DISTINCT_ROWS, width) * cap

    def prepare(kernels: Kernels) -> Callable[[Tensor], Tensor]:
        device_logits = kernels.device.put(logits)

        def run(rows: Tensor) -> Tensor:
            batch = to_device(kernels.device, device_logits[rows])
            kernels.soft_cap(batch, cap)
            return batch

        return run

    return RowwiseCase(prepare(ops), prepare(reference)(torch.arange(DISTINCT_ROWS)), tolerance(ops), width)


def norm_case(ops: Kernels, reference: Kernels, size: int, heads: int) -> RowwiseCase:
    """A whole row is normalised for a matmul to read. Several heads are normalised in place."""
    inputs = Inputs(ops.dtype)
    weight = inputs.uniform(0.5, 1.5, size)
    x = inputs.activations(DISTINCT_ROWS, heads * size)
    x[0] *= NORM_EPS**0.5  # so that epsilon matters

    def prepare(kernels: Kernels) -> Callable[[Tensor], Tensor]:
        device = kernels.device
        device_weight = to_device(device, weight)
        device_x = device.put(x)

        def run(rows: Tensor) -> Tensor:
            batch = to_device(device, device_x[rows])
            out = batch if heads > 1 else unwritten(device, batch.shape, kernels.operand_dtype)
            kernels.rms_norm(batch, device_weight, NORM_EPS, out)
            return out

        return run

    expected = prepare(reference)(torch.arange(DISTINCT_ROWS))
    return RowwiseCase(prepare(ops), expected, tolerance(ops), x.shape[1])
