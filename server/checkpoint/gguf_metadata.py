"""What a GGUF header tells the config reader, and which of its keys nobody reads."""

import json
import re

from ...protocol.errors import ConfigError
from ...protocol.gguf_header import GgufHeader, StringArray
from .gguf_tokenizer import TOKENIZER_KEYS

# They describe the file, or how it was made.
INERT_KEY = re.compile(r"(general\.(?!sampling\.)|split\.|quantize\.)")
QUANTIZATION_VERSION = 2
OTHER_CONTENTS = {
    "adapter": "a LoRA adapter, and only PEFT's are read; merge it into its model with llama-export-lora",
    "mmproj": "a projector for images or sound; name the language model's file",
    "imatrix": "an importance matrix; name a model's file",
}


def config_json(header: GgufHeader) -> str:
    """The architecture's keys without their prefix, and each tensor's type and shape."""
    if contents := OTHER_CONTENTS.get(header.get("general.type", str)):
        raise ConfigError(f"{header.file} holds {contents}")
    version = header.get("general.quantization_version", int, QUANTIZATION_VERSION)
    if version != QUANTIZATION_VERSION:
        raise ConfigError(
            f"{header.file} has general.quantization_version {version}, which is not supported; quantise it again"
        )
    architecture = header.get("general.architecture", str)
    if not architecture:
        raise ConfigError(f"{header.file} lacks the key general.architecture; name a model's file")
    prefix = f"{architecture}."
    keys = {
        key.removeprefix(prefix): value.decode() if isinstance(value, StringArray) else value
        for key, value in header.keys.items()
        if key.startswith(prefix)
    }
    tensors = {name: [tensor.type, tensor.shape] for name, tensor in header.tensors.items()}
    return json.dumps({"architecture": architecture, "keys": keys, "tensors": tensors})


def ignored_outside_the_config(header: GgufHeader) -> list[str]:
    prefix = f"{header.keys['general.architecture']}."
    return [
        key
        for key in header.keys
        if not (key.startswith(prefix) or INERT_KEY.match(key) or TOKENIZER_KEYS.fullmatch(key))
    ]
