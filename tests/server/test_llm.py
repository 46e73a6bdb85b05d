"""The Python API, with a real runner process."""

import asyncio
import pickle
import re

import numpy as np
import pytest
import transformers
import trio

from actors_engine import LLM, Engine, GenerationError, KvCacheConfig, RequestError, SamplingParams, UnavailableError
from support import tiny
from support.local import generate
from support.processes import runner_of

LONG = SamplingParams(max_tokens=60, ignore_eos=True, logprobs=1)
ENDLESS = SamplingParams(max_tokens=None, ignore_eos=True, temperature=1, n=128)


@pytest.fixture(scope="module")
def llm(checkpoint):
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint())
    options = {"batching_type": "INFLIGHT", "max_batch_size": 8, "max_queue_size": 150, "max_seq_len": 1000}
    options |= {"kv_cache_config": KvCacheConfig(max_tokens=4096), "enable_iter_perf_stats": True, "num_threads": 1}
    with LLM(checkpoint(), tokenizer, "auto", **options) as llm:
        yield llm


def first(llm, prompt="Hi", **params):
    return llm.generate(prompt, SamplingParams(**params)).outputs[0]


def test_one_in_one_out_in_every_spelling(llm, checkpoint):
    result = llm.generate("Hi", LONG)
    assert result.outputs == generate(checkpoint(), [("Hi", LONG)]).outputs[0]
    assert (result.prompt, result.finished, result.outputs[0].finish_reason) == ("Hi", True, "length")
    ids = result.prompt_token_ids
    spellings = [ids, np.array(ids), {"prompt": "Hi"}, {"prompt_token_ids": ids}]
    assert [llm.generate(prompt, LONG).outputs for prompt in spellings] == [result.outputs] * 4
    assert [each.outputs for each in llm.generate(spellings, [LONG] * 4)] == [result.outputs] * 4
    assert llm.generate([]) == []


def test_what_we_lack_may_be_named_but_not_asked_for(llm):
    result = llm.generate("Hi", lora_request=None, disaggregated_params=None)
    assert result.context_logits is result.outputs[0].generation_logits is None
    with pytest.raises(RequestError, match="prompt_adapter_request is not supported"):
        llm.generate_async("Hi", prompt_adapter_request="adapter")
    with pytest.raises(TypeError, match="lora_reqest"):
        llm.generate("Hi", lora_reqest=None)


def test_the_tokenizer_is_the_one_that_the_engine_uses(llm):
    text = llm.tokenizer.apply_chat_template([{"role": "user", "content": "é"}], tokenize=False)
    assert llm.generate(text).prompt_token_ids == llm.tokenizer.encode(text)
    assert llm.tokenizer.decode(llm.tokenizer.encode(text)) == "<user>é<|end|>"


def test_statistics_have_each_step_once(llm):
    llm.get_stats()
    llm.generate("Hi", LONG)
    records = llm.get_stats()
    assert [record["iter"] - records[0]["iter"] for record in records] == list(range(60))
    assert records[0]["numActiveRequests"] == 1 and records[0]["kvCacheStats"]["usedNumBlocks"] > 0
    assert llm.get_stats() == []


def test_results_can_be_pickled(llm):
    for result in (llm.generate("Hi", LONG), llm.generate_async("Hi", LONG).result(float("inf"))):
        assert pickle.loads(pickle.dumps(result)).outputs == result.outputs


def test_misuse_is_explained(llm, checkpoint, monkeypatch):
    with pytest.raises(UnavailableError, match="only under trio"):
        asyncio.run(Engine(checkpoint()).__aenter__())
    with monkeypatch.context() as forked, pytest.raises(UnavailableError, match="does not survive a fork"):
        forked.setattr(llm._engine, "_pid", 0)
        forked.setattr(llm._runtime, "refusal", None)
        llm.generate("Hi")


def test_more_prompts_than_the_queue_holds_wait_their_turn(llm):
    results = llm.generate([[i % 256] for i in range(400)], SamplingParams(max_tokens=2, ignore_eos=True))
    assert [result.outputs[0].length for result in results] == [2] * 400


@pytest.mark.parametrize("caller", ["plain", "asyncio", "trio"])
def test_awaiting_and_streaming(llm, caller):
    async def use():
        diffs = [out.outputs[0].text_diff async for out in llm.generate_async("Hi", LONG, streaming=True)]
        return diffs, await llm.generate_async("Hi", LONG)

    if caller == "plain":
        diffs = [out.outputs[0].text_diff for out in llm.generate_async("Hi", LONG, streaming=True)]
        result = llm.generate_async("Hi", LONG).result(60)
    else:
        diffs, result = asyncio.run(use()) if caller == "asyncio" else trio.run(use)
    assert result.outputs == llm.generate("Hi", LONG).outputs
    assert "".join(diffs) == result.outputs[0].text


def test_generate_works_inside_a_running_loop_as_in_a_notebook(llm):
    async def cell():
        return llm.generate("Hi", LONG)

    assert asyncio.run(cell()).finished


def test_abort_timeouts_and_cancellation(llm):
    result = llm.generate_async("Hi", ENDLESS)
    with pytest.raises(TimeoutError):
        result.result(0.01)
    queued = llm.generate_async("Hi", ENDLESS)
    for each in (queued, result):
        each.abort()
        assert each.result().outputs[-1].finish_reason == "cancelled"
    assert llm.generate("Hi", ENDLESS, timeout=0.05).outputs[-1].finish_reason == "timeout"

    result = llm.generate_async("Hi", ENDLESS)
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(result.aresult(), 0.01))
    assert result.result().outputs[-1].finish_reason == "cancelled"


def test_ways_to_stop(llm):
    free = first(llm, max_tokens=40, ignore_eos=True, logit_bias=dict.fromkeys(range(94, tiny.VOCAB), -100))
    printable = {"logit_bias": dict.fromkeys(range(94, tiny.VOCAB), -100)}
    stop, token = free.text[6:8], free.token_ids[5]
    cut = first(llm, stop=stop, **printable)
    assert (cut.text, cut.finish_reason, cut.stop_reason) == (free.text.split(stop)[0], "stop", stop)
    assert first(llm, stop=[stop], include_stop_str_in_output=True, **printable).text == cut.text + stop
    cut, at = first(llm, stop_token_ids=[token], **printable), free.token_ids.index(token)
    assert (cut.text, cut.token_ids, cut.stop_reason) == (free.text[:at], free.token_ids[: at + 1], token)
    assert first(llm, end_id=token, **printable).token_ids == cut.token_ids


@pytest.mark.parametrize("end", [tiny.END, tiny.OTHER_END])
def test_each_end_token_of_the_generation_config_ends(llm, end):
    eager = {"logit_bias": {end: 100}}
    ended = first(llm, **eager)
    assert (ended.token_ids, ended.text, ended.finish_reason, ended.stop_reason) == ([end], "", "stop", None)
    assert first(llm, min_tokens=3, **eager).length == 4
    assert first(llm, ignore_eos=True, max_tokens=2, **eager).text == ""
    assert first(llm, ignore_eos=True, max_tokens=2, skip_special_tokens=False, **eager).text.count("<|") == 2


def test_max_tokens_beyond_the_context_is_a_ceiling(llm):
    output = first(llm, [1] * 990, max_tokens=10**30, ignore_eos=True, detokenize=False)
    assert (output.length, output.finish_reason, output.text) == (10, "length", "")


@pytest.mark.parametrize(
    ("prompt", "params", "message"),
    [
        ([1] * 1000, {}, "the prompt has 1000 tokens, but max_seq_len is 1000"),
        ("a" * 200_000, {}, "200000 characters"),
        ("", {}, "the prompt is empty"),
        ("\ud800", {}, "not valid Unicode"),
        ([1, tiny.VOCAB], {}, "token id 331, outside 0 to 330"),
        (b"Hi", {}, "prompt must be text or a list of token ids"),
        (5, {}, "prompt must be text or a list of token ids"),
        ("a", {"temperature": float("nan")}, "temperature: Expected `float` >= 0.0"),
        ("a", {"logit_bias": {-1: 1}}, "logit_bias holds the token id -1"),
        ("a", {"logprobs": 21}, "max_logprobs is 20"),
        ("a", {"min_tokens": 33}, "min_tokens (33) exceeds max_tokens (32)"),
        ("a", {"stop_token_ids": list(range(tiny.VOCAB))}, "the limit is 256"),
        ("a", {"stop": "x", "detokenize": False}, "stop strings need detokenize"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_a_bad_request_is_refused_by_name(llm, prompt, params, message):
    with pytest.raises(RequestError, match=re.escape(message)):
        llm.generate(prompt, SamplingParams(**params))


def test_shutdown_answers_those_who_wait(checkpoint):
    others = runner_of()
    llm = LLM(checkpoint(), tokenizer=checkpoint("qwen3"), max_batch_size=1, max_queue_size=127)
    running, queued = llm.generate_async("a", ENDLESS), llm.generate_async("a", ENDLESS)
    llm.shutdown()
    for result in (running, queued):
        with pytest.raises(GenerationError, match="shut down"):
            result.result(10)
    with pytest.raises(UnavailableError):
        llm.generate("a")
    assert runner_of() == others


async def test_engine_runs_in_the_callers_trio_loop(checkpoint):
    with pytest.raises(KeyError):  # the caller's own error, not a group
        async with Engine(checkpoint()) as engine:
            whole = await engine.generate("Hi", LONG)
            assert engine.tokenizer.encode("Hi") == whole.prompt_token_ids
            async with engine.stream("Hi", LONG) as outputs:
                assert "".join([output.outputs[0].text_diff async for output in outputs]) == whole.outputs[0].text
            async with engine.stream("Hi", ENDLESS) as outputs:
                await anext(outputs)
            system = engine._runtime.system
            await system.clients.wait_until_idle()
            assert system.scheduler.steps < 500
            raise KeyError
