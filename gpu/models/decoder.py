"""What lies around the layers of every family: the embeddings before them, and the logits after."""

import torch
from torch import Tensor

from ...protocol.errors import ConfigError
from ..buffers import Buffers
from ..kernels.interface import Rows
from ..layers.context import LoadContext
from ..layers.image_rows import ImageRows
from ..weights.quantised import unpack
from ..weights.stored import Stored
from ..weights.tensors import Weights
from .interface import Caches, Model, Taps
from .spec import ModelSpec

COMPARED_AT_ONCE = 4096  # rows


class Decoder(Model):
    """Of a pipeline, it is one stage: only the first embeds tokens, and only the last has logits."""

    def __init__(
        self,
        context: LoadContext,
        spec: ModelSpec,
        *,
        lends_embedding: bool = False,
        embeddable_ids: int = 0,
        has_logits: bool = True,
    ) -> None:
        """With `lends_embedding`, the last stage holds the embeddings too, for a drafter.

        It can embed all ids below `embeddable_ids`, even if its vocabulary is smaller.
        """
        self.ops = context.ops
        self.peers = context.peers
        self.spec = spec
        self.vocab_size = spec.vocab_size
        self.hidden_size = spec.hidden_size
        self.embedding_scale = spec.embedding_scale
        shard = self.peers.shard

        _refuse_extra_layers(context.weights, spec)
        self.layers = {
            layer: spec.load_layer(context, f"{spec.layers_name}.{layer}", layer)
            for layer in shard.stage.of(spec.num_hidden_layers)
        }
        self.table = context.weights.matrix(f"{spec.embedding_name}.weight", spec.vocab_size, spec.hidden_size)
        has_embedding = 0 in self.layers or (shard.is_last and lends_embedding)
        if has_embedding:
            self.embedding = self.ops.pack_embedding(padded(self.table, embeddable_ids))
        self.prologue = spec.load_prologue(context, embeddable_ids)
        if shard.is_last:
            self.norm = spec.norm(spec.hidden_size).load(context, spec.final_norm_name)
        if shard.is_last and has_logits:
            head = _head(context.weights, spec, self.table)
            if has_embedding and head is self.table and self.ops.can_embed(head) and shard.tensor.count == 1:
                self.head = self.embedding
            else:
                self.head = self.ops.pack(head[self.peers.vocabulary(spec.vocab_size)])

    def forward(
        self, tokens: Tensor, rows: Rows, caches: Caches, hidden: Tensor, buffers: Buffers, taps: Taps | None = None
    ) -> None:
        images = rows if isinstance(rows, ImageRows) else None
        if 0 in self.layers:
            self.ops.embed(tokens, rows, self.embedding, self.embedding_scale, hidden)
            if images:
                images.replace_embeddings(self.ops, hidden)
        if self.prologue:
            self.prologue(tokens, rows, hidden, buffers)
        for (index, layer), cache in zip(self.layers.items(), caches, strict=True):
            layer(hidden, rows, cache, buffers)
            if images:
                images.add_after(index, self.ops, hidden)
            if taps and index in taps:
                self.ops.copy(hidden, taps[index])

    def logits(self, hidden: Tensor, out: Tensor, buffers: Buffers) -> None:
        normed = buffers("normed", len(hidden), hidden.shape[1], self.ops.operand_dtype)
        self.peers.logits(self.ops, self.norm(hidden, normed), self.head, out, buffers)
        if self.spec.logit_soft_cap:
            self.ops.soft_cap(out, self.spec.logit_soft_cap)


def _refuse_extra_layers(weights: Weights, spec: ModelSpec) -> None:
    """Some families store their MTP layer as the layer after the last."""
    layers = spec.num_hidden_layers
    next_layer = f"{spec.layers_name}.{layers}"
    is_mtp = spec.mtp_names.layer == next_layer and f"{spec.mtp_names.embedding_norm}.weight" in weights
    if f"{next_layer}.{spec.first_norm_name}.weight" in weights and not is_mtp:
        raise ConfigError(f"the weights have more than the {layers} layers of config.json; correct it")


def _head(weights: Weights, spec: ModelSpec, table: Stored) -> Stored:
    """A checkpoint may store tied embeddings twice, or call them tied when they are not."""
    name = f"{spec.head_name}.weight"
    if spec.tie_word_embeddings and name not in weights:
        return table
    head = weights.matrix(name, *table.shape)
    return table if spec.tie_word_embeddings and are_equal(head, table) else head


def are_equal(first: Stored, second: Stored) -> bool:
    """Whether they have the same values once they are in the model's dtype."""

    def rows(matrix: Stored, start: int) -> Tensor:
        return unpack(matrix[start : start + COMPARED_AT_ONCE].plain.read()).to(matrix.dtype)

    starts = range(0, first.shape[0], COMPARED_AT_ONCE)
    return first.shape == second.shape and all(torch.equal(rows(first, at), rows(second, at)) for at in starts)


def padded(table: Stored, tokens: int) -> Stored:
    """Ids beyond the table's end get its last row."""
    known = table.shape[0]
    return table[torch.arange(tokens).clamp(max=known - 1)] if tokens > known else table
