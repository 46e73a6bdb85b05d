"""One of transformers' models without its weights, and what that already shows.

Run as a program, this prints why the model in a folder cannot run here, or nothing. That needs only config.json, so
the front process asks before it downloads any weights.
"""

import contextlib
import sys
from pathlib import Path
from typing import Any

import torch
import transformers

from ...protocol.errors import first_line
from .foreign_survey import OURS, Layers, UnfitError, run_body

# Layers of these types carry a state of their own from one position to the next.
RECURRENT_LAYER_TYPES = {"conv", "linear_attention", "mamba", "hybrid"}


def build_skeleton(folder: Path, trust_remote_code: bool) -> Any:
    """Its tensors have shapes, and no values."""
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    raw, _ = transformers.PreTrainedConfig.get_config_dict(folder)
    if raw.get("auto_map") and raw["model_type"] not in transformers.CONFIG_MAPPING and not trust_remote_code:
        raise UnfitError("it brings code of its own; read that, and then allow it with --trust_remote_code")
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(
            config,
            dtype=torch.float32,
            trust_remote_code=trust_remote_code,
            attn_implementation="eager",
            experts_implementation="eager",
        )


def find_obstacle(folder: Path, context: int, trust_remote_code: bool) -> str | None:
    """Only what the survey of the loaded model would refuse too."""
    try:
        model = build_skeleton(folder, trust_remote_code)
    except Exception as error:  # code that is not ours can raise anything
        return first_line(error)
    layer_types = getattr(model.config, "layer_types", None) or ()
    if recurrent := RECURRENT_LAYER_TYPES.intersection(layer_types):
        return f"it has layers of the type {min(recurrent)!r}, so it would be computed wrongly"
    if (
        "chunked_attention" in layer_types
        and (getattr(model.config, "attention_chunk_size", None) or context) < context
    ):
        return "it attends within chunks, so its mask is neither causal nor a sliding window"
    with contextlib.suppress(ValueError):  # only these experts can run without knowing which of them are chosen
        model.set_experts_implementation("batched_mm")
    try:
        _run_with_our_attention(model.eval(), context)
    except UnfitError as error:
        return str(error)
    except Exception:  # its code may look at values
        return None
    return None


def _run_with_our_attention(model: Any, context: int) -> None:
    def attend(query: torch.Tensor, *others: Any) -> torch.Tensor:
        layers.note(query, *others)
        return query

    layers = Layers(context)
    model.set_attn_implementation(OURS)
    positions = torch.arange(8, device="meta")
    run_body(model.get_decoder().forward, positions, positions, attend)
    layers.check()


if __name__ == "__main__":
    folder, context, trust = sys.argv[1:]
    with contextlib.redirect_stdout(sys.stderr):  # a checkpoint's own code may print
        obstacle = find_obstacle(Path(folder), int(context), trust == "trusted")
    print(obstacle or "")
