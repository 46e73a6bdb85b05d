"""Every family against transformers, through the whole engine. A new family is one more entry in `tiny.MODELS`."""

import json
import shutil

import pytest
import torch

from actors_engine import SamplingParams
from actors_engine.gpu.models.registry import WRAPPERS, native_types
from support import SMOLLM, images, oracle, tiny
from support.local import PLAINEST, generate, random_prompt

SCORED = SamplingParams(max_tokens=24, ignore_eos=True, logprobs=5, prompt_logprobs=5)
STORY = (
    "The lighthouse keeper climbed the 112 steps every evening, trimmed the wick, and wrote the weather in a ledger. "
    "On the night of the storm the ledger says only: wind from the west, glass falling, one boat still out. "
    "def average(values):\n    return sum(values) / len(values)\n\nWhat happened next was"
)


def compare(model, prompt, **options):
    (result,) = generate(model, [(prompt, SCORED)], **options).results
    tokens, reported = oracle.scored_positions(result)
    return tokens, reported, oracle.logprobs(model, tokens)


@pytest.mark.parametrize("name", tiny.MODELS)
def test_a_family_agrees_with_transformers_and_keeps_its_bits(checkpoint, name):
    """In chunks, and beside another sequence."""
    model = checkpoint(name)
    jobs = [(random_prompt(290), SCORED), (random_prompt(9), SCORED)]
    crowded = generate(model, jobs, dtype="float32", max_num_tokens=100, num_threads=2)
    tokens, reported = oracle.scored_positions(crowded.results[0])
    assert oracle.errors(reported, oracle.logprobs(model, tokens)).max() < 1e-3
    assert crowded.outputs == generate(model, jobs, dtype="float32", **PLAINEST).outputs


def test_every_family_has_a_tiny_model():
    """Those that read images are compared in `test_vision_models.py`, and their text models with them."""
    with_images = {family for wrapper in images.MODELS for family in (wrapper, WRAPPERS[wrapper][0])}
    assert {family for family, _ in tiny.MODELS.values()} | with_images == set(native_types())


@pytest.mark.parametrize("name", ["gemma3", "deepseek", "mixtral"])
def test_the_reference_kernels_agree_with_transformers(checkpoint, name):
    """Between them, these models have both activations, both kinds of attention and both kinds of routing."""
    options = {"kernels": "reference", "max_num_tokens": 100, "num_threads": 1}  # torch's threads spin
    _, reported, expected = compare(checkpoint(name), random_prompt(290), dtype="float32", **options)
    assert oracle.errors(reported, expected).max() < 1e-3


def test_smollm_in_float32_agrees_with_transformers():
    tokens, reported, expected = compare(SMOLLM, STORY, dtype="float32", kv_cache_config={"max_tokens": 256})
    assert oracle.errors(reported, expected).max() < 1e-3
    assert tokens[-24:] == expected[-25:-1].argmax(-1).tolist()


def errors_in_16_bits(model, prompt, dtype="auto"):
    """Ours and transformers', against transformers in float32."""
    tokens, reported, expected = compare(model, prompt, dtype=dtype, kv_cache_config={"max_tokens": 256})
    rounded = oracle.logprobs(model, tokens, torch.bfloat16 if dtype == "auto" else torch.float16)
    theirs = [(at, token, rounded[at, token].item()) for at, token, _ in reported]
    return oracle.errors(reported, expected), oracle.errors(theirs, expected)


EXPERTS = {"deepseek": 20, "mixtral": 5}


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(SMOLLM, "auto"), ("llama", "float16"), ("gemma3", "auto")],
)
def test_16_bits_are_no_further_off_than_transformers_own(checkpoint, name, dtype):
    model, prompt = (SMOLLM, STORY) if name == SMOLLM else (checkpoint(name), random_prompt(120))
    ours, theirs = errors_in_16_bits(model, prompt, dtype)
    assert 0 < ours.mean() <= theirs.mean()
    assert ours.max() <= theirs.max()


@pytest.mark.parametrize("name", EXPERTS)
def test_16_bit_experts_are_no_further_off_than_transformers_own(checkpoint, tmp_path, name):
    ours, theirs = errors_in_16_bits(checkpoint(name), random_prompt(120))
    assert 0 < ours.mean() <= theirs.mean()
    # The worst error comes where rounding tips a choice of expert, which is luck on both sides. So choose them all.
    model = shutil.copytree(checkpoint(name), tmp_path / "all")
    config = json.loads((model / "config.json").read_text())
    config |= {"num_experts_per_tok": EXPERTS[name], "n_group": 1, "topk_group": 1}
    (model / "config.json").write_text(json.dumps(config))
    ours, theirs = errors_in_16_bits(model, random_prompt(120))
    assert ours.max() <= theirs.max()


@pytest.mark.parametrize("name", ["qwen2-yarn", "gemma3"])
def test_the_older_spelling_of_config_json_means_the_same(checkpoint, tmp_path, name):
    old = shutil.copytree(checkpoint(name), tmp_path / "old")
    config = json.loads((old / "config.json").read_text())
    scaling = config.pop("rope_parameters")
    del config["layer_types"]
    if name == "gemma3":
        config["rope_local_base_freq"] = scaling["sliding_attention"]["rope_theta"]
        scaling = scaling["full_attention"]
    scaling["type"] = scaling.pop("rope_type")
    config |= {"rope_theta": scaling.pop("rope_theta"), "rope_scaling": scaling, "torch_dtype": config.pop("dtype")}
    (old / "config.json").write_text(json.dumps(config, indent=1), encoding="utf-8-sig", newline="\r\n")
    jobs = [(random_prompt(200), SCORED)]
    assert generate(old, jobs).outputs == generate(checkpoint(name), jobs).outputs


def test_max_attention_window_cycles_over_the_layers(checkpoint, tmp_path):
    narrowed = shutil.copytree(checkpoint("qwen2-mixed-windows"), tmp_path / "narrowed")
    config = json.loads((narrowed / "config.json").read_text())
    config |= {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
    (narrowed / "config.json").write_text(json.dumps(config))
    jobs, override = [(random_prompt(70), SCORED)], {"max_attention_window": [9, 5000]}
    overridden = generate(checkpoint("qwen2-mixed-windows"), jobs, kv_cache_config=override)
    assert (
        overridden.outputs
        == generate(narrowed, jobs).outputs
        != generate(checkpoint("qwen2-mixed-windows"), jobs).outputs
    )
