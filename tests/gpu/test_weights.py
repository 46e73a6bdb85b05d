"""The ways in which checkpoints store experts, fp8 and MTP layers."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file

from actors_engine import ConfigError, SamplingParams
from actors_engine.gpu.models.registry import spec_of
from actors_engine.gpu.weights.files import list_tensors
from actors_engine.gpu.weights.quantised import unpack
from actors_engine.gpu.weights.tensors import Weights
from actors_engine.protocol.config.engine import EngineConfig
from actors_engine.server.checkpoint.reading import read_checkpoint
from support.kernels import FP8
from support.local import generate, random_prompt
from support.quantised import quantise, rewritten, tensors_of

JOBS = [(random_prompt(60), SamplingParams(max_tokens=8, logprobs=3, prompt_logprobs=1))]


@pytest.mark.parametrize(
    ("name", "published"),
    [("deepseek", "mlp.experts.4.up_proj"), ("qwen3-moe", "mlp.experts.4.up_proj"), ("mixtral", "moe.experts.4.w3")],
)
def test_experts_may_be_stored_apart_or_fused(checkpoint, tmp_path, name, published):
    held = transformers.AutoModelForCausalLM.from_pretrained(checkpoint(name)).state_dict()
    assert any(published in key for key in tensors_of(checkpoint(name)))
    assert any(key.endswith("experts.gate_up_proj") for key in held)
    fused = rewritten(checkpoint(name), tmp_path / "fused", held)
    assert generate(fused, JOBS).outputs == generate(checkpoint(name), JOBS).outputs


def with_mtp_layer(tensors):
    mtp = {name.replace(".2.", ".3.", 1): tensor for name, tensor in tensors.items() if ".layers.2." in name}
    norm, embeddings = tensors["model.norm.weight"], tensors["model.embed_tokens.weight"]
    extra = dict.fromkeys(["enorm", "hnorm", "shared_head.norm"], norm) | {"eh_proj": torch.zeros(84, 168)}
    extra |= dict.fromkeys(["embed_tokens", "shared_head.head"], embeddings)
    return tensors | mtp | {f"model.layers.3.{name}.weight": tensor for name, tensor in extra.items()}


def test_a_checkpoint_as_deepseek_publishes_it(checkpoint, tmp_path):
    """With its spelling of config.json, an MTP layer, and fp8 matrices."""
    original = checkpoint("deepseek")
    plain = quantise(original, tmp_path, "fp8-block")[0]
    config = json.loads((original / "config.json").read_text())
    for name in ("head_dim", "qk_head_dim", "rope_interleave", "num_mtp_layers"):
        config.pop(name, None)
    scaling = config.pop("rope_parameters")
    scaling["type"] = scaling.pop("rope_type")
    config |= {"rope_theta": scaling.pop("rope_theta"), "rope_scaling": scaling, "torch_dtype": config.pop("dtype")}
    config |= {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1, "ep_size": 1}
    config["num_nextn_predict_layers"] = 1
    config["quantization_config"] = {"fmt": "e4m3", "quant_method": "fp8", "weight_block_size": [128, 128]}
    published = rewritten(original, tmp_path / "published", with_mtp_layer(tensors_of(plain)), config)
    assert generate(published, JOBS).outputs == generate(plain, JOBS).outputs
    assert spec_of(read_checkpoint(EngineConfig(model=str(published)))[0]).mtp_layers == 1


def test_an_unread_mtp_layer_needs_no_memory(checkpoint, tmp_path, monkeypatch):
    tensors = tensors_of(checkpoint("deepseek"))
    model = rewritten(checkpoint("deepseek"), tmp_path / "model", with_mtp_layer(tensors))
    needed = sum(tensor.numel() * 2 for tensor in tensors.values() if tensor.ndim > 1)
    monkeypatch.setattr("actors_engine.gpu.loading.free_memory", lambda: needed - 1)
    with pytest.raises(ConfigError, match="the weights need"):
        generate(model, [])
    monkeypatch.setattr("actors_engine.gpu.loading.free_memory", lambda: needed + 70_000)
    assert generate(model, JOBS).outputs == generate(checkpoint("deepseek"), JOBS).outputs


def test_fused_experts_may_be_in_fp8(tmp_path):
    weight, scales = torch.randn(2, 300, 140).to(FP8), torch.rand(2, 3, 2)
    save_file({"a": weight, "a_scale_inv": scales}, tmp_path / "file")
    stack = Weights(list_tensors([str(tmp_path / "file")]), torch.float32, lambda *_: None).stack("a", 2, 300, 140)
    assert torch.equal(unpack(stack(1).read()), weight[1].float() * scales[1].kron(torch.ones(128, 128))[:300, :140])
