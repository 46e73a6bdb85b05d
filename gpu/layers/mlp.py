"""The gated MLP. Ranks split it by its hidden units."""

from dataclasses import dataclass

from torch import Tensor

from ...protocol.model_info import SplitSize
from ..buffers import Buffers
from ..kernels.options import Activation
from .context import LoadContext
from .linear import Outputs, column_parallel, row_parallel


@dataclass(frozen=True, kw_only=True)
class MlpSpec:
    hidden_size: int
    intermediate_size: int
    activation: Activation
    bias: bool = False
    gate_name: str = "gate_proj"
    up_name: str = "up_proj"
    down_name: str = "down_proj"

    @property
    def split_sizes(self) -> list[SplitSize]:
        return [SplitSize(f"intermediate size of {self.intermediate_size}", self.intermediate_size)]

    def load(self, context: LoadContext, name: str) -> "GatedMlp":
        return GatedMlp(context, name, self)


class GatedMlp:
    def __init__(self, context: LoadContext, name: str, spec: MlpSpec) -> None:
        self.ops = context.ops
        self.activation = spec.activation
        cut = context.tensor_cut
        size = spec.intermediate_size
        gate_and_up = [Outputs(f"{name}.{spec.gate_name}", size, cut), Outputs(f"{name}.{spec.up_name}", size, cut)]
        self.gate_up = self.ops.pack_gated(*column_parallel(context, gate_and_up, spec.hidden_size, spec.bias))
        self.input_matrix = self.gate_up
        down = row_parallel(context, f"{name}.{spec.down_name}", spec.hidden_size, size, cut, spec.bias)
        self.down = self.ops.pack(*down)

    def __call__(self, x: Tensor, buffers: Buffers) -> Tensor:
        """Returns the hidden activations, which the caller puts through `down`."""
        gated = buffers("gated", len(x), self.gate_up.outputs, self.ops.operand_dtype)
        self.ops.gated_linear(x, self.gate_up, self.activation, gated)
        return gated

    def add_to(self, hidden: Tensor, x: Tensor, buffers: Buffers) -> None:
        self.ops.linear(self(x, buffers), self.down, hidden, add=True)
