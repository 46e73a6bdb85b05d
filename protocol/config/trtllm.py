"""TensorRT-LLM's other options: earlier names for ours, those that mean nothing here, and those that we lack."""

import logging
from collections.abc import Iterator
from typing import Any

from ..errors import ConfigError
from .options import dotted, read_boolean

log = logging.getLogger("actors_engine")

RENAMED = {
    "hf_revision": "revision",
    "kv_cache_dtype": "kv_cache_config.dtype",
    "kv_cache_free_gpu_memory_fraction": "kv_cache_config.free_gpu_memory_fraction",
    "cuda_graph_batch_sizes": "cuda_graph_config.batch_sizes",
    "cuda_graph_max_batch_size": "cuda_graph_config.max_batch_size",
    "cuda_graph_padding_enabled": "cuda_graph_config.enable_padding",
    "cuda_graph_config.padding_enabled": "cuda_graph_config.enable_padding",
    "speculative_config.num_nextn_predict_layers": "speculative_config.max_draft_len",
    "speculative_config.prompt_lookup_num_tokens": "speculative_config.max_draft_len",
    "speculative_config.speculative_model_dir": "speculative_config.speculative_model",
    "build_config.max_batch_size": "max_batch_size",
    "build_config.max_num_tokens": "max_num_tokens",
    "build_config.max_seq_len": "max_seq_len",
    "build_config.max_beam_width": "max_beam_width",
    "max_loras": "lora_config.max_loras",
    "max_lora_rank": "lora_config.max_lora_rank",
    "max_cpu_loras": "lora_config.max_cpu_loras",
    "tp_size": "tensor_parallel_size",
    "pp_size": "pipeline_parallel_size",
    "dp_size": "data_parallel_size",
    "ep_size": "moe_expert_parallel_size",
    "cp_size": "context_parallel_size",
    "cluster_size": "moe_cluster_parallel_size",
}
RESPELLED_VALUES = {
    "speculative_config.decoding_type": {"Eagle": "Eagle3", "Draft_Target": "DraftTarget", "AUTO": "NGram"},
    "generation_config": {"trtllm": "none"},
    "cache_transceiver_config.backend": {name.lower(): name for name in ("DEFAULT", "NIXL", "UCX", "MOONCAKE", "MPI")},
    "dtype": {"half": "float16", "float": "float32"},
    "load_format": {"AUTO": "auto", "DUMMY": "dummy"},
}

# They tune what we do not have, and change no result. A section's name stands for all its options.
MEANINGLESS = (
    *("allreduce_strategy", "attn_backend", "moe_backend", "moe_config", "sampler_type", "enable_trtllm_sampler"),
    *("enable_autotuner", "autotuner_enabled", "enable_min_latency", "torch_compile_config", "torch_compile_enabled"),
    *("attention_dp_config", "enable_lm_head_tp_in_adp", "gpus_per_node", "enable_layerwise_nvtx_marker"),
    *("batch_wait_timeout_ms", "batch_wait_timeout_iters", "batch_wait_max_tokens_ratio", "stream_interval"),
    *("num_postprocess_workers", "postprocess_tokenizer_dir", "input_processor_workers", "media_load_workers"),
    *("print_iter_log", "enable_iter_req_stats", "iter_stats_max_iterations", "request_stats_max_iterations"),
    *("return_perf_metrics", "perf_metrics_max_requests", "otlp_traces_endpoint", "telemetry", "no_telemetry"),
    *("garbage_collection_gen0_threshold", "fail_fast_on_attention_window_too_large", "max_input_len"),
    *("env_overrides", "nvfp4_gemm_config", "kv_cache_config.use_kv_cache_manager_v2"),
    *("kv_cache_config.mamba_ssm_cache_dtype", "kv_cache_config.mamba_ssm_stochastic_rounding"),
    *("kv_cache_config.mamba_state_config", "cache_transceiver_config.transceiver_runtime"),
    *("build_config.plugin_config", "build_config.max_input_len"),
    *("build_config.opt_batch_size", "build_config.opt_num_tokens"),
    *("skip_tokenizer_init", "tokenizer_mode", "reasoning_parser", "gather_generation_logits"),
    *("kv_cache_config.copy_on_partial_reuse", "kv_cache_config.onboard_blocks", "kv_cache_config.use_uvm"),
    *("kv_cache_config.event_buffer_max_size", "kv_cache_config.secondary_offload_min_priority"),
    *("cache_transceiver_config.max_tokens_in_buffer", "cache_transceiver_config.max_num_tokens"),
    *("peft_cache_config", "lora_config.lora_target_modules", "lora_config.trtllm_modules_to_hf_modules"),
    *("lora_config.swap_gate_up_proj_lora_b_weight", "fully_sharded_loras"),
    *("scheduler_config.context_chunking_policy", "scheduler_config.dynamic_batch_config"),
    *("speculative_config.use_mtp_vanilla", "speculative_config.eagle3_one_model"),
    *("speculative_config.mtp_eagle_one_model", "speculative_config.allow_advanced_sampling"),
    "speculative_config.use_rejection_sampling",
    *("speculative_config.is_keep_all", "speculative_config.is_use_oldest", "speculative_config.is_public_pool"),
)

# Features that we lack, each with the one value that does not ask for it. Null never does.
LACKING: dict[str, Any] = {
    "backend": "pytorch",
    "batching_type": "INFLIGHT",
    "checkpoint_format": "HF",
    "lora_config.lora_ckpt_source": "hf",
    "lora_dtype": "auto",
    **dict.fromkeys(["context_parallel_size", "moe_cluster_parallel_size"], 1),
    "mm_encoder_only": False,
    **dict.fromkeys(["force_dynamic_quantization", "grpc"], False),
    **dict.fromkeys(["quant_config", "build_config", "decoding_config"]),
    **dict.fromkeys(["cp_config", "sparse_attention_config", "kv_connector_config"]),
    **dict.fromkeys(
        ["custom_tokenizer", "tokenizer_revision", "custom_module_dirs", "middleware", "post_processor_hook"]
    ),
    **dict.fromkeys(["metadata_server_config_file", "disagg_cluster_uri"]),
    "kv_cache_config.sink_token_length": 0,
    "speculative_config.use_dynamic_tree": False,
    **dict.fromkeys(["speculative_config.eagle_choices", "speculative_config.dynamic_tree_max_topK"]),
}

OLD_SECTION = "pytorch_backend_config"
WORKING_NAMES = (*RENAMED, "lora_config", OLD_SECTION, "enable_overlap_scheduler", "use_cuda_graph")
FOREIGN_NAMES = (*WORKING_NAMES, *MEANINGLESS, *LACKING)
UNSET_BY_MINUS_ONE = ("moe_expert_parallel_size", "moe_tensor_parallel_size", "moe_cluster_parallel_size")


def respell(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """What one option, by its dotted name, says in our terms."""
    if name.startswith(f"{OLD_SECTION}."):  # it holds options of the top level, sections too
        for option in dotted({name.removeprefix(f"{OLD_SECTION}."): value}):
            yield from _respell(*option)
    elif name != OLD_SECTION or value not in (None, {}):
        yield from _respell(name, value)


def _respell(given: str, value: Any) -> Iterator[tuple[str, Any]]:
    name = RENAMED.get(given, given)
    if name in UNSET_BY_MINUS_ONE and str(value) == "-1":
        value = None
    names = name, name.partition(".")[0]  # the option, and its section
    if any(candidate in MEANINGLESS for candidate in names):
        if value is not None:
            log.warning("option %s is ignored: it is a TensorRT-LLM option that has no effect in this engine", given)
    elif lacking := next((candidate for candidate in names if candidate in LACKING), None):
        harmless = LACKING[lacking]
        if value not in (None, {}) and str(value).lower() != str(harmless).lower():
            remedy = "remove it" if harmless is None else f"remove it, or set it to {harmless}"
            raise ConfigError(f"option {given} is {value}, which is not supported; {remedy}")
    elif name == "enable_overlap_scheduler":
        yield "disable_overlap_scheduler", not read_boolean(name, value)
    elif name == "use_cuda_graph" or (name, value) == ("cuda_graph_config", None):
        if value is None or not read_boolean(name, value):
            yield "cuda_graph_config.enabled", False
    elif (name, value) == ("scheduler_config.capacity_scheduler_policy", "STATIC_BATCH"):
        log.warning(
            "option %s: STATIC_BATCH is treated as GUARANTEED_NO_EVICT, as batching is always continuous", given
        )
        yield name, "GUARANTEED_NO_EVICT"
    elif name == "dtype" or isinstance(value, str):
        text = str(value).removeprefix("torch.") if name == "dtype" else value
        yield name, RESPELLED_VALUES.get(name, {}).get(text, text)
    elif value is not None or name != "guided_decoding_backend":  # there, null turns grammars off
        yield name, value


def without_repeated_model(options: dict[str, Any]) -> dict[str, Any]:
    """MTP drafts with the model itself, which scripts also name as the drafter."""
    drafter = "speculative_config.speculative_model"
    if options.get("speculative_config.decoding_type") == "MTP" and options.get(drafter) == options.get("model"):
        return options | {drafter: None}
    return options
