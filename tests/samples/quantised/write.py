"""Writes the checkpoints in this folder with the formats' own tools, which the project does not depend on.

    pip install compressed-tensors==0.21.0 auto-round==0.16.1 gptqmodel==7.7.0
    export GPTQMODEL_CPU_WORKERS=2 PYTHONPATH=tests
    python tests/samples/quantised/write.py [SAMPLE...] [--model MODEL --out FOLDER]

They ran with torch 2.13.0 and transformers 5.27.1. All round to the nearest, with no calibration. Beside each
checkpoint, digests.json has a digest of every quantised matrix, as its own tool unpacks it.
"""

import argparse
import json
import shutil
import tempfile
from functools import partial
from pathlib import Path

import torch
import transformers

from support import tiny
from support.quantised import digest, tensors_of

SHAPE = {
    "vocab_size": 264,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": None,
    "eos_token_id": tiny.END,
    "tie_word_embeddings": True,
}
FAMILY_SHAPES = {
    "qwen3": {"head_dim": 16},
    "qwen3_moe": {"head_dim": 16, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
}
KEPT_FILES = "config.json", "quantize_config.json", "model.safetensors"


def save_tiny(family, folder):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SHAPE | FAMILY_SHAPES.get(family, {}))
    model = transformers.AutoModelForCausalLM.from_config(config)
    tiny.randomise(model, family)
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.data[::5].abs_()  # which gives a zero point of 0, the hard case for GPTQ v1
    model.bfloat16().save_pretrained(folder)
    tiny.byte_tokenizer().save_pretrained(folder)


def modules_of(folder, suffix):
    """The tensors of each module that has one of this name."""
    tensors = tensors_of(folder)
    prefixes = [name.removesuffix(suffix) for name in tensors if name.endswith(f".{suffix}")]
    return {
        prefix: {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
        for prefix in prefixes
    }


def by_compressed_tensors(preset, source, folder, **changes):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = preset_name_to_scheme(preset, ["Linear"])
    numbers = scheme.weights = type(scheme.weights)(**scheme.weights.model_dump(exclude_unset=True) | changes)
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"]))
    for module in model.modules():
        if not hasattr(module, "weight_scale"):
            continue
        groups = module.weight.data.reshape(*module.weight_scale.shape, -1)
        global_scale = None
        if hasattr(module, "weight_global_scale"):
            global_scale = module.weight_global_scale.data.copy_(generate_gparam(groups.min(), groups.max()))
        scales, zero_points = calculate_qparams(groups.amin(-1), groups.amax(-1), numbers, global_scale)
        module.weight_scale.data.copy_(scales)
        if hasattr(module, "weight_zero_point"):
            module.weight_zero_point.data.copy_(zero_points)
        for name in ("input_scale", "input_global_scale"):
            if hasattr(module, name):
                getattr(module, name).data.fill_(1)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)

    declared = json.loads((folder / "config.json").read_text())["quantization_config"]
    reader = BaseCompressor.get_value_from_registry(declared["format"])
    unpacked = {}
    for prefix, tensors in modules_of(folder, "weight_scale").items():
        if tensors["weight_scale"].element_size() > 1:  # it computes in the scales' dtype, and FP4 in bfloat16
            tensors["weight_scale"] = tensors["weight_scale"].float()
        unpacked[prefix] = reader.decompress(tensors, scheme)["weight"]
    return unpacked


def by_auto_round(form, source, folder, *, bits, group_size, sym):
    from auto_round import AutoRound
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    settings = {"bits": bits, "group_size": group_size, "sym": sym}
    writer = AutoRound(
        str(source), iters=0, disable_opt_rtn=True, disable_model_free=True, device_map="cpu", **settings
    )
    with tempfile.TemporaryDirectory() as scratch:
        writer.quantize_and_save(scratch, format=form)
        shutil.copytree(next(Path(scratch).rglob("config.json")).parent, folder)

    unpacked = {}
    for prefix, tensors in modules_of(folder, "qweight").items():
        if form == "auto_awq":
            scales = tensors["scales"].float()
            unpacked[prefix] = dequantize_gemm(tensors["qweight"], tensors["qzeros"], scales, bits, group_size).T
        else:
            inputs = len(tensors["g_idx"])
            layer = QuantLinear(bits, group_size, inputs, tensors["scales"].shape[1], bias=False)
            layer.load_state_dict({name: tensors[name] for name in layer.state_dict()})
            unpacked[prefix] = layer.float()(torch.eye(inputs)).T
    return unpacked


def by_gptqmodel(form, source, folder, **settings):
    from gptqmodel import BACKEND, GPTQModel
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization.config import RTNConfig
    from gptqmodel.utils.model import convert_gptq_v1_to_v2_format_module

    config = RTNConfig(format=form, device="cpu", offload_to_disk=False, pack_impl="original", **settings)
    model = GPTQModel.load(str(source), config)
    model.quantize(None, backend=BACKEND.TORCH)
    model.save(str(folder))

    unpacked = {}
    for prefix, tensors in modules_of(folder, "qweight").items():
        inputs = len(tensors["g_idx"])
        bits = 32 * len(tensors["qweight"]) // inputs
        shape = {"in_features": inputs, "out_features": tensors["scales"].shape[1]}
        group_size = inputs // len(tensors["scales"])
        layer = TorchLinear(bits=bits, group_size=group_size, sym=config.sym, desc_act=False, bias=False, **shape)
        layer.load_state_dict({name: tensor for name, tensor in tensors.items() if name != "bias"})
        if form == "gptq":
            convert_gptq_v1_to_v2_format_module(layer, bits, torch.int32)
        layer.scales = layer.scales.float()
        unpacked[prefix] = super(TorchLinear, layer).dequantize_weight().T
    return unpacked


MIXED = {r"+:.*\.down_proj": {"bits": 8, "group_size": 64}, r"-:.*\.v_proj": {}}
SAMPLES = {
    "awq-experts": ("qwen3_moe", partial(by_auto_round, "auto_awq", bits=4, group_size=32, sym=False)),
    "gptq-symmetric": ("qwen2", partial(by_auto_round, "auto_gptq", bits=4, group_size=64, sym=True)),
    "gptq-8-bits": ("llama", partial(by_auto_round, "auto_gptq", bits=8, group_size=-1, sym=True)),
    "gptq-v1": ("llama", partial(by_gptqmodel, "gptq", bits=4, group_size=32, sym=False)),
    "gptq-v2-mixed": ("llama", partial(by_gptqmodel, "gptq_v2", bits=4, group_size=32, sym=False, dynamic=MIXED)),
    "w4a16": ("llama", partial(by_compressed_tensors, "W4A16", group_size=64)),
    "w4a16-asymmetric": ("qwen3", partial(by_compressed_tensors, "W4A16_ASYM", group_size=32)),
    "w8a16-asymmetric": ("llama", partial(by_compressed_tensors, "W8A16", group_size=32, symmetric=False)),
    "w8a8": ("mistral", partial(by_compressed_tensors, "W8A8")),
    "fp8": ("llama", partial(by_compressed_tensors, "FP8_DYNAMIC")),
    "nvfp4": ("llama", partial(by_compressed_tensors, "NVFP4")),
    "mxfp4": ("llama", partial(by_compressed_tensors, "MXFP4A16")),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("samples", nargs="*", default=SAMPLES)
    parser.add_argument("--model", help="a folder to quantise, in place of the tiny models")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent)
    arguments = parser.parse_args()
    for sample in arguments.samples:
        family, write = SAMPLES[sample]
        folder = arguments.out / sample
        shutil.rmtree(folder, ignore_errors=True)
        with tempfile.TemporaryDirectory() as scratch:
            if not arguments.model:
                save_tiny(family, scratch)
            unpacked = {
                f"{prefix}weight": weight for prefix, weight in write(arguments.model or scratch, folder).items()
            }
        if not arguments.model:
            for file in folder.iterdir():
                if file.name not in KEPT_FILES:
                    file.unlink()
        digests = {name: digest(weight) for name, weight in unpacked.items()}
        (folder / "digests.json").write_text(json.dumps(digests, indent=1) + "\n")


if __name__ == "__main__":
    main()
