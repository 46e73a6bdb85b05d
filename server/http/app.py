"""The routes."""

import time
from collections.abc import Callable

import quart
from quart_trio import QuartTrio
from werkzeug.exceptions import HTTPException

from ...protocol.errors import EngineError, UnavailableError
from ..runtime import Runtime, in_thread
from .chat import read_chat
from .completions import read_completion
from .reply import Reply, describe_error, error_body, json_response

MAX_BODY_BYTES = 32 * 2**20
RETRY_AFTER_SECONDS = "1"


def create_app(runtime: Runtime, model: str) -> QuartTrio:
    app = QuartTrio(__name__, static_folder=None)
    app.config.update(MAX_CONTENT_LENGTH=MAX_BODY_BYTES, RESPONSE_TIMEOUT=None)
    card = {"id": model, "object": "model", "created": int(time.time()), "owned_by": "actors-engine"}

    async def answer(read: Callable[[Runtime, str, bytes], Reply]) -> quart.Response:
        data = await quart.request.body
        runtime.check_open()
        reply = await in_thread(read, runtime, model, data)  # tokenising a long prompt takes a while
        return await reply.send()

    @app.get("/health")
    async def health() -> quart.Response:
        runtime.check_open()
        if not runtime.system.supervisor.healthy:
            raise UnavailableError("the runner is making no progress, or is being replaced")
        return quart.Response(b"")

    @app.get("/v1/models")
    @app.get("/v1/models/<path:name>")
    async def models(name: str | None = None) -> quart.Response:
        runtime.check_open()
        if name not in (None, model):
            quart.abort(404)
        entry = card | {"max_model_len": runtime.layout.max_seq_len}
        return json_response(entry if name else {"object": "list", "data": [entry]})

    @app.post("/v1/completions")
    async def completions() -> quart.Response:
        return await answer(read_completion)

    @app.post("/v1/chat/completions")
    async def chat() -> quart.Response:
        return await answer(read_chat)

    @app.errorhandler(EngineError)
    async def refused(error: EngineError) -> quart.Response:
        status, body = describe_error(error)
        response = json_response(body, status)
        if status in (429, 503):
            response.headers["Retry-After"] = RETRY_AFTER_SECONDS
        return response

    @app.errorhandler(HTTPException)
    async def misdirected(error: HTTPException) -> quart.Response:
        status = error.code or 500
        detail = (
            f"the limit is {MAX_BODY_BYTES} bytes" if status == 413 else f"{quart.request.method} {quart.request.path}"
        )
        return json_response(error_body(status, f"{error.name}: {detail}"), status)

    return app
