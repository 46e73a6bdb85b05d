"""A matrix that has not been read yet. It can be cut, joined and weighed; only what is left of it is ever read."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...protocol.adapters import ProjectionShape
from .quantised import Quantised, Scheme, Weight, join, unpack
from .rounding import quantise

Index = slice | Tensor


class MatrixSource(NamedTuple):
    """A matrix as a checkpoint has it."""

    outputs: int
    inputs: int
    scheme: Scheme | None
    read: Callable[[slice, slice], Tensor | Quantised]  # rows, and columns from a multiple of the scheme's period
    rounding: Scheme | None = None  # to which it is quantised as it is read, unless it is quantised already


@dataclass(frozen=True, eq=False)
class Stored:
    sources: tuple[MatrixSource, ...]
    rows: NDArray[np.int64]  # counted through all the sources, one after the other
    columns: range
    dtype: torch.dtype  # in which it is held unless it is quantised
    unpacked: bool = False
    transposed: bool = False
    # For adapters: the projections that it was cut from, if it has been `named`, and its rows as counted through them.
    projections: tuple[ProjectionShape, ...] = ()
    projection_rows: NDArray[np.int64] = field(default_factory=lambda: np.arange(0))

    @staticmethod
    def of(source: MatrixSource, dtype: torch.dtype) -> "Stored":
        return Stored((source,), np.arange(source.outputs), range(source.inputs), dtype)

    @staticmethod
    def cat(*parts: "Stored") -> "Stored":
        """The rows of each part in turn."""
        sources = list[MatrixSource]()
        rows = []
        for part in parts:
            assert part.columns == parts[0].columns and not part.transposed
            rows.append(part.rows + sum(source.outputs for source in sources))
            sources += part.sources
        joined = replace(parts[0], sources=tuple(sources), rows=np.concatenate(rows), projections=())
        if not all(part.projections for part in parts):
            return joined
        projections = list[ProjectionShape]()
        projection_rows = []
        for part in parts:
            projection_rows.append(part.projection_rows + sum(projection.outputs for projection in projections))
            projections += part.projections
        return replace(joined, projections=tuple(projections), projection_rows=np.concatenate(projection_rows))

    def named(self, name: str) -> "Stored":
        """Marks a whole matrix as this projection. A GGUF file's sources have their rows in another order."""
        return replace(
            self, projections=(ProjectionShape(name, *self.shape),), projection_rows=np.arange(len(self.rows))
        )

    def by_projection(self) -> Iterator[tuple[ProjectionShape, NDArray[np.int64]]]:
        """Each run of adjacent rows that come from one projection, numbered as they are there."""
        if self.projections and not self.transposed:
            yield from _runs(self.projections, self.projection_rows)

    def __getitem__(self, index: Index | tuple[Index, slice]) -> "Stored":
        """Any rows, in any order, and adjacent columns."""
        rows, columns = index if isinstance(index, tuple) else (index, slice(None))
        assert not self.transposed and columns.step is None
        picked = rows if isinstance(rows, slice) else rows.numpy()
        projection_rows = self.projection_rows[picked] if self.projections else self.projection_rows
        return replace(self, rows=self.rows[picked], columns=self.columns[columns], projection_rows=projection_rows)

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
    def schemes(self) -> tuple[Scheme | None, ...]:
        """Of the parts that `read` will return. None is plain."""
        return tuple(scheme for scheme, _ in self._parts())

    @property
    def nbytes(self) -> int:
        """Once packed, but for the kernels' padding."""
        inputs = len(self.columns)
        return sum(
            scheme.nbytes(rows, inputs) if scheme else rows * inputs * self.dtype.itemsize
            for scheme, rows in self._parts()
        )

    def read(self) -> Weight:
        weight = join([self._read_run(source, rows) for source, rows in _runs(self.sources, self.rows)])
        return unpack(weight).T if self.transposed else weight

    def _parts(self) -> Iterator[tuple[Scheme | None, int]]:
        """The scheme and the number of rows of each part that `read` will return."""
        for scheme, runs in groupby(_runs(self.sources, self.rows), lambda run: self._cut_scheme(run[0])):
            yield scheme, sum(len(rows) for _, rows in runs)

    def _uncut_scheme(self, source: MatrixSource) -> Scheme | None:
        return None if self.unpacked else source.scheme or source.rounding

    def _cut_scheme(self, source: MatrixSource) -> Scheme | None:
        whole = self._uncut_scheme(source)
        return whole.cut(self.columns.start, self.columns.stop) if whole else None

    def _read_run(self, source: MatrixSource, rows: NDArray[np.int64]) -> Weight:
        # Whole groups and blocks are read and rounded, so that a weight does not depend on where the matrix is cut.
        whole = source.scheme or self._uncut_scheme(source)
        step = whole.period if whole else 1
        first = self.columns.start // step * step
        end = min(-(-self.columns.stop // step) * step, source.inputs)
        span = source.read(slice(int(rows.min()), int(rows.max()) + 1), slice(first, end))
        picked = span if (np.diff(rows) == 1).all() else span[torch.from_numpy(rows - rows.min())]
        weight = quantise(picked, whole) if whole and isinstance(picked, Tensor) else picked
        start = self.columns.start - first
        stop = self.columns.stop - first
        if isinstance(weight, Quantised) and self._cut_scheme(source):
            return weight.columns(start, stop)
        return unpack(weight)[:, start:stop]


Origin = TypeVar("Origin", MatrixSource, ProjectionShape)


def _runs(origins: tuple[Origin, ...], rows: NDArray[np.int64]) -> Iterator[tuple[Origin, NDArray[np.int64]]]:
    """Each run of adjacent rows that come from one origin, numbered as they are there."""
    first_rows = np.cumsum([0, *(origin.outputs for origin in origins)])
    origin_of_row = np.searchsorted(first_rows, rows, "right") - 1
    for run in np.split(np.arange(len(origin_of_row)), np.flatnonzero(np.diff(origin_of_row)) + 1):
        origin = origin_of_row[run[0]]
        yield origins[origin], rows[run] - first_rows[origin]


Packable = Stored | Weight


def read(weight: Packable) -> Weight:
    return weight.read() if isinstance(weight, Stored) else weight
