"""The tiny models that `write_gguf_samples.py` has converted to GGUF, and edited copies of those files."""

import zlib
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
import torch
import transformers

from .mtp import MtpLayer
from .tiny import GPT_OSS, STRETCH, rope

FOLDER = Path(__file__).parents[1] / "samples/gguf"
VOCAB = 448
SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "tie_word_embeddings": True,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
SENTENCEPIECE = "sentencepiece"


class Sample(NamedTuple):
    model_type: str
    fields: dict
    tokenizer: str  # SENTENCEPIECE, or the name of a pre-tokenizer
    converter_options: tuple = ()
    has_mtp: bool = False


GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 16, "num_hidden_layers": 7, "sliding_window": 12}
GEMMA |= {"hidden_size": 32, "intermediate_size": 32}
GEMMA["rope_parameters"] = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 900.0},
    "full_attention": {"rope_type": "linear", "rope_theta": 40000.0, "factor": 8.0},
}
DEEPSEEK = {"num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 64, "first_k_dense_replace": 1}
DEEPSEEK |= {"qk_nope_head_dim": 32, "qk_rope_head_dim": 8, "v_head_dim": 16, "hidden_size": 32}
DEEPSEEK |= {"moe_intermediate_size": 32, "n_routed_experts": 8, "n_shared_experts": 2, "num_experts_per_tok": 3}
DEEPSEEK |= {"n_group": 4, "topk_group": 2, "scoring_func": "sigmoid"}
DEEPSEEK |= rope("yarn", mscale=1.0, mscale_all_dim=1.0, **STRETCH)
QWEN3_MOE = {"head_dim": 16, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
QWEN3_MOE |= {"norm_topk_prob": True, "hidden_size": 32}
LLAMA3 = rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **STRETCH)
QWEN35 = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
}
QWEN35 |= {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 32,
}
QWEN35_MOE = QWEN35 | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
QWEN35_MOE |= {"shared_expert_intermediate_size": 64, "linear_num_value_heads": 4}
NEMOTRON = {"hidden_size": 32, "head_dim": 16, "mamba_num_heads": 4, "mamba_head_dim": 16, "n_groups": 2}
NEMOTRON |= {"ssm_state_size": 8, "tie_word_embeddings": False}
NEMOTRON_3 = NEMOTRON | {"hybrid_override_pattern": "M*E", "n_routed_experts": 4, "moe_intermediate_size": 32}
NEMOTRON_3 |= {"moe_shared_expert_intermediate_size": 64, "moe_latent_size": 32, "routed_scaling_factor": 2.5}
GLM_EXPERTS = {"hidden_size": 32, "moe_intermediate_size": 32, "n_routed_experts": 4, "num_experts_per_tok": 2}
GLM = GLM_EXPERTS | {"head_dim": 16, "attention_bias": True, "use_qk_norm": True, "routed_scaling_factor": 2.5}
GLM_LITE = DEEPSEEK | GLM_EXPERTS | {"n_group": 1, "topk_group": 1} | rope("default")
MINIMAX = {"hidden_size": 32, "head_dim": 16, "rotary_dim": 4, "num_local_experts": 3, "num_experts_per_tok": 2}
MINISTRAL = {"hidden_size": 32, "head_dim": 16}
MINISTRAL |= rope(
    "yarn", factor=32.0, original_max_position_embeddings=32, mscale=1.0, mscale_all_dim=0.5, llama_4_scaling_beta=0.3
)
# These are in Q8_0, which holds their weights exactly.
EXACT = {
    "llama3": Sample("llama", LLAMA3 | {"attention_bias": True, "mlp_bias": True}, "llama-bpe"),
    "mistral": Sample(
        "mistral",
        {"sliding_window": None, "head_dim": 32, "tie_word_embeddings": False},
        SENTENCEPIECE,
        ("--split-max-tensors", "8"),
    ),
    "mixtral": Sample("mixtral", {"num_local_experts": 3, "hidden_size": 32}, SENTENCEPIECE),
    "smollm3": Sample(
        "smollm3", {"num_hidden_layers": 4, "hidden_size": 32, "no_rope_layers": [1, 0, 1, 0]}, "smaug-bpe"
    ),
    "qwen2": Sample("qwen2", rope("yarn", beta_fast=4.0, **STRETCH), "qwen2", ("--fuse-qkv",)),
    "qwen3": Sample("qwen3", {"head_dim": 24, "hidden_size": 32}, "qwen2"),
    "qwen3-moe": Sample("qwen3_moe", QWEN3_MOE, "qwen2"),
    "gemma3": Sample("gemma3_text", GEMMA, SENTENCEPIECE),
    "deepseek": Sample("deepseek_v3", DEEPSEEK, "deepseek-v3"),
    "deepseek-plain-queries": Sample("deepseek_v3", DEEPSEEK | {"q_lora_rank": None}, "deepseek-v3"),
    "qwen3.5": Sample("qwen3_5_text", QWEN35, "qwen35", has_mtp=True),
    "qwen3.5-moe": Sample("qwen3_5_moe_text", QWEN35_MOE, "qwen35", ("--no-mtp", "--fuse-gate-up-exps", "--fuse-qkv")),
    "qwen3-next": Sample("qwen3_next", QWEN35_MOE, "qwen2", has_mtp=True),
    "nemotron-h": Sample("nemotron_h", NEMOTRON | {"hybrid_override_pattern": "M-*"}, "pixtral"),
    "nemotron-3": Sample("nemotron_h", NEMOTRON_3, "pixtral", has_mtp=True),
    "lfm2": Sample(
        "lfm2", {"hidden_size": 32, "layer_types": ["conv", "full_attention"], "block_multiple_of": 32}, "lfm2"
    ),
    "glm4-moe": Sample("glm4_moe", GLM, "glm4", ("--no-mtp",)),
    "glm4-moe-lite": Sample("glm4_moe_lite", GLM_LITE, "glm4"),
    "minimax-m2": Sample("minimax_m2", MINIMAX, "minimax-m2"),
    "ministral3": Sample("ministral3", MINISTRAL, "tekken"),
    "gpt-oss": Sample("gpt_oss", GPT_OSS | {"hidden_size": 32, "swiglu_limit": 7.0, "swiglu_alpha": 1.702}, "gpt-4o"),
}
# llama-quantize has made this one. A block of K-quants is 256 weights.
K_QUANTS = "k-quants"
WIDE = {"hidden_size": 256, "moe_intermediate_size": 256, "num_hidden_layers": 1, "head_dim": 64}
WIDE |= {"num_key_value_heads": 1, "num_experts": 2}
SAMPLES = EXACT | {K_QUANTS: Sample("qwen3_moe", QWEN3_MOE | WIDE, "qwen2")}


def sample_file(name):
    """Of shards, the first."""
    return min([*FOLDER.glob(f"{name}.gguf"), *FOLDER.glob(f"{name}-0*.gguf")])


def original(name):
    """The model that was converted. Its weights are the same on every machine."""
    sample = SAMPLES[name]
    config = transformers.AutoConfig.for_model(sample.model_type, **SHAPE | sample.fields)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager").eval()
    return _with_exact_weights(model, name)


def original_mtp(name):
    return _with_exact_weights(MtpLayer(original(name)), name)


def _with_exact_weights(model, name):
    for key, tensor in model.state_dict().items():
        if key == "lm_head.weight" and model.config.tie_word_embeddings:
            continue
        codes = torch.from_numpy(np.random.RandomState(zlib.crc32(key.encode())).randint(-127, 128, tensor.shape))
        if tensor.ndim == 1:
            tensor.copy_(codes / 512 + ("norm" in key and name != "gemma3"))
        else:
            # With a 127 in every run of 32, across and down, Q8_0's scales are powers of two.
            rows, columns = map(torch.arange, tensor.shape[-2:])
            is_peak = (rows[:, None] + columns) % 32 == 0
            peaks = torch.where(codes < 0, -127, 127)
            tensor.copy_(torch.where(is_peak, peaks, codes) / (512 if len(columns) < 256 else 1024))
    return model


def edited(name, path, keys={}, tensors={}):  # noqa: B006
    """A copy of a sample, written by the `gguf` package. A value of None leaves that key or tensor out."""
    reader = gguf.GGUFReader(sample_file(name))
    fields = {key: field for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    writer = gguf.GGUFWriter(path, keys.get("general.architecture") or fields["general.architecture"].contents())
    for key, field in fields.items():
        if key not in keys and key != "general.architecture":
            writer.add_key_value(key, field.contents(), *field.types)
    for key, value in keys.items():
        if value is not None and key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for key, tensor in (raw_tensors(name) | tensors).items():
        if tensor is not None:
            data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
            writer.add_tensor(key, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def raw_tensors(name):
    """Each tensor's data and type, by name."""
    return {tensor.name: (tensor.data, tensor.tensor_type) for tensor in gguf.GGUFReader(sample_file(name)).tensors}
