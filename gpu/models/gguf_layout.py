"""What GGUF calls the tensors that most families have, and the ways in which its converter rearranges them."""

import torch

from ..layers.attention import AttentionSpec
from ..layers.rope import ROPE_FACTORS
from ..weights.gguf_weights import GgufWeights

LAYER = "model.layers.*"
# `GgufNames` says how to read these tables.
SHARED_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "blk.*.attn_norm": f"{LAYER}.input_layernorm",
    "blk.*.attn_q": f"{LAYER}.self_attn.q_proj",
    "blk.*.attn_k": f"{LAYER}.self_attn.k_proj",
    "blk.*.attn_v": f"{LAYER}.self_attn.v_proj",
    "blk.*.attn_qkv": f"{LAYER}.self_attn.qkv_proj",
    "blk.*.attn_q_norm": f"{LAYER}.self_attn.q_norm",
    "blk.*.attn_k_norm": f"{LAYER}.self_attn.k_norm",
    "blk.*.attn_output": f"{LAYER}.self_attn.o_proj",
    "blk.*.ffn_norm": f"{LAYER}.post_attention_layernorm",
    "blk.*.ffn_gate": f"{LAYER}.mlp.gate_proj",
    "blk.*.ffn_up": f"{LAYER}.mlp.up_proj",
    "blk.*.ffn_down": f"{LAYER}.mlp.down_proj",
}
EXPERT_NAMES = {
    "blk.*.ffn_gate_inp": f"{LAYER}.mlp.gate",
    "blk.*.ffn_gate_exps": f"{LAYER}.mlp.experts.{{expert}}.gate_proj",
    "blk.*.ffn_up_exps": f"{LAYER}.mlp.experts.{{expert}}.up_proj",
    "blk.*.ffn_down_exps": f"{LAYER}.mlp.experts.{{expert}}.down_proj",
}
# Llama 3's RoPE scaling is stored as its result.
ROPE_FACTOR_NAMES = {"rope_freqs.weight": ROPE_FACTORS}


def split_fused_qkv(weights: GgufWeights, layer: int, attention: AttentionSpec) -> None:
    """The converter has an option that joins the queries', keys' and values' tensors."""
    name = f"model.layers.{layer}.self_attn"
    keys_start = attention.heads * attention.head_dim
    values_start = keys_start + attention.kv_heads * attention.head_dim
    parts = {"q": slice(keys_start), "k": slice(keys_start, values_start), "v": slice(values_start, None)}
    for kind in ("weight", "bias"):
        if fused := weights.entries.pop(f"{name}.qkv_proj.{kind}", None):
            weights.entries |= {f"{name}.{part}_proj.{kind}": fused.take_rows(rows) for part, rows in parts.items()}


def undo_interleaving(weights: GgufWeights, layer: int, attention: AttentionSpec) -> None:
    """The converter has put the two outputs that RoPE turns together side by side. Ours are half a head apart."""
    for projection, heads in [("q_proj", attention.heads), ("k_proj", attention.kv_heads)]:
        name = f"model.layers.{layer}.self_attn.{projection}"
        outputs = heads * attention.head_dim
        matrix = weights.entry(f"{name}.weight", outputs, attention.hidden_size)  # checks the size, so it comes first
        order = torch.arange(outputs).view(heads, -1, 2).mT.flatten()
        weights.entries[f"{name}.weight"] = matrix.take_rows(order)
        if attention.qkv_bias:
            weights.entries[f"{name}.bias"] = weights.entry(f"{name}.bias", outputs).take_rows(order)
