"""What an operator is told of requests: the log, ids, metrics and spans."""

import contextlib
import json
import logging
import re
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc
from prometheus_client.parser import text_string_to_metric_families

from actors_engine.protocol.config.server import ServerConfig
from actors_engine.server.api import reply
from actors_engine.server.engine.metrics import TokenGaps
from actors_engine.server.http.serving import _sending_spans
from actors_engine.server.log import JsonLines, TextLines, with_fields
from support.in_process import served, serving
from support.local import local_runtime
from support.processes import COMMAND, Server, eventually

TRACE_ID = "4bf92f3577b34da6a3ce929d0e0e4736"
PARENT_ID = "00f067aa0ba902b7"
TRACED = {"traceparent": f"00-{TRACE_ID}-{PARENT_ID}-01"}
ASKED = {"prompt": "abc", "max_tokens": 5, "ignore_eos": True}


def spans_in(request):
    return [span for resource in request.resource_spans for scope in resource.scope_spans for span in scope.spans]


@contextlib.contextmanager
def http_receiver(spans):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            spans.extend(spans_in(otlp.ExportTraceServiceRequest.FromString(body)))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as receiver:
        threading.Thread(target=receiver.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{receiver.server_port}/v1/traces"
        receiver.shutdown()


@contextlib.contextmanager
def grpc_receiver(spans):
    class Service(otlp_grpc.TraceServiceServicer):
        def Export(self, request, context):
            spans.extend(spans_in(request))
            return otlp.ExportTraceServiceResponse()

    receiver = grpc.server(ThreadPoolExecutor(1))
    otlp_grpc.add_TraceServiceServicer_to_server(Service(), receiver)
    port = receiver.add_insecure_port("127.0.0.1:0")
    receiver.start()
    yield f"grpc://127.0.0.1:{port}"
    receiver.stop(None).wait()


def samples(text):
    return {
        sample.name + sample.labels.get("http_code", ""): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


@pytest.mark.slow
def test_a_server_that_reports_in_every_way(checkpoint, tmp_path):
    spans = []
    with grpc_receiver(spans) as endpoint:
        flags = ["--log_format", "json", "--metric_names", "vllm", "--otlp_traces_endpoint", endpoint]
        with Server(checkpoint(), *flags, "--trace", tmp_path / "trace.json", "--attn_backend", "x") as server:
            server.http.post("/v1/completions", json=ASKED, headers=TRACED | {"X-Request-Id": "mine"})
            server.complete(prompt="a", temperature=-1)
            eventually(lambda: "temperature" in server.log)
            metrics = samples(server.http.get("/metrics").text)
            server.process.terminate()
            assert server.process.wait(30) == 0
            lines = [json.loads(line) for line in server.log.splitlines()]

    assert "attn_backend is ignored" in lines[0]["message"]
    summary = next(line for line in lines if line["message"].startswith("serving"))
    assert summary.items() >= {"device": "cpu", "dtype": "bfloat16", "family": "llama", "chat_format": "hermes"}.items()
    answered, refused = (line for line in lines if line["message"] == "POST /v1/completions")
    assert answered.items() >= {"level": "INFO", "status": 200, "request_id": "mine", "generated": 5}.items()
    assert (refused["level"], refused["status"]) == ("WARNING", 400)

    counted = {"generation_tokens_total": 5, "inter_token_latency_seconds_count": 4, "prefix_cache_queries_total": 3}
    counted |= {"kv_cache_usage_perc": 0, "num_preemptions_total": 0, "request_error_total400": 1}
    assert {name: metrics[f"vllm:{name}"] for name in counted} == counted
    assert [span.name for span in spans if span.parent_span_id.hex() == PARENT_ID] == ["llm_request"]
    assert "sequence 0 of mine" in (tmp_path / "trace.json").read_text()


@pytest.mark.parametrize("arrivals", [[1, 1, 1, 1, 1], [2, 3], [5]])
def test_five_tokens_have_four_gaps_however_they_arrive(arrivals):
    observed = []
    gaps = TokenGaps(SimpleNamespace(observe=observed.append))
    for tokens in arrivals:
        gaps.add(0, tokens)
    assert len(observed) == 4


async def test_spans_arrive_under_the_clients_trace(checkpoint):
    spans = []
    runtime = local_runtime(checkpoint(), num_threads=1)
    with http_receiver(spans) as endpoint, _sending_spans(endpoint) as sender:
        async with runtime.open(), serving(runtime, ServerConfig(), spans=sender) as server:
            await server.http.post("/v1/completions", json=ASKED, headers=TRACED)
            await server.http.post("/v1/completions", json={}, headers={"traceparent": "nonsense"})
            await server.http.post(
                "/v1/completions", json=ASKED, headers={"traceparent": TRACED["traceparent"][:-1] + "0"}
            )
            await server.http.get("/health")

    *phases, request, refusal = spans  # and none of the request that its caller does not sample, or of the probe
    assert (request.trace_id.hex(), request.parent_span_id.hex()) == (TRACE_ID, PARENT_ID)
    assert {pair.key: pair.value.int_value for pair in request.attributes}["gen_ai.usage.completion_tokens"] == 5
    assert [span.name for span in phases] == ["input", "queue", "prefill", "decode"]
    assert {span.parent_span_id for span in phases} == {request.span_id}
    times = [moment for span in phases for moment in (span.start_time_unix_nano, span.end_time_unix_nano)]
    assert times == sorted(times)
    assert request.start_time_unix_nano == times[0] < times[-1] <= request.end_time_unix_nano
    assert "prompt" in refusal.status.message and not refusal.parent_span_id


def test_without_the_extra_an_endpoint_is_ignored_as_it_was_released(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "actors_engine.server.http.spans", None)
    with _sending_spans("grpc://127.0.0.1:1") as sender:
        assert sender is None
    assert "actors-engine[otel]" in caplog.text


def test_a_request_keeps_the_clients_id(plain):
    def ids(header=None, path="/v1/completions", **fields):
        response = plain.http.post(path, json=ASKED | fields, headers={"X-Request-Id": header} if header else {})
        return response.headers["X-Request-Id"], response.json().get("id")

    assert ids(request_id="in the body") == ("in the body", "cmpl-in the body")
    assert ids("in-the-header", request_id="a") == ("in-the-header", "cmpl-a")
    assert ids("of-a-refusal", temperature=-1) == ("of-a-refusal", None)
    assert ids(path="/nothing")[0].startswith("req_")
    ours, reply_id = ids("a" * 201)
    assert ours == reply_id
    for bad in ("a\n", "a\r\nb: c", " a", "é", "", "a" * 201):
        assert plain.complete(**ASKED, request_id=bad).json()["error"]["param"] == "request_id"
    eventually(
        lambda: re.search(r'WARNING POST \S+ status=400 .* request_id=of-a-refusal error=".*temperature', plain.log)
    )


async def test_a_stream_that_fails_is_logged_and_counted_as_a_failure(checkpoint, monkeypatch, caplog):
    monkeypatch.setattr(reply, "MAX_REPLY_BYTES", 8)
    async with served(checkpoint()) as server:
        assert (await server.http.post("/v1/completions", json=ASKED | {"stream": True})).status_code == 200
        metrics = samples((await server.http.get("/prometheus/metrics")).text)
    (record,) = (record for record in caplog.records if record.getMessage() == "POST /v1/completions")
    assert record.fields["status"] == 400 and "the reply would take more" in record.fields["error"]
    assert metrics["trtllm_request_error_total400"] == 1


def test_a_value_cannot_forge_a_line_or_a_field():
    forged = 'a b=c\n2026 ERROR \x1b[2J"\u2028'
    record = logging.makeLogRecord({"msg": "said", "levelname": "INFO", "created": 1.5} | with_fields({"x": forged}))
    assert TextLines().format(record) == r'1970-01-01T00:00:01.500Z INFO said x="a b=c\n2026 ERROR \u001b[2J\"\u2028"'
    assert json.loads(JsonLines().format(record))["x"] == forged
    assert JsonLines().format(record).isprintable()


def test_a_failed_start_is_json_too():
    command = [COMMAND, "serve", "./absent", "--port", "0", "--log_format", "json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert json.loads(done.stderr)["level"] == "ERROR"


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs Prometheus's promtool on the PATH")
def test_promtool_accepts_the_metrics(plain):
    plain.complete(**ASKED)
    plain.complete()
    text = eventually(lambda: "http_code" in (text := plain.http.get("/prometheus/metrics").text) and text)
    done = subprocess.run(["promtool", "check", "metrics"], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
