"""How a checkpoint declares that it is quantised."""

from typing import Literal

from msgspec import Struct

FP8_BLOCK = 128  # in an fp8 checkpoint, each square of this many weights a side has a scale
FP4_GROUP = 16  # and in NVFP4, each run of this many in a row
MXFP4_GROUP = 32
SMALLEST_GROUP = 16  # a step of a tensor core


class IntegerScheme(Struct, frozen=True):
    bits: int
    group: int | None  # weights to a scale, or None for a whole row
    symmetric: bool


QuantizationScheme = Literal["nvfp4", "mxfp4", "fp8_by_block", "fp8_by_row"] | IntegerScheme
Packing = Literal["awq", "gptq", "gptq_v2"]


class Quantization(Struct, frozen=True):
    """Which of the schemes a real matrix has follows from its tensors. Only dummy weights go by the modules' names."""

    scheme: QuantizationScheme | None  # None if it goes by module
    excluded: tuple[str, ...] = ()  # regular expressions for the names of modules
    by_module: tuple[tuple[str, QuantizationScheme], ...] = ()  # a module's scheme holds for all that is in it
    other_schemes: tuple[QuantizationScheme, ...] = ()  # which some modules have in place of `scheme`
    packing: Packing | None = None  # of `qweight` and `qzeros`, which the tensors themselves do not show

    @property
    def schemes(self) -> tuple[QuantizationScheme, ...]:
        listed = self.scheme, *self.other_schemes, *(scheme for _, scheme in self.by_module)
        return tuple(dict.fromkeys(filter(None, listed)))
