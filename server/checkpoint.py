"""Reading what a checkpoint says about itself. All that can be refused is refused before weights are downloaded."""

import json
from pathlib import Path
from typing import Annotated, Any, cast

import msgspec
from msgspec import Meta, Struct

from ..protocol.config import EngineConfig
from ..protocol.errors import ConfigError, first_line
from ..protocol.layout import DTYPE_BYTES
from ..protocol.model import AnyRope, Dtype, ModelSpec, YarnRope
from .hub import find_file, find_folder

Size = Annotated[int, Meta(ge=1)]

# What transformers assumes of each family where config.json is silent.
_QWEN = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}
FAMILY_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}
ROPE_TYPES = ("default", "linear", "llama3", "yarn")


class HubConfig(Struct, kw_only=True):
    """The fields of config.json that matter here."""

    model_type: str
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Annotated[int, Meta(ge=1, le=4096)]
    num_attention_heads: Size
    max_position_embeddings: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    hidden_act: str = "silu"
    rms_norm_eps: float = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    sliding_window: Size | None = None
    use_sliding_window: bool = False
    max_window_layers: int = 28
    layer_types: list[str] | None = None
    rope_theta: float = 10000.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    partial_rotary_factor: float | None = None
    dtype: str | None = None
    torch_dtype: str | None = None
    eos_token_id: int | list[int] | None = None


class GenerationConfig(Struct):
    eos_token_id: int | list[int] | None = None


class ShardIndex(Struct):
    weight_map: dict[str, str]


def read_checkpoint(config: EngineConfig) -> tuple[ModelSpec, Path]:
    folder = find_folder(config.model, config.revision)
    hub = _read_hub_config(folder, config.model)
    family, heads = hub.model_type, hub.num_attention_heads
    kv_heads, head_dim = hub.num_key_value_heads or heads, hub.head_dim or hub.hidden_size // heads
    if heads % kv_heads or head_dim % 2 or not head_dim:
        raise ConfigError(f"config.json: {heads} heads of size {head_dim} cannot share {kv_heads} KV heads; correct it")
    rope, positions = _rope(hub)
    if config.max_seq_len and config.max_seq_len > positions:
        raise ConfigError(f"max_seq_len is {config.max_seq_len}, but the model's context is {positions}; lower it")
    stored = hub.dtype or hub.torch_dtype
    spec = ModelSpec(
        family=family,
        dtype=cast(Dtype, stored if stored in DTYPE_BYTES else "float32") if config.dtype == "auto" else config.dtype,
        vocab_size=hub.vocab_size,
        hidden_size=hub.hidden_size,
        intermediate_size=hub.intermediate_size,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        windows=_windows(hub),
        max_positions=positions,
        norm_eps=hub.rms_norm_eps,
        rope=rope,
        qkv_bias=family == "qwen2" or (family != "mistral" and hub.attention_bias),
        output_bias=family in ("llama", "qwen3") and hub.attention_bias,
        mlp_bias=family == "llama" and hub.mlp_bias,
        qk_norm=family == "qwen3",
        tied_embeddings=hub.tie_word_embeddings,
        end_tokens=_end_tokens(folder, hub),
        weight_files=_weight_files(folder, config),
    )
    return spec, folder


def _read_json(path: Path, kind: Any) -> Any:
    try:
        # Python's reader, because transformers writes NaN and Infinity, and editors write BOMs and UTF-16.
        return msgspec.convert(json.loads(path.read_bytes()), kind, strict=False)
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"cannot read {path} ({first_line(error)}); repair it or download it again") from None


def _read_hub_config(folder: Path, name: str) -> HubConfig:
    path = folder / "config.json"
    raw = _read_json(path, dict[str, Any]) if path.exists() else {}
    if any(folder.glob("*.engine")) or raw.keys() & {"build_config", "builder_config", "pretrained_config"}:
        raise ConfigError(f"{name} is a compiled TensorRT engine; name the Hugging Face checkpoint it was built from")
    if not path.exists():
        raise ConfigError(f"{name} has no config.json; name a checkpoint in Hugging Face's format")
    family, architectures = raw.get("model_type"), raw.get("architectures")
    architecture = str(architectures[0]) if isinstance(architectures, list) and architectures else None
    if str(family) not in FAMILY_DEFAULTS or (architecture and not architecture.endswith("ForCausalLM")):
        raise ConfigError(
            f"{name} has the architecture {architecture or family!r}, which is not supported; "
            f"use a causal language model of one of these types: {', '.join(FAMILY_DEFAULTS)}"
        )
    if raw.get("quantization_config") or (folder / "hf_quant_config.json").exists():
        raise ConfigError(f"{name} is quantised, which is not supported; use a 16- or 32-bit checkpoint")
    try:
        hub = msgspec.convert(FAMILY_DEFAULTS[str(family)] | raw, HubConfig, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigError(f"{path}: {error}; repair it or download it again") from None
    if hub.hidden_act not in ("silu", "swish"):
        raise ConfigError(f"{name} uses the activation {hub.hidden_act!r}, which is not supported; only silu is")
    return hub


def _rope(hub: HubConfig) -> tuple[AnyRope, int]:
    """The rotary embedding, and the longest context that it covers."""
    given = {
        name: value for name, value in (hub.rope_scaling or hub.rope_parameters or {}).items() if value is not None
    }
    kind = given.get("rope_type") or given.get("type") or "default"
    if kind not in ROPE_TYPES:
        raise ConfigError(
            f"the RoPE scaling {kind!r} is not supported; use a model with one of {', '.join(ROPE_TYPES)}"
        )
    if given.get("partial_rotary_factor", hub.partial_rotary_factor) not in (None, 1):
        raise ConfigError("a partial_rotary_factor is not supported; use a model that rotates whole heads")
    positions = hub.max_position_embeddings
    defaults = {"rope_theta": hub.rope_theta, "original_max_position_embeddings": positions}
    try:
        rope: AnyRope = msgspec.convert(defaults | given | {"rope_type": kind}, AnyRope, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigError(f"config.json: in the RoPE scaling {kind!r}: {error}; correct it") from None
    if isinstance(rope, YarnRope):  # Qwen's users switch YaRN on, and leave max_position_embeddings as it was
        positions = max(positions, int(rope.factor * rope.original_max_position_embeddings))
    return rope, positions


def _windows(hub: HubConfig) -> tuple[int | None, ...]:
    layers = range(hub.num_hidden_layers)
    if hub.model_type == "mistral":
        windowed = [True for _ in layers]
    elif hub.model_type == "llama" or not hub.use_sliding_window:
        windowed = [False for _ in layers]
    elif hub.layer_types is None:
        windowed = [layer >= hub.max_window_layers for layer in layers]
    else:
        windowed = [kind == "sliding_attention" for kind in hub.layer_types]
    if len(windowed) != len(layers):
        raise ConfigError(f"config.json has {len(windowed)} layer_types for {len(layers)} layers; correct it")
    return tuple(hub.sliding_window if local else None for local in windowed)


def _end_tokens(folder: Path, hub: HubConfig) -> tuple[int, ...]:
    path = folder / "generation_config.json"
    ends = _read_json(path, GenerationConfig).eos_token_id if path.exists() else None
    if ends is None:
        ends = hub.eos_token_id
    return tuple(token for token in ([ends] if isinstance(ends, int) else ends or []) if 0 <= token < hub.vocab_size)


def _weight_files(folder: Path, config: EngineConfig) -> tuple[str, ...]:
    index = folder / "model.safetensors.index.json"
    names = sorted(set(_read_json(index, ShardIndex).weight_map.values())) if index.exists() else ["model.safetensors"]
    for name in names:
        if not find_file(config.model, folder, name):
            remedy = "download it again" if index.exists() else "only safetensors weights are read, so convert it"
            raise ConfigError(f"{config.model} lacks {name}; {remedy}")
    return tuple(str(folder / name) for name in names)
