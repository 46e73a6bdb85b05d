"""A checkpoint's tensors, by name."""

import copy
import re
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from ...protocol.errors import ConfigError
from ...protocol.quantization import Quantization
from .files import DAMAGED, FileTensor
from .formats.choice import codes_name, reader_for
from .formats.matrix import WantedMatrix
from .quantised import Quantised, unpack
from .rounding import rounding_for
from .stored import MatrixSource, Stored
from .unread_tensors import refuse_peft_names

# Of a multimodal checkpoint we read the text model, under the names that it would have by itself.
TEXT_PREFIX = re.compile(r"^(model\.)?(?:language|text)_model\.")


def wrapped_names(name: str) -> tuple[str, ...]:
    """The names that a module of the text model may have: by itself, and in each layout of a wrapper."""
    nested = (re.sub(r"^model\.", f"model.{part}.", name) for part in ("language_model", "text_model"))
    return name, f"language_model.{name}", *nested


def text_model_name(tensor: FileTensor) -> str:
    name = tensor.name.replace("language_model.model.blocks.", "model.layers.")  # as transformers saves Kimi K2.5
    return TEXT_PREFIX.sub(r"\1", name)


class Weights:
    def __init__(
        self,
        tensors: Iterable[FileTensor],
        dtype: torch.dtype,
        report: Callable[[int, int], None],
        rounding: str | None = None,
        declared: Quantization | None = None,
        name_of: Callable[[FileTensor], str] = text_model_name,
    ) -> None:
        """`report` hears how many matrices have been read, and how many have been asked for.

        `rounding` is the `quantization` option, and `declared` what the checkpoint says of itself.
        """
        self._dtype = dtype
        self._report = report
        self._rounding = rounding
        self._declared = declared
        self._entries = {name_of(tensor): tensor for tensor in tensors}
        self._wanted = set[str]()  # tensors of any kind
        self._matrices_asked = set[tuple[str, int]]()  # by name, and place in a stack
        self._matrices_read = set[tuple[str, int]]()

    def __contains__(self, name: str) -> bool:
        return codes_name(name, self._entries) is not None

    @property
    def unread(self) -> dict[str, FileTensor]:
        """The tensors that nobody has asked for."""
        return {name: entry for name, entry in self._entries.items() if name not in self._wanted}

    def unrounded(self) -> "Weights":
        """The same, for matrices to which the `quantization` option does not apply."""
        view = copy.copy(self)
        view._rounding = None
        return view

    def shape(self, name: str) -> tuple[int, ...]:
        """As it is stored. It is empty if there is no such tensor."""
        return self._entries[name].shape if name in self._entries else ()

    def tensor(self, name: str, *shape: int) -> Tensor:
        """A small one that no matmul reads, as it is in the file."""
        return self._entry(name, *shape).read().clone()

    def matrix(self, name: str, outputs: int, inputs: int) -> Stored:
        return Stored.of(self._source(name, outputs, inputs), self._dtype)

    def stack(
        self, name: str, count: int, outputs: int, inputs: int, *, transposed: bool = False
    ) -> Callable[[int], Stored]:
        """Each matrix of a tensor that has `count` of them. With `transposed`, each is stored as [inputs, outputs]."""
        source = self._transposed_source if transposed else self._source
        return lambda at: Stored.of(source(name, outputs, inputs, count, at), self._dtype)

    def _transposed_source(self, name: str, outputs: int, inputs: int, count: int, at: int) -> MatrixSource:
        source = self._source(name, inputs, outputs, count, at)
        if source.scheme:
            raise ConfigError(
                f"tensor {name} is quantised as [inputs, outputs], which is not supported; "
                "use a checkpoint in MXFP4 or in 16 bits"
            )

        def read(rows: slice, columns: slice) -> Tensor:
            return unpack(source.read(columns, rows)).T.contiguous()

        return MatrixSource(outputs, inputs, None, read, rounding_for(self._rounding, name, inputs))

    def _entry(self, name: str, *shape: int) -> FileTensor:
        if not (entry := self._entries.get(name)):
            refuse_peft_names("the checkpoint", self._entries)
            raise ConfigError(f"tensor {name} is missing: {DAMAGED}")
        self._wanted.add(name)
        if shape and entry.shape != shape:
            raise ConfigError(
                f"{entry} has shape {list(entry.shape)}, but config.json implies {list(shape)}; "
                "use the config.json that belongs to these weights"
            )
        return entry

    def _source(self, name: str, outputs: int, inputs: int, count: int = 0, at: int = 0) -> MatrixSource:
        """With a `count`, it is the matrix `at` that place in a stack."""
        stack_shape = (count,) if count else ()
        stack_index = (at,) if count else ()
        wanted = WantedMatrix(name, outputs, inputs, stack_shape, stack_index, self._entries, self._entry)
        scheme, read = reader_for(wanted, self._declared)
        self._matrices_asked.add((name, at))

        def counted(rows: slice, columns: slice) -> Tensor | Quantised:
            self._matrices_read.add((name, at))
            self._report(len(self._matrices_read), len(self._matrices_asked))
            return read(rows, columns)

        return MatrixSource(outputs, inputs, scheme, counted, rounding_for(self._rounding, name, inputs))
