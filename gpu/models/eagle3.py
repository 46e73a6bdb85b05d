"""The config of an EAGLE-3 drafter, in the spellings of its authors, SpecForge and ModelOpt. It is one Llama layer."""

import json
from collections.abc import Sequence
from typing import Any

import msgspec

from ...protocol.errors import ConfigError
from ...protocol.model_info import ModelInfo
from .llama import LlamaSpec
from .spec import Count, ModelSpec, Size

# Our implementation has all three, so none may be false.
NEEDED_PARTS = "use_aux_hidden_state", "use_input_layernorm_in_first_layer", "use_last_layernorm"


class Eagle3Spec(LlamaSpec, frozen=True, kw_only=True):
    target_hidden_size: Size | None = None
    draft_vocab_size: Count = 0  # how many tokens it has logits for; 0 is all
    eagle_aux_hidden_state_layer_ids: list[int] = []
    norm_before_fc: bool = False  # one norm across all the states that it reads from the target
    fc_norm: bool = False  # a norm on each of them
    norm_before_residual: bool = False  # attention adds to the state after that has passed its norm
    norm_output: bool = False  # the next draft starts from the state after the final norm

    @classmethod
    def of(cls, drafter: ModelInfo) -> "Eagle3Spec":
        return msgspec.convert(json.loads(drafter.resolved_config), cls)

    def true_anyway(self) -> dict[str, Any]:
        return super().true_anyway() | {
            **dict.fromkeys(NEEDED_PARTS, True),
            "use_mtp_layernorm": False,
            "next_layer_regular": True,
            "parallel_draft_step": 1,
            "parallel_draft_heads_num_layers": 1,
            "logit_scale": 1,
        }

    def check_fits(self, target: ModelSpec, name: str) -> None:
        expected = self.target_hidden_size or self.hidden_size
        if expected != target.hidden_size:
            raise ConfigError(
                f"{name} is for a hidden size of {expected}, but the model has {target.hidden_size}; "
                "use the Eagle3 model that was trained for it"
            )
        if self.draft_vocab_size > self.vocab_size:
            raise ConfigError(f"config.json of {name}: draft_vocab_size must be from 1 to vocab_size; correct it")

    def captured_layers(self, target: ModelSpec, option: Sequence[int]) -> tuple[int, ...]:
        """The target's layers whose outputs it reads. The option outranks the config."""
        count = target.num_hidden_layers
        usual = 1, count // 2 - 1, count - 4
        layers = sorted(option or _layers_of_ids(self.eagle_aux_hidden_state_layer_ids) or usual)
        if len(set(layers) & set(range(count))) < len(layers):
            raise ConfigError(
                f"Eagle3 cannot read the layers {layers} of a model with {count}; "
                "name different ones, from 0, in speculative_config.eagle3_layers_to_capture"
            )
        return tuple(layers)


def flatten_eagle3_config(raw: dict[str, Any], name: str) -> dict[str, Any]:
    """A key may stand at the top or in `eagle_config`. ModelOpt writes null for all that it leaves unset."""
    top = dict(raw)
    nested = top.pop("eagle_config") if isinstance(top.get("eagle_config"), dict) else {}
    flat = {key: value for section in (top, nested) for key, value in section.items() if value is not None}

    variants = ["speculators_config"] if flat.get("speculators_config") else []
    variants += [f"{part}: false" for part in NEEDED_PARTS if not flat.get(part, True)]
    if variants:
        raise ConfigError(f"{name} has {variants[0]}, which is not supported; use an Eagle3 model without it")
    if (flat.get("model_type"), flat.get("num_hidden_layers")) != (Eagle3Spec.model_type, 1):
        raise ConfigError(f"{name} is not an Eagle3 model, which is one Llama layer; try decoding_type DraftTarget")
    return flat


def _layers_of_ids(ids: list[int]) -> list[int]:
    """Some writers name the layer whose output is read, and others the layer after it, whose input that is.

    A file does not say which. But the usual first choice is the second layer's output, which is 1 to the former and 2
    to the latter. Ids that begin higher are taken as inputs, as vLLM takes them.
    """
    return ids if min(ids, default=0) <= 1 else [id - 1 for id in ids]
