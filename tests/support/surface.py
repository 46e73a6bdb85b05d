"""All that a program may rely on, a line each. `python -m support.surface` adds what is new to the released list."""

import dataclasses
import inspect
from enum import Enum
from pathlib import Path
from types import SimpleNamespace

import msgspec

import actors_engine
from actors_engine.protocol.config.engine import EngineConfig
from actors_engine.protocol.config.options import describe, flatten
from actors_engine.protocol.config.server import ServerConfig
from actors_engine.protocol.config.trtllm import FOREIGN_NAMES
from actors_engine.protocol.messages import Generate, Prompt, Submit
from actors_engine.server.cli.main import commands
from actors_engine.server.engine.requests import Request
from actors_engine.server.http.app import create_app

RELEASED = Path(__file__).parents[1] / "released/surface.txt"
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
    yield from (f"option {name}" for name in FOREIGN_NAMES)
    for name, command in commands.commands.items():
        yield from (f"command {name} {flag}" for param in command.params for flag in param.opts)
    for rule in create_app(SimpleNamespace(runtime=None), ServerConfig()).url_map.iter_rules():
        if not rule.rule.startswith(FOR_THE_PAGE):
            yield from (f"route {method} {rule.rule}" for method in rule.methods - {"HEAD", "OPTIONS"})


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
                yield from (f".{name}({own})" for own in _parameters(member)) if inspect.isfunction(member) else ()


def _parameters(function):
    for place, own in enumerate(list(inspect.signature(function).parameters.values())[1:]):
        if own.kind in (own.POSITIONAL_OR_KEYWORD, own.KEYWORD_ONLY):
            default = "" if own.default is own.empty else f"={own.default!r}"
            yield f"{'*' if own.kind is own.KEYWORD_ONLY else place}: {own.name}{default}"


if __name__ == "__main__":
    RELEASED.write_text("\n".join(sorted({*RELEASED.read_text().splitlines(), *surface()})) + "\n")
