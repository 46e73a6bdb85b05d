"""Quantised checkpoints as their publishers write them, each with a twin that has the unpacked weights in float32.

Nothing here comes from the engine.
"""

import hashlib
import json
import re
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file

from . import tiny

FP8 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def nvfp4(weight):
    groups = weight.unflatten(1, (-1, 16))
    whole = weight.abs().max() / (6 * 448)
    scales = (groups.abs().amax(-1) / (6 * whole)).to(FP8)
    steps = (scales.float() * whole)[..., None]
    sizes = ((groups / steps).abs()[..., None] - E2M1).abs().argmin(-1)
    codes = (sizes + 8 * (groups < 0)).flatten(1).to(torch.uint8)
    stored = {"": codes[:, 0::2] | codes[:, 1::2] << 4, "_scale": scales, "_scale_2": whole}
    return stored, (E2M1[sizes] * groups.sign() * steps).flatten(1)


def fp8(height, width, suffix, shape=lambda scales: scales):
    def quantise(weight):
        tall = height or weight.shape[0]
        wide = width or weight.shape[1]
        scales = torch.nn.functional.max_pool2d(weight.abs()[None], (tall, wide), ceil_mode=True)[0] / 448
        scales *= 1 + 3 * torch.rand(scales.shape)  # so that no two are nearly equal
        steps = scales.kron(torch.ones(tall, wide))[: weight.shape[0], : weight.shape[1]]
        codes = (weight / steps).to(FP8)
        return {"": codes, suffix: shape(scales)}, codes.float() * steps

    return quantise


def int4_in_groups(weight):
    """compressed-tensors' W4A16: eight codes to an int32, the first lowest, each 8 too high."""
    groups = weight.unflatten(1, (-1, 32))
    scales = (groups.abs().amax(-1, keepdim=True) / 7).bfloat16()
    codes = (groups / scales).round().clamp(-8, 7)
    words = ((codes.long() + 8).view(len(weight), -1, 8) << torch.arange(0, 32, 4)).sum(-1).to(torch.int32)
    stored = {"_packed": words, "_scale": scales[..., 0], "_shape": torch.tensor(weight.shape)}
    return stored, (codes * scales).flatten(1)


def compressed(**weights):
    group = {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8, "symmetric": True, **weights}}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, "ignore": ["lm_head"]}


def modelopt(algorithm, **more):
    return {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": algorithm, **more}}


FORMATS = {
    "nvfp4": (nvfp4, modelopt("NVFP4", group_size=16, kv_cache_quant_algo="FP8", exclude_modules=["lm_head"])),
    "fp8-block": (fp8(128, 128, "_scale_inv"), {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}),
    "fp8-channel": (fp8(1, None, "_scale"), compressed(strategy="channel")),
    "fp8-tensor": (fp8(None, None, "_scale", torch.squeeze), modelopt("FP8")),
    "fp8-modelopt-block": (fp8(128, 128, "_scale", lambda scales: scales[:, None, :, None]), modelopt("FP8_PB_WO")),
}
W4A16 = compressed(type="int", num_bits=4, strategy="group", group_size=32) | {"format": "pack-quantized"}
STATIC_FP8 = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None, "dequantize": False}
# As Kimi K2.5 and Ministral 3 are published.
OTHER_FORMATS = {
    "w4a16": (int4_in_groups, W4A16),
    "fp8-static": (fp8(None, None, "_scale_inv", torch.squeeze), STATIC_FP8),
}


def tensors_of(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def digest(matrix):
    """Of its dtype and values. Adding zero turns -0.0 into 0.0."""
    values = (matrix.detach().float() + 0).contiguous().numpy().tobytes()
    return f"{str(matrix.dtype).removeprefix('torch.')} {hashlib.sha256(values).hexdigest()[:16]}"


def rewritten(original, folder, tensors, config=None):
    shutil.copytree(original, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    if config:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def quantise(original, folder, form, chosen=r"_proj(_with_mqa)?\.weight", declared=None):
    """Writes `folder/packed` and `folder/unpacked`, and returns both."""
    torch.manual_seed(tiny.SEED)
    (method, usual) = (FORMATS | OTHER_FORMATS)[form]
    packed = {}
    unpacked = {}
    for name, tensor in sorted(tensors_of(original).items()):
        stored, unpacked[name] = method(tensor.float()) if re.search(chosen, name) else ({"": tensor}, tensor.float())
        packed |= {name + suffix: part for suffix, part in stored.items()}
        if len(stored) > 1 and "quantization" in usual:
            packed[name.replace(".weight", ".input_scale")] = torch.tensor(0.01)
    config = json.loads((original / "config.json").read_text())
    declared = declared or usual
    if "quantization" in declared:
        rewritten(original, folder / "packed", packed)
        (folder / "packed/hf_quant_config.json").write_text(json.dumps(declared))
    else:
        rewritten(original, folder / "packed", packed, config | {"quantization_config": declared})
    return folder / "packed", rewritten(original, folder / "unpacked", unpacked)


# Heads, experts and the vocabulary divide by eight, and an eighth of any MLP is a whole group of NVFP4.
R1_LAYERS = 2
R1 = tiny.SHAPE | tiny.DEEPSEEK | {"vocab_size": 336, "max_position_embeddings": 163840}
R1 |= {"hidden_size": 144, "intermediate_size": 256, "num_attention_heads": 8, "num_key_value_heads": 8}
R1 |= {"q_lora_rank": 48, "kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16}
R1 |= {"moe_intermediate_size": 128, "n_routed_experts": 16, "n_shared_experts": 1}


def save_wide_r1(folder):
    """In bfloat16, with <think> and </think>, a dense layer, one of experts, and an MTP layer.

    The embeddings outweigh what the layers add, and the MTP layer starts from them too, so many drafts are right.
    """
    torch.manual_seed(tiny.SEED)
    config = transformers.AutoConfig.for_model("deepseek_v3", **R1 | {"num_hidden_layers": R1_LAYERS + 1})
    model = transformers.AutoModelForCausalLM.from_config(config)
    size = R1["hidden_size"]
    tiny.randomise(model, "deepseek_v3")
    model.model.embed_tokens.weight.data.normal_(0, 8)
    model.to(torch.bfloat16).save_pretrained(folder)
    tensors = tensors_of(folder)
    extra = {"enorm": torch.ones(size), "hnorm": torch.ones(size), "shared_head.norm": tensors["model.norm.weight"]}
    extra["eh_proj"] = torch.cat([8 * torch.eye(size), torch.randn(size, size) / size], 1)
    tensors |= {f"model.layers.{R1_LAYERS}.{name}.weight": tensor.bfloat16() for name, tensor in extra.items()}
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    fields = json.loads((folder / "config.json").read_text())
    fields.pop("num_mtp_layers", None)
    fields |= {"num_hidden_layers": R1_LAYERS, "num_nextn_predict_layers": 1}
    (folder / "config.json").write_text(json.dumps(fields))
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save_pretrained(folder)
    return folder


def save_nvfp4_r1(folder):
    """As NVIDIA quantises R1: the MLPs and experts, but not attention or the MTP layer. Returns as `quantise` does."""
    excluded = ["lm_head", "model.layers.*.self_attn*", f"model.layers.{R1_LAYERS}*"]
    declared = modelopt("NVFP4", group_size=16, kv_cache_quant_algo="FP8", exclude_modules=excluded)
    chosen = rf"layers\.[0-{R1_LAYERS - 1}]\.mlp\..*_proj\.weight"
    return quantise(save_wide_r1(folder / "wide"), folder, "nvfp4", chosen, declared)
