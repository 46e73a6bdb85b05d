"""What `config.json` means, in each family's spelling and in transformers' older and newer ones."""

import math
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from ...protocol.errors import ConfigError
from ...protocol.model import AnyRope, Dtype, Experts, Latent, ModelSpec, Positive, YarnRope

Size = Annotated[int, Meta(ge=1)]
Count = Annotated[int, Meta(ge=0)]

# What transformers assumes of each family where config.json is silent.
_QWEN = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}
FAMILY_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    "mixtral": {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    "qwen3_moe": _QWEN | {"num_key_value_heads": 4, "num_local_experts": 128, "moe_intermediate_size": 768},
    "deepseek_v3": {
        "max_position_embeddings": 4096,
        "num_local_experts": 256,
        "moe_intermediate_size": 2048,
        "norm_topk_prob": True,
        "num_nextn_predict_layers": 1,
    },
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
# The keys that are read for every family, and for each one besides. The log names any other that asks for something.
# fmt: off
COMMON_KEYS = (
    "model_type", "architectures", "dtype", "torch_dtype", "eos_token_id", "quantization_config",
    "transformers_weights", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers",
    "num_attention_heads", "num_key_value_heads", "max_position_embeddings", "rms_norm_eps", "tie_word_embeddings",
    "rope_theta", "rope_scaling", "rope_parameters", "partial_rotary_factor",
)
_LLAMA_KEYS = "head_dim", "hidden_act", "original_max_position_embeddings"
_EXPERT_KEYS = "num_local_experts", "num_experts", "n_routed_experts", "num_experts_per_tok"
_QWEN_KEYS = *_LLAMA_KEYS, "sliding_window", "use_sliding_window"
FAMILY_KEYS: dict[str, tuple[str, ...]] = {
    "llama": (*_LLAMA_KEYS, "attention_bias", "mlp_bias"),
    "mistral": (*_LLAMA_KEYS, "sliding_window", "layer_types"),
    "mixtral": (*_LLAMA_KEYS, *_EXPERT_KEYS, "sliding_window"),
    "qwen2": (*_QWEN_KEYS, "max_window_layers", "layer_types"),
    "qwen3": (*_QWEN_KEYS, "max_window_layers", "layer_types", "attention_bias"),
    "qwen3_moe": (
        *_QWEN_KEYS, *_EXPERT_KEYS, "attention_bias", "moe_intermediate_size", "norm_topk_prob",
        "decoder_sparse_step", "mlp_only_layers",
    ),
    "deepseek_v3": (
        *_EXPERT_KEYS, "hidden_act", "original_max_position_embeddings", "attention_bias", "moe_intermediate_size",
        "norm_topk_prob", "q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim",
        "rope_interleave", "first_k_dense_replace", "moe_layer_freq", "n_shared_experts", "n_group", "topk_group",
        "routed_scaling_factor", "scoring_func", "topk_method", "num_nextn_predict_layers", "num_mtp_layers",
    ),
    "gemma3_text": (
        "head_dim", "hidden_activation", "attention_bias", "query_pre_attn_scalar", "sliding_window",
        "sliding_window_pattern", "layer_types", "rope_local_base_freq",
    ),
}
# fmt: on
# Those of a multimodal checkpoint, beside its text model's.
INHERITED_KEYS = "dtype", "torch_dtype", "eos_token_id"
OUTER_KEYS = (
    *INHERITED_KEYS,
    "model_type",
    "architectures",
    "text_config",
    "quantization_config",
    "transformers_weights",
)
LAYER_TYPES = "full_attention", "sliding_attention"
MISTRALS = ("mistral", "mixtral")
ROPE_TYPES = ("default", "linear", "llama3", "yarn")
ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}
UNSUPPORTED = ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention", "per_layer_config")
SYNONYMS = {
    "num_experts": "num_local_experts",
    "n_routed_experts": "num_local_experts",
    "num_mtp_layers": "num_nextn_predict_layers",
}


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
    original_max_position_embeddings: Positive | None = None
    partial_rotary_factor: float | None = None
    dtype: str | None = None
    torch_dtype: str | None = None
    eos_token_id: int | list[int] | None = None

    num_local_experts: Count = 0
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 1
    norm_topk_prob: bool | None = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None

    # Read for DeepSeek only.
    q_lora_rank: Size | None = 1536
    kv_lora_rank: Size = 512
    qk_nope_head_dim: Size = 128
    qk_rope_head_dim: Size = 64
    v_head_dim: Size = 128
    rope_interleave: bool | None = True
    first_k_dense_replace: Count = 3
    moe_layer_freq: Size = 1
    n_shared_experts: Count | None = 1
    n_group: Size | None = 8
    topk_group: Size | None = 4
    routed_scaling_factor: Positive = 2.5
    scoring_func: str = "sigmoid"
    topk_method: str = "noaux_tc"
    num_nextn_predict_layers: Count = 0


def text_config(raw: dict[str, Any]) -> dict[str, Any]:
    """Of a multimodal checkpoint we run the text model."""
    if raw.get("model_type") != "gemma3" or not isinstance(raw.get("text_config"), dict):
        return raw
    inherited = {key: raw[key] for key in INHERITED_KEYS if raw.get(key) is not None}
    return {**raw["text_config"], **inherited, "model_type": "gemma3_text", "architectures": None}


def parse_hub_config(raw: dict[str, Any], name: str) -> HubConfig:
    raw = text_config(raw)
    architectures = raw.get("architectures")
    architecture = str(architectures[0]) if isinstance(architectures, list) and architectures else None
    family = str(raw.get("model_type"))
    if family not in FAMILY_DEFAULTS or (architecture and not architecture.endswith("ForCausalLM")):
        raise ConfigError(
            f"{name} has the architecture {architecture or family!r}, which is not supported; "
            f"use a causal language model of one of these types: {', '.join(FAMILY_DEFAULTS)}"
        )
    if feature := next(filter(raw.get, UNSUPPORTED), None):
        raise ConfigError(f"{name} uses {feature}, which is not supported; use a model without it")
    if raw.get("is_causal") is False:
        raise ConfigError(f"{name} has is_causal: false, so its tokens see those after them; use a causal model")
    raw = raw | {name: raw[synonym] for synonym, name in SYNONYMS.items() if raw.get(synonym) is not None}
    try:
        return msgspec.convert(FAMILY_DEFAULTS[family] | raw, HubConfig, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigError(f"config.json of {name}: {error}; repair it or download it again") from None


def model_spec(hub: HubConfig, dtype: Dtype, end_tokens: tuple[int, ...]) -> ModelSpec:
    family = hub.model_type
    heads = hub.num_attention_heads
    gemma = hub.model_type == "gemma3_text"
    kv_heads = hub.num_key_value_heads or heads
    head_dim = hub.head_dim or hub.hidden_size // heads
    if latent := _latent(hub):
        kv_heads = 1
        head_dim = hub.qk_nope_head_dim + latent.rope_dim
    elif heads % kv_heads or head_dim % 2 or not head_dim:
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
    sharpening = _sharpening(hub, ropes[0]) if latent else 1.0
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
        attention_scale=((gemma and hub.query_pre_attn_scalar) or head_dim) ** -0.5 * sharpening,
        embedding_scale=hub.hidden_size**0.5 if gemma else 1.0,
        activation=ACTIVATIONS[activation],
        norm_eps=hub.rms_norm_eps,
        norm_offset=float(gemma),
        qkv_bias=family == "qwen2" or (family not in MISTRALS and hub.attention_bias),
        output_bias=family not in (*MISTRALS, "qwen2") and hub.attention_bias,
        mlp_bias=family == "llama" and hub.mlp_bias,
        qk_norm=family in ("qwen3", "qwen3_moe") or gemma,
        tied_embeddings=hub.tie_word_embeddings,
        end_tokens=end_tokens,
        latent=latent,
        experts=_experts(hub),
        mtp_layers=hub.num_nextn_predict_layers if family == "deepseek_v3" else 0,
    )


def _latent(hub: HubConfig) -> Latent | None:
    if hub.model_type != "deepseek_v3":
        return None
    if hub.qk_rope_head_dim % 2:
        raise ConfigError(f"config.json: qk_rope_head_dim is {hub.qk_rope_head_dim}, but RoPE turns pairs; correct it")
    return Latent(
        query_rank=hub.q_lora_rank or 0,
        kv_rank=hub.kv_lora_rank,
        rope_dim=hub.qk_rope_head_dim,
        value_dim=hub.v_head_dim,
        interleaved=bool(hub.rope_interleave),
    )


def _sharpening(hub: HubConfig, rope: AnyRope) -> float:
    """DeepSeek applies YaRN's temperature to the whole score, since RoPE reaches only a part of it."""
    strength = rope_section(hub, local=False).get("mscale_all_dim", 0)
    try:
        return (1 + 0.1 * float(strength) * math.log(max(getattr(rope, "factor", 1), 1))) ** 2
    except (TypeError, ValueError):
        raise ConfigError(f"config.json: mscale_all_dim is {strength!r}, not a number; correct it") from None


def _experts(hub: HubConfig) -> Experts | None:
    layers = range(hub.num_hidden_layers)
    count = hub.num_local_experts
    chosen = hub.num_experts_per_tok
    match hub.model_type:
        case "mixtral":
            experts = Experts(count=count, chosen=chosen, size=hub.intermediate_size)
        case "qwen3_moe" if count:
            dense = [i for i in layers if i in (hub.mlp_only_layers or ()) or (i + 1) % hub.decoder_sparse_step]
            experts = Experts(
                count=count,
                chosen=chosen,
                size=hub.moe_intermediate_size,
                dense_layers=tuple(dense),
                normalised=bool(hub.norm_topk_prob),
            )
        case "deepseek_v3":
            if (hub.scoring_func, hub.topk_method) != ("sigmoid", "noaux_tc"):
                raise ConfigError(
                    f"routing by {hub.scoring_func!r} and {hub.topk_method!r} is not supported; "
                    "use a model whose scoring_func is 'sigmoid' and whose topk_method is 'noaux_tc'"
                )
            experts = Experts(
                count=count,
                chosen=chosen,
                size=hub.moe_intermediate_size,
                shared_size=(hub.n_shared_experts or 0) * hub.moe_intermediate_size,
                dense_layers=tuple(i for i in layers if i < hub.first_k_dense_replace or i % hub.moe_layer_freq),
                scoring="sigmoid",
                groups=hub.n_group or 1,
                kept_groups=hub.topk_group or hub.n_group or 1,
                normalised=bool(hub.norm_topk_prob),
                scale=hub.routed_scaling_factor,
            )
        case _:
            return None
    _check_routing(experts)
    return experts


def _check_routing(experts: Experts) -> None:
    count = experts.count
    groups = experts.groups
    kept = experts.kept_groups
    if count % groups or (kept < groups and count < 2 * groups):
        raise ConfigError(f"config.json: {count} experts do not make {groups} equal groups of two or more; correct it")
    if kept > groups:
        raise ConfigError(f"config.json: topk_group is {kept}, but n_group is only {groups}; correct it")
    if experts.chosen > (eligible := count // groups * kept):
        raise ConfigError(f"config.json: a token cannot choose {experts.chosen} of {eligible} experts; correct it")


def _local_layers(hub: HubConfig) -> list[bool]:
    """Whether each layer has the sliding window."""
    family = hub.model_type
    layers = range(hub.num_hidden_layers)
    match family:
        case "gemma3_text":
            usual = [(layer + 1) % hub.sliding_window_pattern > 0 for layer in layers]
        case "qwen2" | "qwen3" if hub.use_sliding_window:
            usual = [layer >= hub.max_window_layers for layer in layers]
        case "mistral" if hub.sliding_window:
            usual = [True] * len(layers)
        case _:
            return [family == "mixtral" or (family == "qwen3_moe" and hub.use_sliding_window)] * len(layers)
    if hub.layer_types is None:
        return usual
    if len(hub.layer_types) != len(layers):
        raise ConfigError(f"config.json has {len(hub.layer_types)} layer_types for {len(layers)} layers; correct it")
    if unknown := sorted(set(hub.layer_types) - {*LAYER_TYPES, "attention"}):  # which is an older name
        raise ConfigError(f"the layer type {unknown[0]!r} is not supported; use a model with {', '.join(LAYER_TYPES)}")
    return [kind == "sliding_attention" for kind in hub.layer_types]


def rope_section(hub: HubConfig, local: bool) -> dict[str, Any]:
    """What config.json says of the RoPE of the layers with a window, or of those without."""
    layer_type = LAYER_TYPES[local]
    if hub.model_type == "gemma3_text":  # its older spelling scales only the layers without a window
        nested = (hub.rope_parameters or {}).get(layer_type)
        section = (nested if isinstance(nested, dict) else {}) | ({} if local else hub.rope_scaling or {})
    else:
        section = hub.rope_scaling or hub.rope_parameters or {}
        section = section[layer_type] if isinstance(section.get(layer_type), dict) else section
    return {name: value for name, value in section.items() if value is not None}


def _rope(hub: HubConfig, local: bool) -> AnyRope:
    given = rope_section(hub, local)
    gemma = hub.model_type == "gemma3_text"
    theta = hub.rope_local_base_freq if gemma and local else hub.rope_theta
    if hub.original_max_position_embeddings and not gemma:  # to transformers, it outranks the section's
        given["original_max_position_embeddings"] = hub.original_max_position_embeddings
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
