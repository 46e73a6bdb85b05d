"""A tiny gpt-oss, whose attention has sinks, and a tiny Gemma 4, whose last layers read the KV of its first.

They are trained as `trained.py` describes, and have no MTP layer.
"""

import torch
import transformers
from torch import nn

from .trained import HEADS, SHAPE, TOKENIZER, Family

ATTENTION = HEADS | {"head_dim": 16, "sliding_window": 128}  # only a window from the options will slide
SLIDING_AND_FULL = ["sliding_attention", "full_attention"]


class WithoutMtpLayer(nn.Module):
    def __init__(self, model_type, fields):
        super().__init__()
        config = transformers.AutoConfig.for_model(model_type, **SHAPE | ATTENTION | fields, initializer_range=0.1)
        options = {"attn_implementation": "eager", "experts_implementation": "eager"}
        self.whole = transformers.AutoModelForCausalLM.from_config(config, **options)

    def outputs(self, tokens):
        """Of each layer."""
        states = []
        model = self.whole.model
        hooks = [layer.register_forward_hook(lambda *call: states.append(call[-1])) for layer in model.layers]
        model(tokens, use_cache=False)
        for hook in hooks:
            hook.remove()
        return states

    def inherit(self, outputs):
        return self.whole.model.norm(outputs[-1])

    def save(self, folder):
        self.whole.save_pretrained(folder)
        TOKENIZER.save_pretrained(folder)


class SinksFamily(Family):
    name = "gpt_oss"
    lacks = frozenset({"MTP"})

    def make_target(self):
        experts = {"num_local_experts": 4, "num_experts_per_tok": 2}
        target = WithoutMtpLayer("gpt_oss", experts | {"num_hidden_layers": 2, "layer_types": SLIDING_AND_FULL})
        with torch.no_grad():
            for layer in target.whole.model.layers:
                layer.self_attn.sinks.copy_(torch.tensor([1.0, 2.0]))  # they take much of the attention
        return target


class SharedKvFamily(Family):
    name = "gemma4"
    lacks = frozenset({"MTP", "pipeline parallel"})

    def make_target(self):
        layers = {"num_hidden_layers": 4, "layer_types": 2 * SLIDING_AND_FULL, "num_kv_shared_layers": 2}
        experts = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 26}
        embeddings = {"hidden_size_per_layer_input": 10, "vocab_size_per_layer_input": SHAPE["vocab_size"]}
        return WithoutMtpLayer("gemma4_text", layers | experts | embeddings | {"global_head_dim": 32})
