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
# As safetensors names them.
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
BITS = {name: 8 * dtype.itemsize for name, dtype in DTYPES.items()} | {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}


class FileTensor(NamedTuple):
    """A tensor in a file's header.

    safetensors checks the header, but the values are mapped here. The library would parse the header again for each
    mapping, which is slow with 70,000 tensors in a file. Its version 0.8 also leaks 64 bytes at each read.
    """

    file: str
    name: str
    dtype: str
    shape: tuple[int, ...]
    start: int = 0  # in the file
    end: int = 0
    unpickled: Tensor | None = None  # a pickle has no header, and is read whole

    def __str__(self) -> str:
        return f"tensor {self.name} in {Path(self.file).name}"

    def read(self, *index: int | slice) -> Tensor:
        """The result may be a view of the file, so copy what you keep."""
        if self.unpickled is not None:
            return self.unpickled[index].clone(memory_format=torch.contiguous_format)
        if self.dtype not in DTYPES:
            raise ConfigError(f"{self} has the dtype {self.dtype}, which is not supported")
        if self.start == self.end:
            return torch.empty(self.shape, dtype=DTYPES[self.dtype])[index]
        return self.map_bytes().view(DTYPES[self.dtype]).view(self.shape)[index]

    def map_bytes(self) -> Tensor:
        """Mapped anew each time, so that no more of the file stays in memory than is being read."""
        try:
            storage = torch.UntypedStorage.from_file(self.file, shared=False, nbytes=self.end)
        except RuntimeError as error:
            raise ConfigError(f"cannot read {self} ({first_line(error)})") from None
        return torch.empty(0, dtype=torch.uint8).set_(storage[self.start : self.end])


def list_tensors(files: Iterable[str]) -> list[FileTensor]:
    tensors = []
    for file in files:
        tensors += _list_pickle(file) if Path(file).name == "pytorch_model.bin" else _list_safetensors(file)
    return tensors


def _list_safetensors(file: str) -> list[FileTensor]:
    """The format has the tensors lie end to end, up to the end of the file. The library refuses any other layout."""
    try:
        with safe_open(file, "pt") as shard:
            headers = [(name, shard.get_slice(name)) for name in shard.offset_keys()]
            described = [(name, header.get_dtype(), tuple(header.get_shape())) for name, header in headers]
        end = Path(file).stat().st_size
    except (SafetensorError, OSError) as error:
        raise ConfigError(f"cannot read {file} ({first_line(error)}): {DAMAGED}") from None
    tensors = []
    for name, dtype, shape in reversed(described):
        if dtype not in BITS:
            raise ConfigError(f"tensor {name} in {file} has the dtype {dtype}, which is not supported")
        start = end - math.prod(shape) * BITS[dtype] // 8
        tensors.append(FileTensor(file, name, dtype, shape, start, end))
        end = start
    return sorted(tensors, key=lambda tensor: tensor.name)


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
            file,
            str(name),
            DTYPE_NAMES.get(tensor.dtype, str(tensor.dtype)),
            tuple(tensor.shape),
            unpickled=tensor.detach(),
        )
        for name, tensor in tensors.items()
    ]
