"""A checkpoint's tensors, by name. What a matrix's tensors are says how it is quantised, whatever config.json lists."""

import math
import re
from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor

from ...protocol.errors import ConfigError
from ...protocol.quantization import FP4_GROUP, FP8_BLOCK
from .files import DAMAGED, FileTensor
from .quantised import FP8_BY_BLOCK, FP8_BY_ROW, NVFP4, Quantised, Scheme
from .rounding import rounding_for
from .stored import MatrixSource, Stored
from .unread_tensors import refuse_peft_names

# Of a multimodal checkpoint we read the text model, under the names that it would have by itself.
TEXT_PREFIX = re.compile(r"^(model\.)?language_model\.")
FLOATS = "BF16", "F16", "F32", "F64"


class Weights:
    def __init__(
        self,
        tensors: Iterable[FileTensor],
        dtype: torch.dtype,
        report: Callable[[int, int], None],
        rounding: str | None = None,
    ) -> None:
        """`report` hears how many matrices have been read, and how many have been asked for.

        `rounding` is the `quantization` option.
        """
        self._dtype = dtype
        self._report = report
        self._rounding = rounding
        self._entries = {TEXT_PREFIX.sub(r"\1", tensor.name): tensor for tensor in tensors}
        self._wanted = set[str]()  # tensors of any kind
        self._matrices_asked = set[tuple[str, int]]()  # by name, and place in a stack
        self._matrices_read = set[tuple[str, int]]()

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    @property
    def unread(self) -> dict[str, FileTensor]:
        """The tensors that nobody has asked for."""
        return {name: entry for name, entry in self._entries.items() if name not in self._wanted}

    def tensor(self, name: str, size: int) -> Tensor:
        """Of one dimension, as it is in the file."""
        return self._entry(name, size).read()

    def matrix(self, name: str, outputs: int, inputs: int) -> Stored:
        return Stored.of(self._source(name, outputs, inputs), self._dtype)

    def stack(self, name: str, count: int, outputs: int, inputs: int) -> Callable[[int], Stored]:
        """Each matrix of a tensor that has `count` of them."""
        return lambda at: Stored.of(self._source(name, outputs, inputs, count, at), self._dtype)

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
        stacked = (count,) if count else ()
        index = (at,) if count else ()
        entry = self._entry(name)
        scheme: Scheme | None = None
        read: Callable[[slice, slice], Tensor | Quantised] = partial(entry.read, *index)
        if entry.dtype == "U8" and not count and f"{name}_scale_2" in self:
            scales = self._entry(f"{name}_scale", outputs, inputs // FP4_GROUP)
            factor = self._entry(f"{name}_scale_2")
            if scales.dtype != "F8_E4M3" or math.prod(factor.shape) != 1 or inputs % FP4_GROUP:
                raise ConfigError(f"{entry} is not NVFP4, with an fp8 scale for every {FP4_GROUP} and one for all")
            scheme = NVFP4
            read = partial(_read_nvfp4, entry, scales, factor)
        elif entry.dtype == "F8_E4M3":
            scales = self._entry(f"{name}_scale_inv" if f"{name}_scale_inv" in self else f"{name}_scale")
            grid = _grid(scales, scales.shape[len(index) :], outputs, inputs)
            scheme = FP8_BY_BLOCK if grid[1] > 1 else FP8_BY_ROW
            read = partial(_read_fp8, scheme, entry, scales, grid, index)
        elif entry.dtype not in FLOATS:
            raise ConfigError(f"{entry} is quantised ({entry.dtype}), but not as NVFP4 or fp8; use a 16-bit checkpoint")
        self._entry(name, *stacked, outputs, inputs // (scheme.codes.per_byte if scheme else 1))
        self._matrices_asked.add((name, at))

        def counted(rows: slice, columns: slice) -> Tensor | Quantised:
            self._matrices_read.add((name, at))
            self._report(len(self._matrices_read), len(self._matrices_asked))
            return read(rows, columns)

        return MatrixSource(outputs, inputs, scheme, counted, rounding_for(self._rounding, name, inputs))


def _read_nvfp4(entry: FileTensor, scales: FileTensor, factor: FileTensor, rows: slice, columns: slice) -> Quantised:
    codes = entry.read(rows, slice(columns.start // 2, columns.stop // 2))
    group_scales = scales.read(rows, slice(columns.start // FP4_GROUP, columns.stop // FP4_GROUP))
    return Quantised(NVFP4, codes, group_scales, factor.read().float().reshape(1, 1).expand(len(codes), 1))


def _grid(scales: FileTensor, shape: tuple[int, ...], outputs: int, inputs: int) -> tuple[int, int]:
    """How many scales an fp8 matrix has, down and across. Writers differ in the dimensions of size 1 that they add."""
    for grid in [(1, 1), (outputs, 1), (-(-outputs // FP8_BLOCK), -(-inputs // FP8_BLOCK))]:
        if scales.dtype in FLOATS and [n for n in shape if n > 1] == [n for n in grid if n > 1]:
            return grid
    raise ConfigError(
        f"{scales} is {scales.dtype} of shape {list(scales.shape)}; an fp8 matrix of {outputs} by {inputs} needs a "
        f"floating-point scale for all of it, for each row, or for each block of {FP8_BLOCK} by {FP8_BLOCK}"
    )


def _read_fp8(
    scheme: Scheme,
    entry: FileTensor,
    scales: FileTensor,
    grid: tuple[int, int],
    index: tuple[int, ...],
    rows: slice,
    columns: slice,
) -> Quantised:
    outputs = entry.shape[-2]
    height = 1 if grid[0] == outputs else outputs if grid[0] == 1 else FP8_BLOCK
    groups = slice(columns.start // scheme.group, -(-columns.stop // scheme.group))
    row_scales = scales.read()[index].float().reshape(grid)[torch.arange(outputs)[rows] // height, groups]
    return Quantised(scheme, entry.read(*index, rows, columns), row_scales, torch.ones(len(row_scales), 1))
