"""Block reuse on real models: it changes no bit, and it does save the work."""

import asyncio

import pytest
from transformers import AutoTokenizer

from actors_engine import LLM, KvCacheConfig, RequestError, SamplingParams
from actors_engine.protocol.marks import Mark
from support import oracle
from support.local import PLAINEST, generate, random_prompt

PARAMS = SamplingParams(max_tokens=12, ignore_eos=True, temperature=1, seed=3, logprobs=2)
BASE = random_prompt(150)
MODELS = pytest.mark.parametrize("name", ["llama", "gemma3", "mistral-window"])


def departing_at(position):
    return [*BASE[:position], 300, 301, 302]


def check(model, prompts, params=PARAMS, cache=None, **options):
    """Run them, and hold the outputs to those of the plainest run."""
    jobs, cache = [(prompt, params) for prompt in prompts], cache or {}
    run = generate(model, jobs, kv_cache_config=cache, **options)
    plain = PLAINEST["kv_cache_config"] | {"dtype": cache.get("dtype", "auto")}
    assert run.outputs == generate(model, jobs, **PLAINEST | {"kv_cache_config": plain}).outputs
    return run


def hits(run):
    return [result.cached_tokens for result in run.results]


@MODELS
@pytest.mark.parametrize("dtype", ["auto", "fp8"])
@pytest.mark.parametrize(("partial", "expected"), [(True, [0, 149, 140, 64, 33, 5]), (False, [0, 128, 128, 64, 32, 0])])
def test_a_prompt_that_departs_anywhere_hits_up_to_there(checkpoint, name, dtype, partial, expected):
    prompts = [BASE, BASE, *map(departing_at, (140, 64, 33, 5))]
    run = check(
        checkpoint(name),
        prompts,
        cache={"enable_partial_reuse": partial, "dtype": dtype},
        in_turn=True,
        max_num_tokens=50,
    )
    assert hits(run) == expected
    assert run.runtime.runner.rows == sum(len(prompt) + 11 for prompt in prompts) - sum(expected)


@MODELS
def test_generated_tokens_are_reused(checkpoint, name):
    answer = generate(checkpoint(name), [(BASE, PARAMS)]).outputs[0][0].token_ids
    assert hits(check(checkpoint(name), [BASE, [*BASE, *answer, 1, 2]], in_turn=True)) == [0, 150 + 11]


@MODELS
def test_those_who_arrive_together_compute_their_prefix_once(checkpoint, name):
    run = check(checkpoint(name), [[*BASE, last] for last in range(6)], max_num_tokens=64)
    assert hits(run) == [0] + [150] * 5
    assert run.runtime.runner.rows == 150 + 6 * (1 + 11)


@pytest.mark.parametrize("length", [10, 150])
def test_choices_compute_their_prompt_once(checkpoint, length):
    params = SamplingParams(max_tokens=5, ignore_eos=True, temperature=1, seed=1, n=8)
    assert check(checkpoint(), [BASE[:length]], params).runtime.runner.rows == length - 1 + 8 * 5


def test_prompt_logprobs_are_complete_on_a_warm_cache(checkpoint):
    run = check(checkpoint(), [BASE, BASE], SamplingParams(prompt_logprobs=1), in_turn=True)
    assert len(run.outputs[1][0].prompt_logprobs) == 149


def test_the_least_recently_used_is_evicted(checkpoint):
    a, b, c = (random_prompt(65, seed) for seed in range(3))
    run = check(
        checkpoint(),
        [a, b, a, c, a, b],
        SamplingParams(max_tokens=1),
        {"max_tokens": 176, "tokens_per_block": 16},
        in_turn=True,
    )
    assert hits(run)[:5] == [0, 0, 64, 0, 64]
    assert hits(run)[5] < 32


@MODELS
@pytest.mark.parametrize("dtype", ["auto", "fp8"])
def test_evicted_blocks_return_from_the_host_tier(checkpoint, name, dtype):
    prompts = [random_prompt(150, seed) for seed in range(4)] * 2
    small = {"max_tokens": 208, "tokens_per_block": 16, "dtype": dtype}
    assert sum(hits(check(checkpoint(name), prompts, cache=small, in_turn=True))) == 0
    run = check(checkpoint(name), prompts, cache=small | {"host_cache_size": 2**24}, in_turn=True)
    assert hits(run) == [0] * 4 + [149] * 4
    assert run.marks[Mark.HOST_HIT] == 4


def test_a_real_runner_swaps_beside_its_steps(checkpoint):
    prompts = [random_prompt(150, seed) for seed in range(12)]
    cache = KvCacheConfig(max_tokens=512, host_cache_size=2**24)
    with LLM(checkpoint("gemma3"), kv_cache_config=cache) as llm:
        cold, warm = llm.generate(prompts, PARAMS), llm.generate(prompts, PARAMS)
        assert llm._runtime.system.marks[Mark.HOST_HIT]  # how many are still on the device depends on the copies' pace
    assert [result.cached_tokens for result in warm] == [149] * 12
    assert [result.outputs for result in warm] == [result.outputs for result in cold]


def test_fp8_takes_half_the_bytes_and_keeps_the_promise_within_itself(checkpoint):
    prompts = [random_prompt(length) for length in (3, 70, 20, 41)]
    params = SamplingParams(max_tokens=60, ignore_eos=True, logprobs=1)
    tight = {"max_tokens": 144, "tokens_per_block": 8}
    fp8, wide = (check(checkpoint(), prompts, params, tight | {"dtype": d}, max_num_tokens=9) for d in ("fp8", "auto"))
    assert fp8.marks[Mark.PREEMPTED]
    assert fp8.outputs != wide.outputs
    assert 2 * fp8.runtime.runner.executor.pool.pages.nbytes == wide.runtime.runner.executor.pool.pages.nbytes


WINDOWS = ([512] * 5 + [5500]) * 4 + [512, 512]


def test_gemma_3s_mixed_windows_work_with_block_reuse(checkpoint):
    path, prefix = checkpoint("gemma3-26"), random_prompt(4000)
    params = SamplingParams(max_tokens=64, logprobs=1)
    prompts = ["test prompt", [*prefix, 300, 5], [*prefix, 301, 6], [*prefix[:1234], 302]]
    llm = LLM(
        path,
        tokenizer=AutoTokenizer.from_pretrained(path),
        batching_type="INFLIGHT",
        max_batch_size=8,
        max_seq_len=5500,
        kv_cache_config=KvCacheConfig(enable_block_reuse=True, max_attention_window=WINDOWS),
    )

    async def main():
        with pytest.raises(RequestError):
            await llm.generate_async([1] * 5500, sampling_params=params)
        return [await llm.generate_async(prompt, sampling_params=params) for prompt in prompts]

    with llm:
        results = asyncio.run(main())
    assert [result.cached_tokens for result in results] == [0, 0, 4000, 1234]
    plainest = generate(path, [(prompt, params) for prompt in prompts], **PLAINEST)
    assert [result.outputs for result in results] == plainest.outputs


def test_gemma_3_agrees_with_transformers_well_past_its_window(checkpoint):
    params = SamplingParams(max_tokens=8, logprobs=2, prompt_logprobs=2)
    options = {"dtype": "float32", "max_seq_len": 5500, "kv_cache_config": {"max_attention_window": WINDOWS}}
    (result,) = generate(checkpoint("gemma3-26"), [(random_prompt(1700), params)], **options).results
    tokens, reported = oracle.scored_positions(result)
    assert oracle.errors(reported, oracle.logprobs(checkpoint("gemma3-26"), tokens)).max() < 1e-3
