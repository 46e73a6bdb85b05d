"""What the `config.json` of an EAGLE-3 drafter means, in the spellings of its authors, SpecForge and ModelOpt."""

from typing import Any

import msgspec
from msgspec import Struct, structs

from ...protocol.errors import ConfigError
from ...protocol.model import Eagle, ModelSpec
from .hub_config import Count, Size, model_spec, parse_hub_config
from .ignored_settings import ignored_in_config

# An Eagle3 model has all three, so none may be false.
NEEDED_PARTS = "use_aux_hidden_state", "use_input_layernorm_in_first_layer", "use_last_layernorm"
NEUTRAL_VALUES = {
    **dict.fromkeys(NEEDED_PARTS, True),
    "use_mtp_layernorm": False,
    "next_layer_regular": True,
    "parallel_draft_step": 1,
    "parallel_draft_heads_num_layers": 1,
    "logit_scale": 1,
}


class EagleConfig(Struct, kw_only=True):
    """The keys beyond those of a Llama."""

    target_hidden_size: Size | None = None
    draft_vocab_size: Count = 0
    eagle_aux_hidden_state_layer_ids: list[int] = []
    fc_norm: bool = False
    norm_before_fc: bool = False
    norm_before_residual: bool = False
    norm_output: bool = False


def eagle3_spec(
    raw: dict[str, Any], name: str, target: ModelSpec, captured: list[int] | None
) -> tuple[ModelSpec, list[str]]:
    """Also returns the keys that are ignored."""
    raw = _flattened(raw)
    variants = ["speculators_config"] if raw.get("speculators_config") else []
    variants += [f"{part}: false" for part in NEEDED_PARTS if not raw.get(part, True)]
    if variants:
        raise ConfigError(f"{name} has {variants[0]}, which is not supported; use an Eagle3 model without it")
    hub = parse_hub_config(raw | {"architectures": None}, name)
    spec = model_spec(hub, target.dtype, ())
    if (spec.family, spec.layers) != ("llama", 1):
        raise ConfigError(f"{name} is not an Eagle3 model, which is one Llama layer; try decoding_type DraftTarget")
    try:
        own = msgspec.convert(raw, EagleConfig, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigError(f"config.json of {name}: {error}; repair it or download it again") from None

    if (expected := own.target_hidden_size or spec.hidden_size) != target.hidden_size:
        raise ConfigError(
            f"{name} is for a hidden size of {expected}, but the model has {target.hidden_size}; "
            "use the Eagle3 model that was trained for it"
        )
    if own.draft_vocab_size > spec.vocab_size:
        raise ConfigError(f"config.json of {name}: draft_vocab_size must be from 1 to vocab_size; correct it")
    layers = _captured_layers(captured or _layers_of_ids(own.eagle_aux_hidden_state_layer_ids), target)
    eagle = Eagle(
        draft_vocab_size=own.draft_vocab_size or spec.vocab_size,
        fc_norm=own.fc_norm,
        norm_before_fc=own.norm_before_fc,
        norm_before_residual=own.norm_before_residual,
        norm_output=own.norm_output,
    )
    neutral = NEUTRAL_VALUES | {"num_aux_hidden_states": len(layers)}
    others = [key for key in ignored_in_config(raw, hub, spec) if key not in EagleConfig.__struct_fields__]
    ignored = [key for key in others if key not in neutral or raw[key] != neutral[key]]
    return structs.replace(spec, eagle=eagle, reads_states=True, captured_layers=layers), ignored


def _flattened(raw: dict[str, Any]) -> dict[str, Any]:
    """A key may stand at the top or in `eagle_config`. ModelOpt writes null for all that it leaves unset."""
    top = dict(raw)
    nested = top.pop("eagle_config") if isinstance(top.get("eagle_config"), dict) else {}
    return {key: value for section in (top, nested) for key, value in section.items() if value is not None}


def _layers_of_ids(ids: list[int]) -> list[int]:
    """Some writers name the layer whose output is read, and others the layer after it, whose input that is.

    A file does not say which. But the usual first choice is the second layer's output, which is 1 to the former and 2
    to the latter. Ids that begin higher are taken as inputs, as vLLM takes them.
    """
    return ids if min(ids, default=0) <= 1 else [id - 1 for id in ids]


def _captured_layers(named: list[int], target: ModelSpec) -> tuple[int, ...]:
    layers = sorted(named or (1, target.layers // 2 - 1, target.layers - 4))
    if len(set(layers) & set(range(target.layers))) < len(layers):
        raise ConfigError(
            f"Eagle3 cannot read the layers {layers} of a model with {target.layers}; "
            "name different ones, from 0, in speculative_config.eagle3_layers_to_capture"
        )
    return tuple(layers)
