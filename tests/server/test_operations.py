"""What surrounds the APIs: access, metrics, the log, the small routes, and many or long streams."""

import json
import re
import ssl
import subprocess
import threading
import time

import httpx
import pytest
import trio
import trustme
from prometheus_client.parser import text_string_to_metric_families

from support import tiny
from support.processes import COMMAND, Server, eventually

pytestmark = pytest.mark.slow


def test_a_key_tls_and_cors(checkpoint, tmp_path, monkeypatch):
    authority, trusting = trustme.CA(), ssl.create_default_context()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "both.pem")
    authority.configure_trust(trusting)
    monkeypatch.setenv("ACTORS_ENGINE_API_KEY", "sesame")
    flags = ["--ssl_certfile", tmp_path / "both.pem", "--allowed_origins", "https://a.example,https://b.example"]
    server = Server(checkpoint(), *flags, "--enable_iter_perf_stats")
    server.http = http = httpx.Client(base_url=server.url.replace("http", "https"), verify=trusting, trust_env=False)
    with server:
        for path in ("/v1/models", "/metrics", "/health_generate", "/tokenizer_info", "/live", "/nothing"):
            assert (
                http.get(path, headers={"Authorization": "Bearer sesam"}).json()["error"]["code"] == "invalid_api_key"
            )
        assert http.post("/v1/messages", json={}).json()["error"]["type"] == "authentication_error"
        assert http.get("/v1/models", headers={"x-api-key": "sesame"}).status_code == 200

        asking = {"Origin": "https://b.example", "Access-Control-Request-Headers": "authorization"}
        preflight = http.options("/v1/completions", headers=asking)
        assert preflight.is_success and preflight.headers["Access-Control-Allow-Headers"] == "authorization"
        assert http.get("/v1/models", headers=asking).headers["Access-Control-Allow-Origin"] == "https://b.example"
        unlisted = http.get("/health", headers={"Origin": "https://c.example"})
        assert unlisted.status_code == 403 and "Access-Control-Allow-Origin" not in unlisted.headers

        http.headers["Authorization"] = "Bearer sesame"
        own_template = {"messages": [{"role": "user", "content": "a"}], "chat_template": "a"}
        assert "--allow_request_chat_template" in http.post("/v1/chat/completions", json=own_template).text
        assert list(server.events(prompt="a", max_tokens=5, ignore_eos=True))
        records = http.get("/metrics").json()
        assert [record["iter"] for record in records] == [1, 2, 3, 4, 5]
        assert records[0]["numActiveRequests"] == records[0]["kvCacheStats"]["usedNumBlocks"] == 1
        assert http.get("/metrics").json() == []
        assert "sesame" not in server.log


def test_a_bad_certificate_stops_the_start(tmp_path):
    (tmp_path / "bad.pem").write_text("no")
    command = [COMMAND, "serve", "unread", "--port", "0", "--ssl_certfile", tmp_path / "bad.pem"]
    assert "cannot serve TLS" in subprocess.run(command, capture_output=True, text=True).stderr


def test_without_options_only_the_servers_own_page_may_call(plain):
    def ask(**headers):
        return plain.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 1}, headers=headers)

    for origin in ("https://a.example", "null", plain.url + "0"):
        refusal = ask(Origin=origin)
        assert refusal.status_code == 403 and "--allowed_origins" in refusal.text
        assert "Access-Control-Allow-Origin" not in refusal.headers
    assert ask(Origin=plain.url).is_success
    assert ask(Origin="https://proxy.example", **{"Sec-Fetch-Site": "same-origin"}).is_success


def scrape(server, path="/prometheus/metrics", **headers):
    families = text_string_to_metric_families(server.http.get(path, headers=headers).text)
    return {
        sample.name.removeprefix("trtllm_") + sample.labels.get("finished_reason", ""): sample.value
        for family in families
        for sample in family.samples
    }


def test_metrics_and_the_log_count_a_request_and_hold_none_of_its_text(plain):
    asked = {"prompt": "a secret " * 8, "max_tokens": 7, "ignore_eos": True}
    eventually(lambda: not scrape(plain)["num_requests_running"])
    before = scrape(plain)
    reply = [plain.complete(**asked) for _ in range(2)][1]
    line = eventually(lambda: re.search(f".*{reply.headers['X-Request-Id']}.*", plain.log))[0]
    assert re.fullmatch(r"\S+Z INFO POST /v1/completions status=200 .* prompt=72 cached=71 generated=7 .*=length", line)
    after = scrape(plain, "/metrics", Accept="application/openmetrics-text;version=1.0.0,text/plain;q=0.5,*/*;q=0.1")
    grown = {"request_success_totallength": 2, "prompt_tokens_total": 144, "generation_tokens_total": 14}
    for name in ("e2e_request_latency", "time_to_first_token", "time_per_output_token", "request_queue_time"):
        grown[f"{name}_seconds_count"] = 2
    for phase in ("input", "prefill", "decode", "inference"):
        grown[f"request_{phase}_time_seconds_count"] = 2
    grown |= {"request_prompt_tokens_sum": 144, "request_generation_tokens_sum": 14}
    assert {name: after[name] - before.get(name, 0) for name in grown} == grown
    (record,) = plain.http.get("/metrics").json()
    assert record["kvCacheStats"]["cacheHitRate"] == after["kv_cache_hit_rate"] > 0

    plain.http.get("/x%0Aforged%1B")
    eventually(lambda: "GET /x%0Aforged%1B status=404" in plain.log)
    assert "secret" not in plain.log and "/metrics" not in plain.log


def test_the_small_routes(plain):
    tokens = plain.http.post("/tokenize", json={"prompt": "é<|end|>", "add_special_tokens": False}).json()
    assert tokens["tokens"] == tiny.byte_tokenizer().encode("é<|end|>") and tokens["count"] == 3
    assert plain.http.post("/detokenize", json={"tokens": tokens["tokens"]}).json() == {"prompt": "é<|end|>"}
    assert plain.http.post("/detokenize", json={"tokens": [-1]}).json()["error"]["param"] == "tokens"
    assert plain.http.get("/tokenizer_info").json()["eos_token"] == "<|end|>"
    assert plain.http.get("/health_generate").status_code == 200
    assert re.fullmatch(r"[\d.]+", plain.http.get("/version").json()["version"])
    assert "POST" in plain.http.get("/v1/completions").headers["Allow"]


def test_streams_go_on_while_a_huge_prompt_is_tokenised(plain):
    huge = threading.Thread(
        target=plain.complete, kwargs={"prompt": "ab " * 500_000, "truncate_prompt_tokens": 1, "max_tokens": 1}
    )
    huge.start()
    served = 0
    while huge.is_alive():
        served += plain.complete(prompt="a", max_tokens=1).is_success
    assert served > 10


@pytest.mark.soak
async def test_a_thousand_streams_are_open_at_once_and_all_finish(thinker):
    body, begun, texts = json.dumps({"prompt": "a", "max_tokens": 4, "seed": 1, "stream": True}), [], []

    async def follow():  # in HTTP/1.0, as nginx asks by default: only the closing of the connection ends the body
        async with await trio.open_tcp_stream("127.0.0.1", thinker.port) as stream:
            await stream.send_all(
                f"POST /v1/completions HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
            )
            begun.append(await stream.receive_some())
            if len(begun) == 1000:
                thinker.runner.resume()
            texts.append(b"".join([data async for data in stream]))

    thinker.runner.suspend()  # so that none ends before all have begun
    try:
        with trio.fail_after(30):
            async with trio.open_nursery() as nursery:
                for _ in range(1000):
                    nursery.start_soon(follow)
    finally:
        thinker.runner.resume()
    assert sum(b'"finish_reason":"length"' in text and text.endswith(b"[DONE]\n\n") for text in texts) == 1000


@pytest.mark.soak
def test_a_stream_lasts_beyond_a_minute(checkpoint):
    with Server(checkpoint(), "--stall_timeout", 300) as server:
        server.runner.suspend()
        threading.Timer(70, server.runner.resume).start()
        began, events = time.monotonic(), list(server.events(prompt="a", max_tokens=4, ignore_eos=True))
    assert events[-1]["choices"][0]["finish_reason"] == "length" and time.monotonic() - began > 60
