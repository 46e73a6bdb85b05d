"""What a checkpoint asks for and does not get, so that the log can say so.

A key is passed over in silence only if it is read, is known to change nothing, or says what happens anyway.
"""

import logging
from collections.abc import Collection, Mapping
from typing import Any

from msgspec import structs

from ...protocol.model import ModelSpec, YarnRope
from .hub_config import COMMON_KEYS, FAMILY_KEYS, LAYER_TYPES, OUTER_KEYS, HubConfig, rope_section, text_config

log = logging.getLogger("actors_engine")

MOST_NAMED = 24  # in each file

# They tell where a checkpoint comes from, how it was trained, or how another program is to run it.
# fmt: off
INERT_KEYS = {
    "name_or_path", "transformers_version", "transformers.js_config", "is_llama_config", "unsloth_fixed",
    "unsloth_version", "id2label", "label2id", "finetuning_task", "problem_type", "task_specific_params",
    "initializer_range", "attention_dropout", "router_aux_loss_coef", "router_jitter_noise", "aux_loss_alpha",
    "seq_aux", "gradient_checkpointing", "tf_legacy_loss",
    "bos_token_id", "pad_token_id", "sep_token_id", "decoder_start_token_id", "tokenizer_class",
    "use_cache", "cache_implementation", "pretraining_tp", "ep_size", "chunk_size_feed_forward", "torchscript",
    "use_bfloat16", "attn_implementation", "is_decoder", "return_dict", "return_dict_in_generate",
    "output_attentions", "output_hidden_states", "output_router_logits", "output_scores", "output_logits",
}
# Of Gemma 3's images, which no request can hold.
IMAGE_KEYS = {"vision_config", "mm_tokens_per_image", "boi_token_index", "eoi_token_index", "image_token_index"}
# With these values they ask for nothing. Older versions of transformers wrote them all into config.json.
NEUTRAL_VALUES: dict[str, Any] = {
    "is_causal": True, "is_encoder_decoder": False, "add_cross_attention": False, "tie_encoder_decoder": False,
    "use_bidirectional_attention": False, "rope_interleaved": False, "shared_expert_intermediate_size": 0,
    "num_nextn_predict_layers": 0, "bias": False, "use_mrope": False, "top_k": 50, "max_length": 20,
    "do_sample": False, "temperature": 1, "top_p": 1, "typical_p": 1, "repetition_penalty": 1, "min_length": 0,
    "no_repeat_ngram_size": 0, "encoder_no_repeat_ngram_size": 0, "num_beams": 1, "num_beam_groups": 1,
    "diversity_penalty": 0, "length_penalty": 1, "early_stopping": False, "num_return_sequences": 1,
    "remove_invalid_values": False,
}
# fmt: on
NEUTRAL_IN_ROPE = {"extrapolation_factor": 1, "apply_yarn_scaling": True, "finetuned": True}


def unheeded(section: Mapping[str, Any], read: Collection[str], true_anyway: Mapping[str, Any] = {}) -> list[str]:
    """The keys of a section that are set, but neither `read` nor without effect."""
    neutral = NEUTRAL_VALUES | dict(true_anyway)
    return [
        key
        for key, value in section.items()
        if value not in (None, {}, [], neutral.get(key))
        and key not in read
        and key not in INERT_KEYS
        and not key.startswith("_")
    ]


def ignored_in_config(raw: dict[str, Any], hub: HubConfig, spec: ModelSpec) -> list[str]:
    text = text_config(raw)
    true_anyway = _true_anyway(hub, spec)
    ignored = unheeded(text, {*COMMON_KEYS, *FAMILY_KEYS[spec.family]}, true_anyway)
    if text is not raw:
        ignored += unheeded(raw, {*OUTER_KEYS, *IMAGE_KEYS}, true_anyway | text)
    return ignored + _ignored_in_rope(hub, spec)


def _true_anyway(hub: HubConfig, spec: ModelSpec) -> dict[str, Any]:
    """Keys that this family does not read, with the values at which that makes no difference."""
    has_windows = any(spec.windows)
    return {
        "attention_bias": spec.qkv_bias,
        "qkv_bias": spec.qkv_bias,
        "mlp_bias": spec.mlp_bias,
        "use_qk_norm": spec.qk_norm,
        "head_dim": spec.rope_dim,
        "qk_head_dim": spec.head_dim,
        "hidden_act": hub.hidden_activation,
        "tie_word_embeddings": spec.tied_embeddings,
        "use_sliding_window": has_windows,
        "max_window_layers": 0 if has_windows else hub.max_window_layers,
        "layer_types": [LAYER_TYPES[bool(window)] for window in spec.windows],
        "original_max_position_embeddings": hub.max_position_embeddings,
    }


def _ignored_in_rope(hub: HubConfig, spec: ModelSpec) -> list[str]:
    ignored = set[str]()
    for rope, window in zip(spec.ropes, spec.windows, strict=True):
        read = {"rope_type", "type", "partial_rotary_factor", *structs.asdict(rope)}
        if isinstance(rope, YarnRope) and rope.attention_factor is not None:
            read.remove("attn_factor")
        if spec.latent:
            read.add("mscale_all_dim")
        keys = unheeded(rope_section(hub, bool(window)), read, NEUTRAL_IN_ROPE)
        ignored.update(f"RoPE's {key}" for key in keys)
    if _is_rope_parameters_passed_over(hub):
        ignored.add("rope_parameters")
    return sorted(ignored)


def _is_rope_parameters_passed_over(hub: HubConfig) -> bool:
    if hub.model_type == "gemma3_text":
        return bool((hub.rope_parameters or {}).keys() - set(LAYER_TYPES))
    return bool(hub.rope_scaling and hub.rope_parameters and hub.rope_scaling != hub.rope_parameters)


def ignored_in_foreign_config(raw: dict[str, Any]) -> list[str]:
    """transformers reads the file, and only it knows which keys its model uses. This one it is known to skip."""
    sections = raw.get("rope_scaling"), raw.get("rope_parameters")
    is_set = any(section.get("attn_factor") not in (None, 1) for section in sections if section)
    return ["RoPE's attn_factor"] if is_set else []


def log_ignored(model: str, ignored: Mapping[str, list[str]]) -> None:
    """One line. `ignored` has the keys by where they stand."""
    places = [f"{_listed(keys)} in {place}" for place, keys in ignored.items() if keys]
    if places:
        log.warning("%s has settings that are ignored: %s", model, "; ".join(places))


def _listed(keys: list[str]) -> str:
    unnamed = len(keys) - MOST_NAMED
    return ", ".join(keys[:MOST_NAMED]) + (f" and {unnamed} more" if unnamed > 0 else "")
