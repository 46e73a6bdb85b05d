"""One of transformers' models without its weights, and what that already shows."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from ....protocol.errors import ConfigError, first_line
from .survey import OUR_ATTENTION, AttentionCalls, UnfitError, run_body

# Layers of these types carry a state from one position to the next.
RECURRENT_LAYER_TYPES = {"conv", "linear_attention", "mamba", "hybrid"}


@contextlib.contextmanager
def refusing(model: str) -> Iterator[None]:
    """Turns any error into a refusal of the model."""
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:  # code that is not ours can raise anything
        raise ConfigError(f"{model} cannot run through transformers' code: {first_line(error)}") from None


def load_config(folder: Path, trust_remote_code: bool) -> Any:
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    raw, _ = transformers.PreTrainedConfig.get_config_dict(folder)
    if raw.get("auto_map") and raw["model_type"] not in transformers.CONFIG_MAPPING and not trust_remote_code:
        raise UnfitError("it brings code of its own; read that, and then allow it with --trust_remote_code")
    return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)


def build_skeleton(config: Any, trust_remote_code: bool) -> Any:
    """Its tensors have shapes, and no values."""
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(
            config,
            dtype=torch.float32,
            trust_remote_code=trust_remote_code,
            attn_implementation="eager",
            experts_implementation="eager",
        )


def check_skeleton(config: Any, context: int, trust_remote_code: bool) -> None:
    """It raises only for what the survey of the loaded model would refuse too."""
    model = build_skeleton(config, trust_remote_code)
    layer_types = getattr(model.config, "layer_types", None) or ()
    if recurrent := RECURRENT_LAYER_TYPES.intersection(layer_types):
        raise UnfitError(f"it has layers of the type {min(recurrent)!r}, so it would be computed wrongly")
    chunk_size = getattr(model.config, "attention_chunk_size", None) or context
    if "chunked_attention" in layer_types and chunk_size < context:
        raise UnfitError("it attends within chunks, so its mask is neither causal nor a sliding window")
    with contextlib.suppress(ValueError):  # only these experts can run without knowing which of them are chosen
        model.set_experts_implementation("batched_mm")
    try:
        _run_with_our_attention(model.eval(), context)
    except UnfitError:
        raise
    except Exception:  # its code may look at values, so the survey must decide
        return


def _run_with_our_attention(model: Any, context: int) -> None:
    def attend(query: torch.Tensor, *others: Any) -> torch.Tensor:
        calls.note(query, *others)
        return query

    calls = AttentionCalls(context)
    model.set_attn_implementation(OUR_ATTENTION)
    positions = torch.arange(8, device="meta")
    run_body(model.get_decoder().forward, positions, positions, attend)
    calls.cached_content()
