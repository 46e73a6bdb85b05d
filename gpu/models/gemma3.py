"""Gemma 3's text model: a norm on each side of attention and the MLP, and most layers with a short window."""

from torch import Tensor

from ...protocol.model import ModelSpec
from ..kernels.interface import Kernels, LayerCache, Rows
from ..step.buffers import Buffers
from ..weights.tensors import Weights
from .layers import Attention, GatedMlp, Norm


class Gemma3Layer:
    def __init__(self, ops: Kernels, weights: Weights, name: str, spec: ModelSpec, rotations: Tensor) -> None:
        self.ops = ops
        self.summing = weights.peers.summing
        self.attention = Attention(ops, weights, f"{name}.self_attn", spec, rotations)
        self.mlp = GatedMlp(ops, weights, f"{name}.mlp", spec)
        self.before_attention, self.after_attention, self.before_mlp, self.after_mlp = (
            Norm(ops, weights, f"{name}.{place}_layernorm", spec.hidden_size, spec)
            for place in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        )

    def __call__(self, hidden: Tensor, rows: Rows, cache: LayerCache, buffers: Buffers) -> None:
        normed = buffers("normed", len(hidden), hidden.shape[1], self.ops.operand_dtype)
        update = buffers("update", len(hidden), hidden.shape[1])
        attended = self.attention(
            self.before_attention.feeding(self.attention.qkv, hidden, normed), rows, cache, buffers
        )
        with self.summing(update, buffers):
            self.ops.linear(attended, self.attention.output, update)
        self.after_attention(update, hidden, add=True)
        gated = self.mlp(self.before_mlp.feeding(self.mlp.gate_up, hidden, normed), buffers)
        with self.summing(update, buffers):
            self.ops.linear(gated, self.mlp.down, update)
        self.after_mlp(update, hidden, add=True)
