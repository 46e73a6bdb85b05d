"""GET /openapi.json. The paths are the app's routes, and the bodies are the types that requests are read into."""

import re
from collections.abc import Iterable
from importlib import metadata
from typing import Any, NamedTuple

import msgspec
from werkzeug.routing import Rule

from ..api import adapters, pooling
from ..api.anthropic import messages
from ..api.bodies import Json
from ..api.fields import RequestFields
from ..api.openai import chat, completions, responses, tokens
from . import control_routes as control

JSON = "application/json"
TEXT = "text/plain"
REFERENCE = "#/components/schemas/{name}"
PARAMETER = re.compile(r"<(?:\w+:)?(\w+)>")


class Operation(NamedTuple):
    summary: str
    body: RequestFields | None = None
    replies: tuple[str, ...] = (JSON,)  # their media types


def _steering(summary: str, kind: type[msgspec.Struct], replies: tuple[str, ...] = (JSON,)) -> Operation:
    return Operation(summary, RequestFields(kind.__name__, (kind,)), replies)


MAY_STREAM = JSON, "text/event-stream"
RERANK = Operation("Order documents by their relevance to a query", pooling.RERANK_FIELDS)
SCORE = Operation("Score pairs of texts", pooling.SCORE_FIELDS)
UPDATE = _steering("Load new weights from the server's disk", control.UpdateArguments)
WAKE_UP = _steering("Load the weights again after a sleep", control.MemoryArguments)
OPERATIONS = {
    "POST /v1/completions": Operation("Complete a prompt", completions.FIELDS, MAY_STREAM),
    "POST /v1/chat/completions": Operation("Answer a chat, in OpenAI's Chat API", chat.FIELDS, MAY_STREAM),
    "POST /v1/responses": Operation("Answer a chat, in OpenAI's Responses API", responses.FIELDS, MAY_STREAM),
    "GET /v1/responses/{id}": Operation("Fetch a stored response"),
    "DELETE /v1/responses/{id}": Operation("Delete a stored response"),
    "POST /v1/messages": Operation("Answer a chat, in Anthropic's Messages API", messages.FIELDS, MAY_STREAM),
    "POST /v1/messages/count_tokens": Operation("Count the tokens of a Messages request", messages.FIELDS),
    "POST /v1/embeddings": Operation("Embed texts", pooling.EMBEDDINGS_FIELDS),
    "POST /classify": Operation("Classify texts", pooling.CLASSIFY_FIELDS),
    "POST /rerank": RERANK,
    "POST /v1/rerank": RERANK,
    "POST /v2/rerank": RERANK,
    "POST /score": SCORE,
    "POST /v1/score": SCORE,
    "POST /tokenize": Operation("Tokenise a prompt or a chat", tokens.TOKENIZE_FIELDS),
    "POST /detokenize": Operation("Turn token ids into text", tokens.DETOKENIZE_FIELDS),
    "GET /tokenizer_info": Operation("Get the special tokens and the chat template"),
    "GET /v1/models": Operation("List the model and its adapters"),
    "GET /v1/models/{name}": Operation("Describe the model or an adapter"),
    "POST /v1/load_lora_adapter": _steering("Load a LoRA adapter", adapters.LoadBody, (TEXT,)),
    "POST /v1/unload_lora_adapter": _steering("Unload a LoRA adapter", adapters.UnloadBody, (TEXT,)),
    "POST /update_weights_from_disk": UPDATE,
    "POST /update_weights": UPDATE,
    "GET /weight_version": Operation("Get the name of the current weights"),
    "POST /pause": _steering("Stop generating", control.PauseArguments),
    "POST /resume": Operation("Go on after a pause"),
    "GET /is_paused": Operation("Ask whether the engine is paused"),
    "POST /reset_prefix_cache": Operation("Empty the prefix cache"),
    "POST /sleep": _steering("Give back the memory of the weights and the cache", control.SleepArguments),
    "POST /release_memory": _steering("Sleep, once the running requests have ended", control.MemoryArguments),
    "POST /wake_up": WAKE_UP,
    "POST /resume_memory": WAKE_UP,
    "GET /is_sleeping": Operation("Ask whether the engine is asleep"),
    "GET /health": Operation("Check that the server takes requests", replies=()),
    "GET /health_generate": Operation("Check that the model answers", replies=()),
    "GET /metrics": Operation("Get the latest steps' statistics, or Prometheus metrics", replies=(JSON, TEXT)),
    "GET /prometheus/metrics": Operation("Get Prometheus metrics", replies=(TEXT,)),
    "GET /version": Operation("Get the engine's version"),
    "GET /openapi.json": Operation("Get this description"),
    "GET /": Operation("Get the live page", replies=("text/html",)),
    "GET /live": Operation("Get the data that the live page shows"),
}
ERROR_SCHEMA = {
    "type": "object",
    "required": ["error"],
    "properties": {
        "error": {
            "type": "object",
            "required": ["type", "message"],
            "properties": {name: {"type": "string"} for name in ("type", "message")}
            | {name: {"type": ["string", "null"]} for name in ("param", "code")},
        }
    },
}
KEYS = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


def describe(rules: Iterable[Rule], has_key: bool) -> Json:
    bodies = {operation.body.name: operation.body for operation in OPERATIONS.values() if operation.body}
    _, schemas = msgspec.json.schema_components(map(_as_one_type, bodies.values()), ref_template=REFERENCE)
    paths: dict[str, Json] = {}
    for rule in rules:
        if rule.websocket or rule.rule.startswith("/page/"):  # a router's link, and the page's own files
            continue
        path = PARAMETER.sub(r"{\1}", rule.rule)
        for method in sorted(set(rule.methods or ()) - {"HEAD", "OPTIONS"}):
            operation = OPERATIONS[f"{method} {path}"]
            paths.setdefault(path, {})[method.lower()] = _describe_operation(operation, rule, schemas)
    return {
        "openapi": "3.1.0",
        "info": {"title": "actors-engine", "version": metadata.version("actors-engine")},
        "paths": paths,
        "components": {"schemas": schemas | {"Error": ERROR_SCHEMA}, "securitySchemes": KEYS},
        "security": [{name: []} for name in KEYS] if has_key else [],
    }


def _as_one_type(body: RequestFields) -> Any:
    fields = []
    for name, info in body.offered.items():
        has_factory = info.default_factory is not msgspec.NODEFAULT
        fields.append(
            (name, info.type, msgspec.field(default_factory=info.default_factory) if has_factory else info.default)
        )
    return msgspec.defstruct(body.name, fields, kw_only=True)


def _describe_operation(operation: Operation, rule: Rule, schemas: Json) -> Json:
    described: Json = {
        "summary": operation.summary,
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}} for name in rule.arguments
        ],
        "responses": {
            "200": {"description": "Success", "content": {kind: {} for kind in operation.replies}},
            "default": {"description": "An error, with its cause", "content": _json_of("Error")},
        },
    }
    if body := operation.body:
        is_required = body.samples or bool(schemas[body.name]["required"])
        described["requestBody"] = {"required": is_required, "content": _json_of(body.name)}
    return described


def _json_of(name: str) -> Json:
    return {JSON: {"schema": {"$ref": REFERENCE.format(name=name)}}}
