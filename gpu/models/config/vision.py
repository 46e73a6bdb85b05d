"""From a wrapper's config.json and its image processor's settings to a `Vision`. Only workers import this."""

import json
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
import transformers
from msgspec import structs

from ....protocol.errors import ConfigError, first_line
from ....protocol.messages.config_reader import ReadConfig
from ....protocol.model_info import ModelInfo
from ....protocol.vision import Vision
from ..registry import IMAGE_ENCODERS, vision_class, vision_spec
from ..spec import ModelSpec
from ..vision import CHANNELS, PixelScaling, VisionSpec


def why_no_images(raw: Mapping[str, Any]) -> str | None:
    """Of a checkpoint that has an image encoder which is not ours to run."""
    if "vision_config" not in raw:
        return None
    if str(raw.get("model_type")) in IMAGE_ENCODERS:
        return f"its text model is of a type that is not supported in {raw['model_type']}"
    return f"those of {raw.get('model_type')} are not supported, only those of {', '.join(IMAGE_ENCODERS)}"


def with_vision(info: ModelInfo, text: ModelSpec, raw: Mapping[str, Any], request: ReadConfig) -> ModelInfo:
    if request.target.is_gguf:
        return structs.replace(info, why_no_images="a GGUF file holds only the text model")
    if str(raw.get("model_type")) not in IMAGE_ENCODERS:
        return structs.replace(info, why_no_images=why_no_images(raw))
    if request.image_processor is None:
        return structs.replace(info, why_no_images="its checkpoint has no preprocessor_config.json")
    family = vision_class(raw["model_type"])
    for name in request.image_processor_overrides.keys() - set(family.processor_options):
        raise ConfigError(
            f"mm_processor_kwargs.{name} does not apply to {raw['model_type']}; "
            f"use {' or '.join(family.processor_options)}"
        )
    try:
        return structs.replace(info, vision=_read(family, text, raw, request))
    except Exception as error:  # code that is not ours can raise anything
        raise ConfigError(
            f"the image encoder of {request.target.model} cannot be used: {first_line(error)}; "
            "repair its configs, or set language_model_only"
        ) from None


def _read(family: type[VisionSpec], text: ModelSpec, raw: Mapping[str, Any], request: ReadConfig) -> Vision:
    settings = _with_overrides(json.loads(request.image_processor or "{}"), request.image_processor_overrides)
    processor = getattr(transformers, family.processor_class)(**json.loads(json.dumps(settings)))
    if not processor.do_resize:
        raise ConfigError("its image processor does not resize images")

    wrapper_class = transformers.CONFIG_MAPPING[raw["model_type"]]
    wrapper = wrapper_class(vision_config=dict(raw.get("vision_config") or {}))
    values: dict[str, Any] = {"scaling": _scaling(processor)}
    for key in family.__struct_fields__:
        if hasattr(wrapper.vision_config, key):
            values[key] = getattr(wrapper.vision_config, key)
        elif hasattr(wrapper, key):
            values[key] = raw.get(key, getattr(wrapper, key))
    spec = msgspec.convert(values, family, strict=False)
    spec = structs.replace(spec, most_tokens=spec.check(processor, text))
    if not 0 <= spec.image_token_id < text.vocab_size:
        raise ConfigError("image_token_id lies outside the vocabulary")
    return Vision(
        family=raw["model_type"],
        resolved_config=json.dumps(msgspec.to_builtins(spec), sort_keys=True),
        processor_config=json.dumps(settings, sort_keys=True),
        image_token=spec.image_token_id,
        placeholder=family.placeholder,
    )


def _with_overrides(settings: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    if "size" not in overrides:
        return settings | dict(overrides)
    # Qwen's two older settings would outrank the edges that they stand for.
    older = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}
    kept = {name: value for name, value in settings.items() if older.get(name) not in overrides["size"]}
    return kept | dict(overrides) | {"size": (settings.get("size") or {}) | overrides["size"]}


def _scaling(processor: Any) -> dict[str, Any]:
    mean, deviation = (processor.image_mean, processor.image_std) if processor.do_normalize else (0.0, 1.0)
    factor = processor.rescale_factor if processor.do_rescale else 1.0
    by_channel = (np.broadcast_to(values, CHANNELS).tolist() for values in (mean, deviation))
    return structs.asdict(PixelScaling(factor, *by_channel))


def load_processor(vision: Vision) -> Any:
    """One that only resizes and cuts."""
    transformers.logging.set_verbosity_error()
    settings = json.loads(vision.processor_config) | {"do_rescale": False, "do_normalize": False}
    return getattr(transformers, vision_spec(vision).processor_class)(**settings)
