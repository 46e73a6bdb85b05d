"""`load_format: dummy`: weights from a configuration alone, made on the device, and the same at every start."""

import zlib

import torch
from torch import Tensor

from ..protocol.model import ModelSpec
from .kernels.interface import Kernels
from .weights import Weights


class RandomWeights(Weights):
    def __init__(self, spec: ModelSpec, kernels: Kernels) -> None:
        super().__init__((), spec.layers, kernels, lambda done, total: None)
        self.elements = sum(map(_elements, filter(None, [spec, spec.drafter])))

    def stored(self, name: str, *shape: int) -> Tensor:
        if len(shape) == 1:
            return torch.full(shape, float(name.endswith("norm.weight")))
        with torch.random.fork_rng([]):
            torch.manual_seed(zlib.crc32(name.encode()))
            weight = torch.empty(shape, dtype=self._kernels.dtype, device=self._kernels.device.place)
            return weight.normal_(0, shape[-1] ** -0.5)


def _elements(spec: ModelSpec) -> int:
    """In the matrices, which is nearly all."""
    embeddings = 0 if spec.reads_states else (1 if spec.tied_embeddings else 2) * spec.vocab_size * spec.hidden_size
    return embeddings + sum(_attention(spec) + _mlp(spec.of_layer(index)) for index in range(spec.layers))


def _attention(spec: ModelSpec) -> int:
    hidden, queries = spec.hidden_size, spec.heads * spec.head_dim
    if not (latent := spec.latent):
        return hidden * (2 * queries + spec.kv_width)
    compressed = hidden * (latent.query_rank + spec.kv_width) + (latent.query_rank or hidden) * queries
    expanded = latent.kv_rank * (spec.head_dim - latent.rope_dim + latent.value_dim)
    return compressed + spec.heads * (expanded + latent.value_dim * hidden)


def _mlp(spec: ModelSpec) -> int:
    if not (experts := spec.experts):
        return 3 * spec.hidden_size * spec.intermediate_size
    return spec.hidden_size * (3 * (experts.count + experts.shared) * experts.size + experts.count)
