"""What lies around the layers of every family: the embeddings before them, and the logits after."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ...protocol.errors import ConfigError
from ...protocol.model import ModelSpec
from ..kernels.interface import Kernels, LayerCache, Rows
from ..step.buffers import Buffers
from ..weights.quantised import unpack
from ..weights.stored import Stored
from ..weights.tensors import Weights
from .gemma3 import Gemma3Layer
from .layers import Norm
from .llama import LlamaLayer
from .rope import rotation_table

LAYERS: dict[str, type[LlamaLayer | Gemma3Layer]] = {
    "llama": LlamaLayer,
    "mistral": LlamaLayer,
    "mixtral": LlamaLayer,
    "qwen2": LlamaLayer,
    "qwen3": LlamaLayer,
    "qwen3_moe": LlamaLayer,
    "deepseek_v3": LlamaLayer,
    "gemma3_text": Gemma3Layer,
}
COMPARED_AT_ONCE = 4096  # rows


class Decoder:
    """Of a pipeline, one stage: only the first embeds tokens, and only the last has logits."""

    def __init__(self, ops: Kernels, weights: Weights, spec: ModelSpec, positions: int, tokens: int = 0) -> None:
        """It can embed all ids below `tokens`, even if its own vocabulary is smaller."""
        self.ops = ops
        self.spec = spec
        self.peers = weights.peers
        beyond = f"model.layers.{spec.layers}"
        if f"{beyond}.input_layernorm.weight" in weights and f"{beyond}.enorm.weight" not in weights:  # not MTP's
            raise ConfigError(f"the weights have more than the {spec.layers} layers of config.json; correct it")
        rotations = {rope: ops.device.put(rotation_table(rope, spec.rope_dim, positions)) for rope in set(spec.ropes)}
        self.layers = {
            at: LAYERS[spec.family](ops, weights, f"model.layers.{at}", spec.of_layer(at), rotations[spec.ropes[at]])
            for at in self.peers.shard.stage.of(spec.layers)
        }
        self.table = table = weights.matrix("model.embed_tokens.weight", spec.vocab_size, spec.hidden_size)
        is_last = self.peers.shard.is_last
        if embeds := 0 in self.layers or bool(is_last and spec.drafter and spec.drafter.reads_states):
            self.embedding = ops.pack(padded(table, tokens).plain)
        if is_last:
            self.norm = Norm(ops, weights, "model.norm", spec.hidden_size, spec)
            head = _head(weights, spec, table)
            held_once = embeds and head is table and not head.scheme and self.peers.shard.tensor.count == 1
            self.head = self.embedding if held_once else ops.pack(head[self.peers.vocabulary(spec.vocab_size)])

    def forward(
        self, tokens: Tensor, rows: Rows, caches: Sequence[LayerCache], hidden: Tensor, buffers: Buffers,
        taps: Mapping[int, Tensor] | None = None,
    ) -> None:  # fmt: skip
        """Fill `hidden` with each row's state after the last layer, and each tap with that after its own."""
        if 0 in self.layers:
            self.ops.embed(tokens, rows, self.embedding, self.spec.embedding_scale, hidden)
        for (index, layer), cache in zip(self.layers.items(), caches, strict=True):
            layer(hidden, rows, cache, buffers)
            if taps and index in taps:
                self.ops.copy(hidden, taps[index])

    def logits(self, hidden: Tensor, out: Tensor, buffers: Buffers) -> None:
        normed = buffers("normed", len(hidden), hidden.shape[1], self.ops.operand_dtype)
        self.peers.logits(self.ops, self.norm(hidden, normed), self.head, out, buffers)


def _head(weights: Weights, spec: ModelSpec, table: Stored) -> Stored:
    """A checkpoint may store tied embeddings twice, or call them tied when they are not."""
    if spec.tied_embeddings and "lm_head.weight" not in weights:
        return table
    own = weights.matrix("lm_head.weight", *table.shape)
    return table if spec.tied_embeddings and are_equal(own, table) else own


def are_equal(first: Stored, second: Stored) -> bool:
    """Once they are in the model's dtype."""

    def rows(matrix: Stored, start: int) -> Tensor:
        return unpack(matrix[start : start + COMPARED_AT_ONCE].plain.read()).to(matrix.dtype)

    starts = range(0, first.shape[0], COMPARED_AT_ONCE)
    return first.shape == second.shape and all(torch.equal(rows(first, at), rows(second, at)) for at in starts)


def padded(table: Stored, tokens: int) -> Stored:
    """Ids beyond the table's end get its last row."""
    known = table.shape[0]
    return table[torch.arange(tokens).clamp(max=known - 1)] if tokens > known else table
