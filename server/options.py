"""Flags and YAML, generated from the configuration. Defaults < YAML < flags < `--set`."""

import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import click
import msgspec
import yaml
from msgspec import Struct, inspect

from ..protocol.config import EngineConfig, describe, flatten, parse_options
from ..protocol.errors import ConfigError
from .files import read_text

Function = TypeVar("Function", bound=Callable[..., Any])
TRUTHS = ("true", "false", "yes", "no", "on", "off", "1", "0")
METAVARS = {inspect.IntType: "N", inspect.FloatType: "X", inspect.ListType: "N,N,...", inspect.BoolType: "[true|false]"}


class Command(click.Command):
    """A switch may stand alone, or be followed by `true` or `false`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        switches = {flag for param in self.params if param.metavar == "[true|false]" for flag in param.opts}

        def spelled_out() -> Iterator[str]:
            for index, (word, following) in enumerate(zip(args, [*args[1:], ""], strict=False)):
                if word == "--":
                    yield from args[index:]
                    return
                alone = word[:2] + word[2:].replace("-", "_") in switches and following.lower() not in TRUTHS
                yield f"{word}=true" if alone else word

        return super().parse_args(ctx, list(spelled_out()))


def flag_names(option: str) -> list[str]:
    section, _, name = option.rpartition(".")
    if section != "kv_cache_config":
        return [f"--{name}"]
    return [f"--kv_cache_{name}"] + ([] if name in ("max_tokens", "dtype") else [f"--{name}"])


def flags_of(kind: type[Struct]) -> Callable[[Function], Function]:
    """Values stay text, and are checked with those from every other source."""

    def decorate(function: Function) -> Function:
        for option, field in reversed(flatten(kind).items()):
            if option != "model":
                info, text = describe(field)
                literal = f"[{'|'.join(map(str, info.values))}]" if isinstance(info, inspect.LiteralType) else None
                default = "" if field.default is None else f" Default: {msgspec.json.encode(field.default).decode()}."
                metavar = literal or METAVARS.get(type(info), "TEXT")
                name = option.replace(".", "__")
                function = click.option(*flag_names(option), name, metavar=metavar, help=text + default)(function)
        return function

    return decorate


def engine_flags(function: Function) -> Function:
    file = click.option("--config", "--extra_llm_api_options", "file", metavar="FILE", help="A YAML file of options.")
    sets = click.option("--set", "sets", multiple=True, metavar="NAME=VALUE", help="Any option, by its dotted name.")
    return file(sets(flags_of(EngineConfig)(function)))


def take_flags(kind: type[Struct], flags: dict[str, Any]) -> list[dict[str, Any]]:
    """Remove this struct's flags. Each that was given makes a layer."""
    given = {option: flags.pop(option.replace(".", "__"), None) for option in flatten(kind)}
    return [_nest(option, text) for option, text in given.items() if text is not None]


def engine_config(model: str, flags: dict[str, Any]) -> EngineConfig:
    file, sets = flags.pop("file"), flags.pop("sets")
    layers = [_read_yaml(file) if file else {}, *take_flags(EngineConfig, flags)]
    for assignment in sets:
        name, equals, text = assignment.partition("=")
        if not equals:
            raise ConfigError(f"--set {assignment} has no value; write --set NAME=VALUE")
        layers.append(_nest(name, None if text == "null" else text))
    return parse_options(EngineConfig, *layers, {"model": model})


def _nest(option: str, text: str | None) -> dict[str, Any]:
    value: Any = text
    field = flatten(EngineConfig).get(option)
    if text and field and isinstance(describe(field)[0], inspect.BoolType) and text.lower() in TRUTHS:
        value = TRUTHS.index(text.lower()) % 2 == 0
    if text and field and isinstance(describe(field)[0], inspect.ListType):
        value = text.strip("[]").replace(",", " ").split()
    section, _, name = option.rpartition(".")
    return {section: {name: value}} if section else {name: value}


def _read_yaml(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        options = yaml.safe_load(read_text(os.fspath(path)))
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = f"line {mark.line + 1}: {getattr(error, 'problem', '')}" if mark else type(error).__name__
        raise ConfigError(f"{path} is not valid YAML ({problem}); correct it") from None
    if options is not None and not isinstance(options, dict):
        raise ConfigError(f"{path} holds no options; write one `name: value` to a line")
    return options or {}
