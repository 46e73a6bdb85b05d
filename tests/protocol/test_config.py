import re

import pytest

import actors_engine
from actors_engine import ConfigError, KvCacheConfig
from actors_engine.protocol.config.engine import EngineConfig, parse_options
from actors_engine.protocol.layout import plan_layout
from simulation.scenario import plain_scenario


def config(**options):
    return parse_options(EngineConfig, {"model": "m"}, options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_bach_size": 1}, "unknown option 'max_bach_size'; did you mean max_batch_size?"),
        ({"tokens_per_block": 8}, "did you mean kv_cache_config.tokens_per_block?"),
        ({"kv_cache_config": {"max_token": 1}}, "did you mean kv_cache_config.max_tokens?"),
        ({"dtype": "int4"}, "option dtype: must be one of auto, bfloat16, float16, float32"),
        ({"max_batch_size": 0}, "option max_batch_size: must be an integer that is at least 1 and at most 16,384"),
        ({"kv_cache_config": KvCacheConfig(tokens_per_block=24)}, "option kv_cache_config.tokens_per_block: must be"),
        ({"kv_cache_config": KvCacheConfig(free_gpu_memory_fraction=float("nan"))}, "free_gpu_memory_fraction"),
        (
            {"kv_cache_config": KvCacheConfig(max_attention_window=[512, 0])},
            "max_attention_window: must be a list that is not empty, and each item must be an integer",
        ),
        ({"kv_cache_config": {"dtype": "nvfp4"}}, "option kv_cache_config.dtype: must be one of auto, fp8"),
        ({"kv_cache_config": 5}, "option kv_cache_config: must be a section"),
        ({"stall_timeout": "soon"}, "option stall_timeout: must be a number that is above 0 and at most 1,000,000"),
        ({"cluster_secret": "short"}, "option cluster_secret: must be text of 16 or more characters"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        config(**options)


MODEL = plain_scenario(windows=[None, None], positions=1000).model  # 16 bytes a token


def test_the_smaller_limit_sizes_the_pool():
    assert plan_layout(MODEL, config(), 64_000).tokens == 1984
    assert plan_layout(MODEL, config(kv_cache_config={"max_tokens": 1500}), 64_000).tokens == 1504
    assert (
        plan_layout(MODEL, config(kv_cache_config={"max_tokens": 1500, "free_gpu_memory_fraction": 0.1}), 64_000).tokens
        == 384
    )


def test_only_an_unset_max_seq_len_shrinks_to_the_pool():
    assert plan_layout(MODEL, config(kv_cache_config={"max_tokens": 64}), 2**30).max_seq_len == 64
    with pytest.raises(
        ConfigError, match=r"holds a sequence of 64 tokens, but one of 65 needs .* kv_cache_config.max_tokens"
    ):
        plan_layout(MODEL, config(kv_cache_config={"max_tokens": 64}, max_seq_len=65), 2**30)


@pytest.mark.parametrize(
    ("cache", "message"),
    [
        ({"host_cache_size": 100}, "is 100 bytes; make it at least one block, 512 bytes"),
        ({"host_cache_size": 2**31}, "less than the free memory, 1,024.0 MiB"),
        ({"host_cache_size": 4096, "enable_block_reuse": False}, "no use without enable_block_reuse"),
        ({"free_gpu_memory_fraction": 1e-9}, "holds a sequence of 0 tokens, but one of 2 needs 512 bytes"),
    ],
)
def test_a_cache_that_cannot_work_is_refused_with_the_numbers(cache, message):
    with pytest.raises(ConfigError, match=message):
        plan_layout(MODEL, config(kv_cache_config=cache), 2**30)


BUCKETS = [1, 2, 100]
MTP = {"decoding_type": "MTP", "num_nextn_predict_layers": 3, "use_relaxed_acceptance_for_thinking": True}


def test_every_generation_of_spellings_means_the_same():
    graphs = {"use_cuda_graph": True, "cuda_graph_batch_sizes": BUCKETS, "cuda_graph_padding_enabled": True}
    oldest = graphs | {"kv_cache_dtype": "fp8", "enable_overlap_scheduler": False}
    newer = {"kv_cache_config": {"dtype": "fp8"}, "disable_overlap_scheduler": True, "enable_attention_dp": False}
    ours = config(
        **newer,
        cuda_graph_config=actors_engine.CudaGraphConfig(batch_sizes=BUCKETS, enable_padding=True),
        speculative_config=actors_engine.MTPDecodingConfig(max_draft_len=3, use_relaxed_acceptance_for_thinking=True),
    )
    assert (ours.speculative_config.max_draft_len, ours.kv_cache_config.dtype) == (3, "fp8")
    assert ours == config(pytorch_backend_config=oldest, speculative_config=MTP)
    assert ours == config(**oldest, speculative_config=MTP)
    assert ours == config(
        **newer, cuda_graph_config={"padding_enabled": True, "batch_sizes": BUCKETS}, speculative_config=MTP
    )
    assert config(pytorch_backend_config=newer) == config(**newer)
    assert config(cuda_graph_config=None) == config(use_cuda_graph=False) != config()


def test_an_option_without_meaning_gets_one_line(caplog):
    policy = actors_engine.SchedulerConfig(context_chunking_policy=actors_engine.ContextChunkingPolicy.EQUAL_PROGRESS)
    assert config(moe_config={"backend": "CUTLASS"}, scheduler_config=policy, backend="pytorch") == config()
    assert [message.split()[1] for message in caplog.messages] == [
        "moe_config.backend",
        "scheduler_config.context_chunking_policy",
    ]


@pytest.mark.parametrize(
    "options",
    [
        {"backend": "tensorrt"},
        {"context_parallel_size": 4},
        {"lora_config": {"lora_ckpt_source": "nemo"}},
        {"kv_cache_config": {"sink_token_length": 4}},
    ],
)
def test_a_feature_that_we_lack_is_refused(options):
    with pytest.raises(ConfigError, match=f"option {next(iter(options))}.* not supported"):
        config(**options)


@pytest.mark.parametrize(("chunking", "tokens"), [(True, 16384), (False, 163840)])
def test_a_huge_budget_takes_buffers_only_if_prompts_cannot_be_cut(chunking, tokens):
    options = {"model": "m", "max_num_tokens": 163840, "enable_chunked_prefill": chunking}
    assert parse_options(EngineConfig, options).tokens_per_step(on_gpu=False) == tokens
