"""The routes that list the models, and that load and unload LoRA adapters."""

import time
from collections.abc import Awaitable, Callable

import quart

from ...protocol.config.server import ServerConfig
from ..api.adapters import FLAG, may_read_paths
from ..api.bodies import Json
from ..api.service import ApiService
from .admin import AdminRoutes

ReadBody = Callable[[Callable[[ApiService, bytes], str]], Awaitable[str]]  # on a thread


def add_model_routes(app: quart.Quart, service: ApiService, options: ServerConfig, read_body: ReadBody) -> None:
    admin = AdminRoutes(app, options, FLAG, options.allow_runtime_lora_updating)
    created = int(time.time())

    def describe(name: str) -> Json:
        card = {"id": name, "object": "model", "created": created, "owned_by": "actors-engine"}
        card["max_model_len"] = service.runtime.input_processor.max_seq_len
        return card if name == service.name else card | {"parent": service.name}

    @app.get("/v1/models")
    @app.get("/v1/models/<path:name>")
    async def models(name: str | None = None) -> Json:
        service.runtime.check_open()
        names = service.model_names.all()
        if name is None:
            return {"object": "list", "data": list(map(describe, names))}
        if name not in names:
            raise service.model_names.not_found(name)
        return describe(name)

    @admin.route("/v1/load_lora_adapter")
    async def load() -> quart.Response:
        return _text(await read_body(lambda service, body: service.model_names.load(body)))

    @admin.route("/v1/unload_lora_adapter")
    async def unload() -> quart.Response:
        return _text(await read_body(lambda service, body: service.model_names.unload(body)))

    if options.allow_runtime_lora_updating:

        @app.before_request
        async def permit_paths() -> None:
            may_read_paths.set(admin.permits_this_request())


def _text(message: str) -> quart.Response:
    return quart.Response(message, content_type="text/plain; charset=utf-8")
