"""The one configuration behind flags, YAML and Python. Names follow TensorRT-LLM's; defaults are ours."""

import difflib
import enum
import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from .errors import ConfigError

Count = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Seconds = Annotated[float, Meta(gt=0, le=10**6)]
Options = TypeVar("Options", bound=Struct)


def doc(text: str) -> Meta:
    return Meta(description=text)


class KvCacheConfig(Struct, kw_only=True):
    """The size and shape of the KV cache."""

    free_gpu_memory_fraction: Annotated[
        Annotated[float, Meta(gt=0, le=1)] | None,
        doc("The share of the memory left after loading that the cache may grow to. Unset: 0.5."),
    ] = None
    max_tokens: Annotated[Count | None, doc("An upper limit on the cache, in tokens.")] = None
    tokens_per_block: Annotated[Literal[1, 2, 4, 8, 16, 32, 64, 128, 256], doc("The unit of allocation.")] = 32
    dtype: Annotated[Literal["auto", "fp8"], doc("`auto` is the model's dtype; `fp8` is one byte a value.")] = "auto"
    max_attention_window: Annotated[
        Annotated[list[Count], Meta(min_length=1)] | None,
        doc("How many tokens each layer sees, in place of the model's own windows. The list repeats over the layers."),
    ] = None
    enable_block_reuse: Annotated[bool, doc("Keep what was computed, for prompts that begin the same way.")] = True
    enable_partial_reuse: Annotated[bool, doc("Reuse to the exact token, not only whole blocks.")] = True
    copy_on_partial_reuse: Annotated[bool, doc("A hint that is ignored: a partial block is always copied.")] = True
    host_cache_size: Annotated[
        Annotated[int, Meta(ge=0)] | None, doc("Bytes of host memory for blocks that the cache evicts.")
    ] = None


class SchedulerConfig(Struct, kw_only=True):
    """How requests share the KV cache."""

    capacity_scheduler_policy: Annotated[
        Literal["MAX_UTILIZATION", "GUARANTEED_NO_EVICT"],
        doc("Start a request once its prompt fits, and preempt if need be; or only once its `max_tokens` fit too."),
    ] = "MAX_UTILIZATION"


class EngineConfig(Struct, frozen=True, kw_only=True):
    model: Annotated[str, Meta(min_length=1), doc("A name on the Hugging Face hub, or a folder.")]
    revision: Annotated[str | None, doc("The branch, tag or commit of a hub model.")] = None
    tokenizer: Annotated[str | None, doc("A hub name or folder to take the tokenizer from.")] = None
    chat_template: Annotated[str | None, doc("A Jinja chat template, or a file that holds one.")] = None
    dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "float32"],
        doc("Of the weights and the KV cache. `auto` is the checkpoint's."),
    ] = "auto"
    kernels: Annotated[
        Literal["cpu", "reference"], doc("`reference` is plain torch: slow, and outside the same-bits promise.")
    ] = "cpu"
    num_threads: Annotated[
        Annotated[int, Meta(ge=1, le=1024)] | None, doc("Threads for the kernels. Unset: one for each usable core.")
    ] = None

    max_batch_size: Annotated[int, Meta(ge=1, le=16384), doc("How many sequences run at once.")] = 256
    max_num_tokens: Annotated[int, Meta(ge=1, le=2**20), doc("How many tokens one step computes.")] = 512
    max_seq_len: Annotated[
        Annotated[int, Meta(ge=2)] | None,
        doc("The longest prompt plus output. Unset: the model's context, or as much as the KV cache holds."),
    ] = None
    max_queue_size: Annotated[Count, doc("How many sequences may wait, beyond `max_batch_size`.")] = 4096
    enable_chunked_prefill: Annotated[bool, doc("If off, a prompt must fit `max_num_tokens`.")] = True
    disable_overlap_scheduler: Annotated[bool, doc("Plan a step only once the one before has reported.")] = False
    kv_cache_config: KvCacheConfig = msgspec.field(default_factory=KvCacheConfig)
    scheduler_config: SchedulerConfig = msgspec.field(default_factory=SchedulerConfig)

    guided_decoding_backend: Annotated[
        Literal["llguidance", "xgrammar"], doc("What enforces grammars. `xgrammar` needs the extra of that name.")
    ] = "llguidance"

    stall_timeout: Annotated[Seconds, doc("Seconds without any progress after which the runner is replaced.")] = 30.0
    trace: Annotated[str | None, doc("A file to write every step and change of state to, for Perfetto.")] = None

    backend: Annotated[Literal["pytorch"], doc("Accepted for TensorRT-LLM's sake; there is no other.")] = "pytorch"
    batching_type: Annotated[Literal["INFLIGHT"], doc("Accepted likewise; batching is always in flight.")] = "INFLIGHT"
    trust_remote_code: Annotated[bool, doc("A hint that is ignored: a checkpoint's own code never runs.")] = False

    @property
    def steps_in_flight(self) -> int:
        return 1 if self.disable_overlap_scheduler else 2

    @property
    def max_open_sequences(self) -> int:
        return self.max_batch_size + self.max_queue_size


class ServerConfig(Struct, frozen=True, kw_only=True):
    host: Annotated[str, doc("The address to listen on.")] = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535), doc("The port to listen on; 0 takes any free one.")] = 8000
    served_model_name: Annotated[str | None, doc("The name in replies. Unset: the hub name, or the folder's.")] = None
    shutdown_timeout: Annotated[
        float, Meta(ge=0, le=10**6), doc("Seconds that running requests get to finish after SIGTERM.")
    ] = 25.0


def parse_options(kind: type[Options], *layers: Mapping[str, Any]) -> Options:
    """Check options from any source. Later layers win, field by field, within sections too."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for dotted, value in layer.items():
            name, _, inner = str(dotted).partition(".")
            value = _plain({inner: value} if inner else value)
            both_sections = isinstance(value, dict) and isinstance(merged.get(name), dict)
            merged[name] = merged[name] | value if both_sections else value
    sections = {field.name: field.type for field in msgspec.structs.fields(kind) if _is_section(field.type)}
    _check_names(merged, kind)
    for name, section in sections.items():
        if merged.get(name) is None:
            merged.pop(name, None)
        elif isinstance(merged[name], dict):
            _check_names(merged[name], section, f"{name}.")
    try:
        return msgspec.convert(merged, kind, strict=False)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at `$.")
        raise ConfigError(_explain(kind, path.rstrip("`"), problem)) from None


def flatten(kind: type[Struct], prefix: str = "") -> dict[str, msgspec.structs.FieldInfo]:
    """Every option by its dotted name."""
    options: dict[str, msgspec.structs.FieldInfo] = {}
    for field in msgspec.structs.fields(kind):
        options |= flatten(field.type, f"{field.name}.") if _is_section(field.type) else {prefix + field.name: field}
    return options


def describe(field: msgspec.structs.FieldInfo) -> tuple[msgspec.inspect.Type, str]:
    """An option's type, without its None, and what it is for."""
    info = msgspec.inspect.type_info(field.type)
    assert isinstance(info, msgspec.inspect.Metadata) and info.extra_json_schema
    kind = info.type.types[0] if isinstance(info.type, msgspec.inspect.UnionType) else info.type
    return kind, info.extra_json_schema["description"]


def _explain(kind: type[Struct], name: str, problem: str) -> str:
    field = flatten(kind).get(name)
    if field and isinstance(expected := describe(field)[0], msgspec.inspect.LiteralType):
        problem = "must be one of " + ", ".join(map(str, expected.values))
    return f"option {name}: {problem}" if name else problem


def _is_section(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, Struct)


def _plain(value: Any) -> Any:
    if isinstance(value, Struct):
        value = msgspec.structs.asdict(value)
    if isinstance(value, Mapping):
        return {str(name): _plain_value(inner) for name, inner in value.items()}
    return _plain_value(value)


def _plain_value(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.name
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _check_names(given: Mapping[str, Any], kind: type[Struct], prefix: str = "") -> None:
    for name in given:
        if name not in kind.__struct_fields__:
            known = [*kind.__struct_fields__, *flatten(kind)]
            near = [k for k in known if k.endswith(f".{name}")] or difflib.get_close_matches(name, known, n=1)
            remedy = f"did you mean {prefix}{near[0]}?" if near else "docs/options.md lists them all"
            raise ConfigError(f"unknown option {prefix + name!r}; {remedy}")
