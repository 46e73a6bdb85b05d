"""Multimodal checkpoints, whose config.json wraps a text model's in `text_config`."""

import re
from typing import Any

from ..registry import WRAPPERS

# Where the wrapper has these, they outrank the text model's.
OUTER_KEYS = "dtype", "torch_dtype", "eos_token_id"
# The encoders' configs and special tokens. An encoder reads them, or else the log names its tensors.
MEDIA_KEY = re.compile(
    r"vision|image|video|audio|media|multimodal|^mm_|project|^[be]o[ia]_token|^spatial_merge_size$|^scale_factor$|^ignore_index$"
)


def unwrap(raw: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The text model's config and what is around it. Any other config comes back as it is, with nothing around it."""
    families = WRAPPERS.get(str(raw.get("model_type")))
    inner = raw.get("text_config")
    if not families or not isinstance(inner, dict):
        return raw, {}
    family = inner.get("model_type") or families[0]
    if family not in families:
        return raw, {}

    text = text_section(raw) | {"model_type": family}
    # Either may say so. Nothing is lost if they disagree, since a head that the files do have is always used.
    if raw.get("tie_word_embeddings") is True:
        text["tie_word_embeddings"] = True
    return text, {key: value for key, value in raw.items() if key != "text_config"}


def text_section(raw: dict[str, Any]) -> dict[str, Any]:
    """Of a wrapper of any type, the text model's keys. Any other config comes back as it is."""
    if not isinstance(inner := raw.get("text_config"), dict):
        return raw
    return inner | {key: raw[key] for key in OUTER_KEYS if raw.get(key) is not None}


def is_about_media(wrapper_key: str) -> bool:
    return bool(MEDIA_KEY.search(wrapper_key))
