"""The settings of a checkpoint's image processor, and whether the model is to take images at all."""

import json
from pathlib import Path
from typing import Any

from msgspec import structs

from ...protocol.config.engine import EngineConfig
from ...protocol.errors import ConfigError
from ...protocol.model_info import ModelInfo
from .json_files import read_json

OLD_FILE = "preprocessor_config.json"
NEW_FILE = "processor_config.json"  # transformers 5 saves the settings as a section of this
PROCESSOR_FILES = OLD_FILE, NEW_FILE


def processor_settings(folder: Path) -> str | None:
    """As JSON."""
    old, new = (read_json(folder / name) if (folder / name).exists() else None for name in PROCESSOR_FILES)
    settings = (new or {}).get("image_processor", old)
    return json.dumps(settings) if isinstance(settings, dict) else None


def processor_overrides(config: EngineConfig) -> dict[str, Any]:
    return {name: value for name, value in structs.asdict(config.mm_processor_kwargs).items() if value is not None}


def why_images_are_off(config: EngineConfig) -> str | None:
    if config.language_model_only:
        return "it was started with language_model_only"
    return None if config.limit_mm_per_prompt.image else "it was started with a limit_mm_per_prompt of 0"


def with_image_options(info: ModelInfo, config: EngineConfig) -> ModelInfo:
    if cause := why_images_are_off(config):
        return structs.replace(info, why_no_images=cause)
    if info.vision:
        return structs.replace(info, vision=structs.replace(info.vision, most_images=config.limit_mm_per_prompt.image))
    if processor_overrides(config):
        raise ConfigError(f"mm_processor_kwargs is set, but {config.model} takes no images; remove the option")
    return info
