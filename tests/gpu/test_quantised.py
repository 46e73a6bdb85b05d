"""Quantised checkpoints, and the `quantization` option."""

import json
import re
import runpy
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from actors_engine import ConfigError, SamplingParams
from actors_engine.gpu.blueprint import Blueprint
from actors_engine.gpu.kernels.weighing import Weighing
from actors_engine.gpu.parallel.peers import Peers
from actors_engine.gpu.weights import tensors as reading
from actors_engine.gpu.weights.files import list_tensors
from actors_engine.gpu.weights.quantised import FP8, INT8, Quantised, unpack
from actors_engine.gpu.weights.rounding import quantise as rounded_to
from actors_engine.gpu.weights.rounding import rounding_for
from actors_engine.gpu.weights.stored import Stored
from actors_engine.gpu.weights.tensors import Weights
from actors_engine.protocol.config.engine import EngineConfig
from actors_engine.protocol.marks import Mark
from actors_engine.server.checkpoint.reading import read_checkpoint
from support import oracle
from support.local import PLAINEST, generate, random_prompt
from support.quantised import FORMATS, compressed, modelopt, quantise, rewritten, save_nvfp4_r1, tensors_of

SCORED = [(random_prompt(40), SamplingParams(max_tokens=4, logprobs=3, prompt_logprobs=3))]
SLOW = pytest.mark.slow


@pytest.fixture(scope="module")
def r1(tmp_path_factory):
    """A folder with `wide`, `packed` and `unpacked`."""
    return save_nvfp4_r1(tmp_path_factory.mktemp("r1"))[0].parent


def opened(folder, tensors, rounding=None):
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "file")
    return Weights(list_tensors([str(folder / "file")]), torch.float32, lambda *_: None, rounding)


def stored_as(form, name, weight):
    parts, unpacked = FORMATS[form][0](weight) if form in FORMATS else ({"": weight}, weight)
    return {name + suffix: part for suffix, part in parts.items()}, unpacked


@pytest.mark.parametrize("form", [*FORMATS, "plain", "int8"])
def test_a_matrix_is_cut_and_joined_before_it_is_read(form, tmp_path):
    torch.manual_seed(0)
    (a, first), (b, second) = (stored_as(form, name, torch.randn(rows, 400)) for name, rows in [("a", 200), ("b", 150)])
    weights, expected = opened(tmp_path, a | b, form if form == "int8" else None), torch.cat([first, second])
    whole = Stored.cat(weights.matrix("a", 200, 400), weights.matrix("b", 150, 400))
    expected = unpack(rounded_to(expected, INT8)) if form == "int8" else expected
    for rows in (slice(None), slice(130, 260), torch.tensor([349, 3, 2, 200, 199])):
        for columns in (slice(None), slice(128, 256), slice(48, 390), slice(7, 20)):
            part = whole[rows, columns]
            read = part.read()
            assert torch.equal(unpack(read), expected[rows, columns])
            assert part.nbytes == sum(each.nbytes for each in (read.tensors.values() if any(part.schemes) else [read]))
            assert isinstance(read, Quantised) or form == "plain" or columns.start == 7
    assert torch.equal(whole[5:9].T.read(), torch.cat([first, second])[5:9].T)


def test_only_a_share_is_read(tmp_path, monkeypatch):
    weights, sizes = opened(tmp_path, stored_as("nvfp4", "a", torch.randn(64, 256))[0]), []
    read = reading.FileTensor.read
    monkeypatch.setattr(
        reading.FileTensor, "read", lambda *words: sizes.append((tensor := read(*words)).nbytes) or tensor
    )
    share = weights.matrix("a", 64, 256)[8:16, 64:128]
    assert (share.nbytes, sizes) == (8 * (32 + 4 + 4), [])
    share.read()
    assert sizes == [8 * 32, 8 * 4, 4]


def largest_error(model, unpacked, **options):
    run = generate(model, SCORED, dtype="float32", **options)
    tokens, reported = oracle.scored_positions(run.results[0])
    *_, layer = run.runtime.runner.executor.model.layers.values()
    mlp = getattr(layer.mlp, "routed", layer.mlp)
    assert mlp.down.weight.element_size() == 1  # still packed
    return oracle.errors(reported, oracle.logprobs(unpacked, tokens)).max()


@pytest.mark.parametrize("form", ["nvfp4", "fp8-block", "fp8-channel", "fp8-tensor"])
def test_deepseek_agrees_with_transformers_on_the_unpacked_weights(r1, tmp_path, form):
    packed, unpacked = quantise(r1 / "wide", tmp_path, form)
    assert largest_error(packed, unpacked) < 1e-3
    assert largest_error(packed, r1 / "wide") > 1e-2


@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("llama3-tied", "int4"),
        *(pytest.param(name, "int8", marks=SLOW) for name in ("llama3-tied", "gemma3")),
        pytest.param("qwen3-moe", "int4", marks=SLOW),
    ],
)
def test_rounded_weights_agree_with_transformers_once_unpacked(checkpoint, tmp_path, name, option):
    tensors, config = tensors_of(checkpoint(name)), json.loads((checkpoint(name) / "config.json").read_text())
    tensors.setdefault("lm_head.weight", tensors["model.embed_tokens.weight"])
    rounded = {
        key: unpack(rounded_to(weight, rounding_for(option, key, weight.shape[1])))
        for key, weight in tensors.items()
        if re.search("_proj|lm_head|embed_tokens", key)
    }
    unpacked = rewritten(checkpoint(name), tmp_path / "own", tensors | rounded, config | {"tie_word_embeddings": False})
    assert largest_error(checkpoint(name), unpacked, quantization=option) < 1e-3


@pytest.mark.parametrize("form", ["nvfp4", pytest.param("fp8-block", marks=SLOW), pytest.param("int4", marks=SLOW)])
def test_the_same_bits_in_a_crowd_with_drafts_reuse_and_chunks(r1, tmp_path, form):
    model = quantise(r1 / "wide", tmp_path, form)[0] if form == "fp8-block" else r1 / "packed"
    options = {"quantization": "int4"} if form == "int4" else {}
    jobs = [
        (random_prompt(30)[:length], SamplingParams(max_tokens=12, logprobs=2, temperature=length % 2, seed=length))
        for length in (30, 1, 17, 22, 8)
    ]
    crowd = {"speculative_config": {"decoding_type": "MTP", "max_draft_len": 2}, "max_num_tokens": 19, "num_threads": 2}
    run = generate(model, jobs, **options, **crowd)
    assert run.outputs == generate(model, jobs, **options, **PLAINEST).outputs
    assert 0 < sum(delta.accepted for delta in run.deltas) < sum(delta.drafted for delta in run.deltas)
    assert run.marks[Mark.PARTIAL_HIT]


def weighed(folder, dummy, int8=False):
    options = {"load_format": "dummy" if dummy else "auto", "quantization": "int8" if int8 else None}
    config = EngineConfig(model=str(folder), **options)
    return Blueprint(read_checkpoint(config)[0], config, Weighing(torch.bfloat16), Peers(), print).weigh()


@pytest.mark.parametrize("int8", [False, True])
def test_made_up_weights_are_quantised_as_the_configuration_says(r1, int8):
    assert weighed(r1 / "packed", True, int8) == weighed(r1 / "packed", False, int8) < weighed(r1 / "wide", False, int8)
    jobs = [([1, 2], SamplingParams(max_tokens=2, ignore_eos=True))]
    assert generate(r1 / "packed", jobs, load_format="dummy").outputs[0][0].finish_reason == "length"


def test_modelopt_may_mix_its_formats(r1, tmp_path):
    listed = {f"model.layers.{layer}.self_attn.o_proj": {"quant_algo": "FP8"} for layer in range(2)}
    for module in ("0.mlp", "1.mlp.experts", "1.mlp.shared_experts"):
        listed[f"model.layers.{module}"] = {"quant_algo": "W4A16_NVFP4", "group_size": 16}
    declared, chosen = modelopt("MIXED_PRECISION", quantized_layers=listed), r"layers\.[01]\.self_attn\.o_proj\.weight"
    in_fp8, unpacked = quantise(r1 / "unpacked", tmp_path, "fp8-tensor", chosen, declared)
    outputs = {name: tensor for name, tensor in tensors_of(in_fp8).items() if ".o_proj." in name}
    mixed = rewritten(in_fp8, tmp_path / "mixed", tensors_of(r1 / "packed") | outputs)
    assert largest_error(mixed, unpacked) < 1e-3
    assert weighed(mixed, True) == weighed(mixed, False) < weighed(r1 / "packed", False)


def test_fp8_may_be_named_as_torch_names_it(checkpoint, tmp_path):
    declared = FORMATS["fp8-block"][1] | {"fmt": "float8_e4m3fn"}
    assert largest_error(*quantise(checkpoint(), tmp_path, "fp8-block", declared=declared)) < 1e-3


@SLOW
@pytest.mark.soak
def test_the_weight_of_deepseek_r1(tmp_path):
    shape = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/shapes.py"))["DEEPSEEK_V3"]
    (tmp_path / "config.json").write_text(json.dumps(shape))
    assert round(weighed(tmp_path, True) / 2e9) == 671  # billion parameters
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(modelopt("NVFP4", exclude_modules=["*.self_attn*"])))
    assert round(weighed(tmp_path, True) / 2**30) == 370


@pytest.mark.parametrize(
    ("declared", "how"),
    [
        ({"quant_method": "bitsandbytes"}, "by bitsandbytes"),
        ({"load_in_4bit": True}, "by no named method"),
        ("int4", "in a way that cannot be read"),
        (modelopt("W4A8_AWQ"), "by ModelOpt's W4A8_AWQ"),
        (modelopt("NVFP4", group_size=32), "to NVFP4 in groups of 32"),
        (
            modelopt("MIXED_PRECISION", quantized_layers={"lm_head": {"quant_algo": "INT4_AWQ"}}),
            "by ModelOpt's INT4_AWQ",
        ),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "to fp8 e5m2"),
        (compressed(strategy="block", block_structure=[1, 32]), "by compressed-tensors to float8 by block"),
        (compressed(strategy="tensor") | {"transform_config": {"config_groups": {}}}, "by compressed-tensors with tr"),
        (compressed(strategy="tensor") | {"ignore": ["re:("]}, "with a broken pattern"),
    ],
)
def test_an_unknown_quantisation_is_refused_before_the_weights_are_looked_for(checkpoint, tmp_path, declared, how):
    config = json.loads((checkpoint() / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": declared}))
    with pytest.raises(ConfigError, match=f"is quantised {how}.*docs/quantization.md.*--quantization int4"):
        read_checkpoint(EngineConfig(model=str(tmp_path)))


EXPERT = "model.layers.1.mlp.experts.15.down_proj.weight"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"_scale": None}, "weight_scale is missing"),
        ({"_scale_2": None}, r"is quantised \(U8\), but not in a format"),
        ({"_scale": torch.ones(144, 8)}, "is not NVFP4"),
        ({"": torch.ones(144, 128).to(FP8), "_scale": torch.ones(144, 4)}, r"shape \[144, 4\]; an fp8 matrix .* needs"),
        ({"": torch.ones(144, 128)}, "experts are not all quantised alike"),
    ],
)
def test_tensors_that_make_no_sense_are_refused_before_any_matrix_is_read(r1, tmp_path, monkeypatch, changes, message):
    tensors = tensors_of(r1 / "packed") | {EXPERT + suffix: tensor for suffix, tensor in changes.items()}
    model = rewritten(
        r1 / "packed", tmp_path / "model", {name: tensor for name, tensor in tensors.items() if tensor is not None}
    )
    monkeypatch.setattr(Stored, "read", lambda _: pytest.fail("a matrix was read"))
    with pytest.raises(ConfigError, match=message):
        generate(model, [])


def test_int8_leaves_what_is_quantised_already(tmp_path):
    weights = opened(tmp_path, stored_as("nvfp4", "a", torch.randn(4, 32))[0] | {"b": torch.randn(4, 32)}, "int8")
    assert [weights.matrix(name, 4, 32).schemes == (INT8,) for name in "ab"] == [False, True]
