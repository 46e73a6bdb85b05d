"""The MLP without a gate. Ranks split it by its hidden units."""

from dataclasses import dataclass

from torch import Tensor

from ...protocol.model_info import SplitSize
from ..buffers import Buffers
from ..kernels.options import PlainActivation
from .context import LoadContext
from .linear import Outputs, column_parallel, row_parallel


@dataclass(frozen=True, kw_only=True)
class PlainMlpSpec:
    hidden_size: int
    intermediate_size: int
    activation: PlainActivation
    bias: bool = False
    up_name: str = "up_proj"
    down_name: str = "down_proj"

    @property
    def split_sizes(self) -> list[SplitSize]:
        return [SplitSize(f"intermediate size of {self.intermediate_size}", self.intermediate_size)]

    def load(self, context: LoadContext, name: str) -> "PlainMlp":
        return PlainMlp(context, name, self)


class PlainMlp:
    def __init__(self, context: LoadContext, name: str, spec: PlainMlpSpec) -> None:
        self.ops = context.ops
        self.activation = spec.activation
        cut = context.tensor_cut
        size = spec.intermediate_size
        up = [Outputs(f"{name}.{spec.up_name}", size, cut)]
        self.up = self.ops.pack(*column_parallel(context, up, spec.hidden_size, spec.bias))
        self.input_matrix = self.up
        down = row_parallel(context, f"{name}.{spec.down_name}", spec.hidden_size, size, cut, spec.bias)
        self.down = self.ops.pack(*down)

    def __call__(self, x: Tensor, buffers: Buffers) -> Tensor:
        """Returns the hidden activations, which the caller puts through `down`."""
        units = buffers("hidden units", len(x), self.up.outputs)
        activated = buffers("hidden units", len(x), self.up.outputs, self.ops.operand_dtype)  # in float32, the same
        self.ops.linear(x, self.up, units)
        self.ops.activate(units, self.activation, activated)
        return activated

    def add_to(self, hidden: Tensor, x: Tensor, buffers: Buffers) -> None:
        self.ops.linear(self(x, buffers), self.down, hidden, add=True)
