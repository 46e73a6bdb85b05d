"""What lies around the layers of every family: the embeddings before them, and the logits after."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ...protocol.errors import ConfigError
from ...protocol.model import ModelSpec
from ..buffers import Buffers
from ..kernels.interface import Kernels, LayerCache, Matrix, Rows
from ..quantised import unpack
from ..weights import Weights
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


class Decoder:
    def __init__(self, ops: Kernels, weights: Weights, spec: ModelSpec, positions: int) -> None:
        self.ops, self.spec = ops, spec
        beyond = f"model.layers.{spec.layers}"
        if f"{beyond}.input_layernorm.weight" in weights and f"{beyond}.enorm.weight" not in weights:  # not MTP's
            raise ConfigError(f"the weights have more than the {spec.layers} layers of config.json; correct it")
        rotations = {rope: ops.device.put(rotation_table(rope, spec.rope_dim, positions)) for rope in set(spec.ropes)}
        self.layers = [
            LAYERS[spec.family](ops, weights, f"model.layers.{index}", spec.of_layer(index), rotations[rope])
            for index, rope in enumerate(spec.ropes)
        ]
        self.norm = Norm(ops, weights, "model.norm", spec.hidden_size, spec)
        self.embedding, self.head = _load_embeddings(ops, weights, spec)

    def forward(
        self, tokens: Tensor, rows: Rows, caches: Sequence[LayerCache], hidden: Tensor, buffers: Buffers,
        taps: Mapping[int, Tensor] | None = None,
    ) -> None:  # fmt: skip
        """Fill `hidden` with each row's state after the last layer, and each tap with that after its own."""
        self.ops.embed(tokens, rows, self.embedding, self.spec.embedding_scale, hidden)
        for index, (layer, cache) in enumerate(zip(self.layers, caches, strict=True)):
            layer(hidden, rows, cache, buffers)
            if taps and index in taps:
                self.ops.copy(hidden, taps[index])

    def logits(self, hidden: Tensor, out: Tensor, buffers: Buffers) -> None:
        normed = buffers("normed", len(hidden), hidden.shape[1], self.ops.operand_dtype)
        self.ops.linear(self.norm(hidden, normed), self.head, out)


def _load_embeddings(ops: Kernels, weights: Weights, spec: ModelSpec) -> tuple[Matrix, Matrix]:
    """The input and the output embeddings. Tied ones are held once, unless the output's are quantised."""
    shape = spec.vocab_size, spec.hidden_size
    table = head = weights.matrix("model.embed_tokens.weight", *shape)
    if "lm_head.weight" in weights or not spec.tied_embeddings:
        own = weights.matrix("lm_head.weight", *shape)
        if not spec.tied_embeddings or not torch.equal(unpack(own.plain.read()), unpack(table.plain.read())):
            head = own
    embedding = ops.pack(table.plain)
    return embedding, embedding if head is table and not head.scheme else ops.pack(head)
