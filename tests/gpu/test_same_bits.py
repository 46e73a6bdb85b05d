"""The promise: tokens and logprobs equal those of the plainest run, whatever else is going on."""

from functools import cache

import pytest

from actors_engine import SamplingParams
from actors_engine.protocol.marks import Mark
from support import SMOLLM
from support.local import PLAINEST, generate, random_prompt

STYLES = [
    {},
    {"temperature": 0.9, "seed": 1},
    {"temperature": 1.2, "top_k": 30, "top_p": 0.9, "seed": 2, "n": 3},
    {"min_p": 0.05, "seed": 3, "repetition_penalty": 1.2, "presence_penalty": 0.5, "frequency_penalty": 0.3},
]


def jobs(lengths, max_tokens):
    scored = {"max_tokens": max_tokens, "min_tokens": max_tokens // 2, "logprobs": 3, "prompt_logprobs": 1}
    return [(random_prompt(n), SamplingParams(**scored, **STYLES[i % len(STYLES)])) for i, n in enumerate(lengths)]


JOBS = jobs([1, 300, 17, 64, 33, 5, 130, 250], 40)


@cache
def plainest(model, dtype):
    return generate(model, JOBS, dtype=dtype, **PLAINEST).outputs


MODELS = [("llama", "bfloat16"), ("qwen2-mixed-windows", "float32"), ("qwen3", "float16")]
SPARSE_MODELS = [("deepseek", "bfloat16"), ("qwen3-moe", "float32"), ("mixtral", "float16")]


@pytest.fixture(
    params=[*MODELS, *(pytest.param(model, marks=pytest.mark.slow) for model in SPARSE_MODELS)], ids="-".join
)
def same(request, checkpoint):
    model, dtype = checkpoint(request.param[0]), request.param[1]

    def check(**options):
        run = generate(model, JOBS, dtype=dtype, **options)
        assert run.outputs == plainest(model, dtype)
        return run

    return check


def test_in_a_crowd(same):
    assert max(len(step.grants) for step in same(num_threads=3).steps) >= 10


@pytest.mark.parametrize("chunk", [1, 7, 16, 129])
def test_at_any_chunk_size(same, chunk):
    steps = same(max_num_tokens=chunk).steps
    assert max(sum(grant.end - grant.start for grant in step.grants) for step in steps) == chunk


@pytest.mark.parametrize("block", [1, 8, 256])
def test_at_any_block_size(same, block):
    assert same(kv_cache_config={"tokens_per_block": block}).runtime.layout.tokens_per_block == block


@pytest.mark.parametrize("name", ["llama", "qwen2-mixed-windows", "deepseek", "mixtral"])
def test_under_preemption(checkpoint, name):
    growing = jobs([3, 20, 9, 14], 90)
    run = generate(
        checkpoint(name), growing, kv_cache_config={"max_tokens": 112, "tokens_per_block": 4}, max_num_tokens=16
    )
    assert run.outputs == generate(checkpoint(name), growing, **PLAINEST).outputs
    assert run.marks[Mark.PREEMPTED]


def test_experts_and_latent_attention_in_a_chunked_crowd(checkpoint):
    model = checkpoint("deepseek")
    crowd = generate(model, JOBS, max_num_tokens=45, num_threads=3, kv_cache_config={"tokens_per_block": 8})
    assert crowd.outputs == plainest(model, "bfloat16")
    assert max(len(step.grants) for step in crowd.steps) >= 10


@pytest.mark.parametrize("stored", ["auto", "fp8"])
def test_a_latent_cache_is_reused_to_the_token(checkpoint, stored):
    model, stem = checkpoint("deepseek"), random_prompt(275)
    params = SamplingParams(max_tokens=12, ignore_eos=True, temperature=0.8, seed=4, logprobs=3)
    branches = [(stem[:length] + [300] * 9, params) for length in (275, 261, 37)]
    run = generate(model, branches, in_turn=True, max_num_tokens=50, kv_cache_config={"dtype": stored})
    unshared = {"kv_cache_config": {"enable_block_reuse": False, "dtype": stored}}
    assert run.outputs == generate(model, branches, **PLAINEST | unshared).outputs
    assert run.outputs == generate(model, branches, max_num_tokens=7, **unshared).outputs
    assert [result.cached_tokens for result in run.results] == [0, 261, 37]
    layout = run.runtime.layout  # 3 layers, each with 42 compressed values and 12 rotary ones
    assert layout.page_bytes / layout.tokens_per_block == 3 * (42 + 12) * (1 if stored == "fp8" else 2)


def test_without_chunking(same):
    steps = same(enable_chunked_prefill=False, max_num_tokens=300).steps
    assert {(grant.start, grant.end) for step in steps for grant in step.grants} >= {(0, 300), (0, 130), (0, 250)}


def test_choices_and_seeds_differ(checkpoint):
    seeded = [("Hi", SamplingParams(temperature=1, n=2, seed=seed, ignore_eos=True)) for seed in (1, 2, None, None)]
    assert len({tuple(choice.token_ids) for output in generate(checkpoint(), seeded).outputs for choice in output}) == 8


@pytest.mark.real_model
def test_the_real_model_in_a_chunked_crowd():
    real = jobs([70, 9, 40, 21], 12)
    crowd = generate(SMOLLM, real, max_num_tokens=23)
    assert crowd.outputs == generate(SMOLLM, real, **PLAINEST).outputs
    assert max(len(step.grants) for step in crowd.steps) >= 5
