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
            edit(model_type="mamba", architectures=["MambaForCausalLM"]),
            "architecture 'MambaForCausalLM'.*llama, mistral",
        ),
        (edit(architectures=["LlamaForSequenceClassification"]), "architecture 'LlamaForSequenceClassification'"),
        (edit(quantization_config={"quant_method": "awq"}), "is quantised"),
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
