"""The tensors in a file of weights: their names and shapes at once, and their values on request."""

import math
import pickle
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ...protocol.errors import ConfigError, first_line

DAMAGED = "the checkpoint is damaged or incomplete; download it again"
# Opening a file parses its whole header, and a mixture of experts in four bits can have 70,000 tensors in one file.
# So a file with many stays open for its small tensors. These are then read whole, and nothing is mapped.
MANY_TENSORS = 1000
SMALL_TENSOR = 2**22  # elements
# As safetensors names them.
DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.uint8: "U8",
}


class FileTensor(NamedTuple):
    """A tensor in a file's header."""

    file: str
    name: str
    dtype: str
    shape: tuple[int, ...]
    unpickled: Tensor | None = None  # a pickle has no header, and is read whole
    open_file: safe_open | None = None

    def __str__(self) -> str:
        return f"tensor {self.name} in {Path(self.file).name}"

    def read(self, *index: int | slice) -> Tensor:
        if self.unpickled is not None:
            return self.unpickled[index].clone(memory_format=torch.contiguous_format)
        if self.open_file and math.prod(self.shape) <= SMALL_TENSOR:
            return self._read_from(self.open_file, index)
        # Opened anew each time, so that no more of the file stays mapped than is being read.
        with safe_open(self.file, "pt") as shard:
            return self._read_from(shard, index)

    def _read_from(self, shard: safe_open, index: tuple[int | slice, ...]) -> Tensor:
        tensor: Tensor = shard.get_slice(self.name)[index] if index else shard.get_tensor(self.name)
        return tensor


def list_tensors(files: Iterable[str]) -> list[FileTensor]:
    tensors = []
    for file in files:
        tensors += _list_pickle(file) if Path(file).name == "pytorch_model.bin" else _list_safetensors(file)
    return tensors


def _list_safetensors(file: str) -> list[FileTensor]:
    try:
        with safe_open(file, "pt") as shard:
            headers = {name: shard.get_slice(name) for name in shard.keys()}  # noqa: SIM118
            open_file = safe_open(file, "pt", backend="pread") if len(headers) > MANY_TENSORS else None
            return [
                FileTensor(file, name, header.get_dtype(), tuple(header.get_shape()), open_file=open_file)
                for name, header in headers.items()
            ]
    except (SafetensorError, OSError) as error:
        raise ConfigError(f"cannot read {file} ({first_line(error)}): {DAMAGED}") from None


def _list_pickle(file: str) -> list[FileTensor]:
    refusal = f"{file} holds something other than tensors by name, so it is not loaded; use safetensors weights"
    try:
        tensors = torch.load(file, map_location="cpu", weights_only=True)  # which runs none of the file's code
    except pickle.UnpicklingError:
        raise ConfigError(refusal) from None
    except Exception as error:  # torch raises many kinds for a broken file
        raise ConfigError(f"cannot read {file} ({first_line(error)}): {DAMAGED}") from None
    if not isinstance(tensors, dict) or not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
        raise ConfigError(refusal)
    return [
        FileTensor(
            file, str(name), DTYPE_NAMES.get(tensor.dtype, str(tensor.dtype)), tuple(tensor.shape), tensor.detach()
        )
        for name, tensor in tensors.items()
    ]
