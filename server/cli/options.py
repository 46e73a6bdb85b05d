"""Flags and YAML, generated from the configuration. YAML overrides defaults, flags override YAML, and `--set` wins."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import click
import msgspec
import yaml
from msgspec import Struct, inspect

from ...protocol.config.engine import EngineConfig, parse_options
from ...protocol.config.options import describe, flatten
from ...protocol.config.server import ServerConfig
from ...protocol.config.trtllm import LACKING, MEANINGLESS, RENAMED
from ...protocol.errors import ConfigError
from ..files import read_text
from ..log import log

Function = TypeVar("Function", bound=Callable[..., Any])
BOOLEANS = dict.fromkeys(["true", "yes", "on", "1"], True) | dict.fromkeys(["false", "no", "off", "0"], False)
SHORT_NAMES = "tp_size", "pp_size", "ep_size"
MODULES = "lora_modules"  # the one flag that may be repeated
SWITCH = "[true|false]"
METAVARS = {inspect.IntType: "N", inspect.FloatType: "X", inspect.ListType: "A,B,...", inspect.BoolType: SWITCH}
OPTIONS = flatten(EngineConfig) | flatten(ServerConfig)
# TensorRT-LLM's other flags are read, to be translated, ignored or refused, but the help does not list them.
FOREIGN_SWITCHES = ("telemetry", "no_telemetry", "fail_fast_on_attention_window_too_large")
# The help lists flags in the order of their options. These begin a group; a section's name stands for its first.
HELP_GROUPS = {
    "served_model_name": "Chat APIs",
    "host": "Server",
    "log_level": "Logs, metrics and spans",
    "file": "Options from a file, or by name",
    "revision": "Model",
    "device": "Device and kernels",
    "tensor_parallel_size": "Parallelism",
    "max_batch_size": "Batching",
    "kv_cache_config": "KV cache",
    "speculative_config": "Speculative decoding",
    "cuda_graph_config": "CUDA graphs",
    "cache_transceiver_config": "Disaggregated serving",
    "enable_lora": "LoRA adapters",
    "guided_decoding_backend": "Guided decoding",
    "max_logprobs": "Logprobs and reinforcement learning",
    "stall_timeout": "Diagnostics",
}


class Command(click.Command):
    """Its help is in groups. A switch may stand alone, or be followed by `true` or `false`."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        groups: dict[str, list[tuple[str, str]]] = {}
        title = "Options"
        for param in filter(None, [self.get_help_option(ctx), *self.params]):
            if record := param.get_help_record(ctx):
                title = HELP_GROUPS.get(str(param.name).partition("__")[0], title)
                groups.setdefault(title, []).append(record)
        for title, records in groups.items():
            with formatter.section(title):
                formatter.write_dl(records)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        switches = {flag for param in self.params if param.metavar == SWITCH for flag in param.opts}

        def spelled_out() -> Iterator[str]:
            flag = ""
            for index, (word, following) in enumerate(zip(args, [*args[1:], ""], strict=False)):
                if word == "--":
                    yield from args[index:]
                    return
                is_switch = word[:2] + word[2:].replace("-", "_") in switches
                alone = is_switch and following.lower() not in BOOLEANS
                flag = word if word.startswith("-") else flag
                if flag.replace("-", "_") == "__lora_modules" and "=" in word and args[index - 1] != flag != word:
                    yield flag  # vLLM takes several after one flag
                yield f"{word}=true" if alone else word

        return super().parse_args(ctx, list(spelled_out()))


def flag_names(option: str) -> list[str]:
    section, _, name = option.rpartition(".")
    if section in ("cuda_graph_config", "cache_transceiver_config"):
        return [f"--{section.removesuffix('config')}{name}"]
    if option == "speculative_config.max_concurrency":  # alone, it would read as a limit on requests
        return [f"--speculative_{name}"]
    if section != "kv_cache_config":
        short_names = [short for short in SHORT_NAMES if RENAMED[short] == name]
        return [f"--{spelling}" for spelling in (name, *short_names)]
    return [f"--kv_cache_{name}"] + ([] if name in ("max_tokens", "dtype") else [f"--{name}"])


_NATIVE_FLAGS = {flag.removeprefix("--") for option in OPTIONS for flag in flag_names(option)}
FOREIGN = [name for name in (*RENAMED, *MEANINGLESS, *LACKING) if "." not in name and name not in _NATIVE_FLAGS]
FOREIGN.append("lora_config")


def flags_of(kind: type[Struct]) -> Callable[[Function], Function]:
    """Adds a flag for each option. Values stay text here, and are checked together with those from YAML."""

    def decorate(function: Function) -> Function:
        for option, field in reversed(flatten(kind).items()):
            if option != "model":
                info, text = describe(field)
                literal = f"[{'|'.join(map(str, info.values))}]" if isinstance(info, inspect.LiteralType) else None
                default = "" if field.default is None else f" Default: {msgspec.json.encode(field.default).decode()}."
                metavar = literal or METAVARS.get(type(info), "TEXT")
                name = option.replace(".", "__")
                if option == MODULES:
                    flag = click.option(*flag_names(option), name, metavar="NAME=PATH", help=text, multiple=True)
                else:
                    flag = click.option(*flag_names(option), name, metavar=metavar, help=text + default)
                function = flag(function)
        return function

    return decorate


def engine_flags(function: Function) -> Function:
    file = click.option(
        "--config", "--extra_llm_api_options", "file", metavar="FILE", help="A YAML file of options. Flags override it."
    )
    sets = click.option(
        "--set",
        "sets",
        multiple=True,
        metavar="NAME=VALUE",
        help="Sets any option by its dotted name, as in `--set kv_cache_config.max_tokens=8192`. It overrides "
        "flags, and may be repeated.",
    )
    for name in FOREIGN:
        is_switch = name in FOREIGN_SWITCHES or LACKING.get(name) is False
        function = click.option(f"--{name}", metavar=SWITCH if is_switch else None, hidden=True)(function)
    return file(sets(flags_of(EngineConfig)(function)))


def ignored_span_flag(function: Function) -> Function:
    """For the commands that serve no HTTP, and so have no spans to send."""

    def warn(_: click.Context, flag: click.Parameter, endpoint: str | None) -> None:
        if endpoint:
            log.warning("option %s is ignored: only a server sends spans", flag.name)

    return click.option("--otlp_traces_endpoint", hidden=True, expose_value=False, callback=warn)(function)


def read_options(model: str, flags: dict[str, Any]) -> tuple[EngineConfig, ServerConfig]:
    layers = [{name: value} for name, value in read_yaml(flags["file"]).items()] if flags["file"] else []
    for option in [*FOREIGN, *OPTIONS]:
        if (text := flags.get(option.replace(".", "__"))) is not None and text != ():
            layers.append({option: text if option == MODULES else _read_value(option, text)})
    for assignment in flags["sets"]:
        name, equals, text = assignment.partition("=")
        if not equals:
            raise ConfigError(f"--set {assignment} has no value; write --set NAME=VALUE")
        layers.append({name: None if text == "null" else _read_value(name, text)})
    if other := next((layer["model"] for layer in layers if layer.get("model") not in (None, model)), None):
        raise ConfigError(f"option model is {other}, but the command names {model}; remove the option")
    server_names = ServerConfig.__struct_fields__
    of_server = [layer for layer in layers if layer.keys() <= set(server_names)]
    of_engine = [layer for layer in layers if layer not in of_server]
    config = parse_options(EngineConfig, *of_engine, {"model": model}, also_suggest=server_names)
    options = parse_options(ServerConfig, *of_server)
    transfers = config.cache_transceiver_config
    transfers.backend = transfers.backend or ("DEFAULT" if options.server_role else None)
    transfers.host = transfers.host or (options.host if transfers.backend else None)
    return config, options


def _read_value(option: str, text: str) -> Any:
    if option == "lora_config":  # a whole section
        with contextlib.suppress(yaml.YAMLError, RecursionError):
            return None if text.lower() == "none" else yaml.load(text, _Loader)
    field = OPTIONS.get(RENAMED.get(option, option))
    kind = field and describe(field)[0]
    if (isinstance(kind, inspect.BoolType) or LACKING.get(option) is False) and text.lower() in BOOLEANS:
        return BOOLEANS[text.lower()]
    if isinstance(kind, inspect.ListType):
        items = text[1:-1] if text.startswith("[") and text.endswith("]") else text
        return [item.strip("\"'") for item in items.replace(",", " ").split()]
    return text


class _Loader(yaml.SafeLoader):
    """PyYAML keeps the last of two equal keys without a word, which would drop a whole section."""

    # No option is a date, and a revision may look like one.
    yaml_constructors = yaml.SafeLoader.yaml_constructors | {
        "tag:yaml.org,2002:timestamp": yaml.SafeLoader.construct_yaml_str
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        names = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in names[:index]:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


def read_yaml(path: str) -> dict[str, Any]:
    try:
        options = yaml.load(read_text(path), _Loader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = f"line {mark.line + 1}: {getattr(error, 'problem', '')}" if mark else type(error).__name__
        raise ConfigError(f"{path} is not valid YAML ({problem}); correct it") from None
    if options is not None and not isinstance(options, dict):
        raise ConfigError(f"{path} holds no options; write one `name: value` on each line")
    return options or {}
