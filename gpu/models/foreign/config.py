"""The little that must be known of a foreign model before its weights. The runner learns the rest by running it."""

from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct, structs

from ....protocol.errors import ConfigError
from ....protocol.messages.config_reader import ReadConfig
from ....protocol.model_info import ModelInfo
from ..config.wrappers import text_section
from ..registry import native_types
from ..spec import Size
from .refusals import UnfitError, refusing, unsupported
from .skeleton import check_skeleton, load_config

GENERATING_CLASSES = "ForCausalLM", "LMHeadModel", "ForConditionalGeneration"  # how their names end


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
    if raw.get("is_encoder_decoder") or (architecture and not architecture.endswith(GENERATING_CLASSES)):
        raise unsupported(name, architecture or raw.get("model_type"), "use a decoder-only language model")

    with refusing(name, raw.get("model_type")):
        config = load_config(name, Path(request.target.folder), request.trust_remote_code)
        if config.is_encoder_decoder:
            raise UnfitError("it is not a decoder-only language model")
        sizes = _read_sizes(config.get_text_config(decoder=True))
        check_skeleton(config, sizes.context, request.trust_remote_code)
    # Only now, so that nobody is sent to find an unquantised checkpoint that could not run either.
    _refuse_native_features(raw, request)

    return ModelInfo(
        family=raw["model_type"],
        foreign=True,
        ignored_keys=_ignored_keys(text_section(raw)),
        vocab_size=sizes.vocab_size,
        max_positions=sizes.context,
        layers=sizes.num_hidden_layers,
    )


def _read_sizes(config: Any) -> ForeignSizes:
    for field in structs.fields(ForeignSizes):
        if field.required and getattr(config, field.name, None) is None:
            raise UnfitError(f"its config has no {field.name}, which our attention needs")
    return msgspec.convert(config, ForeignSizes, from_attributes=True, strict=False)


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
