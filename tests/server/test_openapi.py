"""The OpenAPI file describes the routes and the requests that the server really has."""

from types import SimpleNamespace

import jsonschema
import pytest

from actors_engine.protocol.config.server import ServerConfig
from actors_engine.server.http.app import create_app
from actors_engine.server.http.openapi import OPERATIONS, describe
from support.http_surface import POOLING_REQUESTS, SMALLEST_REQUESTS


@pytest.fixture(scope="module")
def document(plain):
    return plain.http.get("/openapi.json").json()


def is_valid(document, route, body):
    schema = document["paths"][route]["post"]["requestBody"]["content"]["application/json"]["schema"]
    return jsonschema.Draft202012Validator(schema | {"components": document["components"]}).is_valid(body)


def test_every_route_is_described(document):
    assert {f"{method.upper()} {path}" for path, item in document["paths"].items() for method in item} == {*OPERATIONS}
    for schema in document["components"]["schemas"].values():
        jsonschema.Draft202012Validator.check_schema(schema)


def test_requests_that_work_are_valid_and_others_are_not(document):
    for route, body in [*SMALLEST_REQUESTS, *POOLING_REQUESTS.items()]:
        assert is_valid(document, route, body), route
    assert "logits_processor" not in document["components"]["schemas"]["CompletionRequest"]["properties"]
    assert not is_valid(document, "/v1/completions", {})
    assert not is_valid(document, "/v1/completions", {"prompt": "a", "top_p": 2})
    assert not is_valid(document, "/v1/chat/completions", {"messages": [{"role": "nobody"}]})


def test_the_key_is_mentioned_only_if_one_is_needed(document):
    rules = create_app(SimpleNamespace(runtime=None), ServerConfig()).url_map.iter_rules()
    assert describe(rules, has_key=True)["security"] and not document["security"]
