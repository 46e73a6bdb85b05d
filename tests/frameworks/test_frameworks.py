"""Frameworks for agents, retrieval, load and evaluation."""

import json
from pathlib import Path

import pytest

from support import SMOLLM
from support.processes import Server

pytestmark = pytest.mark.soak
HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def server():
    with Server(SMOLLM, "--dtype", "float32", "--max_seq_len", 2048) as server:
        yield server
        assert "status=500" not in server.log


@pytest.mark.parametrize(("framework", "apis"), [("openai_agents", 2), ("pydantic_ai", 3), ("langchain", 2)])
def test_an_agent_calls_a_tool_and_gives_a_typed_answer(run, server, framework, apis):
    assert run("python", HERE / "agent_loops.py", framework, server.url).count("passed") == apis


@pytest.mark.parametrize("route", ["/v1/completions", "/v1/chat/completions", "/v1/responses"])
def test_guidellm(run, server, tmp_path, route):
    run(
        *("guidellm", "run", "--backend", f"kind=openai_http,target={server.url},request_format={route}"),
        *("--profile", "kind=concurrent,streams=2", "--constraint", "kind=max_requests,count=4"),
        *("--data", "kind=synthetic_text,prompt_tokens=16,output_tokens=8"),
        *("--output", f"kind=json,path={tmp_path / 'report.json'}"),
    )
    requests = json.loads((tmp_path / "report.json").read_text())["benchmarks"][0]["requests"]
    assert [request["output_tokens"] for request in requests["successful"]] == [8] * 4


def test_lm_eval_scores_as_with_its_own_model(run, server, tmp_path):
    questions = [
        {"text": "The capital of France is", "choices": ["Paris", "a small dog"], "label": 0},
        {"text": "Water freezes when it is very", "choices": ["hot", "cold"], "label": 1},
        {"text": "Un café, s'il vous", "choices": ["plaît", "chaise"], "label": 0},
    ]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, questions)))
    task = {"task": "small", "dataset_path": "json", "dataset_kwargs": {"data_files": str(tmp_path / "data.jsonl")}}
    task |= {"test_split": "train", "output_type": "multiple_choice", "metric_list": [{"metric": "acc"}]}
    task |= {"doc_to_text": "text", "doc_to_choice": "choices", "doc_to_target": "label"}
    (tmp_path / "small.yaml").write_text(json.dumps(task))

    def scores(model, arguments):
        where = "--include_path", tmp_path, "--output_path", tmp_path / model, "--log_samples"
        run("lm_eval", "--model", model, "--model_args", arguments, "--tasks", "small", "--device", "cpu", *where)
        samples = map(json.loads, next((tmp_path / model).rglob("samples*")).read_text().splitlines())
        return zip(*(answer for sample in samples for answer in sample["filtered_resps"]), strict=True)

    theirs, their_greedy = scores("hf", f"pretrained={SMOLLM},dtype=float32")
    ours, our_greedy = scores("local-completions", f"base_url={server.url}/v1/completions,tokenizer_backend=remote")
    assert list(map(float, ours)) == pytest.approx(list(map(float, theirs)), abs=1e-3)
    assert our_greedy == their_greedy and len(set(our_greedy)) == 2


@pytest.mark.parametrize(
    ("kind", "model", "saved_by"),
    [
        ("embeddings", "sentence-transformers/all-MiniLM-L6-v2", None),
        ("embeddings", "intfloat/e5-small-v2", None),
        ("scores", "cross-encoder/ms-marco-MiniLM-L6-v2", None),
        ("embeddings", "sentence-transformers/all-MiniLM-L6-v2", "save"),
        ("scores", "cross-encoder/ms-marco-MiniLM-L6-v2", "save_reranker"),
    ],
)
def test_pooling_agrees_with_sentence_transformers(run, tmp_path, kind, model, saved_by):
    if saved_by:
        run("python", HERE / "retrieval.py", saved_by, model, tmp_path)
        model = tmp_path
    with Server(model) as server:
        difference = float(run("python", HERE / "retrieval.py", kind, model, server.url))
        print(f"{model} differs by {difference:.1e}")
        assert difference < 1e-4
        assert "are ignored" not in server.log
