"""GPTQ and AWQ, as AutoGPTQ, AutoAWQ, GPTQModel, AutoRound and transformers declare them."""

from typing import Any

import msgspec
from msgspec import Struct

from ....protocol.ignored_settings import ignored_keys
from ....protocol.quantization import IntegerScheme, Packing, Quantization
from .declared import Declared, UnsupportedQuantization, integer_scheme, module_patterns

PACKINGS: dict[tuple[str, str | None], Packing] = {
    ("GPTQ", None): "gptq",
    ("GPTQ", "gptq"): "gptq",
    ("GPTQ", "gptq_v2"): "gptq_v2",
    ("AWQ", None): "awq",
    ("AWQ", "gemm"): "awq",
}
# Each of these adds a step to the model's arithmetic.
REFUSED_KEYS = "rotation", "rotation_config", "rotation_configs", "hadamard_config", "adapter"
# fmt: off
INERT_KEYS = (
    # Who wrote the checkpoint, and what its tensors show anyway.
    "provider", "autoround_version", "intel/auto-round", "model_name_or_path", "model_file_base_name", "lm_head",
    "block_name_to_quantize", "modules_in_block_to_quantize", "to_quant_block_names", "quant_block_list", "scale_dtype",
    # How it was calibrated.
    "damp_percent", "damp_auto_increment", "true_sequential", "act_group_aware", "dataset", "tokenizer", "batch_size",
    "model_seqlen", "module_name_preceding_first_block", "cache_block_outputs", "mse", "iters", "lr", "minmax_lr",
    "amp", "nsamples", "seqlen", "enable_minmax_tuning", "enable_quanted_input", "enable_norm_bias_tuning", "train_bs",
    "gradient_accumulate_steps", "low_gpu_mem_usage",
    # Which of their kernels other programs are to use.
    "use_exllama", "disable_exllama", "exllama_config", "use_cuda_fp16", "max_input_length", "do_fuse",
    "fuse_max_seq_len", "modules_to_fuse",
)
# fmt: on


class IntegerConfig(Struct):
    """`dynamic` can change any of these for the modules that match a pattern."""

    quant_method: str
    bits: int = 4
    group_size: int = 128
    sym: bool = True
    zero_point: bool = True  # AWQ's opposite of `sym`
    desc_act: bool | None = None
    static_groups: bool | None = None
    meta: dict[str, Any] | None = None  # where GPTQModel puts `static_groups`
    data_type: str = "int"
    pack_dtype: str = "int32"
    # The layout goes by all of these names.
    checkpoint_format: str | None = None
    format: str | None = None
    version: str | None = None
    is_marlin_format: bool = False
    backend: str | None = None
    modules_to_not_convert: list[str] | None = None
    dynamic: dict[str, dict[str, Any] | None] | None = None

    @property
    def method(self) -> str:
        return self.quant_method.upper()


def parse_gptq_or_awq(keys: dict[str, Any]) -> Declared:
    config = msgspec.convert(keys, IntegerConfig)
    packing = _packing(config)
    overrides = config.dynamic or {}
    skipped = [f"re:{pattern[2:]}" for pattern in overrides if pattern.startswith("-:")]
    changes = [changed or {} for pattern, changed in overrides.items() if not pattern.startswith("-:")]
    quantization = Quantization(
        scheme=_scheme(keys),
        excluded=module_patterns(config.modules_to_not_convert, skipped),
        other_schemes=tuple(dict.fromkeys(_scheme(keys | changed) for changed in changes)),
        packing=packing,
    )
    read = {*IntegerConfig.__struct_fields__, *INERT_KEYS}
    true_anyway = {"method": config.quant_method}
    ignored = [key for section in (keys, *changes) for key in ignored_keys(section, read, true_anyway)]
    return Declared(quantization, list(dict.fromkeys(ignored)))


def _packing(config: IntegerConfig) -> Packing:
    named = [config.checkpoint_format, config.format]
    if config.method == "AWQ":
        named.append(config.version)
    if config.is_marlin_format:
        named.append("marlin")
    if config.backend == "llm-awq":
        named.append(config.backend)
    layouts = sorted({layout.lower() for layout in named if layout})
    layout = " and ".join(layouts) or None
    if (config.method, layout) not in PACKINGS:
        raise UnsupportedQuantization(f"by {config.method} in the format {layout}")
    return PACKINGS[config.method, layout]


def _scheme(keys: dict[str, Any]) -> IntegerScheme:
    config = msgspec.convert(keys, IntegerConfig)
    method = config.method
    if refused := next(filter(keys.get, REFUSED_KEYS), None):
        raise UnsupportedQuantization(f"by {method} with {refused}")
    # Static groups are chosen before the columns are reordered, so they are still runs of adjacent columns.
    static_groups = config.static_groups or (config.meta or {}).get("static_groups")
    if config.desc_act and not static_groups and config.group_size != -1:
        raise UnsupportedQuantization(f"by {method} with desc_act (act-order)")
    if not config.data_type.removeprefix("rtn_").startswith("int"):
        raise UnsupportedQuantization(f"by {method} with data_type {config.data_type}")
    if config.pack_dtype.removeprefix("torch.") != "int32":
        raise UnsupportedQuantization(f"by {method} with pack_dtype {config.pack_dtype}")
    if method == "AWQ" and config.bits != 4:
        raise UnsupportedQuantization(f"by AWQ to {config.bits} bits")
    symmetric = not config.zero_point if method == "AWQ" else config.sym
    return integer_scheme(method, config.bits, config.group_size, symmetric)
