"""The fields of HTTP requests and replies, and the metrics' names, as a running server shows them."""

import json
import re
from pathlib import Path
from unittest import mock

import msgspec
from msgspec import inspect
from prometheus_client.parser import text_string_to_metric_families

from . import tiny

MANUAL = Path(__file__).parents[2] / "docs/http.md"
SERVER_OPTIONS = {"served_model_name": "tiny", "reasoning_parser": "deepseek-r1", "keep_alive_interval": 1000}
NOT_A_VALID_VALUE = [[{"": []}]]
HOLDS_DATA = ("top_logprobs", "parameters", "input", "servers")  # as a dict, whose keys are then not fields

(LETTER,) = tiny.byte_tokenizer().encode("a")
HELLO = [{"role": "user", "content": "Hi"}]
SMALLEST_REQUESTS = [
    ("/v1/completions", {"prompt": "a", "max_tokens": 1}),
    ("/v1/chat/completions", {"messages": HELLO, "max_tokens": 1}),
    ("/v1/responses", {"input": "a", "max_tokens": 1}),
    ("/v1/messages", {"messages": HELLO, "max_tokens": 1}),
    ("/v1/messages/count_tokens", {"messages": HELLO}),
    ("/tokenize", {"prompt": "a"}),
    ("/tokenize", {"messages": HELLO}),
    ("/detokenize", {"tokens": [LETTER]}),
]

# Whatever the weights are, the bias and the grammar make these write a thought, and then text or a call.
TEXT = {"logit_bias": {LETTER: 100}, "max_tokens": 3}
THOUGHT_AND_TEXT = TEXT | {"thinking_token_budget": 2, "max_tokens": 30}
CALL = {"temperature": 0, "thinking_token_budget": 0, "max_tokens": 200}
SCHEMA = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}
FUNCTION = {"name": "f", "parameters": SCHEMA, "strict": True}
NAMESPACE = {"type": "namespace", "name": "n", "tools": [{"type": "function", **FUNCTION}]}
CUSTOM_TOOL = {"type": "custom", "name": "f", "format": {"type": "grammar", "syntax": "regex", "definition": "a"}}
ANTHROPIC_TOOL = {"name": "f", "input_schema": SCHEMA}
TOKEN_IDS = {"return_token_ids": True}
USAGE = {"stream_options": {"include_usage": True}}
WITHOUT_TEXT = {"detokenize": False, "disaggregated_params": {"request_type": "context_only"}}
GENERATING_REQUESTS = {
    "/v1/completions": [
        {"prompt": "a", "logprobs": 1} | TEXT | USAGE,
        {"prompt": "a"} | TEXT | WITHOUT_TEXT,
        {"prompt": "a"} | TEXT | TOKEN_IDS,
    ],
    "/v1/chat/completions": [
        {"messages": HELLO, "logprobs": True, "top_logprobs": 1} | THOUGHT_AND_TEXT | USAGE,
        {"messages": HELLO, "tools": [{"function": FUNCTION}], "tool_choice": {"function": {"name": "f"}}} | CALL,
        {"messages": HELLO} | TEXT | WITHOUT_TEXT,
        {"messages": HELLO} | TEXT | TOKEN_IDS,
    ],
    "/v1/responses": [
        {"input": "a"} | THOUGHT_AND_TEXT,
        {"input": "a", "tools": [NAMESPACE], "tool_choice": {"type": "function", "name": "f", "namespace": "n"}} | CALL,
        {"input": "a", "tools": [CUSTOM_TOOL], "tool_choice": {"type": "custom", "name": "f"}} | CALL,
        {"input": "a" * 2000},  # too long
    ],
    "/v1/messages": [
        {"messages": HELLO} | THOUGHT_AND_TEXT,
        {"messages": HELLO, "tools": [ANTHROPIC_TOOL], "tool_choice": {"type": "tool", "name": "f"}} | CALL,
        {"messages": HELLO, "thread": "a"},  # an error that has a code
    ],
}
POOLING_REQUESTS = {
    "/v1/embeddings": {"input": "a"},
    "/v1/rerank": {"query": "a", "documents": ["b"]},
    "/v1/score": {"text_1": "a", "text_2": "b"},
    "/classify": {"input": "a"},
}
GET_ROUTES = "/v1/models", "/v1/models/tiny", "/tokenizer_info", "/version", "/metrics"


async def http_surface(server, router):
    """Takes an HTTP client for a server that has `SERVER_OPTIONS` and KV transfer on, and one for a router."""
    lines = set()
    for route, body in SMALLEST_REQUESTS:
        lines |= await _request_fields(server, route, body)
        lines |= _reply_fields(await server.post(route, json=body | TEXT if "max_tokens" in body else body))
        lines |= _reply_fields(await server.post(route, json=[]))
    for route, bodies in GENERATING_REQUESTS.items():
        for body in bodies:
            lines |= _reply_fields(await server.post(route, json=body))
            lines |= _reply_fields(await server.post(route, json=body | {"stream": True}))
    for route in GET_ROUTES:
        lines |= _reply_fields(await server.get(route))
    lines |= _reply_fields(await router.get("/metrics"))
    return lines | await _metrics(server) | await _metrics(router)


async def pooling_surface(embedder, reranker):
    """Takes an HTTP client for a server on each kind of model."""
    lines = set()
    for route, body in POOLING_REQUESTS.items():
        server = embedder if route == "/v1/embeddings" else reranker
        lines |= await _request_fields(server, route, body)
        lines |= _reply_fields(await server.post(route, json=body))
    return lines


async def _request_fields(server, route, body):
    """A route says which fields are unknown to it, so it can be asked which ones it knows.

    The candidates are the fields of the types that it converts a body to, and the names in the manual, which also has
    those that are ignored. What lies inside a field is read from its type.
    """
    with mock.patch("msgspec.convert", wraps=msgspec.convert) as convert:
        (await server.post(route, json=body)).raise_for_status()
    types = [inspect.type_info(call.args[1]) for call in convert.call_args_list]
    declared = [field for kind in types for field in getattr(kind, "fields", ())]
    fields_section = MANUAL.read_text().partition("\n## Fields")[2].partition("\n## ")[0]
    documented = re.findall(r"`([a-z_]+)`", fields_section)
    known = set()
    for name in {*documented, *(field.encode_name for field in declared)}:
        reply = await server.post(route, json=body | {name: NOT_A_VALID_VALUE})
        is_refused = "unknown_parameter" in reply.text or f"unknown field `{name}`" in reply.text
        if not is_refused and "x-ignored-fields" not in reply.headers:
            known.add(name)
    inner = {path for field in declared if field.encode_name in known for path in _paths(field.type, field.encode_name)}
    return {f"request {route} {path}" for path in known | inner}


def _paths(kind, path, enclosing=()):
    """The fields within a declared type, and the values of its literals."""
    if isinstance(kind, inspect.Metadata):
        yield from _paths(kind.type, path, enclosing)
    elif isinstance(kind, inspect.UnionType):
        for member in kind.types:
            yield from _paths(member, path, enclosing)
    elif isinstance(kind, inspect.ListType):
        yield from _paths(kind.item_type, f"{path}[]", enclosing)
    elif isinstance(kind, inspect.LiteralType):
        yield from (f"{path} = {value}" for value in kind.values)
    elif isinstance(kind, inspect.StructType | inspect.DataclassType) and kind.cls not in enclosing:
        if tag := getattr(kind, "tag", None):
            path = f"{path}({tag})"
            yield path
        for field in kind.fields:
            yield f"{path}.{field.encode_name}"
            yield from _paths(field.type, f"{path}.{field.encode_name}", (*enclosing, kind.cls))


def _reply_fields(reply):
    route = reply.request.url.path
    if reply.headers["content-type"].startswith("text/event-stream"):
        events = [json.loads(line.removeprefix("data: ")) for line in reply.iter_lines() if line.startswith("data: {")]
        return {f"stream {route} {path}" for event in events for path in _keys(event, "")}
    kind = "reply" if reply.is_success else "error"
    return {f"{kind} {route} {path}" for path in _keys(reply.json(), "")}


def _keys(value, path):
    """The fields within a JSON value. An object that has a `type` is named after it, as in `content[](text).text`."""
    if isinstance(value, list):
        for item in value:
            yield from _keys(item, f"{path}[]")
    elif isinstance(value, dict):
        if "type" in value:
            path = f"{path}({value['type']})"
        for name, inner in value.items():
            field = f"{path}.{name}".removeprefix(".")
            yield field
            if name not in HOLDS_DATA or field.endswith("content[].top_logprobs"):  # which in a chat is a list
                yield from _keys(inner, field)


async def _metrics(client):
    lines = set()
    for family in text_string_to_metric_families((await client.get("/prometheus/metrics")).text):
        if not family.name.endswith("_created"):  # prometheus_client's addition
            lines.add(f"metric {family.name} is a {family.type}")
            lines |= {f"metric {sample.name} {label}" for sample in family.samples for label in sample.labels}
    return lines
