"""What kind of model a drafter is, and whether it fits its target."""

from collections.abc import Collection

from msgspec import structs

from ...protocol.config.engine import EngineConfig
from ...protocol.errors import ConfigError
from ...protocol.formats.thinking import THINK_TAGS
from ...protocol.model import ModelSpec
from ..engine.tokenizer import Tokenizer

MOST_PADDING = 1024  # rows that no token has, which bring a vocabulary to a round size
MARKERS = {"begin_thinking_phase_token": THINK_TAGS.begin, "end_thinking_phase_token": THINK_TAGS.end}


def mtp_spec(target: ModelSpec, name: str, tensors: Collection[str]) -> ModelSpec:
    """Of several MTP layers, the first makes every draft. Without `tensors`, the runner looks for it."""
    if not target.mtp_layers:
        raise ConfigError(f"{name} has no MTP layer; use another decoding_type, such as NGram")
    if tensors and not any(tensor.endswith(f"layers.{target.layers}.eh_proj.weight") for tensor in tensors):
        raise ConfigError(f"{name} has no MTP layer in its weights; use another decoding_type, such as NGram")
    layer = target.of_layer(target.layers)
    return structs.replace(layer, windows=(None,), ropes=target.ropes[-1:], reads_states=True)


def check_vocabulary(name: str, size: int, target: ModelSpec, tokens: object = None, theirs: object = None) -> None:
    """The tokens themselves are compared if both checkpoints list them. Sizes may differ by their padding."""
    if tokens and theirs:
        difference = "with other tokens" if tokens != theirs else None
    else:
        is_padding = abs(size - target.vocab_size) <= MOST_PADDING
        difference = None if is_padding else f"of {size} tokens, not {target.vocab_size}"
    if difference:
        raise ConfigError(
            f"the draft model {name} has another vocabulary, {difference}; use one from the model's own family"
        )


def within_windows(drafter: ModelSpec, target: ModelSpec) -> ModelSpec:
    """A drafter sees no further back than its target, so it never takes away the bound on a sequence's memory."""
    if None in target.windows:
        return drafter
    widest = max(filter(None, target.windows))
    return structs.replace(drafter, windows=tuple(min(window or widest, widest) for window in drafter.windows))


def with_thinking_markers(config: EngineConfig, tokenizer: Tokenizer, vocab_size: int) -> EngineConfig:
    """For relaxed acceptance. What the options leave unset comes from the tokenizer."""
    markers = {}
    for option, text in MARKERS.items():
        given = getattr(config.speculative_config, option)
        tokens = tokenizer.encode(text, add_special_tokens=False) if given is None else [given]
        if len(tokens) != 1 or tokens[0] >= vocab_size:
            cause = f"the tokenizer has no token {text}" if given is None else f"the model has no token {given}"
            raise ConfigError(f"{cause}, which relaxed acceptance needs; give its id as speculative_config.{option}")
        markers[option] = tokens[0]
    if len(set(markers.values())) == 1:
        raise ConfigError(f"speculative_config.{' and '.join(MARKERS)} are the same token; give two different ones")
    return structs.replace(config, speculative_config=structs.replace(config.speculative_config, **markers))
