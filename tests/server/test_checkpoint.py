"""Checkpoints that cannot be used are refused with the cause."""

import json
import shutil

import pytest

from actors_engine import ConfigError, RequestError, SamplingParams
from support.local import generate


def edit(**changes):
    def damage(folder):
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | changes))

    return damage


def shard(folder):
    return min(folder.glob("*.safetensors"))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            edit(model_type="mamba", architectures=["MambaForCausalLM"], num_attention_heads=None),
            "architecture 'mamba', which is not supported: its config has no num_attention_heads",
        ),
        (edit(architectures=["LlamaForTokenClassification"]), "architecture 'LlamaForTokenClassification'"),
        (edit(quantization_config={"quant_method": "hqq"}), "is quantised"),
        (edit(rope_parameters={"rope_type": "dynamic"}), "RoPE scaling 'dynamic' is not supported"),
        (edit(rope_parameters={"rope_type": "linear"}), "missing required field `factor`"),
        (edit(hidden_act="relu"), "activation 'relu'"),
        (edit(hidden_size="wide"), "hidden_size"),
        (edit(num_key_value_heads=4), "6 heads of size 14 cannot share 4 KV heads"),
        (edit(intermediate_size=100), r"has shape \[107, 84\], but config.json implies \[100, 84\]"),
        (edit(num_hidden_layers=1), "more than the 1 layers of config.json"),
        (edit(final_logit_softcapping=30), "uses final_logit_softcapping"),
        (edit(num_hidden_layers=3), "tensor model.layers.2.* is missing"),
        (lambda folder: (folder / "rank0.engine").touch(), "compiled TensorRT engine; name the .* checkpoint"),
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "cannot read .*config.json"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "has no tokenizer.json"),
        (lambda folder: (folder / "tokenizer.json").write_text("{}"), "cannot read the tokenizer"),
        (lambda folder: shard(folder).unlink(), "lacks model-00001"),
        (lambda folder: shard(folder).write_bytes(shard(folder).read_bytes()[:-9]), "model-00001.* is damaged"),
        (lambda folder: (folder / "model.safetensors.index.json").unlink(), "only safetensors weights are read"),
    ],
)
def test_refusals(checkpoint, tmp_path, damage, message):
    folder = shutil.copytree(checkpoint(), tmp_path / "model")
    damage(folder)
    with pytest.raises(ConfigError, match=message) as refusal:
        generate(folder, [])
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("deepseek", {"n_group": 3}, "20 experts do not make 3 equal groups"),
        ("deepseek", {"n_group": 20}, "20 experts do not make 20 equal groups of two or more"),
        ("deepseek", {"topk_group": 5}, "topk_group is 5, but n_group is only 4"),
        ("deepseek", {"num_experts_per_tok": 11}, "cannot choose 11 of 10 experts"),
        ("deepseek", {"scoring_func": "softmax"}, "routing by 'softmax' and 'noaux_tc' is not supported"),
        ("deepseek", {"qk_rope_head_dim": 11}, "qk_rope_head_dim is 11"),
        ("deepseek", {"kv_lora_rank": 0}, "kv_lora_rank"),
        ("deepseek", {"q_lora_rank": None}, "self_attn.q_proj.weight is missing"),
        ("deepseek", {"num_hidden_layers": 2}, "more than the 2 layers of config.json"),
        ("deepseek", {"quantization_config": {"quant_method": "fp8", "weight_block_size": [1, 32]}}, "is quantised"),
        ("qwen3-moe", {"mlp_only_layers": []}, "layers.3.mlp.gate.weight is missing"),
        ("mixtral", {"num_local_experts": 0}, "cannot choose 2 of 0 experts"),
        ("mixtral", {"num_local_experts": 4}, r"has shape \[5, 84\], but config.json implies \[4, 84\]"),
    ],
)
def test_refusals_of_experts_and_latent_attention(checkpoint, tmp_path, name, changes, message):
    folder = shutil.copytree(checkpoint(name), tmp_path / "model")
    edit(**changes)(folder)
    with pytest.raises(ConfigError, match=message) as refusal:
        generate(folder, [])
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "the model's context is 1024 tokens"),
        ({"kv_cache_config": {"max_tokens": 64}}, "the KV cache's capacity is 64 tokens.*enlarge the cache"),
    ],
)
def test_a_prompt_that_is_too_long_learns_which_limit_it_met(checkpoint, options, message):
    with pytest.raises(RequestError, match=message):
        generate(checkpoint(), [([1] * 1024, SamplingParams())], **options)


def test_a_trace_that_cannot_be_written_harms_no_request(checkpoint, caplog):
    run = generate(checkpoint(), [("Hi", SamplingParams(max_tokens=200, ignore_eos=True))], trace="/dev/full")
    assert run.outputs[0][0].length == 200
    assert caplog.text.count("the trace ends here") == 1
