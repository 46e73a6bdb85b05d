"""Flags and YAML, generated from the configuration. YAML overrides defaults, flags override YAML, and `--set` wins."""

import contextlib
import difflib
from collections.abc import Callable
from typing import Any, TypeVar

import click
import msgspec
import yaml
from msgspec import Struct, inspect

from ...protocol.config import trtllm, vllm
from ...protocol.config.engine import EngineConfig, parse_options
from ...protocol.config.options import describe, flatten
from ...protocol.config.server import ServerConfig
from ...protocol.errors import ConfigError
from ..files import read_text
from ..log import log
from .words import BOOLEANS, respell_words

Function = TypeVar("Function", bound=Callable[..., Any])
RENAMED = trtllm.RENAMED | vllm.RENAMED | vllm.RENAMED_FOR_CHAT
SHORT_NAMES = "tp_size", "pp_size", "ep_size", "dp_size"
MODULES = "lora_modules"  # the one flag that may be repeated
SWITCH = "[true|false]"
METAVARS = {inspect.IntType: "N", inspect.FloatType: "X", inspect.ListType: "A,B,...", inspect.BoolType: SWITCH}
OPTIONS = flatten(EngineConfig) | flatten(ServerConfig)
# Other engines' flags are read, to be translated, ignored or refused, but the help does not list them.
FOREIGN_SWITCHES = (
    *("telemetry", "no_telemetry", "fail_fast_on_attention_window_too_large"),
    *(name for name, harmless in trtllm.LACKING.items() if harmless is False),
    *vllm.SWITCHES,
)
# A flag may give all of one of these, as JSON or YAML.
SECTIONS = (
    *dict.fromkeys(option.partition(".")[0] for option in OPTIONS if "." in option),
    *("structured_outputs_config", vllm.TEMPLATE_DEFAULTS),
)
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
    "language_model_only": "Images",
    "guided_decoding_backend": "Guided decoding",
    "generation_config": "Sampling defaults",
    "max_logprobs": "Logprobs and reinforcement learning",
    "stall_timeout": "Diagnostics",
}


class Command(click.Command):
    """Its help is in groups. A switch may stand alone, or be followed by `true` or `false`."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        names = [param.name for param in self.params]  # a command's own flag hides the option of that name
        self.params = [param for index, param in enumerate(self.params) if param.name not in names[:index]]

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
        flags = {flag: param for param in self.params if isinstance(param, click.Option) for flag in param.opts}
        switches = {flag for flag, param in flags.items() if param.metavar == SWITCH}
        with_values = {flag for flag, param in flags.items() if not param.is_flag} - switches
        takes_prompt = any(param.name == "prompt" for param in self.params)
        try:
            return super().parse_args(ctx, list(respell_words(args, switches, with_values, takes_prompt)))
        except click.NoSuchOption as error:  # click would also suggest the flags that are ignored or refused
            working = [flag for flag, param in flags.items() if not param.hidden or flag[2:] in WORKING_NAMES]
            near = difflib.get_close_matches(error.option_name, working, cutoff=0.7)
            raise click.NoSuchOption(error.option_name, possibilities=near, ctx=ctx) from None


def flag_names(option: str) -> list[str]:
    section, _, name = option.rpartition(".")
    if section in ("cuda_graph_config", "cache_transceiver_config"):
        return [f"--{section.removesuffix('config')}{name}"]
    if section == "override_generation_config":
        return [f"--default_{name}"]
    if section in ("limit_mm_per_prompt", "mm_processor_kwargs"):  # alone, these names would say too little
        return [f"--{option}"]
    if option == "speculative_config.max_concurrency":  # alone, it would read as a limit on requests
        return [f"--speculative_{name}"]
    if section != "kv_cache_config":
        short_names = [short for short in SHORT_NAMES if RENAMED[short] == name]
        return [f"--{spelling}" for spelling in (name, *short_names)]
    return [f"--kv_cache_{name}"] + ([] if name in ("max_tokens", "dtype") else [f"--{name}"])


_NATIVE_FLAGS = {flag.removeprefix("--") for option in OPTIONS for flag in flag_names(option)}
_FOREIGN_NAMES = (*trtllm.RENAMED, *trtllm.MEANINGLESS, *trtllm.LACKING, *vllm.FOREIGN_NAMES, *SECTIONS)
FOREIGN = [name for name in dict.fromkeys(_FOREIGN_NAMES) if "." not in name and name not in _NATIVE_FLAGS]
WORKING_NAMES = (*trtllm.WORKING_NAMES, *vllm.WORKING_NAMES, *(name for name in SECTIONS if name not in vllm.LACKING))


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
        function = click.option(f"--{name}", metavar=SWITCH if name in FOREIGN_SWITCHES else None, hidden=True)(
            function
        )
    return file(sets(flags_of(EngineConfig)(function)))


def ignored_span_flag(function: Function) -> Function:
    """For the commands that serve no HTTP, and so have no spans to send."""

    def warn(_: click.Context, flag: click.Parameter, endpoint: str | None) -> None:
        if endpoint:
            log.warning("option %s is ignored: only a server sends spans", flag.name)

    return click.option("--otlp_traces_endpoint", hidden=True, expose_value=False, callback=warn)(function)


def read_options(model: str | None, flags: dict[str, Any]) -> tuple[EngineConfig, ServerConfig]:
    """Without `model`, the file of options must name it."""
    layers = [_from_file(*option) for option in read_yaml(flags["file"]).items()] if flags["file"] else []
    for option in [*FOREIGN, *OPTIONS]:
        if (text := flags.get(option.replace(".", "__"))) is not None and text != ():
            layers.append({option: text if option == MODULES else _read_value(option, text)})
    for assignment in flags["sets"]:
        name, equals, text = assignment.partition("=")
        if not equals:
            raise ConfigError(f"--set {assignment} has no value; write --set NAME=VALUE")
        layers.append({name: None if text == "null" else _read_value(name, text)})
    layers = [{name: value} for layer in layers for name, value in vllm.respell_for_chat(layer)]
    if model is None and not (model := next((layer["model"] for layer in layers if layer.get("model")), None)):
        raise click.UsageError("Missing argument 'MODEL'.")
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


def _from_file(key: Any, value: Any) -> dict[str, Any]:
    """The keys in vLLM's files are its flags, with their hyphens and negations, and a section may be JSON text."""
    name = str(key).replace("-", "_")
    if name.startswith("no_") and name[3:] in (*OPTIONS, *vllm.SWITCHES) and isinstance(value, bool):
        return {name[3:]: not value}
    return {name: _read_value(name, value) if name in SECTIONS and isinstance(value, str) else value}


def _read_value(option: str, text: str) -> Any:
    field = OPTIONS.get(RENAMED.get(option, option))
    kind = field and describe(field)[0]
    if option in SECTIONS or isinstance(kind, inspect.DictType):
        with contextlib.suppress(yaml.YAMLError, RecursionError):
            return None if text.lower() == "none" else yaml.load(text, _Loader)
    if (isinstance(kind, inspect.BoolType) or option in FOREIGN_SWITCHES) and text.lower() in BOOLEANS:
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
