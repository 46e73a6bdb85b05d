"""The `config.json` of well-known models, as far as it matters with `load_format: dummy`."""

import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models

LLAMA_8B: dict[str, Any] = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rope_theta": 500000.0,
    "dtype": "bfloat16",
}
GEMMA_1B: dict[str, Any] = {
    "model_type": "gemma3_text",
    "vocab_size": 262144,
    "hidden_size": 1152,
    "intermediate_size": 6912,
    "num_hidden_layers": 26,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "sliding_window": 512,
    "max_position_embeddings": 32768,
    "dtype": "bfloat16",
}
DEEPSEEK_V3: dict[str, Any] = {
    "model_type": "deepseek_v3",
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "max_position_embeddings": 163840,
    "dtype": "bfloat16",
}
GPT_OSS_20B: dict[str, Any] = {
    "model_type": "gpt_oss",
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 24,
    "num_local_experts": 32,
    "quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]},
}
GEMMA4_26B: dict[str, Any] = {
    "model_type": "gemma4_text",
    "vocab_size": 262144,
    "hidden_size": 2816,
    "intermediate_size": 2112,
    "num_hidden_layers": 30,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_global_key_value_heads": 2,
    "attention_k_eq_v": True,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
    "final_logit_softcapping": 30.0,
    "dtype": "bfloat16",
}
GEMMA4_31B = GEMMA4_26B | {
    "hidden_size": 5376,
    "intermediate_size": 21504,
    "num_hidden_layers": 60,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "num_global_key_value_heads": 4,
    "enable_moe_block": False,
}
QWEN35_27B: dict[str, Any] = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_hidden_layers": 64,
    "num_attention_heads": 24,
    "linear_num_value_heads": 48,
    "max_position_embeddings": 262144,
    "dtype": "bfloat16",
}
QWEN35_35B: dict[str, Any] = {"model_type": "qwen3_5_moe_text", "num_hidden_layers": 40, "dtype": "bfloat16"}
NEMOTRON3_NANO: dict[str, Any] = {
    "model_type": "nemotron_h",
    "hidden_size": 2688,
    "num_hidden_layers": 52,
    "hybrid_override_pattern": "MEMEM*E" * 5 + "MEMEMEM*EMEMEMEME",
    "num_key_value_heads": 2,
    "mamba_num_heads": 64,
    "n_routed_experts": 128,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
    "max_position_embeddings": 262144,
    "dtype": "bfloat16",
}
LFM2_1B: dict[str, Any] = {
    "model_type": "lfm2",
    "hidden_size": 2048,
    "num_hidden_layers": 16,
    "full_attn_idxs": [2, 5, 8, 10, 12, 14],
    "dtype": "bfloat16",
}
BY_NAME = {
    "qwen3.5-27b": QWEN35_27B,
    "qwen3.5-35b": QWEN35_35B,
    "nemotron-3-nano": NEMOTRON3_NANO,
    "lfm2-1.2b": LFM2_1B,
    "gemma-4-26b": GEMMA4_26B,
    "gemma-4-31b": GEMMA4_31B,
    "llama-8b": LLAMA_8B,
    "gemma-3-1b": GEMMA_1B,
    "gpt-oss-20b": GPT_OSS_20B,
}


def write_checkpoint(folder: str, config: dict[str, Any]) -> None:
    """Without weights. Each token is spelled as a space and its own id."""
    vocab_size = config.get("text_config", config)["vocab_size"]
    tokenizer = Tokenizer(models.BPE({f"Ġ{token}": token for token in range(vocab_size)}, []))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(Path(folder, "tokenizer.json")))
    Path(folder, "config.json").write_text(json.dumps(config))
