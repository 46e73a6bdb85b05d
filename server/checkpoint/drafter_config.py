"""Whether a drafter fits its target."""

from msgspec import structs

from ...protocol.cache_kinds import Recurrent
from ...protocol.config.engine import EngineConfig
from ...protocol.errors import ConfigError
from ...protocol.formats import detect_format
from ...protocol.model_info import ModelInfo
from ..engine.tokenizer import Tokenizer
from .weight_files import WeightFiles

MAX_PADDING = 1024  # rows that no token has, which bring a vocabulary to a round size
MARKER_OPTIONS = ("begin_thinking_phase_token", "end_thinking_phase_token")


def check_stored_with_target(drafter: ModelInfo, files: WeightFiles) -> None:
    """It spares a download if an index lists the tensors. Otherwise the runner looks for the drafter."""
    if files.need_a_download and files.tensors:
        ending = str(drafter.identifying_tensor).removeprefix("model.")  # a wrapper puts more before it
        module = ending.removesuffix("weight")  # a quantised matrix's tensors have other names
        if not any(module in tensor for tensor in files.tensors):
            raise ConfigError(
                f"{files.model} has no MTP layer in its weights; use another decoding_type, such as NGram"
            )


def check_vocabulary(
    name: str, drafter: ModelInfo, target: ModelInfo, tokens: object = None, theirs: object = None
) -> None:
    """The tokens themselves are compared if both checkpoints list them. Sizes may differ by their padding."""
    if tokens and theirs:
        difference = "with other tokens" if tokens != theirs else None
    else:
        is_padding = abs(drafter.vocab_size - target.vocab_size) <= MAX_PADDING
        difference = None if is_padding else f"of {drafter.vocab_size} tokens, not {target.vocab_size}"
    if difference:
        raise ConfigError(
            f"the draft model {name} has another vocabulary, {difference}; use one from the model's own family"
        )


def within_windows(drafter: ModelInfo, target: ModelInfo) -> ModelInfo:
    """A drafter sees no further back than its target, so it never takes away the bound on a sequence's memory."""
    windows = [layer.kind.window for layer in target.cached_layers if layer.kind != Recurrent()]
    if None in windows or not windows:
        return drafter
    widest = max(filter(None, windows))
    caches = map(drafter.cache_of, range(drafter.layers))
    own_windows = [None if cache is None else drafter.cached_layers[cache].kind.window for cache in caches]
    return drafter.with_windows([min(window or widest, widest) for window in own_windows])


def with_thinking_markers(config: EngineConfig, tokenizer: Tokenizer, vocab_size: int) -> EngineConfig:
    """For relaxed acceptance. What the options leave unset comes from the chat template's format."""
    chat_format = detect_format(tokenizer.chat_template or "")
    markers = {}
    for option, text in zip(MARKER_OPTIONS, chat_format.thinking.tokens or ("", ""), strict=True):
        given = getattr(config.speculative_config, option)
        if given is None and not text:
            raise ConfigError(
                f"relaxed acceptance needs tokens that only begin and end a thought, and the {chat_format.name} chat "
                "format has none; unset speculative_config.use_relaxed_acceptance_for_thinking"
            )
        tokens = tokenizer.encode(text, add_special_tokens=False) if given is None else [given]
        if len(tokens) != 1 or tokens[0] >= vocab_size:
            cause = f"the tokenizer has no token {text}" if given is None else f"the model has no token {given}"
            raise ConfigError(f"{cause}, which relaxed acceptance needs; give its id as speculative_config.{option}")
        markers[option] = tokens[0]
    if len(set(markers.values())) == 1:
        raise ConfigError(
            f"speculative_config.{' and '.join(MARKER_OPTIONS)} are the same token; give two different ones"
        )
    return structs.replace(config, speculative_config=structs.replace(config.speculative_config, **markers))
