"""`load_format: dummy`: weights from a configuration alone, made on the device, and the same at every start."""

import re
import zlib

import torch
from torch import Tensor

from ...protocol.quantization import Quantization, QuantizationScheme
from .codes import Codes
from .quantised import FP8, FP8_BY_BLOCK, FP8_BY_ROW, NVFP4, Quantised
from .rounding import rounding_for
from .stored import MatrixSource
from .tensors import TEXT_PREFIX, Weights

SCHEMES = {"nvfp4": NVFP4, "fp8_by_block": FP8_BY_BLOCK, "fp8_by_row": FP8_BY_ROW}
SPREAD_OF_FP4 = 3.0  # with all codes equally likely
NEVER_QUANTISED = re.compile(r"embed_tokens|lm_head|eh_proj|\.gate$")
NORM = re.compile(r"norm(\.\d+)?\.weight$")


class RandomWeights(Weights):
    def __init__(
        self, quantization: Quantization | None, dtype: torch.dtype, place: torch.device, rounding: str | None = None
    ) -> None:
        super().__init__((), dtype, lambda done, total: None, rounding)
        self._quantization = quantization
        self._place = place
        by_module = quantization.by_module if quantization else ()
        self._by_module = {TEXT_PREFIX.sub(r"\1", module): scheme for module, scheme in by_module}

    def tensor(self, name: str, size: int) -> Tensor:
        return torch.full([size], float(bool(NORM.search(name))))

    def _declared_scheme(self, module: str) -> QuantizationScheme | None:
        declared = self._quantization
        if not declared or any(re.match(pattern, module) for pattern in declared.excluded):
            return None
        if declared.scheme:
            return None if NEVER_QUANTISED.search(module) else declared.scheme
        while module and module not in self._by_module:
            module = module.rpartition(".")[0]
        return self._by_module.get(module)

    def _source(self, name: str, outputs: int, inputs: int, count: int = 0, at: int = 0) -> MatrixSource:
        declared = self._declared_scheme(name.removesuffix(".weight"))
        scheme = SCHEMES[declared].cut(0, inputs) if declared else None

        def read(rows: slice, columns: slice) -> Tensor | Quantised:
            """All of it is made, so that a part is the same however it is cut."""
            generator = torch.Generator("cuda" if self._place.type == "cuda" else "cpu")
            generator.manual_seed(zlib.crc32(name.encode()))

            def empty(width: int, dtype: torch.dtype) -> Tensor:
                return torch.empty(outputs, width, dtype=dtype, device=self._place)

            if not scheme:
                return empty(inputs, self._dtype).normal_(0, inputs**-0.5, generator=generator)[rows, columns]
            if scheme.codes is Codes.FP4:
                codes = empty(inputs // 2, torch.uint8).random_(generator=generator)
            else:
                codes = empty(inputs, torch.float16).normal_(0, SPREAD_OF_FP4, generator=generator).to(FP8)
            scales = empty(-(-inputs // scheme.group), scheme.scales).fill_(1)
            factors = empty(1, torch.float32).fill_(inputs**-0.5 / SPREAD_OF_FP4)
            return Quantised(scheme, codes, scales, factors)[rows].columns(columns.start, columns.stop)

        return MatrixSource(outputs, inputs, scheme, read, rounding_for(self._rounding, name, inputs))
