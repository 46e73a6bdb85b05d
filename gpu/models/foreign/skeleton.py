"""One of transformers' models without its weights, and what that already shows."""

import contextlib
from pathlib import Path
from typing import Any

import torch
import transformers

from ....protocol.errors import ConfigError
from .refusals import UnfitError, on_trial
from .survey import OUR_ATTENTION, AttentionCalls, run_body, text_decoder

# Layers of these types carry a state from one position to the next.
RECURRENT_LAYER_TYPES = {"conv", "linear_attention", "mamba", "hybrid"}


def load_config(model: str, folder: Path, trust_remote_code: bool) -> Any:
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    raw, _ = transformers.PreTrainedConfig.get_config_dict(folder)
    if str(raw.get("model_type")) not in transformers.CONFIG_MAPPING:
        if not raw.get("auto_map"):
            raise UnfitError(f"transformers {transformers.__version__} does not know it either")
        if not trust_remote_code:
            raise ConfigError(f"{model} brings code of its own; read that, and then allow it with --trust_remote_code")
    return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)


def auto_class(config: Any) -> Any:
    """A wrapper around a text model is built whole, unless transformers knows how to load that model alone."""
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in _own_classes(config):
        return transformers.AutoModelForCausalLM
    if type(config) in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING:
        return transformers.AutoModelForMultimodalLM
    raise UnfitError("it is not a decoder-only language model")


def _own_classes(config: Any) -> dict[str, str]:
    return getattr(config, "auto_map", None) or {}


def drop_encoders(model: Any) -> list[str]:
    """Removes the models that stand beside the text model in a wrapper, and returns their names."""
    decoder = text_decoder(model)
    within_decoder = set(decoder.modules())
    dropped = list[str]()
    for name, module in list(model.named_modules()):
        is_beside = module not in within_decoder and decoder not in module.modules()
        is_gone = any(name.startswith(f"{outer}.") for outer in dropped)
        if isinstance(module, transformers.PreTrainedModel) and is_beside and not is_gone:
            model.set_submodule(name, torch.nn.Identity())
            dropped.append(name)
    return dropped


def build_skeleton(config: Any, trust_remote_code: bool) -> Any:
    """Its tensors have shapes, and no values."""
    with torch.device("meta"):
        model = auto_class(config).from_config(
            config,
            dtype=torch.float32,
            trust_remote_code=trust_remote_code,
            attn_implementation="eager",
            experts_implementation="eager",
        )
    drop_encoders(model)
    return model


def check_skeleton(config: Any, context: int, trust_remote_code: bool) -> None:
    """It raises only for what the survey of the loaded model would refuse too."""
    model = build_skeleton(config, trust_remote_code).eval()
    _check_layer_types(model.config.get_text_config(decoder=True), context)
    with contextlib.suppress(ValueError):  # only these experts can run without knowing which of them are chosen
        model.set_experts_implementation("batched_mm")
    calls = AttentionCalls(context)

    def attend(query: torch.Tensor, *others: Any) -> torch.Tensor:
        calls.note(query, *others)
        return query

    with on_trial():
        model.set_attn_implementation(OUR_ATTENTION)
        positions = torch.arange(8, device="meta")
        try:
            run_body(text_decoder(model).forward, positions, positions, attend)
        except (RuntimeError, NotImplementedError) as error:
            if "meta" in str(error).lower():  # its code looks at values, so the survey must decide
                return
            raise
    calls.cached_content()


def _check_layer_types(config: Any, context: int) -> None:
    layer_types = getattr(config, "layer_types", None) or ()
    if recurrent := RECURRENT_LAYER_TYPES.intersection(layer_types):
        raise UnfitError(f"it has layers of the type {min(recurrent)!r}, so it would be computed wrongly")
    if getattr(config, "index_topk", None):
        raise UnfitError("its sparse attention sees only the positions that an indexer picks, which ours cannot do")
    chunk_size = getattr(config, "attention_chunk_size", None) or context
    if "chunked_attention" in layer_types and chunk_size < context:
        raise UnfitError("it attends within chunks, so its mask is neither causal nor a sliding window")
