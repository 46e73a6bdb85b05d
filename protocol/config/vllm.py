"""vLLM's options: its names for ours, those that mean nothing here, and those that we lack.

The options that it shares with us or with TensorRT-LLM are not listed.
"""

import logging
import re
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any

from ..errors import ConfigError
from .options import dotted, read_boolean

log = logging.getLogger("actors_engine")

RENAMED = {
    "max_model_len": "max_seq_len",
    "max_num_seqs": "max_batch_size",
    "max_num_batched_tokens": "max_num_tokens",
    "gpu_memory_utilization": "kv_cache_config.free_gpu_memory_fraction",
    "block_size": "kv_cache_config.tokens_per_block",
    "enable_prefix_caching": "kv_cache_config.enable_block_reuse",
    "max_cudagraph_capture_size": "cuda_graph_config.max_batch_size",
    "distributed_executor_backend": "orchestrator_type",
    "task": "runner",
    "structured_outputs_config.backend": "guided_decoding_backend",
    "speculative_config.method": "speculative_config.decoding_type",
    "speculative_config.model": "speculative_config.speculative_model",
    "speculative_config.num_speculative_tokens": "speculative_config.max_draft_len",
    "speculative_config.prompt_lookup_max": "speculative_config.max_matching_ngram_size",
    "speculative_config.disable_by_batch_size": "speculative_config.max_concurrency",
}
# These belong to the APIs, and not to the engine.
RENAMED_FOR_CHAT = {
    "tool_call_parser": "tool_parser",
    "trust_request_chat_template": "allow_request_chat_template",
    "default_chat_template_kwargs.enable_thinking": "default_thinking",
    "default_chat_template_kwargs.thinking": "default_thinking",
    "default_chat_template_kwargs.reasoning_effort": "default_reasoning_effort",
}
TEMPLATE_DEFAULTS = "default_chat_template_kwargs"
OPPOSITES = {"enforce_eager": "cuda_graph_config.enabled", "async_scheduling": "disable_overlap_scheduler"}
EXPERT_PARALLEL = "enable_expert_parallel"
SHORT_FLAGS = {
    "-tp": "--tensor_parallel_size",
    "-pp": "--pipeline_parallel_size",
    "-dp": "--data_parallel_size",
    "-ep": "--enable_expert_parallel",
    "-q": "--quantization",
    "-sc": "--speculative_config",
    "-cc": "--compilation_config",
}

GRAMMAR_BACKENDS = dict.fromkeys(["auto", "guidance"], "llguidance")
RESPELLED_VALUES: dict[str, Mapping[str, str | None]] = {
    "max_model_len": {"auto": None, "-1": None},
    "kv_cache_dtype": {"fp8_e4m3": "fp8"},
    "kv_cache_config.dtype": {"fp8_e4m3": "fp8"},
    "load_format": dict.fromkeys(["safetensors", "fastsafetensors", "hf", "mistral", "gguf"], "auto"),
    "distributed_executor_backend": {"mp": None, "uni": None},
    "task": dict.fromkeys(["embed", "embedding", "classify", "score"], "pooling"),
    "generation_config": {"vllm": "none"},
    "guided_decoding_backend": GRAMMAR_BACKENDS,
    "structured_outputs_config.backend": GRAMMAR_BACKENDS,
    "speculative_config.method": {"ngram": "NGram", "eagle3": "Eagle3", "mtp": "MTP", "draft_model": "DraftTarget"},
}
SIZES = ("max_model_len", "max_num_batched_tokens")  # which may have a suffix
SUFFIXES = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}
# As values of `quantization`, they name the format of a checkpoint, which says that itself.
CHECKPOINT_FORMATS = (
    *("awq", "awq_marlin", "gptq", "gptq_marlin", "moe_wna16", "compressed-tensors", "gguf"),
    *("fp8", "modelopt", "modelopt_fp4", "mxfp4"),
)

# Switches for what always happens here.
ALWAYS_ON = (
    *("enable_auto_tool_choice", "enable_reasoning", "enable_sleep_mode"),
    *("enable_prompt_tokens_details", "enable_request_id_headers"),
)
# They tune what we do not have, and change no result. A section's name stands for all its options.
MEANINGLESS_SWITCHES = (
    *("disable_log_stats", "disable_log_requests", "enable_log_requests", "disable_uvicorn_access_log"),
    *("disable_fastapi_docs", "disable_custom_all_reduce", "disable_cascade_attn", "use_tqdm_on_load"),
    *("disable_hybrid_kv_cache_manager", "enable_flashinfer_autotune", "enable_eplb", "skip_mm_profiling"),
)
MEANINGLESS = (
    *MEANINGLESS_SWITCHES,
    *("swap_space", "compilation_config", "optimization_level", "max_seq_len_to_capture", "performance_mode"),
    *("attention_backend", "attention_config", "all2all_backend", "model_impl", "config_format"),
    *("scheduling_policy", "num_scheduler_steps", "long_prefill_token_threshold", "prefix_caching_hash_algo"),
    *("mamba_ssm_cache_dtype", "mamba_cache_mode", "mm_processor_cache_gb", "mm_encoder_tp_mode"),
    *("safetensors_load_strategy", "max_parallel_loading_workers", "api_server_count"),
    *("chat_template_content_format", "uvicorn_log_level", "max_log_len"),
    *("speculative_config.prompt_lookup_min", "speculative_config.draft_tensor_parallel_size"),
    *("speculative_config.max_model_len", "speculative_config.enforce_eager"),
)

# Features that we lack, each with what to do instead.
LACKING = {
    "hf_token": "set the environment variable HF_TOKEN",
    "download_dir": "set the environment variable HF_HUB_CACHE",
    "hf_overrides": "edit config.json in a copy of the checkpoint",
    "rope_scaling": "edit config.json in a copy of the checkpoint",
    "kv_cache_memory_bytes": "set kv_cache_config.max_tokens",
    "num_gpu_blocks_override": "set kv_cache_config.max_tokens",
    "kv_offloading_size": "set kv_cache_config.host_cache_size",
    "kv_transfer_config": "set server_role, and start a router",
    "cpu_offload_gb": "set quantization to make the weights smaller",
    "convert": "set runner to pooling",
    "pooler_config": "describe the pooling in the checkpoint's modules.json",
    "structured_outputs_config": "set only its backend",
    "default_chat_template_kwargs": "set only its enable_thinking and reasoning_effort, or edit the chat template",
    "logits_processors": "give a logits_processor in each request's SamplingParams",
    "tool_parser_plugin": "choose a tool_parser",
}
ASKS_FOR_NOTHING: tuple[object, ...] = (None, {}, [], "", 0, "0", "auto", "none")

WORKING_NAMES = (*RENAMED, *RENAMED_FOR_CHAT, *OPPOSITES, EXPERT_PARALLEL)
FOREIGN_NAMES = (*WORKING_NAMES, *ALWAYS_ON, *MEANINGLESS, *LACKING)
SWITCHES = (
    *("enable_prefix_caching", "trust_request_chat_template", EXPERT_PARALLEL),
    *OPPOSITES,
    *ALWAYS_ON,
    *MEANINGLESS_SWITCHES,
)


def respell(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """What one option, by its dotted name, says in our terms or TensorRT-LLM's."""
    section = name.partition(".")[0]
    if name in RENAMED:
        if value is not None:  # which is how scripts leave it unset
            yield RENAMED[name], _respell_value(name, value)
    elif name in OPPOSITES:
        if value is not None:
            yield OPPOSITES[name], not read_boolean(name, value)
    elif name in ALWAYS_ON:
        if value is not None and not read_boolean(name, value):
            log.warning("option %s is ignored: what it turns off is always on in this engine", name)
    elif name in MEANINGLESS or section in MEANINGLESS:
        if value is not None:
            log.warning("option %s is ignored: it is a vLLM option that has no effect in this engine", name)
    elif section in LACKING:
        if value not in ASKS_FOR_NOTHING:  # the message leaves it out, as it may be a secret
            raise ConfigError(f"option {name} is not supported; instead, {LACKING[section]}")
    elif name == "quantization" and value in CHECKPOINT_FORMATS:
        log.warning(
            "option quantization is ignored: a checkpoint in %s is recognised by itself, and one that is not "
            "quantised stays so unless you choose int8 or int4",
            value,
        )
    elif name != EXPERT_PARALLEL:
        yield name, _respell_value(name, value)


def respell_for_chat(layer: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """A layer's options, with those of the APIs under our names, so that they can be told from the engine's."""
    for given, content in layer.items():
        options = dotted({given: content}) if given == TEMPLATE_DEFAULTS else [(given, content)]
        yield from ((RENAMED_FOR_CHAT.get(name, name), value) for name, value in options)


def implied(given: Mapping[str, Any]) -> dict[str, Any]:
    """The options that these, by their dotted names, set unless others say otherwise."""
    options: dict[str, Any] = {}
    if read_boolean(EXPERT_PARALLEL, given.get(EXPERT_PARALLEL) or False):
        options["moe_tensor_parallel_size"] = 1  # so that each device has whole experts
    if given.get("speculative_config.model"):
        options["speculative_config.decoding_type"] = "DraftTarget"
    return options


def _respell_value(name: str, value: Any) -> Any:
    if name in SIZES and (size := re.fullmatch(r"(\d{1,12}(?:\.\d{1,12})?)([kKmM])", str(value))):
        return int(Decimal(size[1]) * SUFFIXES[size[2]])
    if name == "speculative_config.method" and str(value).endswith("_mtp"):  # each family has a name for it
        return "MTP"
    return RESPELLED_VALUES[name].get(str(value), value) if name in RESPELLED_VALUES else value
