"""FP8 and FP4 as ModelOpt and transformers declare them."""

from typing import Any

import msgspec
from msgspec import Struct

from ....protocol.ignored_settings import ignored_keys
from ....protocol.quantization import FP4_GROUP, FP8_BLOCK, Quantization, QuantizationScheme
from .declared import Declared, UnsupportedQuantization, module_patterns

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
    "producer", "version", "format", "scale_fmt", "config_groups", "quantization_status", "global_compression_ratio",
    "activation_scheme", "activation_scale_ub",
)
# fmt: on
NEUTRAL_VALUES = {"has_zero_point": False, "pre_quant_scale": False, "dequantize": False}


class ModuleFormat(Struct):
    quant_algo: str | None = None
    group_size: int | None = None


class FloatConfig(Struct):
    quant_method: str = "modelopt"
    # ModelOpt
    quant_algo: str | None = None
    group_size: int | None = None
    exclude_modules: list[str] | None = None
    ignore: list[str] | None = None
    quantized_layers: dict[str, ModuleFormat] | None = None
    # transformers
    fmt: str = "e4m3"
    weight_block_size: list[int] | None = None
    modules_to_not_convert: list[str] | None = None
    ignored_layers: list[str] | None = None


def parse_floats(keys: dict[str, Any]) -> Declared:
    config = msgspec.convert(keys, FloatConfig)
    ignored = ignored_keys(keys, {*FloatConfig.__struct_fields__, *INERT_KEYS}, NEUTRAL_VALUES)
    if config.quant_method == "modelopt" and "quant_algo" in keys and not config.quant_algo:
        return Declared(None, ignored)  # only its KV cache was calibrated
    excluded = module_patterns(
        config.exclude_modules, config.modules_to_not_convert, config.ignored_layers, config.ignore
    )
    if config.quant_method == "modelopt" and config.quant_algo == "MIXED_PRECISION":
        modules = (config.quantized_layers or {}).items()
        by_module = tuple((module, _modelopt_scheme(how)) for module, how in modules if how.quant_algo)
        return Declared(Quantization(None, excluded, by_module), ignored)
    return Declared(Quantization(_scheme(config), excluded), ignored)


def _scheme(config: FloatConfig) -> QuantizationScheme:
    if config.quant_method == "modelopt":
        return _modelopt_scheme(config)
    if config.quant_method == "mxfp4":
        return "mxfp4"
    if config.fmt not in FP8_FORMATS or config.weight_block_size not in (None, [FP8_BLOCK, FP8_BLOCK]):
        raise UnsupportedQuantization(f"to fp8 {config.fmt} with weight_block_size {config.weight_block_size}")
    return "fp8_by_block" if config.weight_block_size else "fp8_by_row"


def _modelopt_scheme(config: FloatConfig | ModuleFormat) -> QuantizationScheme:
    if not (scheme := MODELOPT.get(config.quant_algo)):
        how = f"by ModelOpt's {config.quant_algo}" if config.quant_algo else "by no named method"
        raise UnsupportedQuantization(how)
    if scheme == "nvfp4" and config.group_size not in (None, FP4_GROUP):
        raise UnsupportedQuantization(f"to NVFP4 in groups of {config.group_size}")
    return scheme
