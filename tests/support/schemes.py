"""Every scheme of quantisation, and made-up matrices of any of them."""

import numpy as np
import torch

from actors_engine.gpu.weights.codes import TABLES, Codes
from actors_engine.gpu.weights.gguf_blocks import BLOCK_TYPES
from actors_engine.gpu.weights.quantised import (
    EXPONENT,
    FP8_BY_BLOCK,
    FP8_BY_ROW,
    INT4,
    INT8,
    NVFP4,
    WHOLE_ROW,
    Offset,
    Quantised,
    Scheme,
)

INTEGER_SCHEMES = {name: kind.scheme for name, kind in BLOCK_TYPES.items()} | {
    "int8": INT8,
    "int4": INT4,
    "nvfp4": NVFP4,
    "awq": Scheme(Codes.UINT4, 128, torch.float16, offset=Offset.ZERO_POINT),
    "w4a16": Scheme(Codes.UINT4, 128, torch.bfloat16),
    "w8a8": Scheme(Codes.INT8, WHOLE_ROW, torch.bfloat16),
    "gptq8": Scheme(Codes.INT8, 64, torch.float16, offset=Offset.ZERO_POINT),
    "Q4_K-cut": BLOCK_TYPES["Q4_K"].scheme.cut(48, 96),
}
SCHEMES = INTEGER_SCHEMES | {"block": FP8_BY_BLOCK, "row": FP8_BY_ROW, "cut": FP8_BY_BLOCK.cut(32, 64)}


def made_up(scheme, outputs, inputs, chance=None):
    """It has every code but NaN, and products about as large as its inputs. A `chance` gives the same on any CPU."""
    chance = chance or np.random.default_rng(int(torch.randint(2**31, [])))
    largest = max(TABLES[scheme.codes]) if scheme.codes in TABLES else 2**scheme.codes.bits
    step = inputs**-0.5 / largest

    def numbers(field, size):
        shape = outputs, field.width(inputs)
        if field.dtype == EXPONENT:
            return torch.from_numpy(127 + round(np.log2(size)) + chance.integers(-1, 2, shape)).to(EXPONENT)
        if field.dtype == torch.int8:
            return torch.from_numpy(chance.integers(-128, 128, shape)).to(torch.int8)
        return torch.from_numpy((0.25 + 1.5 * chance.random(shape)) * size).float().to(field.dtype)

    tensors = {}
    for name, field in scheme.fields.items():
        if name in ("codes", "high_bits"):
            data = chance.integers(256, size=(outputs, field.width(inputs) * field.dtype.itemsize), dtype=np.uint8)
            if scheme.codes is Codes.FP8:
                data[data & 127 == 127] = 0
            tensors[name] = torch.from_numpy(data).view(field.dtype)
        elif name == "zero_points":
            tensors[name] = numbers(field, None) % 17 if scheme.codes.is_unsigned else numbers(field, None)
        elif name.endswith("factors"):
            tensors[name] = numbers(field, step / 64 if scheme.scales == torch.int8 else step)
        else:
            tensors[name] = numbers(field, 1.0 if scheme.factors else step)
    return Quantised(scheme, **tensors)
