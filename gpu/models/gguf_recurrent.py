"""What the GGUF files of recurrent families have in common, and the means to undo what the converter did to them."""

import math
from collections.abc import Mapping
from typing import Annotated

import torch
from msgspec import Meta
from torch import Tensor

from ..layers.linear_attention import LinearAttentionSpec
from ..weights.gguf_weights import GgufWeights
from ..weights.quantised import Quantised, unpack
from ..weights.stored import MatrixSource, Stored
from .gguf_config import GgufConfig

ByLayer = list[Annotated[int, Meta(ge=0)]]


def merge_layers(gguf: GgufConfig, key: str) -> list[bool]:
    """The key may have a size for each layer, and 0 for those that lack the part. Leaves that one size in its place.

    Returns which layers have the part.
    """
    layers = gguf.get("block_count")
    if not isinstance(gguf.keys.get(key), list):
        return [True] * min(layers, len(gguf.tensors))
    sizes = gguf.get(key, ByLayer)
    if len(sizes) != layers or len(set(sizes) - {0}) > 1:
        raise gguf.unsupported(key)
    gguf.keys[key] = max(*sizes, 1)
    return [size > 0 for size in sizes]


def recurrent_head_dim(gguf: GgufConfig) -> int:
    """Of a head's values. The file gives their sum, and calls the number of heads a rank."""
    size, rest = divmod(gguf.get("ssm.inner_size"), gguf.get("ssm.time_step_rank"))
    if rest:
        raise gguf.unsupported("ssm.inner_size")
    return int(size)


def read_whole(weights: GgufWeights, name: str, *shape: int) -> Tensor:
    """For a small tensor that no matmul reads. The tools add and drop dimensions, so only its size has to fit."""
    found = weights.entries.get(name)
    fits = found and math.prod(found.value.shape) == math.prod(shape)
    entry = found if found and fits else weights.entry(name, *shape)  # which names what is wrong
    value = unpack(entry.value.plain.read()) if isinstance(entry.value, Stored) else entry.value
    tensor = value.float().view(shape)
    weights.entries[name] = entry._replace(value=tensor)
    return tensor


def restore_recurrence(weights: GgufWeights, name: str, spec: LinearAttentionSpec) -> None:
    """The file has -exp(A_log). Its logarithm in float64 leads back to exactly that."""
    read_whole(weights, f"{name}.conv1d.weight", spec.convolution.channels, 1, spec.convolution_width)
    rates = -read_whole(weights, f"{name}.A_log", spec.heads)
    weights.entries[f"{name}.A_log"] = weights.entries[f"{name}.A_log"]._replace(value=rates.double().log())


def split_rows(weights: GgufWeights, name: str, parts: Mapping[str, int], inputs: int) -> None:
    """If the file has this matrix, it is these parts, with so many rows each, one after another."""
    if name not in weights:
        return
    joined = weights.entry(name, sum(parts.values()), inputs)
    del weights.entries[name]
    first = 0
    for part, rows in parts.items():
        weights.entries[part] = joined.take_rows(slice(first, first + rows))
        first += rows


def rename(weights: GgufWeights, old_prefix: str, new_prefix: str) -> None:
    for name in [name for name in weights.entries if name.startswith(old_prefix)]:
        weights.entries[new_prefix + name.removeprefix(old_prefix)] = weights.entries.pop(name)


def reorder_columns(matrix: Stored, order: Tensor) -> Stored:
    """The columns are `len(order)` equal runs, which are taken in that order. No weight changes its value.

    Groups and blocks that span several runs become smaller ones, as they do where ranks cut a matrix.
    """
    outputs, inputs = matrix.shape
    run = inputs // len(order)
    (whole,) = matrix.schemes
    scheme = whole.cut(run, 2 * run) if whole else None

    def firsts(step: int) -> Tensor:
        """Where each `step` columns of the result begin in `matrix`."""
        columns = torch.arange(0, inputs, step)
        return order[columns // run] * run + columns % run

    def read(rows: slice, columns: slice) -> Tensor | Quantised:
        weight = matrix[rows].read()
        if not scheme:
            return unpack(weight)[:, firsts(1)[columns]]
        assert isinstance(weight, Quantised)
        tensors = {
            name: tensor[:, firsts(scheme.fields[name].columns) // weight.scheme.fields[name].columns]
            for name, tensor in weight.tensors.items()
        }
        return Quantised(scheme, **tensors).columns(columns.start, columns.stop)

    return Stored.of(MatrixSource(outputs, inputs, scheme, read), matrix.dtype)
