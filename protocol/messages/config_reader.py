"""What the front process asks of the worker that reads a model's config, and the answer."""

from typing import Any

from msgspec import Struct

from ..model_info import ModelInfo
from .base import Message


class ModelConfigFile(Struct, frozen=True):
    model: str  # as the user named it
    folder: str
    json: str  # as text, since it may hold numbers that msgpack cannot
    is_gguf: bool = False  # the JSON is then a GGUF file's header, and not config.json


class ReadConfig(Message, frozen=True, kw_only=True):
    """It has only the options that the answer depends on, so that a stored answer serves all the others."""

    target: ModelConfigFile
    drafter: ModelConfigFile | None = None  # if that has a checkpoint to itself
    decoding_type: str | None = None  # if a model drafts
    eagle3_layers_to_capture: tuple[int, ...] = ()
    runner: str = "auto"
    dummy_weights: bool = False
    trust_remote_code: bool = False
    image_processor: str | None = None  # its settings as JSON, if the checkpoint has one and images are wanted
    image_processor_overrides: dict[str, Any] = {}


class ConfigRead(Message, frozen=True):
    model: ModelInfo
