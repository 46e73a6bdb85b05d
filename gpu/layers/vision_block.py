"""A block of a vision transformer."""

from dataclasses import dataclass

from torch import Tensor

from ..buffers import Buffers
from .context import LoadContext
from .full_attention import FullAttentionSpec
from .norm import LayerNormSpec
from .plain_mlp import PlainMlpSpec
from .row_rotations import RowRotations


@dataclass(frozen=True, kw_only=True)
class VisionBlockSpec:
    attention: FullAttentionSpec
    mlp: PlainMlpSpec
    norm: LayerNormSpec
    attention_name: str
    norm_names: tuple[str, str]

    def load(self, context: LoadContext, name: str) -> "VisionBlock":
        return VisionBlock(context, name, self)


class VisionBlock:
    """Attention and then an MLP, each with a LayerNorm before it. Every rank holds all of it."""

    def __init__(self, context: LoadContext, name: str, spec: VisionBlockSpec) -> None:
        self.ops = context.ops
        self.attention_norm, self.mlp_norm = (spec.norm.load(context, f"{name}.{part}") for part in spec.norm_names)
        self.attention = spec.attention.load(context, f"{name}.{spec.attention_name}")
        self.mlp = spec.mlp.load(context, f"{name}.mlp")

    def __call__(self, hidden: Tensor, tiles: Tensor, buffers: Buffers, rotations: RowRotations | None = None) -> None:
        normed = buffers("normed", len(hidden), hidden.shape[1], self.ops.operand_dtype)
        attended = self.attention(self.attention_norm(hidden, normed), tiles, buffers, rotations)
        self.ops.linear(attended, self.attention.output, hidden, add=True)
        self.mlp.add_to(hidden, self.mlp_norm(hidden, normed), buffers)
