"""The models that draft: DeepSeek's MTP layer, EAGLE-3, and a smaller model with the target's vocabulary."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ...protocol.errors import ConfigError
from ...protocol.model import ModelSpec
from ..kernels.interface import LayerCache, Matrix, Rows
from ..models.decoder import Decoder, are_equal, padded
from ..models.layers import Attention, GatedMlp, Norm
from ..models.llama import LlamaLayer
from ..models.rope import rotation_table
from ..step.buffers import Buffers
from ..weights.tensors import Weights
from .interface import DraftModel


class Mtp(DraftModel):
    """A layer like the target's, stored after its last. It reads and makes states that have passed the final norm."""

    def __init__(self, target: Decoder, weights: Weights, spec: ModelSpec, positions: int) -> None:
        ops = target.ops
        size = spec.hidden_size
        name = f"model.layers.{target.spec.layers}"
        self.ops = ops
        self.target = target
        self.spec = spec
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
        embedded = buffers("embedded", *hidden.shape)
        self.ops.embed(tokens, rows, self.target.embedding, self.target.spec.embedding_scale, embedded)
        both = _side_by_side(embedded, self.embedding_norm, hidden, self.state_norm, buffers)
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
        assert spec.eagle
        ops = target.ops
        size = spec.hidden_size
        self.ops = ops
        self.target = target
        self.spec = spec
        self.eagle = spec.eagle
        self.embedding, self.embedding_scale = _eagle_embedding(target, weights, spec)

        captured = len(spec.captured_layers)
        captured_size = target.spec.hidden_size
        self.captured_width = captured * captured_size
        self.joint_norm = None
        if self.eagle.norm_before_fc:
            self.joint_norm = Norm(ops, weights, "input_norm", self.captured_width, spec)
        self.part_norms = []
        if self.eagle.fc_norm:
            self.part_norms = [Norm(ops, weights, f"fc_norm.{part}", captured_size, spec) for part in range(captured)]
        self.merge = weights.linear({"fc": size}, self.captured_width)

        layer = "layers.0" if "layers.0.hidden_norm.weight" in weights else "midlayer"
        self.embedding_norm, self.state_norm, self.mlp_norm = (
            Norm(ops, weights, f"{layer}.{name}", size, spec)
            for name in ("input_layernorm", "hidden_norm", "post_attention_layernorm")
        )
        rotations = ops.device.put(rotation_table(spec.ropes[0], spec.rope_dim, positions))
        self.attention = Attention(ops, weights, f"{layer}.self_attn", spec, rotations, inputs=2 * size)
        self.mlp = GatedMlp(ops, weights, f"{layer}.mlp", spec)
        self.norm = Norm(ops, weights, "norm", size, spec)

        known = self.eagle.draft_vocab_size
        self.head = None  # it may go without, and use its target's
        could_borrow = spec.weight_files and (known, size) == (target.spec.vocab_size, target.spec.hidden_size)
        if "lm_head.weight" in weights or not could_borrow:
            self.head = weights.linear({"lm_head": known}, size)
            self.columns = ops.device.put(_columns(_eagle_tokens(weights, known, spec), target.spec.vocab_size))

    def taps(self, rows: int, buffers: Buffers) -> Mapping[int, Tensor]:
        parts = self._captured(rows, buffers).split(self.target.spec.hidden_size, dim=1)
        return dict(zip(self.spec.captured_layers, parts, strict=True))

    def inherit(self, target: Tensor, hidden: Tensor, buffers: Buffers) -> None:
        captured = self._captured(len(hidden), buffers)
        operand = buffers("captured", len(hidden), self.captured_width, self.ops.operand_dtype)
        if self.joint_norm:
            self.joint_norm(captured, captured if self.part_norms else operand)
        size = self.target.spec.hidden_size
        for norm, part, out in zip(self.part_norms, captured.split(size, 1), operand.split(size, 1), strict=False):
            norm(part, out)
        self.ops.linear(operand, self.merge, hidden)

    def forward(
        self, tokens: Tensor, rows: Rows, caches: Sequence[LayerCache], hidden: Tensor, buffers: Buffers
    ) -> None:
        embedded = buffers("embedded", *hidden.shape)
        self.ops.embed(tokens, rows, self.embedding, self.embedding_scale, embedded)
        both = _side_by_side(embedded, self.embedding_norm, hidden, self.state_norm, buffers)
        if self.eagle.norm_before_residual:
            self.state_norm(hidden, hidden)
        self.ops.linear(self.attention(both, rows, caches[0], buffers), self.attention.output, hidden, add=True)
        self.mlp.add_to(hidden, self.mlp_norm(hidden, self._operand(hidden, buffers)), buffers)
        if self.eagle.norm_output:
            self.norm(hidden, hidden)

    def logits(self, hidden: Tensor, out: Tensor, buffers: Buffers) -> None:
        normed = self._operand(hidden, buffers)
        if self.eagle.norm_output:
            self.ops.copy(hidden, normed)
        else:
            self.norm(hidden, normed)
        if self.head is None:
            self.target.peers.logits(self.ops, normed, self.target.head, out, buffers)
            return
        own = buffers("own logits", len(hidden), self.eagle.draft_vocab_size)
        self.ops.linear(normed, self.head, own)
        self.ops.spread(own, self.columns, out)

    def _captured(self, rows: int, buffers: Buffers) -> Tensor:
        """Norms take float32. Without any, the target writes straight into the matmul's operand."""
        dtype = torch.float32 if self.joint_norm or self.part_norms else self.ops.operand_dtype
        return buffers("captured", rows, self.captured_width, dtype)

    def _operand(self, hidden: Tensor, buffers: Buffers) -> Tensor:
        return buffers("normed", len(hidden), hidden.shape[1], self.ops.operand_dtype)


class DraftDecoder(Decoder, DraftModel):
    """A whole model, which needs nothing from the target but its tokens. It may pad them to another size."""

    def __init__(self, target: Decoder, weights: Weights, spec: ModelSpec, positions: int) -> None:
        target_size = target.spec.vocab_size
        super().__init__(target.ops, weights, spec, positions, target_size)
        self.columns = None
        if spec.vocab_size != target_size:
            self.columns = self.ops.device.put(_columns(torch.arange(spec.vocab_size), target_size))

    def logits(self, hidden: Tensor, out: Tensor, buffers: Buffers) -> None:
        if self.columns is None:
            super().logits(hidden, out, buffers)
            return
        own = buffers("own logits", len(hidden), self.head.outputs)
        super().logits(hidden, own, buffers)
        self.ops.spread(own, self.columns, out)


DRAFT_MODELS: dict[str, type[Mtp | Eagle3 | DraftDecoder]] = {"MTP": Mtp, "Eagle3": Eagle3, "DraftTarget": DraftDecoder}


def _side_by_side(embedded: Tensor, embedding_norm: Norm, hidden: Tensor, state_norm: Norm, buffers: Buffers) -> Tensor:
    """Each row's token and then its state, each through a norm."""
    count, size = hidden.shape
    both = buffers("both", count, 2 * size, state_norm.ops.operand_dtype)
    embedding_norm(embedded, both[:, :size])
    state_norm(hidden, both[:, size:])
    return both


def _eagle_embedding(target: Decoder, weights: Weights, spec: ModelSpec) -> tuple[Matrix, float]:
    """With its scale. Many drafters store a copy of their target's, which need not be held twice."""
    if "embed_tokens.weight" in weights or spec.hidden_size != target.spec.hidden_size:
        table = weights.matrix("embed_tokens.weight", spec.vocab_size, spec.hidden_size)
        if not are_equal(table, target.table):
            return target.ops.pack(padded(table, target.spec.vocab_size).plain), 1.0
    return target.embedding, target.spec.embedding_scale


def _eagle_tokens(weights: Weights, known: int, spec: ModelSpec) -> Tensor:
    """The token of each of its logits."""
    tokens = torch.arange(known)
    if known < spec.vocab_size or "d2t" in weights:
        tokens += weights.tensor("d2t", known).long()
    if tokens.min() < 0 or tokens.max() >= spec.vocab_size:
        raise ConfigError("the Eagle3 model's d2t leads outside the vocabulary; use the one made for this model")
    return tokens


def _columns(tokens: Tensor, target_size: int) -> Tensor:
    """For each of the target's tokens, its place among the drafter's logits, or -1."""
    (places,) = torch.where(tokens < target_size)  # the others are the drafter's padding
    return torch.full([target_size], -1, dtype=torch.int32).index_put((tokens[places],), places.int())
