"""Reading the tensors of a GGUF file. A part of the file is mapped only while it is being copied."""

import math
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from ...protocol.errors import ConfigError, first_line
from ...protocol.gguf_header import GgufTensor, damaged
from .codes import Bytes
from .gguf_blocks import BLOCK_TYPES, WEIGHTS_AT_ONCE, from_blocks
from .quantised import Quantised
from .stored import MatrixSource

FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def is_converted(type_name: str) -> bool:
    """Whether our kernels lack the type, so that its weights are turned into floats."""
    return type_name not in BLOCK_TYPES and type_name not in FLOAT_TYPES


@cache
def is_readable(type_name: str) -> bool:
    if not is_converted(type_name):
        return True
    import gguf

    _, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]]
    try:
        _dequantise(type_name, np.zeros((1, block_bytes), np.uint8))
    except NotImplementedError:
        return False
    return True


def matrix_source(tensor: GgufTensor) -> MatrixSource:
    """A stack of matrices counts as one, with all their rows."""
    scheme = BLOCK_TYPES[tensor.type].scheme if tensor.type in BLOCK_TYPES else None
    return MatrixSource(math.prod(tensor.shape[:-1]), tensor.shape[-1], scheme, partial(_read, tensor))


def map_bytes(tensor: GgufTensor, start: int, stop: int) -> Bytes:
    try:
        return np.asarray(np.memmap(tensor.file, np.uint8, "r", tensor.offset + start, (stop - start,)))
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read {tensor} ({first_line(error)})") from None


def _read(tensor: GgufTensor, rows: slice, columns: slice) -> Tensor | Quantised:
    row_bytes = tensor.nbytes // math.prod(tensor.shape[:-1])
    data = map_bytes(tensor, rows.start * row_bytes, rows.stop * row_bytes).reshape(-1, row_bytes)
    if is_converted(tensor.type):
        weight = torch.empty(len(data), columns.stop - columns.start)
        step = max(WEIGHTS_AT_ONCE // tensor.shape[-1], 1)
        for first in range(0, len(data), step):
            weight[first : first + step] = _dequantise(tensor.type, data[first : first + step])[:, columns]
        return weight

    inputs = tensor.shape[-1]
    data = data[:, columns.start * row_bytes // inputs : columns.stop * row_bytes // inputs]
    if tensor.type in FLOAT_TYPES:
        return torch.from_numpy(data.copy()).view(FLOAT_TYPES[tensor.type])
    packed = from_blocks(tensor.type, data)
    # The format has no checksum, but noise in place of the blocks soon gives such a scale.
    outer_scales = packed.scales if packed.factors is None else packed.factors
    if not outer_scales.isfinite().all():
        raise damaged(tensor.file, f"the tensor {tensor.name} has a scale that is not a number")
    return packed


def _dequantise(type_name: str, rows: Bytes) -> Tensor:
    import gguf

    return torch.from_numpy(gguf.dequantize(rows, gguf.GGMLQuantizationType[type_name]))
