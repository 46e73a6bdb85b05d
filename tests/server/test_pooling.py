"""Embeddings, reranking, scores and classes, through every way in."""

import json

import numpy as np
import openai
import pytest
import torch
import transformers
import trio

from actors_engine import LLM, Engine, GenerationError, PoolingParams, RequestError, UnavailableError
from actors_engine.protocol.config.server import ChatConfig, ServerConfig
from actors_engine.protocol.messages import Address, Delta, Ending
from actors_engine.server.api.errors import status_of
from actors_engine.server.cli.batch import run_batch
from actors_engine.server.engine.pooling import pooled_deltas
from support.cluster import routed
from support.in_process import served, serving
from support.local import LocalRunner, local_runtime
from support.pooling import TEXTS, forward, pool_once, save_model, save_modules, write_json
from support.processes import Server, runner_of

LONG = "word " * 100
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedder")
    save_model(folder)
    save_modules(folder, {"pooling_mode_mean_tokens": True}, normalize=True)
    write_json(folder / "config_sentence_transformers.json", {"prompts": {"query": "Q: "}})
    return folder


@pytest.fixture(scope="module")
def vectors(embedder):
    return pool_once(embedder, "embed", TEXTS, max_batch_size=1)[0].tolist()


@pytest.fixture
def in_this_process(monkeypatch):
    monkeypatch.setattr("actors_engine.server.engine.engine_runtime.HOSTS", {Address.RUNNER: LocalRunner()})


async def post(server, route, **body):
    reply = await server.http.post(route, json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()


async def embed(server, texts, **fields):
    return [entry["embedding"] for entry in (await post(server, "/v1/embeddings", input=texts, **fields))["data"]]


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reranker")
    return folder, save_model(folder, kind="AutoModelForSequenceClassification", num_labels=1)


async def test_embeddings(embedder, vectors):
    async with served(embedder) as server:
        with openai.OpenAI(base_url=f"http://127.0.0.1:{server.port}/v1", api_key="none") as client:
            reply = await trio.to_thread.run_sync(lambda: client.embeddings.create(model="any", input=TEXTS))
        assert [entry.embedding for entry in reply.data] == vectors  # they came in base64
        assert reply.usage.prompt_tokens == sum(len(text.encode()) + 2 for text in TEXTS)
        assert await embed(server, TEXTS) == vectors

        ids = (await post(server, "/tokenize", prompt=TEXTS[0]))["tokens"]
        assert await embed(server, ids) == await embed(server, [ids]) == await embed(server, TEXTS[0]) == vectors[:1]
        assert await embed(server, "x", prompt_name="query") == await embed(server, "Q: x")
        assert await embed(server, LONG, truncate_prompt_tokens=12) == await embed(server, LONG[:10])
        assert await embed(server, LONG * 400, truncate_prompt_tokens=-1) == await embed(server, LONG[:298])
        assert await embed(server, "", add_special_tokens=True) == await embed(server, [ids[0], ids[-1]])
        assert await embed(server, TEXTS[0], add_special_tokens=False) == await embed(server, ids[1:-1])

        (short,) = await embed(server, TEXTS[0], dimensions=5)
        assert short == pytest.approx(np.array(vectors[0][:5]) / np.linalg.norm(vectors[0][:5]), abs=1e-6)
        (raw,) = await embed(server, TEXTS[0], normalize=False)
        assert np.linalg.norm(raw) > 2 and raw / np.linalg.norm(raw) == pytest.approx(vectors[0], abs=1e-6)

        scores = (await post(server, "/score", text_1=TEXTS[0], text_2=TEXTS))["data"]
        assert [entry["score"] for entry in scores] == pytest.approx(np.array(vectors) @ vectors[0], abs=1e-6)
        for route in ("/health_generate", "/live", "/metrics", "/prometheus/metrics", "/v1/models"):
            assert (await server.http.get(route)).status_code == 200


async def test_reranking(reranker):
    folder, model = reranker
    documents = [*TEXTS[:4], TEXTS[1]]
    logits = torch.cat([forward(model, "why?", document) for document in documents])
    async with served(folder) as server:
        for route in ("/rerank", "/v1/rerank", "/v2/rerank"):
            results = (await post(server, route, query="why?", documents=documents))["results"]
            assert [result["index"] for result in results] == logits.argsort(descending=True, stable=True).tolist()
        for result in results:
            assert result["relevance_score"] == pytest.approx(logits[result["index"]].sigmoid().item(), abs=1e-5)
            assert result["document"] == {"text": documents[result["index"]]}
        objects = [{"text": text} for text in documents]
        best = await post(server, "/rerank", query="why?", documents=objects, top_n=2, return_documents=False)
        assert best["results"] == [{key: each[key] for key in ("index", "relevance_score")} for each in results[:2]]

        scores = await post(server, "/v1/score", text_1=["why?"] * 5, text_2=documents, use_activation=False)
        assert [entry["score"] for entry in scores["data"]] == pytest.approx(logits.tolist(), abs=5e-5)
        assert (await server.http.get("/health_generate")).status_code == 200


async def test_classes(tmp_path):
    labels = {0: "bad", 1: "fair", 2: "good"}
    model = save_model(tmp_path, "roberta", "AutoModelForSequenceClassification", id2label=labels)
    async with served(tmp_path) as server:
        for text, entry in zip(TEXTS, (await post(server, "/classify", input=TEXTS))["data"], strict=True):
            expected = forward(model, text).softmax(0)
            assert entry["probs"] == pytest.approx(expected.tolist(), abs=1e-5)
            assert (entry["label"], entry["num_classes"]) == (labels[int(expected.argmax())], 3)
        assert "a model with one label" in (await server.http.post("/score", json={"text_1": "", "text_2": ""})).text


async def test_bad_requests_name_their_cause(embedder, reranker, checkpoint, vectors):
    embeddings = "/v1/embeddings"
    cases = {
        embedder: [
            (embeddings, {"input": ["a", LONG]}, "input", "input[1] has 502 tokens, but the longest input is 300"),
            (embeddings, {"input": LONG * 400}, "input", "200000 characters"),
            (embeddings, {"input": [[5], [9906, 1917]]}, "input", "check_embedding_ctx_length=False"),
            (embeddings, {"input": []}, "input", "empty"),
            (embeddings, {"input": [[]]}, "input", "empty"),
            (embeddings, {"input": ["a", 1]}, "input", "mixes"),
            (embeddings, {"input": ["a"] * 21}, "input", "the limit is 20"),
            (embeddings, {"input": "a", "dimensions": 85}, "dimensions", "the model has 84"),
            (embeddings, {"input": "a", "encoding_format": "hex"}, "encoding_format", "hex"),
            (embeddings, {"input": "a", "prompt_name": "passage"}, "prompt_name", "use one of query"),
            (embeddings, {"input": "a", "truncate_prompt_tokens": 2}, "truncate_prompt_tokens", "no room"),
            (embeddings, {"input": "a", "truncate_prompt_tokens": 0}, "truncate_prompt_tokens", "is 0"),
            (embeddings, {"input": "a", "dimension": 1}, "dimension", "unknown field"),
            (embeddings, {"input": "a", "stream": True}, "stream", "not supported"),
            ("/classify", {"input": "a"}, "model", "an embedding model"),
            ("/score", {"text_1": ["a", "b"], "text_2": ["c"]}, "text_1", "give one, or as many"),
            ("/rerank", {"query": "a", "documents": []}, "documents", "empty"),
            ("/v1/completions", {"prompt": "a"}, "model", "an embedding model, for embeddings"),
            ("/v1/chat/completions", CHAT, "model", "it cannot generate text"),
            ("/v1/responses", {"input": "a"}, "model", "it cannot generate text"),
        ],
        reranker[0]: [
            (embeddings, {"input": "a"}, "model", "a reranker, for rerank"),
            ("/rerank", {"query": LONG[:200], "documents": ["a", LONG[:200]]}, "documents", "403 tokens"),
            ("/rerank", {"query": "a", "documents": ["b"], "dimensions": 1}, "dimensions", "no meaning"),
        ],
        checkpoint(): [(embeddings, {"input": "a"}, "model", "a model that generates text")],
    }
    for folder, requests in cases.items():
        async with served(folder, max_batch_size=10, max_queue_size=10) as server:
            for route, body, param, cause in requests:
                reply = await server.http.post(route, json=body)
                assert (reply.status_code, reply.json()["param"]) == (400, param), reply.text
                assert cause in reply.json()["message"]
            assert not server.service.runtime.runner.steps


async def test_a_timeout_is_not_the_servers_error():
    async def stream():
        yield [(0, Delta(0, ending=Ending("timeout")))]

    with pytest.raises(GenerationError, match="timeout has passed") as raised:
        await anext(pooled_deltas(stream()))
    assert status_of(raised.value) == 408


async def test_replicas_behind_a_router(embedder, vectors):
    replicas = [local_runtime(embedder, num_threads=1) for _ in range(2)]
    async with routed([], replicas) as router, serving(router, ServerConfig()) as server:
        assert await embed(server, TEXTS) == vectors
        assert len(await embed(server, LONG[:298])) == 1  # as long as an input can be
    assert all(replica.runner.steps for replica in replicas)


def test_a_batch_file(embedder, vectors, tmp_path):
    lines = [
        {"custom_id": "a", "url": "/v1/embeddings", "body": {"input": TEXTS}},
        {"custom_id": "b", "url": "/v1/rerank", "body": {"query": "x", "documents": TEXTS}},
        {"custom_id": "c", "body": CHAT},
    ]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
    assert trio.run(run_batch, local_runtime(embedder), ChatConfig(), str(tmp_path / "in"), str(tmp_path / "out")) == 1
    rows = {row["custom_id"]: row for row in map(json.loads, (tmp_path / "out").read_text().splitlines())}
    assert [entry["embedding"] for entry in rows["a"]["response"]["body"]["data"]] == vectors
    assert rows["b"]["response"]["body"]["results"][0]["document"]["text"] == "x"
    assert "an embedding model" in rows["c"]["error"]["message"]


def test_llm_takes_more_texts_than_its_queue_holds(embedder, vectors, in_this_process):
    with LLM(embedder, max_batch_size=2, max_queue_size=1) as llm:
        assert [output.outputs.embedding for output in llm.embed(TEXTS * 2)] == vectors * 2
        (output,) = llm.encode(TEXTS[0])
        assert llm.embed({"prompt_token_ids": output.prompt_token_ids}) == [output]
        assert llm.embed([]) == []
        assert llm.embed(LONG, PoolingParams(dimensions=3), truncate_prompt_tokens=5)[0].prompt_token_ids[-1] == 257
        assert llm.score("x", TEXTS)[1].outputs.score == pytest.approx(1)
        with pytest.raises(RequestError, match="inputs must be text or a list of token ids"):
            llm.embed(None)
        with pytest.raises(RequestError, match="cannot generate"):
            llm.generate("a")
        with pytest.raises(TypeError, match="temperature"):
            llm.embed("a", temperature=0)
    with pytest.raises(UnavailableError):
        llm.embed("a")


async def test_engine(reranker, in_this_process):
    folder, model = reranker
    async with Engine(folder) as engine:
        (scored,) = await engine.score("a", "b")
        (classified,) = await engine.classify("a")
    assert scored.outputs.score == pytest.approx(forward(model, "a", "b").sigmoid().item(), abs=1e-5)
    assert classified.outputs.label == "LABEL_0"


@pytest.mark.soak
def test_the_real_command_survives_the_loss_of_its_runner(embedder, vectors):
    with Server(embedder) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        runner_of(server.process.pid).kill()
        assert [entry.embedding for entry in client.embeddings.create(model="", input=TEXTS).data] == vectors


REAL_TEXTS = [
    "How many people live in Berlin?",
    "Berlin has 3.5 million inhabitants.",
    "Ünïcödé 東京 🙂",
    "city " * 600,
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "longest"), [("sentence-transformers/all-MiniLM-L6-v2", 256), ("intfloat/e5-small-v2", 512)]
)
def test_real_embedding_models(caplog, name, longest):
    ours, _ = pool_once(name, "embed", REAL_TEXTS, params={"truncate_prompt_tokens": -1})
    model = transformers.AutoModel.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    for text, vector in zip(REAL_TEXTS, ours, strict=True):
        mean = model(**tokenizer(text, truncation=True, max_length=longest, return_tensors="pt"))[0][0].mean(0)
        torch.testing.assert_close(vector, mean / mean.norm(), atol=1e-5, rtol=0)
    assert "are ignored" not in caplog.text


@pytest.mark.slow
def test_a_real_reranker():
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    ours, _ = pool_once(name, "score", REAL_TEXTS[0], REAL_TEXTS, params={"truncate_prompt_tokens": -1})
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    for text, score in zip(REAL_TEXTS, ours, strict=True):
        logits = model(**tokenizer(REAL_TEXTS[0], text, truncation=True, return_tensors="pt")).logits
        torch.testing.assert_close(score, logits[0], atol=1e-4, rtol=0)  # its config asks for no sigmoid
