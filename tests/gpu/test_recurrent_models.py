"""Qwen3.5, Qwen3-Next, Nemotron-H and LFM2: among ranks, with their MTP layers, quantised, and with wrong configs.

`test_models.py` and `test_gguf_models.py` compare each with transformers, as they do every family.
"""

import json
import runpy
import shutil
from pathlib import Path

import pytest
import torch

from actors_engine import ConfigError, SamplingParams
from actors_engine.gpu.models.gguf_recurrent import reorder_columns
from actors_engine.gpu.weights.quantised import unpack
from actors_engine.gpu.weights.stored import MatrixSource, Stored
from actors_engine.protocol.config.engine import EngineConfig
from actors_engine.server.checkpoint.reading import read_config_only
from support import gguf_models, oracle, published, tiny
from support.drafts import watch_drafts
from support.edited import ignored_lines
from support.local import PLAINEST, generate, random_prompt
from support.mtp import MtpLayer
from support.quantised import modelopt, quantise, rewritten, tensors_of
from support.schemes import SCHEMES, made_up

PUBLISHED = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/shapes.py"))["BY_NAME"]
SCORED = SamplingParams(max_tokens=6, ignore_eos=True, logprobs=3, prompt_logprobs=3)
JOBS = [(random_prompt(50), SCORED), (random_prompt(7), SCORED)]
MTP = {"speculative_config": {"decoding_type": "MTP", "max_draft_len": 2}}
FLOAT32 = {"dtype": "float32", "num_threads": 1}
SLOW = pytest.mark.slow
SOAK = pytest.mark.soak


def largest_error(run, judge):
    """`judge` is a folder, or a model of transformers'."""
    tokens, reported = oracle.scored_positions(run.results[0])
    if isinstance(judge, Path):
        return oracle.errors(reported, oracle.logprobs(judge, tokens)).max()
    with torch.no_grad():
        return oracle.errors(reported, judge(torch.tensor([tokens])).logits[0].log_softmax(-1)).max()


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("qwen3.5-text", {"tp_size": 2}),
        pytest.param("qwen3.5-moe", {"tp_size": 2, "ep_size": 2, "pp_size": 2}, marks=SOAK),
        pytest.param("qwen3-next", {"tp_size": 2}, marks=SOAK),
        pytest.param("nemotron-h", {"tp_size": 2}, marks=SOAK),
        pytest.param("nemotron-3", {"pp_size": 4}, marks=SLOW),  # so that one stage has no cache at all
        pytest.param("nemotron-3-latent", {"tp_size": 2, "ep_size": 2}, marks=SLOW),
        pytest.param("nemotron-3-latent", {"tp_size": 2, "ep_size": 1}, marks=SOAK),
        pytest.param("lfm2", {"tp_size": 2}, marks=SLOW),
    ],
)
def test_a_layout_is_right_and_keeps_its_bits(checkpoint, name, layout):
    chunked = generate(checkpoint(name), JOBS, max_num_tokens=20, **FLOAT32 | layout)
    assert largest_error(chunked, checkpoint(name)) < 1e-3
    assert chunked.outputs == generate(checkpoint(name), JOBS, **PLAINEST | FLOAT32 | layout).outputs


@SOAK
@pytest.mark.parametrize("name", ["qwen3.5-moe-text", "nemotron-3-latent", "lfm2"])
def test_the_cuda_kernels_agree_with_transformers(checkpoint, name):
    jobs = [(random_prompt(7), SamplingParams(max_tokens=2, ignore_eos=True, logprobs=1, prompt_logprobs=1))]
    run = generate(checkpoint(name), jobs, kernels="cuda", max_batch_size=1, max_seq_len=32, **FLOAT32)
    assert largest_error(run, checkpoint(name)) < 1e-3


@SLOW
@pytest.mark.parametrize("name", ["qwen3.5-text", "nemotron-h"])
def test_16_bits_are_no_further_off_than_transformers_own(checkpoint, name):
    model = checkpoint(name)
    tokens, reported = oracle.scored_positions(generate(model, [(random_prompt(200), SCORED)]).results[0])
    exact, rounded = (oracle.logprobs(model, tokens, dtype) for dtype in (torch.float32, torch.bfloat16))
    theirs = [(at, token, rounded[at, token].item()) for at, token, _ in reported]
    assert 0 < oracle.errors(reported, exact).mean() <= oracle.errors(theirs, exact).mean()


def check_drafts(monkeypatch, model, target, mtp, **options):
    seen = watch_drafts(monkeypatch)
    generate(model, JOBS[1:], **MTP | FLOAT32 | options)
    assert len(seen[0].drafts) == 2
    for _, known, drafts, logits in seen:
        torch.testing.assert_close(logits, mtp.draft_logits(target, known, drafts), atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", ["qwen3.5", pytest.param("qwen3.5-moe", marks=SLOW), "nemotron-3-latent"])
def test_an_mtp_layer_drafts_as_transformers_layers_do_or_lies_idle(checkpoint, tmp_path, monkeypatch, caplog, name):
    folder = shutil.copytree(checkpoint(name), tmp_path / "model")
    model_class = published.model_class(published.load_config(folder).model_type)
    target = model_class.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")
    mtp = MtpLayer(target)
    tiny.randomise_weights(mtp, target.config.model_type)
    mtp.add_to(folder)
    assert generate(folder, JOBS, **FLOAT32).outputs == generate(folder, JOBS, **MTP | FLOAT32).outputs
    check_drafts(monkeypatch, folder, target, mtp)
    assert not [line for line in ignored_lines(caplog) if "mtp." in line]
    with pytest.raises(ConfigError, match="has no MTP layer"):
        generate(checkpoint(name), [], **MTP)


@pytest.mark.parametrize("name", [name for name, sample in gguf_models.EXACT.items() if sample.has_mtp])
def test_an_mtp_layer_in_a_gguf_file_drafts_likewise(monkeypatch, name):
    target, mtp = gguf_models.original(name), gguf_models.original_mtp(name)
    check_drafts(monkeypatch, gguf_models.sample_file(name), target, mtp, kernels="reference")


@pytest.mark.parametrize("name", ["qwen3.5", pytest.param("qwen3-next", marks=SLOW)])
def test_reordered_heads_of_a_gguf_file_are_split_among_ranks(name):
    run = generate(gguf_models.sample_file(name), JOBS[:1], tp_size=2, kernels="reference", **FLOAT32)
    assert largest_error(run, gguf_models.original(name)) < 1e-3


@pytest.mark.parametrize("name", SCHEMES)
@pytest.mark.parametrize("run", [128, 24])
def test_reordered_columns_keep_their_values_and_stay_packed_if_groups_allow(name, run):
    order = torch.randperm(768 // run, generator=torch.Generator().manual_seed(0))
    weight = made_up(SCHEMES[name], 5, 768)
    source = MatrixSource(5, 768, weight.scheme, lambda rows, at: weight[rows].columns(at.start, at.stop))
    reordered = reorder_columns(Stored.of(source, torch.float32), order)
    expected = unpack(weight).view(5, -1, run)[:, order].flatten(1)
    assert torch.equal(unpack(reordered.read()), expected)
    assert torch.equal(unpack(reordered[1:4, 384:].read()), expected[1:4, 384:])
    assert reordered.schemes != (None,) or run == 24


# Every matrix's inputs make whole groups of NVFP4, and a delta net's projections several blocks of FP8.
WIDE = {"hidden_size": 160, "num_attention_heads": 4, "head_dim": 32, "moe_intermediate_size": 32}
WIDE_QWEN = tiny.SHAPE | tiny.QWEN35_MOE | WIDE | {"shared_expert_intermediate_size": 64, "linear_value_head_dim": 32}
WIDE_NEMOTRON = tiny.SHAPE | tiny.NEMOTRON_3 | WIDE | {"moe_shared_expert_intermediate_size": 64, "mamba_head_dim": 16}
WIDE_NEMOTRON |= {"hybrid_override_pattern": "MEM*", "moe_latent_size": 48}
QWEN_MIXERS = r"(in_proj_qkvz?|in_proj_z|out_proj|self_attn\.._proj)\.weight$"
QWEN_EXPERTS = r"\.mlp\..*_proj\.weight$"


def wide_checkpoint(folder, family):
    fields = WIDE_NEMOTRON if family == "nemotron_h" else WIDE_QWEN
    if family == "qwen3_5_moe":
        fields = {"text_config": fields, "vision_config": tiny.QWEN35_VISION}
    tiny.save_random(family, fields, folder / "wide")
    return folder / "wide"


@SLOW
@pytest.mark.parametrize(
    ("family", "form", "chosen"),
    [
        ("qwen3_5_moe", "fp8-block", f"{QWEN_MIXERS}|{QWEN_EXPERTS}"),
        ("qwen3_next", "fp8-block", f"{QWEN_MIXERS}|{QWEN_EXPERTS}"),
        ("nemotron_h", "nvfp4", r"layers\.[01]\..*_proj\.weight$"),
    ],
    ids=["qwen3.5", "qwen3-next", "nemotron"],
)
def test_a_published_quantisation_agrees_with_transformers_on_the_same_weights(tmp_path, family, form, chosen):
    packed, unpacked = quantise(wide_checkpoint(tmp_path, family), tmp_path, form, chosen)
    assert any(tensor.element_size() == 1 for name, tensor in tensors_of(packed).items() if "in_proj" in name)
    assert largest_error(generate(packed, JOBS[:1], tp_size=2, **FLOAT32), unpacked) < 1e-3


@SLOW
def test_qwen_in_nvidias_mixed_precision(tmp_path):
    """The mixers are in FP8, but for a delta net's steps and strengths. The experts and the head are in NVFP4."""
    layer = "model.language_model.layers.0"
    listed = {f"{layer}.linear_attn.in_proj_qkv": {"quant_algo": "FP8"}}
    listed |= {name: {"quant_algo": "W4A16_NVFP4", "group_size": 16} for name in ("lm_head", f"{layer}.mlp.experts")}
    declared = modelopt("MIXED_PRECISION", quantized_layers=listed, exclude_modules=["mtp*"])
    wide = wide_checkpoint(tmp_path, "qwen3_5_moe")
    in_fp4, halfway = quantise(wide, tmp_path / "fp4", "nvfp4", f"{QWEN_EXPERTS}|lm_head")
    in_fp8, unpacked = quantise(halfway, tmp_path / "fp8", "fp8-tensor", QWEN_MIXERS, declared)
    mixers = {name: tensor for name, tensor in tensors_of(in_fp8).items() if "_attn." in name}
    mixed = rewritten(in_fp8, tmp_path / "mixed", tensors_of(in_fp4) | mixers)
    assert largest_error(generate(mixed, JOBS[:1], **FLOAT32), unpacked) < 1e-3
    in_chunks = generate(mixed, JOBS, max_num_tokens=20, dtype="bfloat16")
    assert in_chunks.outputs == generate(mixed, JOBS, dtype="bfloat16", **PLAINEST).outputs


def read(folder, name, options={}, **changes):  # noqa: B006
    (folder / "config.json").write_text(json.dumps(PUBLISHED[name] | changes))
    return read_config_only(EngineConfig(model=str(folder), **options))


def test_a_state_has_the_size_that_the_config_implies(tmp_path):
    """48 layers have 48 matrices each, and three inputs for each of 10,240 channels."""
    states = [layer.content for layer in read(tmp_path, "qwen3.5-27b").cached_layers if not layer.content.width]
    assert sum(part.units * part.size for state in states for part in state.parts) == 48 * (48 * 128**2 + 3 * 10240)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("qwen3.5-27b", {"linear_num_key_heads": 5}, "48 recurrent heads do not make 5 equal groups"),
        ("qwen3.5-27b", {"linear_conv_kernel_dim": 17}, "a convolution of width 17 is not supported"),
        ("qwen3.5-27b", {"linear_key_head_dim": 0}, "linear_key_head_dim"),
        ("qwen3.5-27b", {"hidden_act": "gelu_new"}, "a delta net with 'gelu_new' is not supported"),
        ("qwen3.5-27b", {"layer_types": ["sliding_attention"] * 64}, "'sliding_attention' is not supported"),
        ("qwen3.5-27b", {"layer_types": ["linear_attention"]}, "1 layer_types for 64 layers"),
        ("nemotron-3-nano", {"hybrid_override_pattern": "MEX"}, "hybrid_override_pattern"),
        ("nemotron-3-nano", {"mamba_hidden_act": "gelu_new"}, "Mamba2 with 'gelu_new' is not supported"),
        ("nemotron-3-nano", {"mlp_bias": True}, "mlp_bias is not supported beside experts"),
        ("nemotron-3-nano", {"time_step_limit": [0.1]}, "time_step_limit"),
        ("lfm2-1.2b", {"conv_L_cache": 1}, "a convolution of width 1 is not supported"),
    ],
)
def test_a_config_that_cannot_be_computed_is_refused_by_name(tmp_path, name, changes, message):
    with pytest.raises(ConfigError, match=message):
        read(tmp_path, name, **changes)


@pytest.mark.parametrize(
    ("name", "harmless", "ignored"),
    [
        ("qwen3.5-27b", {"mamba_ssm_dtype": "float32", "mtp_use_dedicated_embeddings": False}, "mamba_ssm_dtype"),
        ("nemotron-3-nano", {"norm_eps": 1e-5, "time_step_min": 0.001, "n_shared_experts": 1}, "n_shared_experts"),
        ("lfm2-1.2b", {"block_use_swiglu": True, "conv_dim": 2048, "block_use_xavier_init": True}, "conv_dim"),
    ],
)
def test_a_key_is_reported_only_if_it_asks_for_something_else(tmp_path, name, harmless, ignored):
    assert read(tmp_path, name, **harmless).ignored_keys == ()
    assert read(tmp_path, name, **harmless | {ignored: 2}).ignored_keys == (ignored,)


@pytest.mark.parametrize(
    ("name", "fewer"),
    [
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
        ("nemotron-h", {"layers_block_type": ["mamba", "mlp"]}),
        ("qwen3.5-text", {"layer_types": ["linear_attention", "full_attention"]}),
    ],
)
def test_a_config_with_fewer_layers_than_the_weights_is_refused(checkpoint, tmp_path, name, fewer):
    """Qwen3.5 is published with an MTP layer, which must not pass for the layer that is left over."""
    config = json.loads((checkpoint(name) / "config.json").read_text()) | fewer | {"num_hidden_layers": 2}
    tensors = tensors_of(checkpoint(name)) | {"mtp.pre_fc_norm_embedding.weight": torch.ones(44)}
    with pytest.raises(ConfigError, match="more than the 2 layers"):
        generate(rewritten(checkpoint(name), tmp_path / "model", tensors, config), [])
