"""Requests that schemathesis makes up from the OpenAPI file, valid and invalid, get no 5xx."""

import pytest

from support.pooling import save_model
from support.processes import Server

pytestmark = pytest.mark.soak
CHECKS = "not_a_server_error,content_type_conformance,response_schema_conformance"
POOLING = "embeddings|rerank|score|classify"
STEERING = "pause|resume|sleep|wake|memory|reset|weight_version|unload"  # not those that would read a made-up path


def fuzz(run, server, *selection):
    options = "--checks", CHECKS, "--max-examples", 60, "--seed", 1, "--suppress-health-check", "all"
    print(run("schemathesis", "run", f"{server.url}/openapi.json", *options, "--request-timeout", 120, *selection))
    assert "Traceback" not in server.log


def test_every_route_of_a_model_that_generates(run, checkpoint):
    with Server(checkpoint(), "--max_seq_len", 128, "--reasoning_parser", "deepseek-r1") as server:
        fuzz(run, server)


@pytest.mark.parametrize("kind", [{}, {"kind": "AutoModelForSequenceClassification", "num_labels": 1}], ids=repr)
def test_the_routes_of_a_model_that_pools(run, tmp_path, kind):
    save_model(tmp_path, **kind)
    with Server(tmp_path) as server:
        fuzz(run, server, "--include-path-regex", POOLING)


def test_the_routes_that_steer_the_engine(run, checkpoint):
    flags = "--enable_weight_updates", "--enable_lora", "--allow_runtime_lora_updating"
    with Server(checkpoint(), "--max_seq_len", 128, *flags) as server:
        fuzz(run, server, "--include-path-regex", STEERING)
