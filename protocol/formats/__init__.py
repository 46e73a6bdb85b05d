"""Chat formats: how a family of models writes its thoughts and its tool calls. Each has a file here."""

from collections.abc import Collection
from importlib import import_module

from .base import ChatFormat

# The first format that matches a chat template is used for it. The last one matches every template.
_MODULES = (
    "harmony",
    "gemma4",
    "kimi_k2",
    "minimax_m2",
    "seed_oss",
    "glm47",
    "glm45",
    "qwen3_coder",
    "lfm2",
    "pythonic",
    "deepseek_v3",
    "deepseek_v31",
    "mistral_think",
    "mistral_v11",
    "mistral",
    "llama3",
    "hermes",
)

FORMATS: dict[str, ChatFormat] = {name: import_module(f".{name}", __name__).FORMAT for name in _MODULES}
FORMAT_NAMES = tuple(name for known in FORMATS.values() for name in (known.name, *known.aliases))
THINKS_UNASKED = ("deepseek-r1", "deepseek_r1")  # the reasoning parsers under which a thought needs no opening marker
REASONING_NAMES = (
    *("qwen3", "deepseek_v3", *THINKS_UNASKED),
    *(name for known in FORMATS.values() for name in known.reasoning_names),
)
MARKERS = tuple(dict.fromkeys(marker for known in FORMATS.values() for marker in known.markers))


def find_format(name: str) -> ChatFormat:
    """Returns the format that has this name or alias."""
    return FORMATS.get(name) or next(known for known in FORMATS.values() if name in known.aliases)


def detect_format(template: str) -> ChatFormat:
    return next(known for known in FORMATS.values() if known.matches(template))


def choose_format(detected: ChatFormat, tool_parser: str, reasoning_parser: str | None = None) -> ChatFormat:
    """Returns the format that the server's two options ask for, with a template of the detected format."""
    chosen = detected if tool_parser == "auto" else find_format(tool_parser)
    if chosen.name in detected.stands_in_for:
        chosen = detected
    # Some of Mistral's reasoning models have a template that does not mention their thoughts.
    thinkers = (known for known in FORMATS.values() if reasoning_parser in known.reasoning_names)
    return next((known for known in thinkers if isinstance(known, type(chosen))), chosen)


def markers_among(special_tokens: Collection[str]) -> set[str]:
    """Returns those of a vocabulary's special tokens that count as text, because some format uses them."""
    return {marker for known in FORMATS.values() for marker in known.markers_among(special_tokens)}
