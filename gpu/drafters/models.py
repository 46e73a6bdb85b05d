"""The models that draft: DeepSeek's MTP layer, EAGLE-3, and a smaller model with the target's vocabulary."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ...protocol.errors import ConfigError
from ...protocol.model_info import ModelInfo
from ..buffers import Buffers
from ..kernels.interface import LayerCache, Matrix, Rows
from ..layers.attention import Attention
from ..layers.context import LoadContext
from ..layers.linear import replicated
from ..layers.norm import RmsNorm
from ..models.decoder import Decoder, are_equal, padded
from ..models.eagle3 import Eagle3Spec
from ..models.registry import spec_of
from ..weights.tensors import Weights
from .interface import DraftModel


class Mtp(DraftModel):
    """One more layer of the target's family. It reads and makes states that have passed the final norm."""

    reads_states = True

    def __init__(self, context: LoadContext, target: Decoder, info: ModelInfo) -> None:
        spec = target.spec
        names = spec.mtp_names
        norm = spec.norm(spec.hidden_size)
        self.ops = context.ops
        self.target = target
        self.hidden_size = spec.hidden_size
        self.embedding_norm = norm.load(context, names.embedding_norm)
        self.state_norm = norm.load(context, names.state_norm)
        self.norm = norm.load(context, names.final_norm)
        self.merge = replicated(context, names.merge, spec.hidden_size, 2 * spec.hidden_size)
        self.layer = spec.load_layer(context, names.layer, spec.num_hidden_layers)

    def inherit(self, target: Tensor, hidden: Tensor, buffers: Buffers) -> None:
        self.target.norm(target, hidden)

    def forward(
        self, tokens: Tensor, rows: Rows, caches: Sequence[LayerCache], hidden: Tensor, buffers: Buffers
    ) -> None:
        embedded = buffers("embedded", *hidden.shape)
        self.ops.embed(tokens, rows, self.target.embedding, self.target.embedding_scale, embedded)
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

    reads_states = True

    def __init__(self, context: LoadContext, target: Decoder, info: ModelInfo) -> None:
        spec = self.spec = Eagle3Spec.of(info)
        size = self.hidden_size = spec.hidden_size
        self.ops = context.ops
        self.target = target
        self.embedding, self.embedding_scale = _eagle_embedding(target, context.weights, spec)

        self.captured_layers = info.captured_layers
        self.captured_width = len(self.captured_layers) * target.hidden_size
        self.joint_norm = spec.norm(self.captured_width).load(context, "input_norm") if spec.norm_before_fc else None
        self.part_norms = []
        if spec.fc_norm:
            parts = range(len(self.captured_layers))
            self.part_norms = [spec.norm(target.hidden_size).load(context, f"fc_norm.{part}") for part in parts]
        self.merge = replicated(context, "fc", size, self.captured_width)

        layer = "layers.0" if "layers.0.hidden_norm.weight" in context.weights else "midlayer"
        norm = spec.norm(size)
        self.embedding_norm = norm.load(context, f"{layer}.input_layernorm")
        self.state_norm = norm.load(context, f"{layer}.hidden_norm")
        self.mlp_norm = norm.load(context, f"{layer}.post_attention_layernorm")
        self.attention = Attention(context, f"{layer}.self_attn", spec.attention(0), inputs=2 * size)
        self.mlp = spec.mlp(0).load(context, f"{layer}.mlp")
        self.norm = norm.load(context, "norm")

        known = spec.draft_vocab_size or spec.vocab_size
        self.head = None  # it may go without, and use its target's
        could_borrow = info.weight_files and (known, size) == (target.vocab_size, target.hidden_size)
        if "lm_head.weight" in context.weights or not could_borrow:
            self.head = replicated(context, "lm_head", known, size)
            self.columns = self.ops.device.put(_columns(_eagle_tokens(context.weights, known, spec), target.vocab_size))

    def taps(self, rows: int, buffers: Buffers) -> Mapping[int, Tensor]:
        parts = self._captured(rows, buffers).split(self.target.hidden_size, dim=1)
        return dict(zip(self.captured_layers, parts, strict=True))

    def inherit(self, target: Tensor, hidden: Tensor, buffers: Buffers) -> None:
        captured = self._captured(len(hidden), buffers)
        operand = buffers("captured", len(hidden), self.captured_width, self.ops.operand_dtype)
        if self.joint_norm:
            self.joint_norm(captured, captured if self.part_norms else operand)
        size = self.target.hidden_size
        for norm, part, out in zip(self.part_norms, captured.split(size, 1), operand.split(size, 1), strict=False):
            norm(part, out)
        self.ops.linear(operand, self.merge, hidden)

    def forward(
        self, tokens: Tensor, rows: Rows, caches: Sequence[LayerCache], hidden: Tensor, buffers: Buffers
    ) -> None:
        embedded = buffers("embedded", *hidden.shape)
        self.ops.embed(tokens, rows, self.embedding, self.embedding_scale, embedded)
        both = _side_by_side(embedded, self.embedding_norm, hidden, self.state_norm, buffers)
        if self.spec.norm_before_residual:
            self.state_norm(hidden, hidden)
        self.ops.linear(self.attention(both, rows, caches[0], buffers), self.attention.output, hidden, add=True)
        self.mlp.add_to(hidden, self.mlp_norm(hidden, self._operand(hidden, buffers)), buffers)
        if self.spec.norm_output:
            self.norm(hidden, hidden)

    def logits(self, hidden: Tensor, out: Tensor, buffers: Buffers) -> None:
        normed = self._operand(hidden, buffers)
        if self.spec.norm_output:
            self.ops.copy(hidden, normed)
        else:
            self.norm(hidden, normed)
        if self.head is None:
            self.target.peers.logits(self.ops, normed, self.target.head, out, buffers)
            return
        draft_logits = buffers("draft logits", len(hidden), self.head.outputs)
        self.ops.linear(normed, self.head, draft_logits)
        self.ops.spread(draft_logits, self.columns, out)

    def _captured(self, rows: int, buffers: Buffers) -> Tensor:
        """Norms take float32. Without any, the target writes straight into the matmul's operand."""
        dtype = torch.float32 if self.joint_norm or self.part_norms else self.ops.operand_dtype
        return buffers("captured", rows, self.captured_width, dtype)

    def _operand(self, hidden: Tensor, buffers: Buffers) -> Tensor:
        return buffers("normed", len(hidden), hidden.shape[1], self.ops.operand_dtype)


class DraftDecoder(Decoder, DraftModel):
    """A whole model, which needs nothing from the target but its tokens. It may pad them to another size."""

    reads_states = False

    def __init__(self, context: LoadContext, target: Decoder, info: ModelInfo) -> None:
        super().__init__(context, spec_of(info), embeddable_ids=target.vocab_size)
        self.columns = None
        if self.vocab_size != target.vocab_size:
            self.columns = self.ops.device.put(_columns(torch.arange(self.vocab_size), target.vocab_size))

    def logits(self, hidden: Tensor, out: Tensor, buffers: Buffers) -> None:
        if self.columns is None:
            super().logits(hidden, out, buffers)
            return
        draft_logits = buffers("draft logits", len(hidden), self.head.outputs)
        super().logits(hidden, draft_logits, buffers)
        self.ops.spread(draft_logits, self.columns, out)


DRAFT_MODELS: dict[str, type[Mtp | Eagle3 | DraftDecoder]] = {"MTP": Mtp, "Eagle3": Eagle3, "DraftTarget": DraftDecoder}


def _side_by_side(
    embedded: Tensor, embedding_norm: RmsNorm, hidden: Tensor, state_norm: RmsNorm, buffers: Buffers
) -> Tensor:
    """Each row's token and then its state, each through a norm."""
    count, size = hidden.shape
    both = buffers("both", count, 2 * size, state_norm.ops.operand_dtype)
    embedding_norm(embedded, both[:, :size])
    state_norm(hidden, both[:, size:])
    return both


def _eagle_embedding(target: Decoder, weights: Weights, spec: Eagle3Spec) -> tuple[Matrix, float]:
    """With its scale. Many drafters store a copy of their target's, which need not be held twice."""
    if "embed_tokens.weight" in weights or spec.hidden_size != target.hidden_size:
        table = weights.matrix("embed_tokens.weight", spec.vocab_size, spec.hidden_size)
        if not are_equal(table, target.table):
            return target.ops.pack_embedding(padded(table, target.vocab_size)), 1.0
    return target.embedding, target.embedding_scale


def _eagle_tokens(weights: Weights, known: int, spec: Eagle3Spec) -> Tensor:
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
