"""Tensors that no layer reads. Each is refused, named in the log, or known not to matter."""

import logging
import re
from collections.abc import Iterable, Mapping

from ...protocol.errors import ConfigError
from .files import FileTensor

log = logging.getLogger("actors_engine")

MAX_NAMED = 12
PEFT_NAME = re.compile(r"^base_model\.model\.|\.base_layer\.|\.lora_(embedding_)?[AB]\b")
LORA_FACTOR = re.compile(r"\.lora_(B|embedding_A)\b")  # which is zero until the adapter has been trained
# Tables that follow from config.json, and the inverse of EAGLE-3's d2t.
WITHOUT_EFFECT = re.compile(r"\.rotary_emb\.|^t2d$")
# The parts of a wrapper that encode images or sound. Each is named once, whatever is in it.
MEDIA_ENCODER = re.compile(
    r"^(model\.)?(visual|vision_\w+|audio_\w+|embed_vision|embed_audio|connector|\w+_projector)\."
)
# A matrix means something else beside one of these, unless all of it has this value.
NEUTRAL_VALUES = {".weight_zero_point": 0, ".pre_quant_scale": 1, ".act.scales": 1}


def refuse_peft_names(model: str, names: Iterable[str]) -> None:
    if name := next(filter(PEFT_NAME.search, names), None):
        raise ConfigError(
            f"{model} was saved from a model that PEFT had wrapped, as its tensor {name} shows; save the adapter "
            "alone with PEFT's save_pretrained(), or save the model that merge_and_unload() returns"
        )


def account_for(model: str, unread: Mapping[str, FileTensor]) -> None:
    encoders = {f"{match[0]}*" for match in map(MEDIA_ENCODER.match, unread) if match}
    unread = {
        name: entry for name, entry in unread.items() if not (WITHOUT_EFFECT.search(name) or MEDIA_ENCODER.match(name))
    }
    for name, entry in unread.items():
        if LORA_FACTOR.search(name) and entry.read().any():
            refuse_peft_names(model, [name])
        for suffix, neutral in NEUTRAL_VALUES.items():
            if name.endswith(suffix) and (entry.read().float() != neutral).any():
                raise ConfigError(f"{entry} is not supported; use a checkpoint that is quantised without it")
    log_unread(model, [*encoders, *(name for name in unread if not name.endswith(tuple(NEUTRAL_VALUES)))])


def log_unread(model: str, names: Iterable[str]) -> None:
    """One line, in which a * stands for any layer's or expert's number."""
    kinds = sorted({re.sub(r"\.\d+\.", ".*.", name) for name in names})
    kinds.sort(key=lambda kind: kind.endswith("_scale"))  # there are many, and they matter least
    if kinds:
        more = f" and {len(kinds) - MAX_NAMED} more kinds" if len(kinds) > MAX_NAMED else ""
        log.warning("%s has tensors that are ignored: %s%s", model, ", ".join(kinds[:MAX_NAMED]), more)
