"""Chat formats: how a family of models writes its thoughts and its tool calls. Each has a file here."""

from collections.abc import Collection
from importlib import import_module

from .base import ChatFormat

# The first format that matches a chat template is used for it. The last one matches every template.
_MODULES = (
    "deepseek_v3",
    "deepseek_v31",
    "mistral_v11",
    "mistral",
    "llama3",
    "hermes",
)

FORMATS: dict[str, ChatFormat] = {name: import_module(f".{name}", __name__).FORMAT for name in _MODULES}
FORMAT_NAMES = tuple(name for known in FORMATS.values() for name in (known.name, *known.aliases))
MARKERS = tuple(dict.fromkeys(marker for known in FORMATS.values() for marker in known.markers))


def find_format(name: str) -> ChatFormat:
    """Returns the format that has this name or alias."""
    return FORMATS.get(name) or next(known for known in FORMATS.values() if name in known.aliases)


def detect_format(template: str) -> ChatFormat:
    return next(known for known in FORMATS.values() if known.matches(template))


def markers_among(special_tokens: Collection[str]) -> set[str]:
    """Returns those of a vocabulary's special tokens that count as text, because some format uses them."""
    return {marker for known in FORMATS.values() for marker in known.markers_among(special_tokens)}
