"""RMSNorm and LayerNorm. Every rank holds all of a norm."""

from dataclasses import dataclass

from torch import Tensor

from ..kernels.interface import Matrix
from .context import LoadContext


@dataclass(frozen=True)
class NormSpec:
    size: int
    eps: float
    offset: float = 0.0  # is added to the stored weights

    def load(self, context: LoadContext, name: str) -> "RmsNorm":
        return RmsNorm(context, name, self)


class RmsNorm:
    def __init__(self, context: LoadContext, name: str, spec: NormSpec) -> None:
        self.ops = context.ops
        self.eps = spec.eps
        self.weight = context.vector(f"{name}.weight", spec.size) + spec.offset

    def __call__(self, x: Tensor, out: Tensor, *, add: bool = False) -> Tensor:
        self.ops.rms_norm(x, self.weight, self.eps, out, add=add)
        return out

    def as_input_of(self, matrix: Matrix | None, x: Tensor, out: Tensor) -> Tensor:
        """Only `matrix` reads the result, so the kernels may round it for that one. Pass None if several read it."""
        return self.ops.norm_for(matrix, x, self.weight, self.eps, out)


@dataclass(frozen=True)
class LayerNormSpec:
    size: int
    eps: float

    def load(self, context: LoadContext, name: str) -> "LayerNorm":
        return LayerNorm(context, name, self)


class LayerNorm:
    def __init__(self, context: LoadContext, name: str, spec: LayerNormSpec) -> None:
        self.ops = context.ops
        self.eps = spec.eps
        self.weight = context.vector(f"{name}.weight", spec.size)
        self.bias = context.vector(f"{name}.bias", spec.size)

    def __call__(self, x: Tensor, out: Tensor) -> Tensor:
        self.ops.layer_norm(x, self.weight, self.bias, self.eps, out)
        return out
