"""The header of a GGUF file: its keys, and where its tensors are.

The `gguf` package's reader takes seconds for a large vocabulary, cannot read the start of a download, and does not say
where a file is damaged. It still supplies the tensor types.
"""

import math
import mmap
import os
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .errors import ConfigError

MAGIC = b"GGUF"
OLDER_MAGICS = b"lmgg", b"fmgg", b"tjgg"
VERSIONS = 2, 3
DEFAULT_ALIGNMENT = 32
MAX_HEADER_BYTES = 2**28
# A damaged count would otherwise turn the weights behind the header into gigabytes of Python objects.
MAX_ENTRIES = 2**16  # keys, and tensors
MAX_ARRAY_VALUES = 2**22  # of all arrays together; a vocabulary needs about five for each token
MAX_NAME_BYTES = 2**16
MAX_DIMENSIONS = 4
# The types of values, by their numbers. Those of a fixed size have their format for `struct`.
NUMBER_FORMATS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
STRING = 8
ARRAY = 9
STRING_LENGTH = struct.Struct("<Q")


class GgufTensor(NamedTuple):
    file: str
    name: str
    type: str  # such as "Q4_K"
    shape: tuple[int, ...]  # in torch's order
    offset: int  # in the file
    nbytes: int

    def __str__(self) -> str:
        return f"tensor {self.name} in {Path(self.file).name}"


class StringArray(NamedTuple):
    """It is decoded on request, since only the tokenizer needs the long ones."""

    data: bytes

    def decode(self) -> list[str]:
        return [text.decode(errors="replace") for text in self._encoded()]

    def _encoded(self) -> Iterator[bytes]:
        position = 0
        while position < len(self.data):
            start = position + STRING_LENGTH.size
            position = start + STRING_LENGTH.unpack_from(self.data, position)[0]
            yield self.data[start:position]


class GgufHeader(NamedTuple):
    file: str
    keys: dict[str, Any]
    tensors: dict[str, GgufTensor]

    def get(self, key: str, kind: type, default: Any = None) -> Any:
        value = self.keys.get(key, default)
        if value is not default and not isinstance(value, kind):
            raise damaged(self.file, f"its key {key} has the wrong type")
        return value


class HeaderCutOffError(ConfigError):
    """The data ends before the header does."""


def damaged(file: str, cause: str) -> ConfigError:
    return ConfigError(f"{file} is damaged: {cause}; download it again")


def read_header(file: str) -> GgufHeader:
    """It also checks that the file is long enough for its tensors."""
    try:
        with open(file, "rb") as source:
            if not (size := os.fstat(source.fileno()).st_size):
                raise ConfigError(f"{file} is empty; download it again")
            with mmap.mmap(source.fileno(), 0, access=mmap.ACCESS_READ) as data:
                header = parse_header(file, data)
    except OSError as error:
        raise ConfigError(f"cannot read {file}: {error.strerror}") from None
    needed = max((tensor.offset + tensor.nbytes for tensor in header.tensors.values()), default=0)
    if size < needed:
        raise ConfigError(f"{file} is cut off: it has {size:,} of its {needed:,} bytes; download it again")
    return header


def parse_header(file: str, data: bytes | mmap.mmap) -> GgufHeader:
    """`data` is the file, or its start."""
    _check_magic(file, data[:64])
    reader = _HeaderReader(file, data, position=len(MAGIC))
    version = reader.number("I")
    if version not in VERSIONS:
        kind = "is big-endian" if version >> 24 in VERSIONS else f"has version {version} of the GGUF format"
        raise ConfigError(f"{file} {kind}, which is not supported; use a little-endian file of version 2 or 3")
    tensor_count = reader.count(MAX_ENTRIES)
    key_count = reader.count(MAX_ENTRIES)

    header = GgufHeader(file, {}, {})
    for _ in range(key_count):
        key = reader.name()
        if key in header.keys:
            raise damaged(file, f"it has the key {key} twice")
        header.keys[key] = reader.value(key)
    tensors = [reader.tensor() for _ in range(tensor_count)]

    alignment = header.get("general.alignment", int, DEFAULT_ALIGNMENT)
    if alignment < 1 or alignment.bit_count() != 1:
        raise damaged(file, f"its general.alignment is {alignment}")
    data_start = _round_up(reader.position, alignment)
    # Tensors lie end to end, so a wrong offset, shape or type shows as a gap or an overlap.
    expected_offset = 0
    for tensor in sorted(tensors, key=lambda tensor: tensor.offset):
        if tensor.name in header.tensors:
            raise damaged(file, f"it has the tensor {tensor.name} twice")
        if tensor.offset != expected_offset:
            raise damaged(file, f"the tensor {tensor.name} does not begin where the one before it ends")
        expected_offset = _round_up(tensor.offset + tensor.nbytes, alignment)
        header.tensors[tensor.name] = tensor._replace(offset=data_start + tensor.offset)
    return header


def join_shards(shards: Sequence[GgufHeader]) -> GgufHeader:
    """The first shard has the model's keys, and each has some of its tensors."""
    first = shards[0]
    tensors = {}
    for index, shard in enumerate(shards):
        number = shard.get("split.no", int, 0) + 1
        count = shard.get("split.count", int, 0) or 1
        if (number, count) != (index + 1, len(shards)):
            raise ConfigError(
                f"{shard.file} is shard {number} of {count}, but its name says otherwise; "
                f"put all shards into one folder, with names that end like -{number:05}-of-{count:05}.gguf"
            )
        tensors.update(shard.tensors)
    listed = sum(len(shard.tensors) for shard in shards)
    if {listed} != {len(tensors), *(shard.get("split.tensors.count", int, listed) for shard in shards)}:
        raise ConfigError(f"the shards beside {first.file} do not belong together; download them all again")
    return first._replace(tensors=tensors)


def _check_magic(file: str, start: bytes) -> None:
    if start.startswith(OLDER_MAGICS):
        raise ConfigError(f"{file} is in the old GGML format; use a GGUF file")
    if start.startswith(b"version https://git-lfs"):
        raise ConfigError(f"{file} is only Git LFS's pointer to a file; fetch that with `git lfs pull`")
    if not MAGIC.startswith(start[: len(MAGIC)]):
        raise ConfigError(f"{file} is not a GGUF file, as it begins with {start[:16]!r}; download it again")


def _round_up(position: int, alignment: int) -> int:
    return -(-position // alignment) * alignment


class _HeaderReader:
    def __init__(self, file: str, data: bytes | mmap.mmap, position: int) -> None:
        self._file = file
        self._data = data
        self._array_values_left = MAX_ARRAY_VALUES
        self.position = position

    def number(self, code: str) -> Any:
        return self._numbers(code, 1)[0]

    def count(self, limit: int) -> int:
        count: int = self.number("Q")
        if count > limit:
            raise damaged(self._file, f"its header has the length {count:,} before byte {self.position:,}")
        return count

    def name(self) -> str:
        name = self._string(MAX_NAME_BYTES)
        if not name or not name.isprintable():
            raise damaged(self._file, f"its header has an unreadable name before byte {self.position:,}")
        return name

    def value(self, key: str) -> Any:
        kind = self.number("I")
        if kind == STRING:
            return self._string(MAX_HEADER_BYTES)
        if kind != ARRAY:
            code = self._number_format(kind, key)
            return _shortest_float32(self.number(code)) if code == "f" else self.number(code)
        kind = self.number("I")
        count = self.count(self._array_values_left)
        self._array_values_left -= count
        if kind == STRING:
            return self._string_array(count)
        return list(self._numbers(self._number_format(kind, key), count))

    def tensor(self) -> GgufTensor:
        """Its offset counts from the first tensor."""
        from gguf import GGML_QUANT_SIZES, GGMLQuantizationType  # with numpy, which other checkpoints do without

        name = self.name()
        dimensions = self.number("I")
        if not 1 <= dimensions <= MAX_DIMENSIONS:
            raise damaged(self._file, f"the tensor {name} has {dimensions} dimensions")
        shape = self._numbers("Q", dimensions)[::-1]
        type_number = self.number("I")
        if type_number not in GGML_QUANT_SIZES:
            raise ConfigError(
                f"tensor {name} in {self._file} has the unknown type {type_number}; "
                "use a file of a type that llama.cpp writes today, such as Q4_K_M"
            )
        kind = GGMLQuantizationType(type_number)
        block_weights, block_bytes = GGML_QUANT_SIZES[kind]
        if not all(shape) or shape[-1] % block_weights:
            raise damaged(self._file, f"the {kind.name} tensor {name} has the shape {list(shape)}")
        nbytes = math.prod(shape) // block_weights * block_bytes
        return GgufTensor(self._file, name, kind.name, shape, self.number("Q"), nbytes)

    def _number_format(self, kind: int, key: str) -> str:
        if kind not in NUMBER_FORMATS:
            raise damaged(self._file, f"its key {key} has a value of the unknown type {kind}")
        return NUMBER_FORMATS[kind]

    def _numbers(self, code: str, count: int) -> tuple[Any, ...]:
        return struct.unpack(f"<{count}{code}", self._take(count * struct.calcsize(f"<{code}")))

    def _string(self, limit: int) -> str:
        return self._take(self.count(limit)).decode(errors="replace")

    def _string_array(self, count: int) -> StringArray:
        end = self.position
        try:
            for _ in range(count):
                end += STRING_LENGTH.size + STRING_LENGTH.unpack_from(self._data, end)[0]
        except (struct.error, OverflowError):
            end += STRING_LENGTH.size  # which is beyond the data
        return StringArray(self._take(end - self.position))

    def _take(self, size: int) -> bytes:
        start = self.position
        self.position += size
        if self.position > MAX_HEADER_BYTES:
            raise damaged(self._file, f"its header has an impossible length after byte {start:,}")
        if self.position > len(self._data):
            raise HeaderCutOffError(f"{self._file} is cut off or damaged within its header; download it again")
        return self._data[start : self.position]


def _shortest_float32(value: float) -> float:
    """The number that the model's config had before it was rounded, such as 1e-05 for 9.99999974e-06."""
    import numpy as np

    return float(str(np.float32(value)))
