"""The models that draft: DeepSeek's MTP layer, EAGLE-3, and a smaller model with the target's vocabulary."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ...protocol.errors import ConfigError
from ...protocol.model import ModelSpec
from ..buffers import Buffers
from ..kernels.interface import LayerCache, Rows
from ..models.decoder import Decoder
from ..models.layers import Attention, GatedMlp, Norm
from ..models.llama import LlamaLayer
from ..models.rope import rotation_table
from ..weights import Weights
from .interface import DraftModel


class Mtp(DraftModel):
    """A layer like the target's, stored after its last. It reads and makes states that have passed the final norm."""

    def __init__(self, target: Decoder, weights: Weights, spec: ModelSpec, positions: int) -> None:
        ops, size, name = target.ops, spec.hidden_size, f"model.layers.{target.spec.layers}"
        self.ops, self.target, self.spec = ops, target, spec
        self.embedding_norm, self.state_norm, self.norm = (
            Norm(ops, weights, f"{name}.{part}", size, spec) for part in ("enorm", "hnorm", "shared_head.norm")
        )
        self.merge = weights.linear({f"{name}.eh_proj": size}, 2 * size)
        self.layer = LlamaLayer(
            ops, weights, name, spec, ops.device.put(rotation_table(spec.ropes[0], spec.rope_dim, positions))
        )

    def inherit(self, target: Tensor, hidden: Tensor, buffers: Buffers) -> None:
        self.target.norm(target, hidden)

    def forward(
        self, tokens: Tensor, rows: Rows, caches: Sequence[LayerCache], hidden: Tensor, buffers: Buffers
    ) -> None:
        both = _side_by_side(self.target, tokens, rows, self.embedding_norm, hidden, self.state_norm, buffers)
        self.ops.linear(both, self.merge, hidden)
        self.layer(hidden, rows, caches[0], buffers)
        self.norm(hidden, hidden)

    def logits(self, hidden: Tensor, out: Tensor, buffers: Buffers) -> None:
        operand = buffers("normed", len(hidden), hidden.shape[1], self.ops.operand_dtype)
        self.ops.copy(hidden, operand)
        self.target.peers.logits(self.ops, operand, self.target.head, out, buffers)


class Eagle3(DraftModel):
    """A Llama layer that starts from several of the target's layers, and may know only its commonest tokens."""

    def __init__(self, target: Decoder, weights: Weights, spec: ModelSpec, positions: int) -> None:
        ops, size = target.ops, spec.hidden_size
        self.ops, self.target, self.spec = ops, target, spec
        self.merge = weights.linear({"fc": size}, len(spec.captured_layers) * size)
        self.embedding_norm, self.state_norm, self.mlp_norm, self.norm = (
            Norm(ops, weights, name, size, spec)
            for name in (
                "midlayer.input_layernorm",
                "midlayer.hidden_norm",
                "midlayer.post_attention_layernorm",
                "norm",
            )
        )
        rotations = ops.device.put(rotation_table(spec.ropes[0], spec.rope_dim, positions))
        self.attention = Attention(ops, weights, "midlayer.self_attn", spec, rotations, inputs=2 * size)
        self.mlp = GatedMlp(ops, weights, "midlayer.mlp", spec)
        self.head = weights.linear({"lm_head": spec.vocab_size}, size)
        self.columns = ops.device.put(_columns(weights, spec.vocab_size, target.spec.vocab_size))

    def taps(self, rows: int, buffers: Buffers) -> Mapping[int, Tensor]:
        parts = self._captured(rows, buffers).split(self.spec.hidden_size, dim=1)
        return dict(zip(self.spec.captured_layers, parts, strict=True))

    def inherit(self, target: Tensor, hidden: Tensor, buffers: Buffers) -> None:
        self.ops.linear(self._captured(len(hidden), buffers), self.merge, hidden)

    def forward(
        self, tokens: Tensor, rows: Rows, caches: Sequence[LayerCache], hidden: Tensor, buffers: Buffers
    ) -> None:
        both = _side_by_side(self.target, tokens, rows, self.embedding_norm, hidden, self.state_norm, buffers)
        self.ops.linear(self.attention(both, rows, caches[0], buffers), self.attention.output, hidden, add=True)
        self.mlp.add_to(hidden, self._normed(self.mlp_norm, hidden, buffers), buffers)

    def logits(self, hidden: Tensor, out: Tensor, buffers: Buffers) -> None:
        own = buffers("own logits", len(hidden), self.spec.vocab_size)
        self.ops.linear(self._normed(self.norm, hidden, buffers), self.head, own)
        self.ops.spread(own, self.columns, out)

    def _captured(self, rows: int, buffers: Buffers) -> Tensor:
        return buffers("captured", rows, len(self.spec.captured_layers) * self.spec.hidden_size, self.ops.operand_dtype)

    def _normed(self, norm: Norm, hidden: Tensor, buffers: Buffers) -> Tensor:
        return norm(hidden, buffers("normed", len(hidden), hidden.shape[1], self.ops.operand_dtype))


class Understudy(Decoder, DraftModel):
    """A whole model, which needs nothing from the target but its tokens."""

    def __init__(self, target: Decoder, weights: Weights, spec: ModelSpec, positions: int) -> None:
        super().__init__(target.ops, weights, spec, positions)


DRAFT_MODELS: dict[str, type[Mtp | Eagle3 | Understudy]] = {"MTP": Mtp, "Eagle3": Eagle3, "DraftTarget": Understudy}


def _side_by_side(
    target: Decoder,
    tokens: Tensor,
    rows: Rows,
    embedding_norm: Norm,
    hidden: Tensor,
    state_norm: Norm,
    buffers: Buffers,
) -> Tensor:
    """Each row's token as the target embeds it, and then its state, each through a norm."""
    count, size = hidden.shape
    embedded, both = buffers("embedded", count, size), buffers("both", count, 2 * size, target.ops.operand_dtype)
    target.ops.embed(tokens, rows, target.embedding, target.spec.embedding_scale, embedded)
    embedding_norm(embedded, both[:, :size])
    state_norm(hidden, both[:, size:])
    return both


def _columns(weights: Weights, own_size: int, target_size: int) -> Tensor:
    """For each of the target's tokens, its place among the drafter's logits, or -1."""
    own = torch.arange(own_size)
    tokens = own + weights.tensor("d2t", own_size).long() if own_size < target_size or "d2t" in weights else own
    if tokens.min() < 0 or tokens.max() >= target_size:
        raise ConfigError("the Eagle3 model's d2t leads outside the vocabulary; use the one made for this model")
    return torch.full([target_size], -1, dtype=torch.int32).index_put((tokens,), own.int())
