"""The parts that decoders share. Each loads its own weights, by the names that transformers gives them."""

from torch import Tensor

from ...protocol.model import ModelSpec
from ..kernels.interface import Kernels, LayerCache, Matrix, Rows
from ..step.buffers import Buffers
from ..weights.tensors import Weights


class Norm:
    def __init__(self, ops: Kernels, weights: Weights, name: str, size: int, spec: ModelSpec) -> None:
        self.ops = ops
        self.eps = spec.norm_eps
        self.weight = weights.vector(f"{name}.weight", size) + spec.norm_offset

    def __call__(self, x: Tensor, out: Tensor, *, add: bool = False) -> Tensor:
        self.ops.rms_norm(x, self.weight, self.eps, out, add=add)
        return out

    def feeding(self, matrix: Matrix | None, x: Tensor, out: Tensor) -> Tensor:
        """For a result that only this matrix reads, or with None, several."""
        return self.ops.norm_for(matrix, x, self.weight, self.eps, out)


class Attention:
    def __init__(
        self, ops: Kernels, weights: Weights, name: str, spec: ModelSpec, rotations: Tensor, inputs: int = 0
    ) -> None:
        self.ops = ops
        self.rotations = rotations
        self.scale = spec.attention_scale
        self.widths = queries, keys, values = [n * spec.head_dim for n in (spec.heads, spec.kv_heads, spec.kv_heads)]
        parts = {f"{name}.q_proj": queries, f"{name}.k_proj": keys, f"{name}.v_proj": values}
        self.qkv = self.sole_reader = weights.linear(parts, inputs or spec.hidden_size, bias=spec.qkv_bias)
        self.output = weights.linear({f"{name}.o_proj": spec.hidden_size}, queries, bias=spec.output_bias)
        self.qk_norms = [Norm(ops, weights, f"{name}.{p}_norm", spec.head_dim, spec) for p in "qk" if spec.qk_norm]

    def __call__(self, x: Tensor, rows: Rows, cache: LayerCache, buffers: Buffers) -> Tensor:
        """Returns the heads' results, to go through `output`."""
        qkv = buffers("qkv", len(x), self.qkv.outputs)
        attended = buffers("attended", len(x), self.widths[0], self.ops.operand_dtype)
        self.ops.linear(x, self.qkv, qkv)
        parts = qkv.split_with_sizes(self.widths, dim=1)
        for norm, part in zip(self.qk_norms, parts, strict=False):
            norm(part, part)
        return self.ops.attention_for(self.output, qkv, self.rotations, self.scale, rows, cache, attended)


class GatedMlp:
    def __init__(self, ops: Kernels, weights: Weights, name: str, spec: ModelSpec) -> None:
        self.ops = ops
        self.activation = spec.activation
        parts = {f"{name}.gate_proj": spec.intermediate_size, f"{name}.up_proj": spec.intermediate_size}
        self.gate_up = self.sole_reader = weights.linear(parts, spec.hidden_size, bias=spec.mlp_bias, gated=True)
        self.down = weights.linear({f"{name}.down_proj": spec.hidden_size}, spec.intermediate_size, bias=spec.mlp_bias)

    def __call__(self, x: Tensor, buffers: Buffers) -> Tensor:
        """Returns the hidden activations, to go through `down`."""
        gated = buffers("gated", len(x), self.gate_up.outputs, self.ops.operand_dtype)
        self.ops.gated_linear(x, self.gate_up, self.activation, gated)
        return gated

    def add_to(self, hidden: Tensor, x: Tensor, buffers: Buffers) -> None:
        self.ops.linear(self(x, buffers), self.down, hidden, add=True)
