"""Whatever a checkpoint holds is honoured, refused by name, or named in the log."""

import json
import math
import re
import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file

from actors_engine import ConfigError, SamplingParams
from actors_engine.gpu.models.registry import spec_of
from actors_engine.protocol.config.engine import EngineConfig
from actors_engine.server.checkpoint.reading import read_checkpoint
from support import oracle, tiny
from support.edited import ignored_lines, with_config
from support.local import generate, random_prompt
from support.quantised import modelopt, rewritten, tensors_of

JOBS = [(random_prompt(60), SamplingParams(max_tokens=2, ignore_eos=True, logprobs=2, prompt_logprobs=2))]
QUERIES = "model.layers.1.self_attn.q_proj"


def worst_error(model, judge):
    tokens, reported = oracle.scored_positions(generate(model, JOBS, dtype="float32").results[0])
    return oracle.errors(reported, oracle.logprobs(judge, tokens)).max()


def read(model):
    return read_checkpoint(EngineConfig(model=str(model)))[0]


# What is honoured.


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("mistral-window", {"layer_types": ["full_attention", "sliding_attention"]}),
        ("qwen2-yarn", {"original_max_position_embeddings": 32}),
        ("deepseek", tiny.rope("linear", factor=4.0, mscale_all_dim=1.0)),
    ],
)
def test_a_rare_key_means_what_it_does_to_transformers(checkpoint, tmp_path, caplog, name, fields):
    model = with_config(checkpoint(name), tmp_path / "model", **fields)
    assert worst_error(model, model) < 1e-3
    assert not ignored_lines(caplog)


def test_attn_factor_multiplies_yarns_magnitude(checkpoint, tmp_path, caplog):
    """transformers does not know it, but can be given the product."""
    product = 0.87825 * (1 + 0.1 * math.log(tiny.STRETCH["factor"]))
    model, judge = (
        with_config(checkpoint("qwen2-yarn"), tmp_path / key, **tiny.rope("yarn", **tiny.STRETCH, **{key: value}))
        for key, value in {"attn_factor": 0.87825, "attention_factor": product}.items()
    )
    assert worst_error(model, judge) < 1e-3
    assert not ignored_lines(caplog)


def test_rope_may_be_given_by_layer_type(checkpoint, tmp_path):
    nested = {"full_attention": tiny.rope("linear", factor=4.0)["rope_parameters"]}
    model = with_config(checkpoint("llama-biased-linear"), tmp_path / "model", rope_parameters=nested)
    assert spec_of(read(model)).rope(0) == spec_of(read(checkpoint("llama-biased-linear"))).rope(0)


def test_a_config_that_only_transformers_validation_refuses_is_read(checkpoint, tmp_path):
    """The hidden size is not a multiple of the heads, and a whole number stands for a float."""
    model = with_config(checkpoint(), tmp_path / "model", hidden_size=86, rms_norm_eps=1)
    assert spec_of(read(model)).attention(0).head_dim == 14


def test_a_missing_key_has_transformers_default(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mixtral"}))
    spec = spec_of(read_checkpoint(EngineConfig(model=str(tmp_path), load_format="dummy"))[0])
    defaults = transformers.MixtralConfig()
    assert spec.mlp(0).experts.count == defaults.num_local_experts
    assert spec.rope(0).rope_theta == defaults.rope_parameters["rope_theta"]


def test_config_json_may_name_the_file_of_weights(checkpoint, tmp_path):
    model = with_config(checkpoint(), tmp_path / "model", transformers_weights="other.safetensors")
    save_file({name: -tensor for name, tensor in tensors_of(model).items()}, model / "other.safetensors")
    assert worst_error(model, model) < 1e-3


# What is refused.


@pytest.mark.parametrize(
    ("name", "fields", "complaint"),
    [
        ("llama", {"is_causal": False}, "has is_causal: false"),
        ("llama", {"per_layer_config": {"1": {"rms_norm_eps": 0.5}}}, "uses per_layer_config"),
        ("llama", {"transformers_weights": "../other.safetensors"}, "transformers_weights is '../other"),
        ("llama", {"rope_theta": None}, "in rope_theta: Expected `float`, got `null`"),
        ("mistral-window", {"rope_parameters": {"full_attention": {}}}, "no section for sliding_attention"),
        ("mistral-window", {"layer_types": ["full_attention"]}, "1 layer_types for 2 layers"),
        ("gemma3", {"layer_types": ["chunked_attention"] * 7}, "layer type 'chunked_attention' is not supported"),
    ],
)
def test_a_key_that_cannot_be_honoured_is_refused(checkpoint, tmp_path, name, fields, complaint):
    with pytest.raises(ConfigError, match=complaint):
        read(with_config(checkpoint(name), tmp_path / "model", **fields))


@pytest.mark.parametrize("with_its_base", [True, False])
def test_a_peft_adapter_is_refused(checkpoint, tmp_path, with_its_base):
    model = shutil.copytree(checkpoint(), tmp_path / "model") if with_its_base else tmp_path
    (model / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2}))
    save_file({f"base_model.model.{QUERIES}.lora_A.weight": torch.ones(2, 84)}, model / "adapter_model.safetensors")
    with pytest.raises(ConfigError, match=r"has a PEFT adapter \(adapter_config.json\).*merge_and_unload"):
        read(model)


@pytest.mark.parametrize(
    "rename", [lambda name: f"base_model.model.{name}", lambda name: name.replace("q_proj.", "q_proj.base_layer.")]
)
def test_a_model_that_was_saved_inside_peft_is_called_that(checkpoint, tmp_path, rename):
    tensors = {rename(name): tensor for name, tensor in tensors_of(checkpoint()).items()}
    with pytest.raises(ConfigError, match=r"PEFT had wrapped.*merge_and_unload"):
        generate(rewritten(checkpoint(), tmp_path / "model", tensors), [])


@pytest.mark.parametrize(
    ("part", "complaint"),
    [
        ("lora_B.weight", "PEFT had wrapped"),
        ("pre_quant_scale", "pre_quant_scale in model.safetensors is not supported"),
        ("weight_zero_point", "weight_zero_point in model.safetensors is not supported"),
    ],
)
def test_a_tensor_that_changes_a_matrix_is_refused(checkpoint, tmp_path, part, complaint):
    tensors = tensors_of(checkpoint()) | {f"{QUERIES}.{part}": torch.full([84], 2.0)}
    with pytest.raises(ConfigError, match=complaint):
        generate(rewritten(checkpoint(), tmp_path / "model", tensors), [])


# What is named in the log.


def test_ignored_settings_share_one_line(checkpoint, tmp_path, caplog):
    fields = {"logit_scale": 0.5, "use_qk_norm": True, "qkv_bias": False, "sliding_window": 9, "use_cache": False}
    model = with_config(checkpoint(), tmp_path / "model", **fields, **tiny.rope("default", factor=2.0))
    (model / "generation_config.json").write_text(json.dumps({"typical_p": 0.6, "top_p": 1.0, "pad_token_id": 0}))
    (model / "hf_quant_config.json").write_text(json.dumps(modelopt(None, kv_cache_quant_algo="FP8")))
    (model / "model.safetensors").touch()
    read(model)
    assert ignored_lines(caplog) == [
        f"{model} has settings that are ignored: logit_scale, use_qk_norm, sliding_window, RoPE's factor in "
        "config.json; kv_cache_quant_algo in its quantisation; typical_p in generation_config.json; "
        "model.safetensors in its folder"
    ]


@pytest.mark.parametrize("name", tiny.MODELS)
def test_nothing_that_transformers_writes_is_ignored(checkpoint, caplog, name):
    read(checkpoint(name))
    assert not ignored_lines(caplog)


@pytest.mark.parametrize("layout", [{}, {"tp_size": 2, "ep_size": 2, "pp_size": 2}], ids=["whole", "divided"])
def test_unread_tensors_share_one_line(checkpoint, tmp_path, caplog, layout):
    original = checkpoint("mixtral-even")
    extra = {f"model.layers.{layer}.self_attn.q_norm.weight": torch.ones(16) for layer in range(4)}
    extra["model.layers.0.block_sparse_moe.experts.5.w1.bias"] = torch.ones(108)
    extra[f"{QUERIES}.input_scale"] = torch.ones(1)
    harmless = {f"{QUERIES}.weight_zero_point": torch.zeros(1), "model.rotary_emb.inv_freq": torch.ones(8)}
    model = rewritten(original, tmp_path / "model", tensors_of(original) | extra | harmless)
    generate(model, [], **layout)
    (line,) = ignored_lines(caplog)
    assert re.fullmatch(".* has tensors that are ignored: (.*)", line)[1].split(", ") == [
        "model.layers.*.block_sparse_moe.experts.*.w1.bias",
        "model.layers.*.self_attn.q_norm.weight",
        "model.layers.*.self_attn.q_proj.input_scale",
    ]


def test_a_wrappers_encoders_are_each_named_once(checkpoint, caplog):
    generate(checkpoint("gemma3-multimodal"), [])
    (line,) = ignored_lines(caplog)
    assert line.endswith("has tensors that are ignored: multi_modal_projector.*, vision_tower.*")


def test_an_idle_mtp_layer_needs_no_line(family, caplog):
    generate(family.folder, [])
    assert not ignored_lines(caplog)
