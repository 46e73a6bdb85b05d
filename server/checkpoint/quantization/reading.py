"""Finding where a checkpoint declares its quantisation, and reading that."""

from pathlib import Path
from typing import Any

import msgspec

from ....protocol.errors import ConfigError, first_line
from ..json_files import read_json
from ..weight_files import known_tensor_names
from .compressed_tensors import parse_compressed_tensors
from .declared import Declared, UnsupportedQuantization
from .floats import parse_floats
from .gptq_awq import parse_gptq_or_awq

PARSERS = {
    "awq": parse_gptq_or_awq,
    "gptq": parse_gptq_or_awq,
    "compressed-tensors": parse_compressed_tensors,
    "modelopt": parse_floats,
    "fp8": parse_floats,
    "fbgemm_fp8": parse_floats,
    "mxfp4": parse_floats,
}


def with_quantization_config(keys: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The keys of config.json, with a `quantization_config` wherever its writer has put that."""
    keys = dict(keys)
    if (path := folder / "hf_quant_config.json").exists():  # ModelOpt's file outranks config.json
        return keys | {"quantization_config": read_json(path)}
    declared = keys.get("quantization_config")
    if not declared and _method(keys.get("compression_config")) == "compressed-tensors":
        declared = keys.pop("compression_config")
    if not declared and isinstance(keys.get("text_config"), dict):
        declared = keys["text_config"].get("quantization_config")
    path = folder / "quantize_config.json"
    if path.exists() and (_method(declared) in ("gptq", "awq") if declared else _may_be_gptq(folder)):
        declared = {"quant_method": "gptq"} | read_json(path) | (declared or {})
    return keys | {"quantization_config": declared} if declared else keys


def _method(declared: object) -> object:
    return declared.get("quant_method") if isinstance(declared, dict) else None


def _may_be_gptq(folder: Path) -> bool:
    """quantize_config.json can be left behind when the weights are turned back into floats."""
    names = known_tensor_names(folder)
    return not names or any(name.endswith((".qweight", ".B")) for name in names)  # Marlin calls its codes B


def parse_quantization(raw: object, name: str) -> Declared:
    """`raw` is the `quantization_config` of the model of this name."""
    if not raw:
        return Declared(None, [])
    try:
        keys = msgspec.convert(raw, dict[str, Any])
        keys = msgspec.convert(keys.get("quantization", keys), dict[str, Any])
        method = msgspec.convert(keys.get("quant_method", "modelopt"), str)
        if method not in PARSERS:
            raise UnsupportedQuantization(f"by {method}")
        return PARSERS[method](keys)
    except msgspec.ValidationError as error:
        how = f"in a way that cannot be read ({first_line(error)})"
    except UnsupportedQuantization as error:
        how = str(error)
    raise ConfigError(
        f"{name} is quantised {how}, which is not supported; use a checkpoint in one of the formats that "
        "docs/quantization.md lists, or one in 16 bits with --quantization int4 or int8"
    )
