"""Which keys of config.json a family neither reads nor can do without, so that the log can name them."""

from collections.abc import Mapping
from typing import Any

from msgspec import structs

from ....protocol.ignored_settings import ignored_keys
from ...layers.rope import YarnRope
from ..spec import LAYER_TYPES, ModelSpec
from .resolving import keys_read
from .wrappers import is_about_media

# These are read whatever the family, in a wrapper around a text model too.
READ_FOR_ALL = (
    "model_type",
    "architectures",
    "dtype",
    "torch_dtype",
    "eos_token_id",
    "quantization_config",
    "transformers_weights",
)
NEUTRAL_IN_ROPE = {"extrapolation_factor": 1, "apply_yarn_scaling": True, "finetuned": True}


def ignored_in_config(spec: ModelSpec, text: Mapping[str, Any], wrapper: Mapping[str, Any] = {}) -> tuple[str, ...]:
    """`text` is the config that the spec was resolved from, and `wrapper` the one around it, if there is any."""
    true_anyway = spec.true_anyway()
    # It says where the windows begin, which means nothing in a model without any.
    true_anyway["max_window_layers"] = 0 if true_anyway["use_sliding_window"] else text.get("max_window_layers")
    ignored = (
        *ignored_keys(text, {*READ_FOR_ALL, *keys_read(spec), *spec.inert_keys}, true_anyway),
        *ignored_keys(
            wrapper, {*READ_FOR_ALL, "tie_word_embeddings", *filter(is_about_media, wrapper)}, {**true_anyway, **text}
        ),
        *_ignored_in_rope(spec),
        *["rope_parameters"] * _is_rope_parameters_ignored(spec, text),
    )
    return tuple(dict.fromkeys(ignored))  # a wrapper may repeat a key


def _ignored_in_rope(spec: ModelSpec) -> list[str]:
    ignored = set[str]()
    for layer in spec.layers_with_rope:
        rope = spec.rope(layer)
        read = {"rope_type", "type", *structs.asdict(rope), *spec.extra_rope_keys}
        if isinstance(rope, YarnRope) and rope.attention_factor is not None:
            read.remove("attn_factor")
        ignored.update(ignored_keys(spec.rope_section(layer), read, NEUTRAL_IN_ROPE))
    return [f"RoPE's {key}" for key in sorted(ignored)]


def _is_rope_parameters_ignored(spec: ModelSpec, text: Mapping[str, Any]) -> bool:
    """With a RoPE for each layer type, nothing beside those is read. With one RoPE, `rope_scaling` outranks it."""
    given = text.get("rope_parameters") or {}
    if (spec.rope_parameters or {}).keys() & set(LAYER_TYPES):
        return bool(given.keys() - set(LAYER_TYPES))
    return bool(given and text.get("rope_scaling") and text["rope_scaling"] != given)
