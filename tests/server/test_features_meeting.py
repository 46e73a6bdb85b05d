"""Requests in which two features of the server meet."""

import json
import threading
from functools import partial

import pytest
import trio

from actors_engine import GenerationError, RequestError, SamplingParams
from actors_engine.protocol.config.server import ChatConfig, ServerConfig
from actors_engine.server.api import pooling
from actors_engine.server.api.service import ApiService
from actors_engine.server.engine import prompt_reader
from actors_engine.server.engine.params import PoolingParams, RequestOptions
from actors_engine.server.engine.pooling import PoolingRequests, pooled_deltas
from actors_engine.server.http import parser_threads
from support.adapters import write_adapter
from support.in_process import served, serving
from support.local import local_llm, local_runtime
from support.pooling import save_model

BRIEF = {"prompt": "Hi", "max_tokens": 8, "ignore_eos": True}


@pytest.fixture(scope="module")
def llm(checkpoint):
    with local_llm(checkpoint(), override_generation_config={"max_new_tokens": 5, "temperature": 0.5}) as llm:
        yield llm


def test_a_search_takes_the_default_length(llm):
    search = partial(SamplingParams, use_beam_search=True, n=2, ignore_eos=True)
    unset, given = llm.generate(["Hi", "Hi"], [search(max_tokens=None), search(max_tokens=5, temperature=0)])
    assert unset.outputs == given.outputs


def test_a_search_refuses_an_embedding_bias(llm):
    bias = [0.0] * llm._runtime.input_processor.model.vocab_size
    with pytest.raises(RequestError, match="embedding_bias does not work with beam search"):
        llm.generate("Hi", SamplingParams(use_beam_search=True, n=2, embedding_bias=bias))


def test_a_prompt_may_bring_its_own_cache_salt(llm):
    def cached(in_prompt, **options):
        prompt = {"prompt": "A secret, long enough to fill a block of the cache. " * 2, "cache_salt": in_prompt}
        return llm.generate(prompt, SamplingParams(max_tokens=1), **options).cached_tokens

    assert (cached(None), cached("a"), cached("b", cache_salt="a")) == (0, 0, 0)
    assert cached(None, cache_salt="b") > 0
    with pytest.raises(RequestError, match="cache_salt"):
        cached(7)


def test_a_prompts_unknown_key_is_reported_once(llm, caplog):
    prompt_reader._report_ignored.cache_clear()
    prompt = {"prompt": "Hi", "prompt_token_ids": None, "multimodal_data": {"image": b""}}
    assert [output.prompt for output in llm.generate([prompt, prompt], SamplingParams(max_tokens=1))] == ["Hi", "Hi"]
    assert caplog.text.count("the key 'multimodal_data', which is ignored") == 1


async def test_probes_and_truncation_take_no_seed_from_the_engines_series(checkpoint):
    async def tokens(server, **fields):
        reply = await server.http.post("/v1/responses", json={"ignore_eos": True, "max_output_tokens": 8, **fields})
        return reply.json()["output"][0]["content"]

    chat = [{"role": "user", "content": "Hi"}]
    async with served(checkpoint(), seed=0) as quiet, served(checkpoint(), seed=0) as probed:
        assert (await probed.http.get("/health_generate")).status_code == 200
        first = await tokens(quiet, input=chat)
        assert await tokens(probed, input=chat, truncation="auto") == first != await tokens(quiet, input=chat)


async def test_adapters_that_are_being_loaded_hold_up_no_other_request(checkpoint, tmp_path, monkeypatch):
    folder = write_adapter(checkpoint(), tmp_path / "sql", 1)
    waiting = threading.Semaphore(0)
    may_load = threading.Event()

    class SlowLock:
        lock = threading.Lock()

        def __enter__(self):
            waiting.release()
            may_load.wait(60)
            self.lock.acquire()

        def __exit__(self, *_):
            self.lock.release()

    async def ask():
        body = BRIEF | {"lora_request": {"lora_name": "sql", "lora_path": str(folder)}, "keep_alive": 1}
        replies.append(await server.http.post("/v1/completions", json=body))

    replies = []
    runtime = local_runtime(checkpoint(), enable_lora=True, num_threads=1)
    async with runtime.open(), serving(runtime, ServerConfig(allow_runtime_lora_updating=True)) as server:
        monkeypatch.setattr(runtime.input_processor.adapters, "_loading", SlowLock())
        async with trio.open_nursery() as nursery:
            try:
                for _ in range(parser_threads.ORDINARY_THREADS):
                    nursery.start_soon(ask)
                    assert await trio.to_thread.run_sync(partial(waiting.acquire, timeout=30))
                assert (await server.http.get("/health")).status_code == 200
                assert (await server.http.post("/v1/completions", json=BRIEF)).status_code == 200
            finally:
                may_load.set()
    # Each body was read twice, but its unknown field is named once.
    assert {(reply.status_code, reply.headers["x-ignored-fields"]) for reply in replies} == {(200, "keep_alive")}


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reranker")
    save_model(folder, kind="AutoModelForSequenceClassification", num_labels=1)
    return folder


async def test_a_query_is_not_repeated_beyond_a_limit(reranker, monkeypatch):
    def read(documents):
        return pooling.read_rerank(service, json.dumps({"query": "q" * 10, "documents": ["d"] * documents}).encode())

    monkeypatch.setattr(pooling, "MAX_REPEATED_TOKENS", 30)
    runtime = local_runtime(reranker, num_threads=1)
    async with runtime.open():
        service = ApiService(runtime, ChatConfig())
        assert service.describe() == {}  # it has no chat format
        assert read(3).usage.prompt > 30
        with pytest.raises(RequestError, match="query is too long to be read 4 times"):
            read(4)


async def test_pooling_that_is_cancelled_says_so(reranker):
    runtime = local_runtime(reranker, num_threads=1)
    async with runtime.open():
        job = PoolingRequests(runtime.input_processor, PoolingParams(), RequestOptions()).classify(["a"], "input")
        await runtime.control.pause("keep")
        stream = runtime.submit(job.submits)
        stream.abort()
        with pytest.raises(GenerationError, match="the request was cancelled"):
            await anext(pooled_deltas(stream))
