"""The little that must be known of a foreign model before its weights. The runner learns the rest by running it."""

from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from ....protocol.errors import ConfigError
from ....protocol.messages.config_reader import ReadConfig
from ....protocol.model_info import ModelInfo
from ..registry import native_types
from ..spec import Size
from .skeleton import check_skeleton, load_config, refusing


class ForeignSizes(Struct, kw_only=True):
    """Attributes of transformers' config object, which translates each family's names into these."""

    vocab_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size  # a model without this has no attention
    max_position_embeddings: Size
    original_max_position_embeddings: Size | None = None
    rope_scaling: dict[str, Any] | None = None

    @property
    def context(self) -> int:
        """Once any row of a step is past the original context, LongRoPE would rotate all of them differently."""
        rope = self.rope_scaling or {}
        if (rope.get("rope_type") or rope.get("type")) not in ("longrope", "su"):
            return self.max_position_embeddings
        original = self.original_max_position_embeddings or rope.get("original_max_position_embeddings")
        return original if isinstance(original, int) else self.max_position_embeddings


def read_foreign_config(raw: dict[str, Any], architecture: str | None, request: ReadConfig) -> ModelInfo:
    name = request.target.model
    refusal = f"{name} has the architecture {architecture or raw.get('model_type')!r}, which is not supported"
    if raw.get("is_encoder_decoder") or (architecture and not architecture.endswith(("ForCausalLM", "LMHeadModel"))):
        raise ConfigError(f"{refusal}; use a decoder-only language model")
    _refuse_native_features(raw, request)

    with refusing(name):
        config = load_config(Path(request.target.folder), request.trust_remote_code)
    try:
        sizes = msgspec.convert(config, ForeignSizes, from_attributes=True, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigError(f"{refusal} (in config.json: {error}); use a decoder-only model with attention") from None
    with refusing(name):
        check_skeleton(config, sizes.context, request.trust_remote_code)

    return ModelInfo(
        family=raw["model_type"],
        foreign=True,
        ignored_keys=_ignored_keys(raw),
        vocab_size=sizes.vocab_size,
        max_positions=sizes.context,
        layers=sizes.num_hidden_layers,
    )


def _refuse_native_features(raw: dict[str, Any], request: ReadConfig) -> None:
    features = {
        "a quantised checkpoint": raw.get("quantization_config"),
        "load_format dummy": request.dummy_weights,
        "a drafter other than NGram": request.decoding_type,
    }
    for feature, is_asked in features.items():
        if is_asked:
            raise ConfigError(
                f"{request.target.model} runs through transformers' code, where {feature} is not supported; "
                f"do without it, or use a model of one of these types: {', '.join(native_types())}"
            )


def _ignored_keys(raw: dict[str, Any]) -> tuple[str, ...]:
    """Only transformers knows which keys its model uses. This one it is known to skip."""
    sections = raw.get("rope_scaling"), raw.get("rope_parameters")
    is_set = any(section.get("attn_factor") not in (None, 1) for section in sections if isinstance(section, dict))
    return ("RoPE's attn_factor",) if is_set else ()
