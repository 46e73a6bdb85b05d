"""Which settings of a checkpoint ask for something that they do not get, so that the log can name them.

A key is passed over in silence only if it is read, is known to change nothing, or says what happens anyway.
"""

from collections.abc import Collection, Mapping
from typing import Any

# They tell where a checkpoint comes from, how it was trained, or how another program is to run it.
# fmt: off
INERT_KEYS = {
    "name_or_path", "transformers_version", "transformers.js_config", "is_llama_config", "unsloth_fixed",
    "unsloth_version", "id2label", "label2id", "finetuning_task", "problem_type", "task_specific_params",
    "initializer_range", "attention_dropout", "router_aux_loss_coef", "router_jitter_noise", "aux_loss_alpha",
    "seq_aux", "neftune_noise_alpha", "gradient_checkpointing", "tf_legacy_loss",
    "bos_token_id", "pad_token_id", "sep_token_id", "decoder_start_token_id", "tokenizer_class",
    "use_cache", "cache_implementation", "pretraining_tp", "ep_size", "chunk_size_feed_forward", "torchscript",
    "use_bfloat16", "attn_implementation", "is_decoder", "return_dict", "return_dict_in_generate",
    "output_attentions", "output_hidden_states", "output_router_logits", "output_scores", "output_logits",
    "perceiver_config", "pixel_shuffle_factor",  # in SmolVLM's text_config, where only its training code read them
}
# With these values they ask for nothing. Older versions of transformers wrote them all into config.json.
NEUTRAL_VALUES: dict[str, Any] = {
    "is_causal": True, "is_encoder_decoder": False, "add_cross_attention": False, "tie_encoder_decoder": False,
    "use_bidirectional_attention": False, "rope_interleaved": False, "shared_expert_intermediate_size": 0,
    "num_nextn_predict_layers": 0, "bias": False, "use_mrope": False, "top_k": 50, "max_length": 20,
    "do_sample": False, "temperature": 1, "top_p": 1, "typical_p": 1, "repetition_penalty": 1, "min_length": 0,
    "no_repeat_ngram_size": 0, "encoder_no_repeat_ngram_size": 0, "num_beams": 1, "num_beam_groups": 1,
    "diversity_penalty": 0, "length_penalty": 1, "early_stopping": False, "num_return_sequences": 1,
    "remove_invalid_values": False, "qk_layer_norms": False, "use_resampler": False,
}
# fmt: on


def ignored_keys(section: Mapping[str, Any], read: Collection[str], true_anyway: Mapping[str, Any] = {}) -> list[str]:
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
