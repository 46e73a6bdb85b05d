"""Reading linear layers, and splitting them among ranks. Sizes are always those of the whole layer.

A column-parallel layer gives each rank some of its outputs: some heads, or some of an MLP's hidden units. The
row-parallel layer after it takes those as its inputs, so each rank's result is one term of a sum.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...protocol.parallel import Cut
from ..buffers import Buffers
from ..kernels.interface import Kernels, Matrix
from ..weights.stored import Stored
from .context import LoadContext

WHOLE = Cut()


class Outputs(NamedTuple):
    """A linear layer's name, how many outputs it has, and this rank's share of them."""

    name: str
    size: int
    cut: Cut = WHOLE


class LinearWeights(NamedTuple):
    """As `Kernels.pack` takes them."""

    weight: Stored
    bias: Tensor | None

    def take(self, outputs: Tensor) -> "LinearWeights":
        """Some of the outputs, in any order."""
        return LinearWeights(self.weight[outputs], None if self.bias is None else self.bias[outputs])


def column_parallel(context: LoadContext, layers: Sequence[Outputs], inputs: int, bias: bool = False) -> LinearWeights:
    """Layers that read the same input are joined, so that one matmul serves them all."""
    weights = []
    biases = []
    for name, outputs, cut in layers:
        weights.append(_projection(context, name, outputs, inputs)[share(cut, outputs)])
        if bias:
            biases.append(context.vector(f"{name}.bias", outputs)[share(cut, outputs)])
    return LinearWeights(Stored.cat(*weights), torch.cat(biases) if bias else None)


def row_parallel(
    context: LoadContext, name: str, outputs: int, inputs: int, cut: Cut, bias: bool = False
) -> LinearWeights:
    weight = _projection(context, name, outputs, inputs)[:, share(cut, inputs)]
    if not bias:
        return LinearWeights(weight, None)
    vector = context.vector(f"{name}.bias", outputs)
    return LinearWeights(weight, vector * 0 if cut.index else vector)  # a bias must count once in the sum


def replicated(context: LoadContext, name: str, outputs: int, inputs: int) -> Matrix:
    """A layer that every rank holds whole."""
    return context.ops.pack(_projection(context, name, outputs, inputs))


def _projection(context: LoadContext, name: str, outputs: int, inputs: int) -> Stored:
    """Its name stays with it, so that LoRA adapters find it wherever its rows end up (`gpu/adapters/kernels.py`)."""
    return context.weights.matrix(f"{name}.weight", outputs, inputs).named(name)


def as_operand(ops: Kernels, x: Tensor, buffers: Buffers) -> Tensor:
    """`x`, or a copy of it in the dtype that a matmul reads."""
    if x.dtype == ops.operand_dtype:
        return x
    operand = buffers("operand", len(x), x.shape[1], ops.operand_dtype)
    ops.copy(x, operand)
    return operand


def share(cut: Cut, size: int) -> slice:
    part = cut.of(size)
    return slice(part.start, part.stop)
