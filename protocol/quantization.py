"""How a checkpoint declares that it is quantised."""

from typing import Literal

from msgspec import Struct

FP8_BLOCK = 128  # in an fp8 checkpoint, each square of this many weights a side has a scale
FP4_GROUP = 16  # and in NVFP4, each run of this many in a row
QuantizationScheme = Literal["nvfp4", "fp8_by_block", "fp8_by_row"]


class Quantization(Struct, frozen=True):
    """Only dummy weights go by this. The format of a real matrix follows from its tensors."""

    scheme: QuantizationScheme | None  # None if it goes by module
    excluded: tuple[str, ...] = ()  # regular expressions for the names of modules
    by_module: tuple[tuple[str, QuantizationScheme], ...] = ()  # a module's scheme holds for all that is in it
