"""The little that the front must know of a model that has no file here. The runner learns the rest by running it."""

import logging
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from ...protocol.config.engine import EngineConfig
from ...protocol.errors import ConfigError
from ...protocol.model import Dtype, ModelSpec
from .hub_config import FAMILY_DEFAULTS, Size

log = logging.getLogger("actors_engine")

GPT2_NAMES = {"num_hidden_layers": "n_layer", "num_attention_heads": "n_head", "max_position_embeddings": "n_positions"}
INSPECTOR = "actors_engine.gpu.models.foreign_skeleton"
INSPECTION_SECONDS = 120


class ForeignConfig(Struct, kw_only=True):
    model_type: str
    vocab_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    max_position_embeddings: Size
    original_max_position_embeddings: Size | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    dtype: str | None = None
    torch_dtype: str | None = None
    eos_token_id: int | list[int] | None = None

    @property
    def context(self) -> int:
        """Once any row of a step is past the original context, LongRoPE would rotate all of them differently."""
        rope = self.rope_scaling or self.rope_parameters or {}
        if (rope.get("rope_type") or rope.get("type")) not in ("longrope", "su"):
            return self.max_position_embeddings
        original = self.original_max_position_embeddings or rope.get("original_max_position_embeddings")
        return original if isinstance(original, int) else self.max_position_embeddings


def is_foreign(raw: dict[str, Any]) -> bool:
    return raw.get("model_type") not in (*FAMILY_DEFAULTS, "gemma3")


def parse_foreign_config(raw: dict[str, Any], config: EngineConfig) -> ForeignConfig:
    architectures = raw.get("architectures")
    name = config.model
    architecture = str(architectures[0]) if isinstance(architectures, list) and architectures else None
    refusal = f"{name} has the architecture {architecture or raw.get('model_type')!r}, which is not supported"
    if raw.get("is_encoder_decoder") or (architecture and not architecture.endswith(("ForCausalLM", "LMHeadModel"))):
        raise ConfigError(f"{refusal}; use a decoder-only language model")
    try:
        respelled = {ours: raw[theirs] for ours, theirs in GPT2_NAMES.items() if theirs in raw}
        hub = msgspec.convert(respelled | raw, ForeignConfig, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigError(f"{refusal} (in config.json: {error}); use a decoder-only model with attention") from None
    for feature, is_asked in {
        "a quantised checkpoint": raw.get("quantization_config"),
        "load_format dummy": config.load_format == "dummy",
        "a drafter other than NGram": config.speculative_config.decoding_type not in (None, "NGram"),
    }.items():
        if is_asked:
            raise ConfigError(
                f"{name} runs through transformers' code, where {feature} is not supported; "
                f"do without it, or use a model of one of these types: {', '.join(FAMILY_DEFAULTS)}"
            )
    return hub


def check_before_download(folder: Path, spec: ModelSpec, config: EngineConfig) -> None:
    """Only transformers can tell what the model is made of. It imports torch, so it is asked in another process.

    If that process fails to give a verdict, the runner's own check decides once the weights are here.
    """
    arguments = [str(folder), str(spec.max_positions), "trusted" if config.trust_remote_code else "untrusted"]
    try:
        inspection = subprocess.run(
            [sys.executable, "-P", "-m", INSPECTOR, *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=INSPECTION_SECONDS,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))},
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return
    if obstacle := inspection.stdout.strip():
        raise ConfigError(f"{config.model} cannot run through transformers' code: {obstacle}")


def foreign_spec(hub: ForeignConfig, dtype: Dtype, end_tokens: tuple[int, ...]) -> ModelSpec:
    log.warning(
        "%s runs through transformers' code on our paged attention. Batching, block reuse, grammars and recovery "
        "work as ever; steps are slower, and the same bits in every batch are not promised",
        hub.model_type,
    )
    return ModelSpec(
        family=hub.model_type, foreign=True, dtype=dtype, vocab_size=hub.vocab_size, end_tokens=end_tokens,
        heads=hub.num_attention_heads, windows=(None,) * hub.num_hidden_layers, max_positions=hub.context,
        hidden_size=1, kv_heads=1, head_dim=1,  # the runner measures these, and the windows
        intermediate_size=0, ropes=(), norm_eps=0, attention_scale=0, tied_embeddings=False,  # transformers' business
        qkv_bias=False, output_bias=False, mlp_bias=False, qk_norm=False,
    )  # fmt: skip
