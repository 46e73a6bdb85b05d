"""All that a program may rely on, a line each. `python -m support.surface` adds what is new to the released lists."""

import dataclasses
import inspect
import tempfile
from enum import Enum
from pathlib import Path
from types import SimpleNamespace

import msgspec
import trio

import actors_engine
from actors_engine.protocol.config import trtllm, vllm
from actors_engine.protocol.config.engine import EngineConfig
from actors_engine.protocol.config.options import describe, flatten
from actors_engine.protocol.config.server import ServerConfig
from actors_engine.protocol.messages import Generate, Prompt, Submit
from actors_engine.server.cli.main import commands
from actors_engine.server.engine.requests import Request
from actors_engine.server.http.app import create_app

from . import tiny
from .cluster import lender, routed
from .http_surface import SERVER_OPTIONS, http_surface, pooling_surface
from .in_process import served, serving
from .pooling import save_model

RELEASED = Path(__file__).parents[1] / "released/surface.txt"
RELEASED_HTTP = RELEASED.with_name("http.txt")
PROTOCOLS = ("__init__", "__enter__", "__aenter__", "__await__", "__iter__", "__aiter__")
FOR_THE_PAGE = ("/live", "/page/")


def surface():
    for name in actors_engine.__all__:
        yield f"python {name}"
        yield from (f"python {name}{member}" for member in _members(getattr(actors_engine, name)))
    output = actors_engine.RequestOutput(Request(None, (Submit(0, Prompt((0,)), Generate(1)),), frozenset()))
    yield from (f"python RequestOutput.{name}" for name in vars(output) if name[0] != "_")
    for name, field in (flatten(EngineConfig) | flatten(ServerConfig)).items():
        yield f"option {name}"
        yield from (f"option {name} {value}" for value in getattr(describe(field)[0], "values", ()))
    yield from (f"option {name}" for name in (*trtllm.FOREIGN_NAMES, *vllm.FOREIGN_NAMES))
    for name, command in commands.commands.items():
        yield from (f"command {name} {flag}" for param in command.params for flag in param.opts)
    for rule in create_app(SimpleNamespace(runtime=None), ServerConfig()).url_map.iter_rules():
        if not rule.rule.startswith(FOR_THE_PAGE):
            yield from (f"route {method} {rule.rule}" for method in rule.methods - {"HEAD", "OPTIONS"})


async def served_surface(model):
    """The HTTP fields and the metrics' names of a server on this model, and of a router in front of it."""
    secret = "only for this list"
    runtime = lender(model, cluster_secret=secret)
    async with (
        routed([], [runtime], secret) as router_runtime,
        serving(runtime, ServerConfig(**SERVER_OPTIONS)) as server,
        serving(router_runtime, ServerConfig()) as router,
    ):
        lines = await http_surface(server.http, router.http)
    with tempfile.TemporaryDirectory() as folder:
        save_model(Path(folder, "embedder"))
        save_model(Path(folder, "reranker"), kind="AutoModelForSequenceClassification", num_labels=1)
        async with served(Path(folder, "embedder")) as embedder, served(Path(folder, "reranker")) as reranker:
            return lines | await pooling_surface(embedder.http, reranker.http)


def _members(kind):
    if issubclass(kind, Exception):
        yield from (f" is {base.__name__}" for base in kind.__mro__[1:-3])
    elif issubclass(kind, Enum):
        yield from (f".{member.name}" for member in kind)
    elif issubclass(kind, msgspec.Struct):
        yield from (f".{field.name} = {field.default!r}" for field in msgspec.structs.fields(kind))
    else:
        if dataclasses.is_dataclass(kind):
            yield from (f".{field.name}" for field in dataclasses.fields(kind) if field.name[0] != "_")
        is_made_by_callers = kind in (actors_engine.LLM, actors_engine.Engine)
        for name, member in vars(kind).items():
            if name[0] != "_" or (name in PROTOCOLS and (name != "__init__" or is_made_by_callers)):
                yield f".{name}"
                yield from (
                    (f".{name}({parameter})" for parameter in _parameters(member)) if inspect.isfunction(member) else ()
                )


def _parameters(function):
    for place, parameter in enumerate(list(inspect.signature(function).parameters.values())[1:]):
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
            yield f"{'*' if parameter.kind is parameter.KEYWORD_ONLY else place}: {parameter.name}{default}"


def _add(path, lines):
    path.write_text("\n".join(sorted({*path.read_text().splitlines(), *lines})) + "\n")


if __name__ == "__main__":
    _add(RELEASED, surface())
    with tempfile.TemporaryDirectory() as folder:
        tiny.save("llama", Path(folder, "llama"))
        _add(RELEASED_HTTP, trio.run(served_surface, Path(folder, "llama")))
