"""The routes."""

from collections.abc import AsyncIterator, Callable
from functools import cache, partial
from importlib import metadata
from typing import Any, TypeVar

import quart
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from quart_trio import QuartTrio
from werkzeug.exceptions import HTTPException, MethodNotAllowed

from ...protocol.config.server import ServerConfig
from ...protocol.errors import EngineError, GenerationError, UnavailableError
from ..api.anthropic.messages import count_tokens
from ..api.base_reply import BaseReply
from ..api.bodies import Json
from ..api.encoding import PIECE_BYTES, Pieces, encode_in_pieces, writes
from ..api.errors import StatusError, error_body, status_of
from ..api.fields import ignored_fields
from ..api.openai import tokens
from ..api.openai.responses import StreamedRefusal, delete_response, fetch_response
from ..api.reply import Reply
from ..api.routes import READERS
from ..api.service import ApiService
from ..concurrency import in_thread
from ..engine.metrics import iteration_record
from . import live, openapi
from .access import allow_origins, find_key, require_key
from .control_routes import add_control_routes
from .exchanges import EXCHANGE, Exchange
from .models import add_model_routes
from .parser_threads import ParserThreads

Result = TypeVar("Result")

RETRY_AFTER_SECONDS = "1"
# It has a seed, or each probe would take one from the series that the option `seed` makes repeatable.
HEALTH_REQUEST = b'{"prompt": [0], "max_tokens": 1, "temperature": 0, "seed": 0, "priority": 1, "timeout": 60}'
POOLING_HEALTH_REQUEST = b'{"input": [0], "priority": 1, "timeout": 60}'
LOOK_UPS = {"/tokenize": tokens.tokenize, "/detokenize": tokens.detokenize, "/v1/messages/count_tokens": count_tokens}


def create_app(service: ApiService, options: ServerConfig) -> QuartTrio:
    app = QuartTrio(__name__, static_folder=None)
    runtime = service.runtime
    app.config.update(RESPONSE_TIMEOUT=None)
    parsers = ParserThreads()
    if key := find_key(options):
        require_key(app, key)
    allow_origins(app, options.allowed_origins or [])

    async def start(reply: BaseReply) -> None:
        exchange = _exchange()
        exchange.reply = reply
        reply.usage.began = exchange.began
        await reply.start(exchange.request_id)

    async def read_body(reader: Callable[[ApiService, bytes], Result]) -> Result:
        ignored_fields.set(_exchange().ignored_fields)
        async with _exchange().upload.body() as body:
            runtime.check_open()
            return await parsers.read(partial(reader, service), body)

    async def generate(reader: Callable[[ApiService, bytes], BaseReply]) -> quart.Response:
        reply = await read_body(reader)
        await start(reply)
        if isinstance(reply, Reply) and reply.job.streamed:
            return _events(reply.frames(options.keep_alive_interval))
        return _encoded_json(await reply.whole())

    async def look_up(answer: Callable[[ApiService, bytes], Json]) -> quart.Response:
        return _json(await read_body(answer))

    for view, table in ((generate, READERS), (look_up, LOOK_UPS)):
        for path, function in table.items():
            app.add_url_rule(path, path, partial(view, function), methods=["POST"])  # type: ignore[arg-type]

    @app.get("/v1/responses/<id>")
    async def stored_response(id: str) -> quart.Response:
        return _encoded_json(fetch_response(service, id, quart.request.args))

    @app.delete("/v1/responses/<id>")
    async def delete_stored_response(id: str) -> quart.Response:
        return _json(delete_response(service, id))

    add_model_routes(app, service, options, read_body)

    add_control_routes(app, service, options, read_body)

    for path in live.FILES:
        app.add_url_rule(path, path, live.page_file)

    @app.get("/live")
    async def snapshot() -> quart.Response:
        runtime.check_has_opened()
        return _json(live.snapshot(service))

    @app.get("/health")
    async def health() -> quart.Response:
        runtime.check_open()
        runtime.check_health()
        if runtime.system.clients.is_full:
            raise UnavailableError("the queue is full")
        _exchange().connections.check_health()
        _exchange().held.check_health()
        await parsers.check_health()
        return quart.Response(b"")

    @app.get("/health_generate")
    async def health_generate() -> quart.Response:
        runtime.check_open()
        route, request = "/v1/completions", HEALTH_REQUEST
        if pooling := runtime.input_processor.model.pooling:
            route, request = "/classify" if pooling.labels else "/v1/embeddings", POOLING_HEALTH_REQUEST
        reply = await parsers.read(partial(READERS[route], service), [request])
        await start(reply)
        await reply.whole()
        if not pooling and not reply.usage.generated:
            raise GenerationError("no token came within a minute")
        return quart.Response(b"")

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> quart.Response:
        runtime.check_open()
        return _json(tokens.tokenizer_info(service))

    @app.get("/version")
    async def version() -> quart.Response:
        return _json({"version": metadata.version("actors-engine")})

    description = cache(lambda: encode_in_pieces(openapi.describe(app.url_map.iter_rules(), has_key=bool(key))))

    @app.get("/openapi.json")
    async def describe() -> quart.Response:
        return _encoded_json(await in_thread(description))

    @app.get("/metrics")
    @app.get("/prometheus/metrics")
    async def metrics() -> quart.Response:
        runtime.check_has_opened()
        accepted = quart.request.accept_mimetypes
        wants_text = any(kind.startswith(("text/plain", "application/openmetrics")) for kind in accepted.values())
        prefers_text = (wants_text or options.metric_names == "vllm") and "application/json" not in accepted.values()
        if quart.request.path != "/metrics" or prefers_text:
            return quart.Response(service.metrics.as_text(), content_type=CONTENT_TYPE_PLAIN_0_0_4)
        return _json(list(map(iteration_record, runtime.take_records())))

    @app.errorhandler(EngineError)
    async def refused(error: EngineError) -> quart.Response:
        if not quart.has_websocket_context():
            _exchange().refusal = error
        response = _json(error_body(_current_request().path, error), status_of(error))
        if response.status_code in (429, 503):
            response.headers["Retry-After"] = RETRY_AFTER_SECONDS
        return response

    @app.errorhandler(StreamedRefusal)
    async def refused_in_a_stream(refusal: StreamedRefusal) -> quart.Response:
        _exchange().refusal = refusal.error
        return _events(_one_by_one(refusal.frames))

    @app.errorhandler(HTTPException)
    async def http_error(error: HTTPException) -> quart.Response:
        request = _current_request()
        status = error.code or 500
        response = await refused(StatusError(status, f"{error.name}: {request.method} {request.path}"))
        if isinstance(error, MethodNotAllowed):
            response.headers["Allow"] = ", ".join(sorted(error.valid_methods or ()))
        return response

    return app


def _current_request() -> quart.Request | quart.Websocket:
    return quart.websocket if quart.has_websocket_context() else quart.request


def _exchange() -> Exchange:
    exchange: Exchange = quart.request.scope[EXCHANGE]  # type: ignore[literal-required]
    return exchange


def _json(content: Any, status: int = 200) -> quart.Response:
    return _encoded_json(encode_in_pieces(content), status)


def _encoded_json(pieces: Pieces, status: int = 200) -> quart.Response:
    size = sum(map(len, pieces))
    body: Any = b"".join(pieces) if size <= PIECE_BYTES else _one_by_one(pieces)
    return quart.Response(body, status, headers={"Content-Length": str(size)}, content_type="application/json")


async def _one_by_one(pieces: Pieces) -> AsyncIterator[bytes]:
    for data in writes(pieces):
        yield data


def _events(frames: Any) -> quart.Response:
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return quart.Response(frames, content_type="text/event-stream", headers=headers)
