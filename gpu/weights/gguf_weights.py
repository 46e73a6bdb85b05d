"""A GGUF file's tensors, under the names and in the layout that a Hugging Face checkpoint has."""

import logging
import re
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ...protocol.errors import ConfigError
from ...protocol.gguf_header import GgufTensor, damaged
from .gguf_tensors import is_converted, matrix_source
from .quantised import Quantised, unpack
from .rounding import rounding_for
from .stored import Stored
from .tensors import Weights

log = logging.getLogger("actors_engine")

NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
ANY_LAYER = "*"
ANY_EXPERT = "{expert}"


class GgufNames:
    """Translates the names of tensors, by a family's table.

    In the table, * stands for a layer's number. A name with {expert} in it stands for all matrices of a stack. A name
    without .weight or .bias stands for both.
    """

    def __init__(self, table: Mapping[str, str]) -> None:
        self._to_checkpoint = table
        self._to_gguf = {name: gguf_name for gguf_name, name in table.items()}

    def in_checkpoint(self, gguf_name: str) -> str | None:
        return _translate(gguf_name, self._to_checkpoint)

    def in_gguf(self, name: str) -> str:
        any_expert = re.sub(r"(?<=\.experts\.)\d+", ANY_EXPERT, name)
        return _translate(any_expert, self._to_gguf) or name


def _translate(name: str, table: Mapping[str, str]) -> str | None:
    layer = NUMBER.search(name)
    pattern = NUMBER.sub(ANY_LAYER, name, count=1)
    module, _, suffix = pattern.rpartition(".")
    if pattern in table:
        translated = table[pattern]
    elif module in table and suffix in ("weight", "bias"):
        translated = f"{table[module]}.{suffix}"
    else:
        return None
    return translated.replace(ANY_LAYER, layer[0]) if layer else translated


class GgufEntry(NamedTuple):
    origin: GgufTensor
    value: Tensor | Stored  # vectors are small, and are read at once

    def take_rows(self, rows: Tensor | slice) -> "GgufEntry":
        return self._replace(value=self.value[rows])


class GgufWeights(Weights):
    """Once it is made, the family rearranges `entries` where the file's layout differs from its own."""

    def __init__(
        self,
        tensors: Iterable[GgufTensor],
        names: GgufNames,
        dtype: torch.dtype,
        report: Callable[[int, int], None],
        rounding: str | None,
    ) -> None:
        super().__init__((), dtype, report, rounding)
        self.entries: dict[str, GgufEntry] = {}
        self._names = names
        self._converted: dict[GgufTensor, int] = {}  # with the bytes that each will take
        for tensor in tensors:
            name = names.in_checkpoint(tensor.name)
            if name is None:
                raise unused_tensor(str(tensor))
            if len(tensor.shape) == 1:
                self.entries[name] = GgufEntry(tensor, _read_vectors(tensor, dtype)[0])
            elif ANY_EXPERT in name and name.endswith(".bias"):
                for expert, bias in enumerate(_read_vectors(tensor, dtype)):
                    self.entries[name.replace(ANY_EXPERT, str(expert))] = GgufEntry(tensor, bias)
            else:
                self._add_matrices(name, tensor)

    def __contains__(self, name: str) -> bool:
        return name in self.entries

    def tensor(self, name: str, *shape: int) -> Tensor:
        value = self._take(name, *shape)
        assert isinstance(value, Tensor)
        return value

    def matrix(self, name: str, outputs: int, inputs: int) -> Stored:
        value = self._take(name, outputs, inputs)
        assert isinstance(value, Stored)
        return value

    def entry(self, name: str, *shape: int) -> GgufEntry:
        if name not in self.entries:
            raise ConfigError(f"the GGUF file lacks the tensor {self._names.in_gguf(name)}; download it again")
        entry = self.entries[name]
        if tuple(entry.value.shape) != shape:
            cause = f"the shape {list(entry.origin.shape)} of the tensor {entry.origin.name} does not fit its keys"
            raise damaged(entry.origin.file, cause)
        return entry

    def account_for_tensors(self, model: str, is_idle: Callable[[str], bool]) -> None:
        """Call it once a whole model has asked for its tensors. A converter writes none that its model does without."""
        for name, entry in self.entries.items():
            if name not in self._wanted and not is_idle(name):
                raise unused_tensor(str(entry.origin))
        if self._converted:
            log.warning(
                "%s has tensors in %s, for which there are no kernels. They are converted, and take %s of memory "
                "instead of %s; a Q4_K_M file would stay packed",
                model,
                ", ".join(sorted({tensor.type for tensor in self._converted})),
                _with_unit(sum(self._converted.values())),
                _with_unit(sum(tensor.nbytes for tensor in self._converted)),
            )

    def _take(self, name: str, *shape: int) -> Tensor | Stored:
        entry = self.entry(name, *shape)
        self._wanted.add(name)
        if len(shape) > 1:
            self._matrices_asked.add((entry.origin.name, 0))
        return entry.value

    def _add_matrices(self, name: str, tensor: GgufTensor) -> None:
        source = matrix_source(tensor)

        def counted(rows: slice, columns: slice) -> Tensor | Quantised:
            self._matrices_read.add((tensor.name, 0))
            self._report(len(self._matrices_read), len(self._matrices_asked | self._matrices_read))
            return source.read(rows, columns)

        rounding = rounding_for(self._rounding, name, source.inputs)
        stored = Stored.of(source._replace(read=counted, rounding=rounding), self._dtype)
        if is_converted(tensor.type):
            self._converted[tensor] = stored.nbytes
        if ANY_EXPERT not in name:
            self.entries[name] = GgufEntry(tensor, stored)
            return
        rows = tensor.shape[-2]
        for expert in range(source.outputs // rows):
            matrix = stored[expert * rows : (expert + 1) * rows]
            self.entries[name.replace(ANY_EXPERT, str(expert))] = GgufEntry(tensor, matrix)


def unused_tensor(description: str) -> ConfigError:
    return ConfigError(f"{description} has no place in this architecture as we compute it; use another file")


def _read_vectors(tensor: GgufTensor, dtype: torch.dtype) -> Tensor:
    vectors = unpack(Stored.of(matrix_source(tensor), dtype).read()).float()
    if not vectors.isfinite().all():
        raise damaged(tensor.file, f"the tensor {tensor.name} has a value that is not a number")
    if tensor.name.endswith("norm.weight") and not vectors.any():  # as after a download that only reserved the space
        raise damaged(tensor.file, f"the tensor {tensor.name} is all zeros")
    return vectors


def _with_unit(nbytes: int) -> str:
    unit, size = ("GB", 1e9) if nbytes >= 1e9 else ("MB", 1e6) if nbytes >= 1e6 else ("kB", 1e3)
    return f"{nbytes / size:.1f} {unit}"
