"""RMSNorm. Every rank holds all of it."""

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
