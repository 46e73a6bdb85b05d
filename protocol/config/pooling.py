"""The engine's options as they hold for a pooling model."""

from msgspec import structs

from ..errors import ConfigError
from ..model_info import ModelInfo
from ..pooling import PoolingMode
from .engine import EngineConfig


def fit_to_pooling(config: EngineConfig, model: ModelInfo) -> EngineConfig:
    """With these options, the scheduler and the cache manager need not know what a sequence is for.

    An encoder's tokens see those after them, so its inputs are never cut into chunks. And a hit in the prefix cache
    skips tokens, so there is none unless the last token alone is pooled.
    """
    if not model.pooling:
        return config
    cache = config.kv_cache_config
    may_reuse = model.pooling.mode is PoolingMode.LAST_TOKEN and not model.is_encoder
    unusable = {
        "speculative_config": config.speculative_config.decoding_type,
        "enable_lora": config.enable_lora,
        "cache_transceiver_config (which server_role sets)": config.cache_transceiver_config.backend,
        "kv_cache_config.host_cache_size": cache.host_cache_size and not may_reuse,
        "kv_cache_config.max_attention_window": cache.max_attention_window and model.is_encoder,
        "kv_cache_config.dtype": cache.dtype != "auto" and model.is_encoder,
        "pipeline_parallel_size": config.pipeline_parallel_size > 1 and model.is_encoder,
    }
    for option, is_set in unusable.items():
        if is_set:
            raise ConfigError(f"{config.model} is {model.purpose}, and cannot use {option}; leave it out")
    return structs.replace(
        config,
        enable_chunked_prefill=config.enable_chunked_prefill and not model.is_encoder,
        kv_cache_config=structs.replace(cache, enable_block_reuse=cache.enable_block_reuse and may_reuse),
    )
