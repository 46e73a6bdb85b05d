"""The layer of Llama, and of the families that differ from it only in their `ModelSpec`: Mistral, Qwen, DeepSeek."""

from torch import Tensor

from ...protocol.model import ModelSpec
from ..kernels.interface import Kernels, LayerCache, Rows
from ..step.buffers import Buffers
from ..weights.tensors import Weights
from .experts import ExpertMlp
from .latent import LatentAttention
from .layers import Attention, GatedMlp, Norm


class LlamaLayer:
    def __init__(self, ops: Kernels, weights: Weights, name: str, spec: ModelSpec, rotations: Tensor) -> None:
        self.ops = ops
        self.summing = weights.peers.summing
        self.attention_norm = Norm(ops, weights, f"{name}.input_layernorm", spec.hidden_size, spec)
        attention = LatentAttention if spec.latent else Attention
        self.attention = attention(ops, weights, f"{name}.self_attn", spec, rotations)
        self.mlp_norm = Norm(ops, weights, f"{name}.post_attention_layernorm", spec.hidden_size, spec)
        self.mlp = ExpertMlp(ops, weights, name, spec) if spec.experts else GatedMlp(ops, weights, f"{name}.mlp", spec)

    def __call__(self, hidden: Tensor, rows: Rows, cache: LayerCache, buffers: Buffers) -> None:
        normed = buffers("normed", len(hidden), hidden.shape[1], self.ops.operand_dtype)
        x = self.attention_norm.feeding(self.attention.sole_reader, hidden, normed)
        attended = self.attention(x, rows, cache, buffers)
        with self.summing(hidden, buffers):
            self.ops.linear(attended, self.attention.output, hidden, add=True)
        x = self.mlp_norm.feeding(self.mlp.sole_reader, hidden, normed)
        with self.summing(hidden, buffers):
            self.mlp.add_to(hidden, x, buffers)
