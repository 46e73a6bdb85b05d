"""Tiny random checkpoints, written by transformers.

Their sizes are awkward on purpose, and their weights large enough that a wrong position or window changes the output.
"""

import copy
import os

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from . import published

# Of all the weights that tests make up or train. No test may depend on it, since training also differs from one CPU
# to another. Try others with `WEIGHTS_SEED=1 make test`.
SEED = int(os.environ.get("WEIGHTS_SEED", "0"))
VOCAB = 331
END = 256
OTHER_END = 257
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<|end|>{% endfor %}"
    "{{ '<assistant>' if add_generation_prompt }}"
)
SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 84,
    "intermediate_size": 107,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "bos_token_id": None,
    "eos_token_id": END,
}


def rope(kind, **fields):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5000.0, **fields}}


STRETCH = {"factor": 8.0, "original_max_position_embeddings": 128}
GEMMA = {
    "head_dim": 16,
    "query_pre_attn_scalar": 24,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 900.0},
        "full_attention": {"rope_type": "linear", "rope_theta": 40000.0, "factor": 8.0},
    },
}
DEEPSEEK = {
    "num_hidden_layers": 3,
    "num_key_value_heads": 6,
    "q_lora_rank": 38,
    "kv_lora_rank": 42,
    "qk_nope_head_dim": 18,
    "qk_rope_head_dim": 12,
    "v_head_dim": 22,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 26,
    "n_routed_experts": 20,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "n_shared_experts": 2,
}
QWEN3_MOE = {"head_dim": 16, "num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 26}
GPT_OSS = {"head_dim": 16, "sliding_window": 24, "num_local_experts": 6, "num_experts_per_tok": 3}
GPT_OSS |= {"swiglu_limit": 1.5, "swiglu_alpha": 1.4} | rope("yarn", truncate=False, **STRETCH)
GEMMA_7 = GEMMA | {"num_hidden_layers": 7, "sliding_window": 20}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 32}
# These divide among two ranks, and are as wide as the drafters of `trained.py`.
NARROW = {"hidden_size": 44, "intermediate_size": 106}
GEMMA4 = NARROW | {"head_dim": 12, "global_head_dim": 24, "sliding_window": 20, "final_logit_softcapping": 4.0}
GEMMA4 |= {"num_hidden_layers": 3, "layer_types": ["sliding_attention"] * 2 + ["full_attention"]}
GEMMA4_LARGE = GEMMA4 | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 3, "moe_intermediate_size": 26}
GEMMA4_SMALL = GEMMA4 | {
    "num_hidden_layers": 7,
    "layer_types": [*GEMMA4["layer_types"], "sliding_attention", *GEMMA4["layer_types"]],
    "num_kv_shared_layers": 3,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 10,
    "vocab_size_per_layer_input": VOCAB,
    "attention_bias": True,
    "rms_norm_eps": 0.01,
}
GEMMA4_VISION = VISION | {"num_key_value_heads": 1, "head_dim": 8, "position_embedding_size": 4}
GLM_EXPERTS = {"moe_intermediate_size": 26, "n_routed_experts": 10, "num_experts_per_tok": 3}
GLM = NARROW | GLM_EXPERTS | {"head_dim": 20, "attention_bias": True, "use_qk_norm": True, "routed_scaling_factor": 2.5}
GLM_LITE = NARROW | {key: value for key, value in DEEPSEEK.items() if key != "first_k_dense_replace"}
KIMI = NARROW | DEEPSEEK | {"num_hidden_layers": 2, "n_group": 1, "topk_group": 1}
KIMI |= rope("yarn", mscale=1.0, mscale_all_dim=1.0, beta_fast=1.0, beta_slow=1.0, **STRETCH)
KIMI_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
MINIMAX = NARROW | rope("default", partial_rotary_factor=0.25)
MINIMAX |= {"head_dim": 24, "num_local_experts": 6, "num_experts_per_tok": 3}
MINISTRAL = NARROW | {"head_dim": 16}
MINISTRAL |= rope("yarn", mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.3, **STRETCH)
# These divide among two ranks too.
QWEN35 = NARROW | rope("default", partial_rotary_factor=0.25) | {"head_dim": 24, "rms_norm_eps": 1e-3}
QWEN35 |= {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
QWEN35 |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 18}
QWEN35 |= {"linear_value_head_dim": 12}
QWEN35_MOE = QWEN35 | {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 26}
QWEN35_MOE |= {"shared_expert_intermediate_size": 38}
QWEN35_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 44}
QWEN35_VISION |= {"patch_size": 2, "num_position_embeddings": 4}
NEMOTRON = NARROW | {"head_dim": 16, "mamba_num_heads": 8, "mamba_head_dim": 10, "n_groups": 2, "ssm_state_size": 20}
NEMOTRON |= {"pad_token_id": None, "chunk_size": 32, "layer_norm_epsilon": 1e-3}
NEMOTRON_3 = NEMOTRON | {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 26}
NEMOTRON_3 |= {"moe_shared_expert_intermediate_size": 38, "routed_scaling_factor": 2.5}
LFM2 = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "block_multiple_of": 6}
LFM2 |= {"pad_token_id": None, "norm_eps": 1e-3}
# Each is compared with transformers. Its fields are added to SHAPE.
MODELS = {
    "llama": ("llama", {}),
    "llama-biased-linear": ("llama", rope("linear", factor=4.0) | {"attention_bias": True, "mlp_bias": True}),
    "llama3-tied": (
        "llama",
        rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **STRETCH) | {"tie_word_embeddings": True},
    ),
    "mistral-window": ("mistral", {"sliding_window": 40, "head_dim": 32}),
    "qwen2-yarn": ("qwen2", rope("yarn", **STRETCH)),
    "qwen2-mixed-windows": (
        "qwen2",
        {"num_hidden_layers": 3, "use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", {"head_dim": 40, "num_key_value_heads": 6}),
    "qwen3-yarn-mscale": (
        "qwen3",
        rope("yarn", mscale=1.0, mscale_all_dim=0.5, beta_fast=16, truncate=False, **STRETCH) | {"head_dim": 16},
    ),
    "gemma3": ("gemma3_text", GEMMA_7),
    "gemma3-multimodal": (
        "gemma3",
        {"text_config": SHAPE | GEMMA_7, "vision_config": VISION, "mm_tokens_per_image": 4},
    ),
    "deepseek": ("deepseek_v3", DEEPSEEK | rope("yarn", mscale=1.0, mscale_all_dim=1.0, **STRETCH)),
    "deepseek-plain-queries": (
        "deepseek_v3",
        DEEPSEEK
        | {"q_lora_rank": None, "attention_bias": True, "n_group": 1, "topk_group": 1, "norm_topk_prob": False}
        | {"num_hidden_layers": 2, "rms_norm_eps": 0.01},
    ),
    "deepseek-halves": ("deepseek_v3", DEEPSEEK | {"rope_interleave": False, "attention_bias": True}),
    "qwen3-moe-window": (
        "qwen3_moe",
        QWEN3_MOE | {"norm_topk_prob": True, "use_sliding_window": True, "sliding_window": 24},
    ),
    "qwen3-moe": ("qwen3_moe", QWEN3_MOE | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]}),
    "mixtral": ("mixtral", {"num_local_experts": 5, "sliding_window": 40}),
    "gpt-oss": ("gpt_oss", GPT_OSS | {"num_hidden_layers": 3}),
    "gemma4-dense": ("gemma4_text", GEMMA4_LARGE),
    "gemma4-experts": (
        "gemma4",
        {"text_config": SHAPE | GEMMA4_LARGE | GEMMA4_EXPERTS, "vision_config": GEMMA4_VISION},
    ),
    "gemma4-small": ("gemma4", {"text_config": SHAPE | GEMMA4_SMALL}),
    "qwen3.5": ("qwen3_5", {"text_config": SHAPE | QWEN35, "vision_config": QWEN35_VISION}),
    "qwen3.5-text": ("qwen3_5_text", QWEN35 | {"attention_bias": True, "tie_word_embeddings": True}),
    "qwen3.5-moe": ("qwen3_5_moe", {"text_config": SHAPE | QWEN35_MOE, "vision_config": QWEN35_VISION}),
    "qwen3.5-moe-text": ("qwen3_5_moe_text", QWEN35_MOE | {"linear_conv_kernel_dim": 2}),
    "qwen3-next": ("qwen3_next", QWEN35_MOE | {"mlp_only_layers": [1], "norm_topk_prob": False}),
    "nemotron-h": (
        "nemotron_h",
        NEMOTRON
        | {"hybrid_override_pattern": "M-*M", "use_bias": True, "mlp_bias": True, "time_step_limit": (0.2, 1.5)},
    ),
    "nemotron-3": ("nemotron_h", NEMOTRON_3 | {"hybrid_override_pattern": "ME*M", "n_group": 2}),
    "nemotron-3-latent": ("nemotron_h", NEMOTRON_3 | {"hybrid_override_pattern": "M*ME", "moe_latent_size": 18}),
    "lfm2": ("lfm2", LFM2 | {"conv_bias": True}),
    "glm4-moe": ("glm4_moe", GLM),
    "glm4-moe-lite": ("glm4_moe_lite", GLM_LITE),
    "kimi-k2": ("kimi_k2", KIMI),
    "kimi-k25": (
        "kimi_k25",
        {"text_config": SHAPE | KIMI, "vision_config": KIMI_VISION, "tie_word_embeddings": False},
    ),
    "minimax-m2": ("minimax_m2", MINIMAX),
    "ministral3": ("ministral3", MINISTRAL | {"sliding_window": 40}),
    "mistral3": (
        "mistral3",
        {"text_config": SHAPE | MINISTRAL | {"model_type": "ministral3"}, "vision_config": VISION},
    ),
    "smollm3": (
        "smollm3",
        {"num_hidden_layers": 5, "use_sliding_window": True, "sliding_window": 24, "pad_token_id": None},
    ),
}
# The layers and windows of Gemma 3 1B.
GEMMA_26 = GEMMA | {"num_hidden_layers": 26, "sliding_window": 512, "max_position_embeddings": 8192}
GEMMA_26 |= {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
# For two and four ranks. The vocabulary divides by neither, and there are fewer KV heads than four.
EVEN = {"num_attention_heads": 4, "head_dim": 16, "intermediate_size": 108, "num_hidden_layers": 4}
OTHERS = {
    "llama-even": ("llama", EVEN | {"attention_bias": True, "mlp_bias": True}),
    "gemma3-even": ("gemma3_text", GEMMA_7 | EVEN | {"num_hidden_layers": 7}),
    "mixtral-even": ("mixtral", EVEN | {"num_local_experts": 6}),
    "qwen3-moe-even": ("qwen3_moe", EVEN | QWEN3_MOE | {"num_experts": 8, "moe_intermediate_size": 28}),
    "gpt-oss-even": ("gpt_oss", EVEN | GPT_OSS | {"hidden_size": 96, "intermediate_size": 160}),
    "minimax-even": ("minimax_m2", MINIMAX | {"num_attention_heads": 4}),
    "llama-wide": ("llama", {"num_hidden_layers": 4, "num_key_value_heads": 6, "head_dim": 128}),
    "gemma3-26": ("gemma3_text", GEMMA_26),
}


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>", "<|stop|>"])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|end|>", chat_template=TEMPLATE)


def sentencepiece_tokenizer():
    """As Llama 2's and Mistral's are built."""
    vocabulary = ["▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(models.BPE({t: i for i, t in enumerate(vocabulary)}, [("▁", "a")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)
    tokenizer.decoder = decoders.Sequence(list(steps))
    return tokenizer


def randomise_weights(model, family):
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            if parameter.ndim >= 2:
                parameter.normal_(0, 1.5 * parameter.shape[-1] ** -0.5)
            elif key.endswith("A_log"):  # some heads forget within a few tokens, and others remember hundreds
                parameter.copy_(torch.linspace(-6, 0.5, len(parameter))[torch.randperm(len(parameter))])
            elif key.endswith(("dt_bias", ".D")):
                parameter.normal_()
            else:
                is_scale = "norm" in key or key.endswith("scale")
                is_stored_less_one = family.startswith(("gemma3", "qwen3_5", "qwen3_next")) and "linear_attn" not in key
                parameter.normal_(float(is_scale and not is_stored_less_one), 0.2)
        for key, buffer in model.named_buffers():
            if key.endswith("e_score_correction_bias"):
                buffer.normal_(0, 0.2)
            elif key.endswith("layer_scalar"):
                buffer.uniform_(0.6, 1.2)


def randomise(model, family):
    randomise_weights(model, family)
    model.generation_config.eos_token_id = [END, OTHER_END]


def save(name, folder):
    family, fields = (MODELS | OTHERS)[name]
    save_random(family, fields if "text_config" in fields else SHAPE | fields, folder)


def save_random(family, fields, folder):
    torch.manual_seed(SEED)
    config = transformers.AutoConfig.for_model(published.KNOWN_AS.get(family, family), **copy.deepcopy(fields))
    model = published.model_class(family).from_config(config)
    randomise(model, family)
    model.to(torch.bfloat16).save_pretrained(folder, max_shard_size="100KB")
    published.respell(family, folder)
    byte_tokenizer().save_pretrained(folder)
