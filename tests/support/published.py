"""Where a publisher writes other files than transformers does, a tiny checkpoint is made to look like theirs."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

# transformers knows these by another name.
KNOWN_AS = {"kimi_k2": "deepseek_v3"}
NOT_CAUSAL_LM = {"mistral3", "kimi_k25", "qwen3_5", "qwen3_5_moe"}


def model_class(model_type):
    """The one that builds and loads such a model."""
    return (
        transformers.AutoModelForImageTextToText if model_type in NOT_CAUSAL_LM else transformers.AutoModelForCausalLM
    )


def load_config(folder):
    keys, _ = transformers.PreTrainedConfig.get_config_dict(folder)
    if keys["model_type"] in KNOWN_AS:
        return transformers.CONFIG_MAPPING[KNOWN_AS[keys.pop("model_type")]](**keys)
    return transformers.AutoConfig.from_pretrained(folder)


def respell(model_type, folder):
    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    match model_type:
        case "gemma4":
            _as_google(text, folder)
        case "kimi_k2" | "kimi_k25":
            _as_transformers_4(text)
            text["model_type"] = "kimi_k2"
            rename_tensors(folder, "model.blocks.", "model.layers.")
        case "glm4_moe":
            _as_transformers_4(text)
        case "glm4_moe_lite":
            _as_transformers_4(text)
            text["first_k_dense_replace"] = text.pop("mlp_layer_types").count("dense")
        case "minimax_m2":
            _as_transformers_4(text)
            text["rotary_dim"] = int(text["head_dim"] * text.pop("partial_rotary_factor"))
            text |= {"qk_norm_type": "per_layer", "use_qk_norm": True, "scoring_func": "sigmoid"}
            del text["torch_dtype"]
        case "qwen3_next":
            _as_transformers_4(text)
        case "nemotron_h":
            _as_nvidia(text)
        case "lfm2":
            _as_transformers_4(text)
            layer_types = text.pop("layer_types")
            text["full_attn_idxs"] = [layer for layer, kind in enumerate(layer_types) if kind != "conv"]
            text |= {"block_ff_dim": text.pop("intermediate_size"), "tie_embedding": text.pop("tie_word_embeddings")}
        case _:
            return
    (folder / "config.json").write_text(json.dumps(config))


def rename_tensors(folder, old, new):
    for file in folder.glob("*.safetensors"):
        tensors = {name.replace(old, new): tensor.clone() for name, tensor in load_file(file).items()}
        save_file(tensors, file, {"format": "pt"})
    for index in folder.glob("*.index.json"):
        index.write_text(index.read_text().replace(old, new))


def _as_transformers_4(config):
    scaling = config.pop("rope_parameters")
    config |= {key: scaling.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in scaling}
    scaling["type"] = scaling.pop("rope_type")
    config["rope_scaling"] = None if scaling["type"] == "default" else scaling
    config["torch_dtype"] = config.pop("dtype", None)


def _as_nvidia(config):
    letters = {"linear_attention": "M", "full_attention": "*", "mlp": "-", "moe": "E"}
    for prefix in ("", "mtp_"):
        config[f"{prefix}hybrid_override_pattern"] = "".join(map(letters.get, config.pop(f"{prefix}layers_block_type")))
    config["num_hidden_layers"] = len(config["hybrid_override_pattern"])


def _as_google(config, folder):
    """Two keys describe all full-attention layers. Layers that read another's KV still have matrices for their own."""
    full = next(iter(config.pop("per_layer_config").values()))
    config |= {"global_head_dim": full["head_dim"], "num_global_key_value_heads": full.get("num_key_value_heads")}
    if config["num_kv_shared_layers"]:
        leftover = f"model.language_model.layers.{config['num_hidden_layers'] - 1}.self_attn.k_proj.weight"
        file = min(folder.glob("*.safetensors"))
        tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
        save_file(tensors | {leftover: torch.ones(2, 2)}, file, {"format": "pt"})
