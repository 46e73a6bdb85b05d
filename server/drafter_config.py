"""What kind of model a drafter is, and whether it fits its target."""

from typing import Any

from msgspec import structs

from ..protocol.config import EngineConfig
from ..protocol.constraints import THOUGHT_BEGINS, THOUGHT_ENDS
from ..protocol.errors import ConfigError
from ..protocol.model import ModelSpec
from .hub_config import model_spec, parse_hub_config
from .tokenizer import Tokenizer

EAGLE_VARIANTS = "norm_before_residual", "norm_before_fc", "speculators_config"
MARKERS = {"begin_thinking_phase_token": THOUGHT_BEGINS, "end_thinking_phase_token": THOUGHT_ENDS}


def mtp_spec(target: ModelSpec, name: str) -> ModelSpec:
    """Of several MTP layers, the first makes every draft."""
    if not target.mtp_layers:
        raise ConfigError(f"{name} has no MTP layer; use another decoding_type, such as NGram")
    layer = target.of_layer(target.layers)
    return structs.replace(layer, windows=(None,), ropes=target.ropes[-1:], reads_states=True)


def eagle3_spec(raw: dict[str, Any], name: str, target: ModelSpec, captured: list[int] | None) -> ModelSpec:
    if variant := next(filter(raw.get, EAGLE_VARIANTS), None):
        raise ConfigError(f"{name} uses {variant}, which is not supported; use an Eagle3 model in the original format")
    spec = model_spec(parse_hub_config(raw | {"architectures": None}, name), target.dtype, ())
    if (spec.family, spec.layers) != ("llama", 1):
        raise ConfigError(f"{name} is not an Eagle3 model, which is one Llama layer; try decoding_type DraftTarget")
    if spec.hidden_size != target.hidden_size:
        raise ConfigError(
            f"{name} has a hidden size of {spec.hidden_size}, but the model has {target.hidden_size}; "
            "use the Eagle3 model that was trained for it"
        )
    check_vocabulary(name, spec.vocab_size, target)
    known = raw.get("draft_vocab_size") or spec.vocab_size
    if not isinstance(known, int) or not 0 < known <= spec.vocab_size:
        raise ConfigError(f"config.json of {name}: draft_vocab_size must be from 1 to vocab_size; correct it")
    layers = sorted(captured or (1, target.layers // 2 - 1, target.layers - 4))
    if len(set(layers) & set(range(target.layers))) < len(layers):
        raise ConfigError(
            f"Eagle3 cannot read the layers {layers} of a model with {target.layers}; "
            "name different ones, from 0, in speculative_config.eagle3_layers_to_capture"
        )
    return structs.replace(spec, vocab_size=known, reads_states=True, captured_layers=tuple(layers))


def check_vocabulary(name: str, size: int, target: ModelSpec, tokens: object = None, theirs: object = None) -> None:
    """The tokens themselves are compared if both checkpoints list them."""
    if size != target.vocab_size or (tokens and theirs and tokens != theirs):
        how = "with other tokens" if size == target.vocab_size else f"of {size} tokens, not {target.vocab_size}"
        raise ConfigError(f"the draft model {name} has another vocabulary, {how}; use one from the model's own family")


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
