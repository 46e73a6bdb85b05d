"""How a checkpoint says that it is quantised, in the spellings of ModelOpt, transformers and compressed-tensors."""

import fnmatch
import re
from typing import Any

import msgspec
from msgspec import Struct

from ...protocol.errors import ConfigError, first_line
from ...protocol.ignored_settings import ignored_keys
from ...protocol.quantization import FP4_GROUP, FP8_BLOCK, Quantization, QuantizationScheme

SQUARE = [FP8_BLOCK, FP8_BLOCK]
MODELOPT: dict[str | None, QuantizationScheme] = {
    "NVFP4": "nvfp4",
    "W4A16_NVFP4": "nvfp4",
    "FP8": "fp8_by_row",
    "FP8_PER_CHANNEL_PER_TOKEN": "fp8_by_row",
    "FP8_PB_WO": "fp8_by_block",
    "FP8_BLOCK_SCALES": "fp8_by_block",
}
FP8_FORMATS = "e4m3", "float8_e4m3fn"
# They tell who wrote the checkpoint, what its tensors show anyway, or how other engines round their activations.
# fmt: off
INERT_KEYS = (
    "producer", "version", "format", "scale_fmt", "quantization_status", "global_compression_ratio",
    "activation_scheme", "activation_scale_ub",
)
# fmt: on
NEUTRAL_VALUES = {"has_zero_point": False, "pre_quant_scale": False, "dequantize": False}


class NumberFormat(Struct):
    type: str = "int"
    num_bits: int = 8
    symmetric: bool = True
    strategy: str | None = None
    block_structure: list[int] | None = None


class ConfigGroup(Struct):
    weights: NumberFormat | None = None


class ModuleFormat(Struct):
    quant_algo: str | None = None
    group_size: int | None = None


class DeclaredQuantization(Struct):
    quant_method: str = "modelopt"
    # ModelOpt
    quant_algo: str | None = None
    group_size: int | None = None
    exclude_modules: list[str] | None = None
    quantized_layers: dict[str, ModuleFormat] | None = None
    # transformers
    fmt: str = "e4m3"
    weight_block_size: list[int] | None = None
    modules_to_not_convert: list[str] | None = None
    ignored_layers: list[str] | None = None
    # compressed-tensors
    config_groups: dict[str, ConfigGroup] = {}
    transform_config: dict[str, Any] | None = None
    sparsity_config: dict[str, Any] | None = None
    ignore: list[str] | None = None


def parse_quantization(raw: object, name: str) -> Quantization | None:
    """`raw` is hf_quant_config.json, or the `quantization_config` of config.json."""
    if not raw:
        return None
    try:
        fields = msgspec.convert(raw, dict[str, Any])
        declared = msgspec.convert(fields := fields.get("quantization", fields), DeclaredQuantization)
    except msgspec.ValidationError as error:
        raise _refusal(name, f"in a way that cannot be read ({first_line(error)})") from None
    if declared.quant_method == "modelopt" and "quant_algo" in fields and not declared.quant_algo:
        return None  # only its KV cache was calibrated
    lists = declared.exclude_modules, declared.modules_to_not_convert, declared.ignored_layers, declared.ignore
    excluded = tuple(_pattern(module, name) for listed in lists for module in listed or ())
    if declared.quant_method == "modelopt" and declared.quant_algo == "MIXED_PRECISION":
        modules = (declared.quantized_layers or {}).items()
        by_module = tuple((module, _modelopt_scheme(how, name)) for module, how in modules if how.quant_algo)
        return Quantization(None, excluded, by_module)
    return Quantization(_scheme(declared, name), excluded)


def ignored_in_quantization(raw: Any) -> list[str]:
    """`raw` is what `parse_quantization` has accepted."""
    fields = raw.get("quantization", raw) if raw else {}
    return ignored_keys(fields, {*DeclaredQuantization.__struct_fields__, *INERT_KEYS}, NEUTRAL_VALUES)


def _modelopt_scheme(declared: DeclaredQuantization | ModuleFormat, name: str) -> QuantizationScheme:
    if not (scheme := MODELOPT.get(declared.quant_algo)):
        raise _refusal(name, f"by ModelOpt's {declared.quant_algo}" if declared.quant_algo else "by no named method")
    if scheme == "nvfp4" and declared.group_size not in (None, FP4_GROUP):
        raise _refusal(name, f"to NVFP4 in groups of {declared.group_size}")
    return scheme


def _scheme(declared: DeclaredQuantization, name: str) -> QuantizationScheme:
    match declared.quant_method:
        case "modelopt":
            return _modelopt_scheme(declared, name)
        case "fp8" | "fbgemm_fp8":
            if declared.fmt not in FP8_FORMATS or declared.weight_block_size not in (None, SQUARE):
                raise _refusal(name, f"to fp8 {declared.fmt} with weight_block_size {declared.weight_block_size}")
            return "fp8_by_block" if declared.weight_block_size else "fp8_by_row"
        case "compressed-tensors":
            if declared.transform_config or (declared.sparsity_config or {}).get("format", "dense") != "dense":
                raise _refusal(name, "by compressed-tensors with transforms or sparsity")
            groups = [group.weights for group in declared.config_groups.values() if group.weights]
            for numbers in groups:
                fits = numbers.strategy in ("tensor", "channel") or numbers.block_structure == SQUARE
                if (numbers.type, numbers.num_bits) != ("float", 8) or not numbers.symmetric or not fits:
                    raise _refusal(
                        name, f"by compressed-tensors to {numbers.type}{numbers.num_bits} by {numbers.strategy}"
                    )
            return "fp8_by_block" if any(numbers.block_structure for numbers in groups) else "fp8_by_row"
        case method:
            raise _refusal(name, f"by {method}")


def _pattern(listed: str, name: str) -> str:
    """A module with all that is in it, a glob, or after `re:` a regular expression."""
    if not listed.startswith("re:"):
        return f"{fnmatch.translate(listed)}|{fnmatch.translate(listed + '.*')}"
    try:
        return re.compile(listed[3:]).pattern
    except re.error as error:
        raise _refusal(name, f"with a broken pattern, {listed!r} ({error})") from None


def _refusal(name: str, how: str) -> ConfigError:
    return ConfigError(
        f"{name} is quantised {how}, which is not supported; use a checkpoint in ModelOpt's NVFP4, in fp8 with scales "
        f"by tensor, channel or block of {FP8_BLOCK} by {FP8_BLOCK}, or in 16 bits, which --quantization int8 halves"
    )
