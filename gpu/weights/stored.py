"""A matrix that has not been read yet. It can be cut, joined and weighed; only what is left of it is ever read."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .quantised import INT8, WHOLE_ROW, Quantised, Scheme, Weight, join, to_int8, unpack

Index = slice | Tensor


class MatrixSource(NamedTuple):
    """A matrix as a checkpoint has it."""

    outputs: int
    inputs: int
    scheme: Scheme | None
    read: Callable[[slice, slice], Weight]  # rows, and columns that begin with a group


@dataclass(frozen=True, eq=False)
class Stored:
    sources: tuple[MatrixSource, ...]
    rows: NDArray[np.int64]  # counted through all the sources, one after the other
    columns: range
    dtype: torch.dtype  # in which it is held unless it is quantised
    int8: bool  # whether it is to be quantised, unless it is already
    unpacked: bool = False
    transposed: bool = False

    @staticmethod
    def of(source: MatrixSource, dtype: torch.dtype, int8: bool = False) -> "Stored":
        return Stored((source,), np.arange(source.outputs), range(source.inputs), dtype, int8)

    @staticmethod
    def cat(*parts: "Stored") -> "Stored":
        """The rows of each part in turn."""
        sources = list[MatrixSource]()
        rows = []
        for part in parts:
            assert part.columns == parts[0].columns and not part.transposed
            rows.append(part.rows + sum(source.outputs for source in sources))
            sources += part.sources
        return replace(parts[0], sources=tuple(sources), rows=np.concatenate(rows))

    def __getitem__(self, index: Index | tuple[Index, slice]) -> "Stored":
        """Any rows, in any order, and adjacent columns."""
        rows, columns = index if isinstance(index, tuple) else (index, slice(None))
        assert not self.transposed and columns.step is None
        picked = self.rows[rows if isinstance(rows, slice) else rows.numpy()]
        return replace(self, rows=picked, columns=self.columns[columns])

    @property
    def plain(self) -> "Stored":
        """To be held in `dtype`, whatever the checkpoint and the options say."""
        return replace(self, unpacked=True)

    @property
    def T(self) -> "Stored":
        """Plain, since groups run along the rows. It cannot be cut any further."""
        return replace(self, unpacked=True, transposed=True)

    @property
    def shape(self) -> tuple[int, int]:
        return (len(self.columns), len(self.rows)) if self.transposed else (len(self.rows), len(self.columns))

    @property
    def scheme(self) -> Scheme | None:
        """Of the weight that `read` will return."""
        whole = self._uncut_scheme
        return whole.cut(self.columns.start, self.columns.stop) if whole else None

    @property
    def nbytes(self) -> int:
        """Once packed, but for the kernels' padding."""
        outputs, inputs = self.shape
        return scheme.nbytes(outputs, inputs) if (scheme := self.scheme) else outputs * inputs * self.dtype.itemsize

    def read(self) -> Weight:
        # Whole groups are read and quantised, so that a weight does not depend on where the matrix is cut.
        schemes = self._uncut_scheme, *(source.scheme for source in self.sources)
        step = max((scheme.group for scheme in schemes if scheme and scheme.group != WHOLE_ROW), default=1)
        first = self.columns.start // step * step
        end = min(-(-self.columns.stop // step) * step, self.sources[0].inputs)
        weight = join(list(self._read_runs(slice(first, end))))
        if self._uncut_scheme == INT8:
            weight = to_int8(unpack(weight))
        start = self.columns.start - first
        stop = self.columns.stop - first
        if isinstance(weight, Quantised) and (scheme := self.scheme):
            return weight.columns(start, stop, scheme)
        plain = unpack(weight)[:, start:stop]
        return plain.T if self.transposed else plain

    @property
    def _uncut_scheme(self) -> Scheme | None:
        schemes = {source.scheme for source in self.sources}
        common = schemes.pop() if len(schemes) == 1 else None
        return None if self.unpacked else common or (INT8 if self.int8 else None)

    def _read_runs(self, columns: slice) -> Iterator[Weight]:
        """A run is neighbouring rows that come from one source. It is read from its lowest row to its highest."""
        first_rows = np.cumsum([0, *(source.outputs for source in self.sources)])
        source_of_row = np.searchsorted(first_rows, self.rows, "right") - 1
        for run in np.split(np.arange(len(self.rows)), np.flatnonzero(np.diff(source_of_row)) + 1):
            source = source_of_row[run[0]]
            rows = self.rows[run] - first_rows[source]
            span = self.sources[source].read(slice(int(rows.min()), int(rows.max()) + 1), columns)
            yield span if (np.diff(rows) == 1).all() else span[torch.from_numpy(rows - rows.min())]


Packable = Stored | Weight


def read(weight: Packable) -> Weight:
    return weight.read() if isinstance(weight, Stored) else weight
