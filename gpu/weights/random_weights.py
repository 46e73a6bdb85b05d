"""`load_format: dummy`: weights from a configuration alone, made on the device, and the same at every start."""

import math
import re
import zlib

import torch
from torch import Tensor

from ...protocol.quantization import IntegerScheme, Quantization, QuantizationScheme
from .codes import Codes
from .formats.integers import packed_scheme
from .quantised import EXPONENT, FP8, FP8_BY_BLOCK, FP8_BY_ROW, MXFP4, NVFP4, Quantised, Scheme
from .rounding import rounding_for
from .stored import MatrixSource
from .tensors import TEXT_PREFIX, Weights, wrapped_names

FLOAT_SCHEMES = {"nvfp4": NVFP4, "mxfp4": MXFP4, "fp8_by_block": FP8_BY_BLOCK, "fp8_by_row": FP8_BY_ROW}
# The standard deviation of a code's value, with all codes equally likely. FP8's are drawn to match FP4's.
SPREADS = {Codes.FP4: 3.0, Codes.FP8: 3.0, Codes.UINT4: 4.6, Codes.INT8: 74.0}
NEVER_QUANTISED = re.compile(r"embed_tokens|embeddings|lm_head|eh_proj|mtp\.fc|\.gate$")
# These are ones. Any other tensor that no matmul reads is zero.
FACTORS = re.compile(r"([nN]orm([._]?\d+|_f)?|conv(1d)?)\.weight$|layer_scalar$|router\.\w*scale$")


def scheme_for(declared: QuantizationScheme) -> Scheme:
    """The dtype of an integer checkpoint's scales shows only in its tensors, so this is the usual one."""
    return packed_scheme(declared, torch.float16) if isinstance(declared, IntegerScheme) else FLOAT_SCHEMES[declared]


class RandomWeights(Weights):
    def __init__(
        self, quantization: Quantization | None, dtype: torch.dtype, place: torch.device, rounding: str | None = None
    ) -> None:
        super().__init__((), dtype, lambda done, total: None, rounding, quantization)
        self._place = place
        self._excluded = [re.compile(pattern) for pattern in quantization.excluded] if quantization else []
        by_module = quantization.by_module if quantization else ()
        self._by_module = {TEXT_PREFIX.sub(r"\1", module): scheme for module, scheme in by_module}

    def tensor(self, name: str, *shape: int) -> Tensor:
        return torch.full(shape, float(bool(FACTORS.search(name))))

    def _declared_scheme(self, module: str) -> QuantizationScheme | None:
        declared = self._declared
        if not declared or any(pattern.match(name) for pattern in self._excluded for name in wrapped_names(module)):
            return None
        if declared.scheme:
            return None if NEVER_QUANTISED.search(module) else declared.scheme
        while module and module not in self._by_module:
            module = module.rpartition(".")[0]
        return self._by_module.get(module)

    def _source(self, name: str, outputs: int, inputs: int, count: int = 0, at: int = 0) -> MatrixSource:
        declared = self._declared_scheme(name.removesuffix(".weight"))
        scheme = scheme_for(declared).cut(0, inputs) if declared else None

        def read(rows: slice, columns: slice) -> Tensor | Quantised:
            """All of it is made, so that a part is the same however it is cut."""
            generator = torch.Generator("cuda" if self._place.type == "cuda" else "cpu")
            generator.manual_seed(zlib.crc32(name.encode()))

            def empty(width: int, dtype: torch.dtype) -> Tensor:
                return torch.empty(outputs, width, dtype=dtype, device=self._place)

            if not scheme:
                return empty(inputs, self._dtype).normal_(0, inputs**-0.5, generator=generator)[rows, columns]
            tensors = {name: empty(field.width(inputs), field.dtype) for name, field in scheme.fields.items()}
            spread = SPREADS[scheme.codes]
            if scheme.codes is Codes.FP8:
                tensors["codes"] = empty(inputs, torch.float16).normal_(0, spread, generator=generator).to(FP8)
            else:
                tensors["codes"].view(torch.uint8).random_(generator=generator)
            scale = inputs**-0.5 / spread
            if scheme.factors:
                tensors["scales"].fill_(1)
                tensors["factors"].fill_(scale)
            else:
                tensors["scales"].fill_(127 + round(math.log2(scale)) if scheme.scales == EXPONENT else scale)
            if "zero_points" in tensors:
                tensors["zero_points"].fill_(8 if scheme.codes.is_unsigned else 0)
            return Quantised(scheme, **tensors)[rows].columns(columns.start, columns.stop)

        return MatrixSource(outputs, inputs, scheme, read, rounding_for(self._rounding, name, inputs))
