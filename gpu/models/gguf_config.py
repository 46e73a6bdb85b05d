"""Translating a GGUF file's keys into those of config.json. Here is what all families share."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from ...protocol.errors import ConfigError
from ..layers.rope import Positive

Size = Annotated[int, Meta(ge=1)]

REQUIRED: Any = object()
EMBEDDING = "token_embd.weight"
DEFAULT_ROPE_THETA = 10000.0
# Unless a family reads one of these, it is refused with any other value, since it would change what is computed.
HARMLESS_VALUES = {
    "attention.causal": True,
    "attention.clamp_kqv": 0,
    "attention.max_alibi_bias": 0,
    "attention.scale": 0,
    "attention.temperature_scale": 0,
    "attn_logit_softcapping": 0,
    "final_logit_softcapping": 0,
    "embedding_scale": 1,
    "residual_scale": 1,
    "logit_scale": 1,
    "pooling_type": 0,
    "expert_count": 0,
    "expert_used_count": 0,
    "expert_shared_count": 0,
    "rope.dimension_sections": [],
    "rope.scaling.alpha": 0,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
}
INERT_KEYS = {"rope.scaling.finetuned", "rope.scaling.original_context_length", "tensor_data_layout"}
YARN_KEYS = {
    "rope.scaling.attn_factor": ("attn_factor", Positive),
    "rope.scaling.yarn_beta_fast": ("beta_fast", Positive),
    "rope.scaling.yarn_beta_slow": ("beta_slow", Positive),
    "rope.scaling.yarn_truncate": ("truncate", bool),
}


class GgufConfig(Struct):
    """The header as the front process sends it. It notes which keys have been read."""

    architecture: str
    keys: dict[str, Any]  # without the architecture's prefix
    tensors: dict[str, tuple[str, list[int]]]  # the type and the shape of each
    keys_read: set[str] = set()

    def get(self, key: str, kind: Any = Size, default: Any = REQUIRED) -> Any:
        self.keys_read.add(key)
        if key not in self.keys:
            if default is REQUIRED:
                raise ConfigError(f"the key {self.architecture}.{key} is missing; download the file again")
            return default
        try:
            return msgspec.convert(self.keys[key], kind)
        except msgspec.ValidationError:
            raise self.unsupported(key) from None

    def expect(self, key: str, value: Any) -> None:
        """For a key that may only repeat what other keys imply."""
        if self.get(key, Any, value) != value:
            raise self.unsupported(key)

    def unsupported(self, key: str) -> ConfigError:
        return ConfigError(
            f"{self.architecture}.{key} is {self.keys[key]!r}, which is not supported; use another model"
        )

    def check_unread_keys(self) -> tuple[str, ...]:
        """Refuses those that are known to matter, and returns the others."""
        for key in HARMLESS_VALUES.keys() - self.keys_read:
            self.expect(key, HARMLESS_VALUES[key])
        return tuple(f"{self.architecture}.{key}" for key in self.keys if key not in self.keys_read | INERT_KEYS)


def shared_config(gguf: GgufConfig) -> dict[str, Any]:
    if EMBEDDING not in gguf.tensors:
        raise ConfigError(f"the tensor {EMBEDDING} is missing; name a file that has a model's weights")
    _, (embedded_tokens, *_) = gguf.tensors[EMBEDDING]
    heads = gguf.get("attention.head_count")
    layers = gguf.get("block_count")
    if layers > len(gguf.tensors):  # a family may make a list of that length
        raise ConfigError(
            f"{gguf.architecture}.block_count is {layers}, but there are only {len(gguf.tensors)} tensors; "
            "download the file again"
        )
    return {
        "dtype": _dtype({kind for kind, _ in gguf.tensors.values()}),
        "vocab_size": gguf.get("vocab_size", Size, embedded_tokens),
        "hidden_size": gguf.get("embedding_length"),
        "intermediate_size": gguf.get("feed_forward_length"),
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": gguf.get("attention.head_count_kv", Size, heads),
        "max_position_embeddings": gguf.get("context_length"),
        "rms_norm_eps": gguf.get("attention.layer_norm_rms_epsilon", Positive),
        "tie_word_embeddings": "output.weight" not in gguf.tensors,
        "rope_parameters": _rope_parameters(gguf),
    }


def head_dim(gguf: GgufConfig) -> int:
    """Of grouped-query attention, whose keys and values are of one size, and are rotated whole."""
    size = _head_size(gguf)
    gguf.expect("rope.dimension_count", size)
    return size


def partly_rotated_heads(gguf: GgufConfig) -> dict[str, Any]:
    """Likewise, where only the start of each head is rotated. Returns the keys of config.json that say so."""
    size = _head_size(gguf)
    share = gguf.get("rope.dimension_count") / size
    return {"head_dim": size, "rope_parameters": _rope_parameters(gguf) | {"partial_rotary_factor": share}}


def _head_size(gguf: GgufConfig) -> int:
    size: int = gguf.get("attention.key_length", Size, gguf.get("embedding_length") // gguf.get("attention.head_count"))
    gguf.expect("attention.value_length", size)
    return size


def _dtype(tensor_types: set[str]) -> str:
    """A quantised file does not tell what its model was, and only bfloat16 has the range for every model."""
    if tensor_types == {"F32"}:
        return "float32"
    return "float16" if tensor_types <= {"F32", "F16"} else "bfloat16"


def _rope_parameters(gguf: GgufConfig) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": gguf.get("rope.freq_base", Positive, DEFAULT_ROPE_THETA)}
    scaling = gguf.get("rope.scaling.type", str, "linear")
    if scaling not in ("none", "linear", "yarn"):
        raise gguf.unsupported("rope.scaling.type")
    factor = gguf.get("rope.scaling.factor", float, gguf.get("rope.scale_linear", float, 0))
    if scaling == "none" or not factor:
        return rope
    rope |= {"rope_type": scaling, "factor": factor}
    if scaling == "yarn":
        original_context = gguf.get("rope.scaling.original_context_length", Size, gguf.get("context_length"))
        rope["original_max_position_embeddings"] = original_context
        rope |= {name: gguf.get(key, kind) for key, (name, kind) in YARN_KEYS.items() if key in gguf.keys}
    return rope
