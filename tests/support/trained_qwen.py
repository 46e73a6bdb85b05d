"""A tiny Qwen3.5 with an MTP layer, EAGLE-3 and a recurrent draft model, trained as `trained.py` describes."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.models.qwen3_5_moe.modeling_qwen3_5_moe import Qwen3_5MoeRMSNorm

from .trained import SHAPE, SIZE, TOKENIZER, Family, surroundings

LINEAR = "linear_attention"
FULL = "full_attention"
LAYER_TYPES = [LINEAR, FULL, FULL, LINEAR]  # each pipeline stage has both, and one attention can have a window
MIXERS = {
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "initializer_range": 0.1,
}
EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 26,
    "shared_expert_intermediate_size": 26,
}


def _make(model_type, layer_types, **fields):
    fields |= MIXERS | {"num_hidden_layers": len(layer_types), "layer_types": layer_types}
    config = transformers.AutoConfig.for_model(model_type, **fields)
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):  # slow decays, so that a wrong token shows for a long time
                parameter.copy_(torch.linspace(-5, -1, len(parameter)))
    return model


class Qwen(nn.Module):
    """As `WithMtpLayer`, with the names that Qwen gives that layer."""

    def __init__(self):
        super().__init__()
        shape = {key: value for key, value in SHAPE.items() if key != "intermediate_size"}
        self.whole = _make("qwen3_5_moe_text", [*LAYER_TYPES, FULL], **shape, **EXPERTS)
        norms = "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"
        self.mtp = nn.ModuleDict({name: Qwen3_5MoeRMSNorm(SIZE) for name in norms})
        self.mtp["fc"] = nn.Linear(2 * SIZE, SIZE, bias=False)

    def outputs(self, tokens):
        model = self.whole.model
        states = [model.embed_tokens(tokens)]
        for layer in model.layers[:-1]:
            around = surroundings(model.rotary_emb, states[0])
            states.append(
                layer(states[-1], **around | ({"attention_mask": None} if layer.block_type == LINEAR else {}))
            )
        return states[1:]

    def inherit(self, outputs):
        return self.whole.model.norm(outputs[-1])

    def draft(self, embedded, states):
        model = self.whole.model
        mtp = self.mtp
        x = mtp["fc"](torch.cat([mtp["pre_fc_norm_embedding"](embedded), mtp["pre_fc_norm_hidden"](states)], dim=-1))
        states = mtp["norm"](model.layers[-1](x, **surroundings(model.rotary_emb, x)))
        return states, self.whole.lm_head(states)

    def save(self, folder):
        self.whole.save_pretrained(folder)
        stored = load_file(folder / "model.safetensors") | self.mtp.state_dict(prefix="mtp.")
        last = f".layers.{len(LAYER_TYPES)}."
        renamed = {
            f"mtp.layers.0.{name.partition(last)[2]}" if last in name else name: tensor.clone()
            for name, tensor in stored.items()
        }
        save_file(renamed, folder / "model.safetensors")
        config = json.loads((folder / "config.json").read_text())
        config |= {"num_hidden_layers": len(LAYER_TYPES), "layer_types": LAYER_TYPES, "mtp_num_hidden_layers": 1}
        (folder / "config.json").write_text(json.dumps(config))
        TOKENIZER.save_pretrained(folder)


class QwenFamily(Family):
    name = "qwen3_5"
    is_recurrent = True

    def make_target(self):
        return Qwen()

    def make_draft_model(self):
        return _make("qwen3_5_text", [LINEAR, FULL], **SHAPE)
