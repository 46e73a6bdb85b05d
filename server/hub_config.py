"""What `config.json` means, in each family's spelling and in transformers' older and newer ones."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from ..protocol.errors import ConfigError
from ..protocol.model import AnyRope, Dtype, ModelSpec, YarnRope

Size = Annotated[int, Meta(ge=1)]

# What transformers assumes of each family where config.json is silent.
_QWEN = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}
FAMILY_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    "gemma3_text": {
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 131072,
        "query_pre_attn_scalar": 256,
        "rope_theta": 1e6,
        "sliding_window": 4096,
        "tie_word_embeddings": True,
    },
}
ROPE_TYPES = ("default", "linear", "llama3", "yarn")
ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}
UNSUPPORTED = ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention")


class HubConfig(Struct, kw_only=True):
    """The fields that matter here."""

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
    hidden_activation: str | None = None
    rms_norm_eps: float = 1e-6
    query_pre_attn_scalar: Annotated[float, Meta(gt=0)] | None = None
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    sliding_window: Size | None = None
    sliding_window_pattern: Size = 6
    use_sliding_window: bool = False
    max_window_layers: int = 28
    layer_types: list[str] | None = None
    rope_theta: float = 10000.0
    rope_local_base_freq: float = 10000.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    partial_rotary_factor: float | None = None
    dtype: str | None = None
    torch_dtype: str | None = None
    eos_token_id: int | list[int] | None = None


def parse_hub_config(raw: dict[str, Any], name: str) -> HubConfig:
    architectures = raw.get("architectures")
    architecture = str(architectures[0]) if isinstance(architectures, list) and architectures else None
    if raw.get("model_type") == "gemma3" and isinstance(raw.get("text_config"), dict):  # we run the text part
        outer = {key: raw[key] for key in ("dtype", "torch_dtype", "eos_token_id") if raw.get(key) is not None}
        raw, architecture = raw["text_config"] | outer | {"model_type": "gemma3_text"}, None
    family = str(raw.get("model_type"))
    if family not in FAMILY_DEFAULTS or (architecture and not architecture.endswith("ForCausalLM")):
        raise ConfigError(
            f"{name} has the architecture {architecture or family!r}, which is not supported; "
            f"use a causal language model of one of these types: {', '.join(FAMILY_DEFAULTS)}"
        )
    if feature := next(filter(raw.get, UNSUPPORTED), None):
        raise ConfigError(f"{name} uses {feature}, which is not supported; use a model without it")
    try:
        return msgspec.convert(FAMILY_DEFAULTS[family] | raw, HubConfig, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigError(f"config.json of {name}: {error}; repair it or download it again") from None


def model_spec(hub: HubConfig, dtype: Dtype, end_tokens: tuple[int, ...]) -> ModelSpec:
    family, heads, gemma = hub.model_type, hub.num_attention_heads, hub.model_type == "gemma3_text"
    kv_heads, head_dim = hub.num_key_value_heads or heads, hub.head_dim or hub.hidden_size // heads
    if heads % kv_heads or head_dim % 2 or not head_dim:
        raise ConfigError(f"config.json: {heads} heads of size {head_dim} cannot share {kv_heads} KV heads; correct it")
    activation = hub.hidden_activation if gemma else hub.hidden_act
    if activation not in ACTIVATIONS:
        raise ConfigError(f"the activation {activation!r} is not supported; use a model with {', '.join(ACTIVATIONS)}")
    local_layers = _local_layers(hub)
    ropes = tuple(_rope(hub, local) for local in local_layers)
    # Qwen's users switch YaRN on, and leave max_position_embeddings as it was.
    stretched = [
        int(rope.factor * rope.original_max_position_embeddings) for rope in ropes if isinstance(rope, YarnRope)
    ]
    return ModelSpec(
        family=family,
        dtype=dtype,
        vocab_size=hub.vocab_size,
        hidden_size=hub.hidden_size,
        intermediate_size=hub.intermediate_size,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        windows=tuple(hub.sliding_window if local else None for local in local_layers),
        ropes=ropes,
        max_positions=max([hub.max_position_embeddings, *stretched]),
        attention_scale=((gemma and hub.query_pre_attn_scalar) or head_dim) ** -0.5,
        embedding_scale=hub.hidden_size**0.5 if gemma else 1.0,
        activation=ACTIVATIONS[activation],
        norm_eps=hub.rms_norm_eps,
        norm_offset=float(gemma),
        qkv_bias=family == "qwen2" or (family != "mistral" and hub.attention_bias),
        output_bias=family not in ("mistral", "qwen2") and hub.attention_bias,
        mlp_bias=family == "llama" and hub.mlp_bias,
        qk_norm=family == "qwen3" or gemma,
        tied_embeddings=hub.tie_word_embeddings,
        end_tokens=end_tokens,
    )


def _local_layers(hub: HubConfig) -> list[bool]:
    layers, gemma = range(hub.num_hidden_layers), hub.model_type == "gemma3_text"
    if hub.model_type in ("llama", "mistral") or not (gemma or hub.use_sliding_window):
        return [hub.model_type == "mistral"] * len(layers)
    if hub.layer_types is None:
        return [(i + 1) % hub.sliding_window_pattern > 0 if gemma else i >= hub.max_window_layers for i in layers]
    if len(hub.layer_types) != len(layers):
        raise ConfigError(f"config.json has {len(hub.layer_types)} layer_types for {len(layers)} layers; correct it")
    return [kind == "sliding_attention" for kind in hub.layer_types]


def _rope(hub: HubConfig, local: bool) -> AnyRope:
    given, theta = hub.rope_scaling or hub.rope_parameters or {}, hub.rope_theta
    if hub.model_type == "gemma3_text":  # its local layers have a RoPE of their own
        nested = (hub.rope_parameters or {}).get("sliding_attention" if local else "full_attention")
        given = (nested if isinstance(nested, dict) else {}) | ({} if local else hub.rope_scaling or {})
        theta = hub.rope_local_base_freq if local else theta
    given = {name: value for name, value in given.items() if value is not None}
    kind = given.get("rope_type") or given.get("type") or "default"
    if kind not in ROPE_TYPES:
        raise ConfigError(f"the RoPE scaling {kind!r} is not supported; use a model with {', '.join(ROPE_TYPES)}")
    if given.get("partial_rotary_factor", hub.partial_rotary_factor) not in (None, 1):
        raise ConfigError("a partial_rotary_factor is not supported; use a model that rotates whole heads")
    defaults = {"rope_theta": theta, "original_max_position_embeddings": hub.max_position_embeddings}
    try:
        rope: AnyRope = msgspec.convert(defaults | given | {"rope_type": kind}, AnyRope, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigError(f"config.json: in the RoPE scaling {kind!r}: {error}; correct it") from None
    return rope
