"""The config that the compressed-tensors library writes."""

from typing import Any

import msgspec
from msgspec import Struct

from ....protocol.ignored_settings import ignored_keys
from ....protocol.quantization import FP4_GROUP, FP8_BLOCK, MXFP4_GROUP, Quantization, QuantizationScheme
from .declared import Declared, UnsupportedQuantization, integer_scheme, module_patterns

# fmt: off
FORMATS = (
    None, "dense", "int-quantized", "float-quantized", "naive-quantized", "pack-quantized", "nvfp4-pack-quantized",
    "mxfp4-pack-quantized", "mixed-precision",
)
# They tell who wrote the checkpoint, how its scales were found, or what its tensors show anyway.
INERT_KEYS = (
    "quant_method", "version", "quantization_status", "global_compression_ratio", "targets", "observer",
    "observer_kwargs", "scale_dtype", "zp_dtype",
)
# fmt: on
# With these the columns were only rounded in another order. With any other they belong to other groups.
ORDERS_THAT_KEEP_GROUPS = None, False, "weight", "static"


class NumberFormat(Struct):
    type: str = "int"
    num_bits: int = 8
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: list[int] | None = None
    actorder: str | bool | None = None


class ConfigGroup(Struct):
    weights: NumberFormat | None = None
    format: str | None = None


class CompressedTensorsConfig(Struct):
    config_groups: dict[str, ConfigGroup] = {}
    format: str | None = None
    ignore: list[str] | None = None
    transform_config: dict[str, Any] | None = None
    sparsity_config: dict[str, Any] | None = None
    moe_sparsity_config: dict[str, Any] | None = None


def parse_compressed_tensors(keys: dict[str, Any]) -> Declared:
    config = msgspec.convert(keys, CompressedTensorsConfig)
    groups = config.config_groups.values()
    if config.transform_config:
        raise UnsupportedQuantization("by compressed-tensors with transforms (transform_config)")
    if (sparse := (config.sparsity_config or {}).get("format", "dense")) != "dense":
        raise UnsupportedQuantization(f"by compressed-tensors with sparsity ({sparse})")
    if config.moe_sparsity_config:
        raise UnsupportedQuantization("by compressed-tensors with sparsity (moe_sparsity_config)")
    for layout in (config.format, *(group.format for group in groups)):
        if layout not in FORMATS:
            raise UnsupportedQuantization(f"by compressed-tensors in the format {layout}")

    schemes = tuple(_scheme(group.weights) for group in groups if group.weights)
    quantization = Quantization(next(iter(schemes), None), module_patterns(config.ignore), other_schemes=schemes[1:])
    return Declared(quantization, _ignored(keys))


def _scheme(numbers: NumberFormat) -> QuantizationScheme:
    if numbers.actorder not in ORDERS_THAT_KEEP_GROUPS:
        raise UnsupportedQuantization(f"by compressed-tensors with actorder: {numbers.actorder}")
    group_size = None if numbers.group_size == -1 else numbers.group_size
    strategy = numbers.strategy or ("group" if group_size else "tensor")
    if numbers.type == "int" and strategy in ("tensor", "channel", "group"):
        return integer_scheme("compressed-tensors", numbers.num_bits, group_size, numbers.symmetric)
    if numbers.type == "float" and numbers.symmetric:
        if numbers.num_bits == 8 and numbers.block_structure == [FP8_BLOCK, FP8_BLOCK]:
            return "fp8_by_block"
        if numbers.num_bits == 8 and strategy in ("tensor", "channel"):
            return "fp8_by_row"
        if (numbers.num_bits, strategy, group_size) == (4, "tensor_group", FP4_GROUP):
            return "nvfp4"
        if (numbers.num_bits, strategy, group_size) == (4, "group", MXFP4_GROUP):
            return "mxfp4"
    kind = f"{'' if numbers.symmetric else 'asymmetric '}{numbers.type}{numbers.num_bits}"
    size = group_size or numbers.block_structure
    raise UnsupportedQuantization(f"by compressed-tensors to {kind} by {strategy}" + (f" of {size}" if size else ""))


def _ignored(keys: dict[str, Any]) -> list[str]:
    ignored = ignored_keys(keys, {*CompressedTensorsConfig.__struct_fields__, *INERT_KEYS})
    for group in keys.get("config_groups", {}).values():
        ignored += ignored_keys(group, {*ConfigGroup.__struct_fields__, *INERT_KEYS})
        weights = group.get("weights") or {}
        ignored += ignored_keys(weights, {*NumberFormat.__struct_fields__, *INERT_KEYS}, {"dynamic": False})
    return list(dict.fromkeys(ignored))
