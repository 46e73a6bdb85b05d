"""The routes with which a trainer steers the engine, under vLLM's, SGLang's, prime-rl's and TensorRT-LLM's names."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated, Any, Literal, TypeVar

import quart
from msgspec import Meta, Struct

from ...protocol.config.server import ServerConfig
from ...protocol.messages import PauseMode
from ..api.bodies import Json
from ..api.decoding import read_fields
from ..api.service import ApiService
from ..engine.control import EngineControl, VersionName
from ..engine.engine_runtime import EngineRuntime
from ..engine.validation import convert
from .admin import AdminRoutes

Arguments = TypeVar("Arguments", bound=Struct)
ReadBody = Callable[[Callable[[ApiService, bytes], Any]], Awaitable[Any]]
ServerPath = Annotated[str, Meta(min_length=1, max_length=4096, pattern=r"^[^\x00]*\Z")]

# Accepted and ignored: the cache is emptied whenever its blocks could be stale, and all else follows from that.
HINTS = (
    *("flush_cache", "clear_cache", "reset_running_requests", "reset_external"),
    *("torch_empty_cache", "recapture_cuda_graph", "token_step"),
)


class NoArguments(Struct, kw_only=True, forbid_unknown_fields=True):
    pass


class UpdateArguments(NoArguments, kw_only=True):
    model_path: ServerPath | None = None
    weight_dir: ServerPath | None = None  # prime-rl's name for it
    draft_model_path: ServerPath | None = None
    weight_version: VersionName | None = None
    abort_all_requests: bool = False
    load_format: Literal["auto", "safetensors"] = "auto"

    def __post_init__(self) -> None:
        if self.model_path and self.weight_dir:
            raise ValueError("model_path and weight_dir mean the same; give only one")
        if not (self.model_path or self.weight_dir or self.draft_model_path):
            raise ValueError("the field `model_path` is missing")


class PauseArguments(NoArguments, kw_only=True):
    mode: PauseMode = "abort"
    wait_for_inflight_requests: bool = False  # vLLM's earlier way to say `wait`


class MemoryArguments(NoArguments, kw_only=True):
    tags: str | list[str] | None = None  # which parts of the memory; here it is always all of it


class SleepArguments(NoArguments, kw_only=True):
    mode: PauseMode = "abort"
    level: Annotated[int, Meta(ge=1, le=2)] = 1  # both give everything back


def add_control_routes(app: quart.Quart, service: ApiService, options: ServerConfig, read_body: ReadBody) -> None:
    runtime = service.runtime
    is_enabled = isinstance(runtime, EngineRuntime) and runtime.config.enable_weight_updates
    admin = AdminRoutes(app, options, "enable_weight_updates", is_enabled)

    def control() -> EngineControl:
        assert isinstance(runtime, EngineRuntime)
        runtime.check_has_opened()
        return runtime.control

    async def read(kind: type[Arguments]) -> Arguments:
        arguments: Arguments = await read_body(partial(_read_arguments, kind, quart.request.args.to_dict()))
        if isinstance(arguments, MemoryArguments) and arguments.tags:
            service.notices.ignore("only some of the memory, by tags")
        return arguments

    @admin.route("/update_weights_from_disk", "/update_weights")
    async def update_weights() -> quart.Response:
        given = await read(UpdateArguments)
        mode: PauseMode = "abort" if given.abort_all_requests else "wait"
        path = given.model_path or given.weight_dir
        update = control().prepare_update(path, given.draft_model_path, given.weight_version, mode)
        version = await control().update(update)
        return quart.jsonify(success=True, message="the weights have been updated", weight_version=version)

    @admin.route("/weight_version", method="GET")
    async def weight_version() -> quart.Response:
        return quart.jsonify(weight_version=control().version)

    @admin.route("/pause")
    async def pause() -> quart.Response:
        given = await read(PauseArguments)
        await control().pause("wait" if given.wait_for_inflight_requests else given.mode)
        return quart.jsonify(status="paused")

    @admin.route("/resume")
    async def resume() -> quart.Response:
        await read(NoArguments)
        await control().resume()
        return quart.jsonify(status="resumed")

    @admin.route("/is_paused", method="GET")
    async def is_paused() -> quart.Response:
        return quart.jsonify(is_paused=control().is_paused)

    @admin.route("/reset_prefix_cache")
    async def reset_prefix_cache() -> quart.Response:
        await read(NoArguments)
        await control().reset_prefix_cache()
        return quart.jsonify(success=True)

    @admin.route("/sleep")
    async def sleep() -> quart.Response:
        given = await read(SleepArguments)
        await control().sleep(given.mode)
        return quart.jsonify(status="success")

    @admin.route("/release_memory")
    async def release_memory() -> quart.Response:
        await read(MemoryArguments)
        await control().sleep("wait")
        return quart.jsonify(status="success")

    @admin.route("/wake_up", "/resume_memory")
    async def wake_up() -> quart.Response:
        await read(MemoryArguments)
        await control().wake_up()
        return quart.jsonify(status="success")

    @admin.route("/is_sleeping", method="GET")
    async def is_sleeping() -> quart.Response:
        return quart.jsonify(is_sleeping=control().is_asleep)


def _read_arguments(kind: type[Arguments], query: Json, _service: ApiService, body: bytes) -> Arguments:
    """Each engine's clients put them in another place, so both the query and the body count."""
    in_query = {name: value for name, value in query.items() if name not in HINTS}
    return convert(in_query | (read_fields(body, HINTS) if body.strip() else {}), kind)
