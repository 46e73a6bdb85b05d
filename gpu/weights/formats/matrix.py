"""What a format's reader is given, and what it returns."""

from collections.abc import Callable, Collection, Container
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ....protocol.errors import ConfigError
from ..files import DAMAGED, FileTensor
from ..quantised import Quantised, Scheme

FLOATS = "BF16", "F16", "F32", "F64"
SCALE_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


class MatrixReader(NamedTuple):
    scheme: Scheme | None
    read: Callable[[slice, slice], Tensor | Quantised]  # as `MatrixSource.read`


@dataclass(frozen=True)
class WantedMatrix:
    """A matrix that a layer asks for, and the checkpoint in which to find its tensors."""

    name: str  # that it has when it is not quantised
    outputs: int
    inputs: int
    stack_shape: tuple[int, ...]  # both are empty unless its tensors hold several matrices
    stack_index: tuple[int, ...]
    names: Container[str]
    find: Callable[..., FileTensor]  # by name and shape

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")

    def tensor(self, name: str, dtypes: Collection[str], *shape: int) -> FileTensor:
        """Without a shape, any will do."""
        entry = self.find(name)
        if entry.dtype not in dtypes:
            raise ConfigError(f"{entry} is {entry.dtype}, but its format needs {' or '.join(dtypes)}: {DAMAGED}")
        return self.find(name, *self.stack_shape, *shape) if shape else entry


def finite(scales: Tensor, entry: FileTensor) -> Tensor:
    if not scales.isfinite().all():
        raise ConfigError(f"{entry} gives scales that are not finite: {DAMAGED}")
    return scales


def parts(size: int, part: int) -> int:
    """How many parts it takes to cover a size."""
    return -(-size // part)


def covering(span: slice, part: int) -> slice:
    """The parts that cover a span."""
    return slice(span.start // part, parts(span.stop, part))
