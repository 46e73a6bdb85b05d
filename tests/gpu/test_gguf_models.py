"""Every family in a file that llama.cpp's converter wrote, against transformers on the model that it converted."""

import gguf
import numpy as np
import pytest
import torch

from actors_engine import SamplingParams
from actors_engine.gpu.check.shapes import model_shapes
from actors_engine.gpu.weights.gguf_blocks import BLOCK_TYPES
from actors_engine.gpu.weights.gguf_tensors import matrix_source
from actors_engine.gpu.weights.quantised import unpack
from actors_engine.gpu.weights.stored import Stored
from actors_engine.protocol.config.engine import EngineConfig
from actors_engine.protocol.gguf_header import read_header
from actors_engine.protocol.parallel import Shard
from actors_engine.server.checkpoint.reading import read_config_only
from support import oracle
from support.edited import ignored_lines
from support.gguf_models import EXACT, K_QUANTS, edited, original, raw_tensors, sample_file
from support.local import generate, random_prompt

SCORED = SamplingParams(max_tokens=4, ignore_eos=True, logprobs=3, prompt_logprobs=3)
JOBS = [(random_prompt(60), SCORED)]
# These tests are about reading, and the reference kernels need no compiling.
PLAIN = {"dtype": "float32", "kernels": "reference", "num_threads": 1}


def largest_error(run, model):
    tokens, reported = oracle.scored_positions(run.results[0])
    with torch.no_grad():
        return oracle.errors(reported, model(torch.tensor([tokens])).logits[0].log_softmax(-1)).max()


def dequantised(name):
    return {key: gguf.dequantize(*tensor) for key, tensor in raw_tensors(name).items()}


def with_k_quant_weights():
    """The original, with the weights that the `gguf` package reads from the file."""
    model = original(K_QUANTS)
    weights = {key: torch.tensor(value) for key, value in dequantised(K_QUANTS).items()}
    gate, up, down = (weights[f"blk.0.ffn_{part}_exps.weight"] for part in ("gate", "up", "down"))
    experts = {"gate_up_proj": torch.cat([gate, up], 1), "down_proj": down}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3MOE, 1)
    for key, parameter in model.named_parameters():
        fused = experts.get(key.rpartition(".")[2])
        parameter.data.copy_(weights[names.get_name(key, [".weight"])] if fused is None else fused)
    return model


@pytest.mark.parametrize("name", EXACT)
def test_every_family_agrees_with_transformers_and_nothing_is_ignored(name, caplog):
    assert largest_error(generate(sample_file(name), JOBS, **PLAIN), original(name)) < 1e-3
    assert ignored_lines(caplog) == []


@pytest.mark.parametrize("ranks", [1, 2])
def test_k_quants_agree_with_transformers_on_the_same_weights(ranks):
    run = generate(sample_file(K_QUANTS), JOBS, dtype="float32", tensor_parallel_size=ranks)
    assert largest_error(run, with_k_quant_weights()) < 1e-3


@pytest.mark.parametrize("name", ["llama3", "deepseek"])
def test_rearranged_tensors_are_split_among_ranks(name):
    assert largest_error(generate(sample_file(name), JOBS, tensor_parallel_size=2, **PLAIN), original(name)) < 1e-3


def test_weights_are_the_gguf_packages_and_stay_packed():
    expected = dequantised(K_QUANTS)
    tensors = read_header(str(sample_file(K_QUANTS))).tensors
    assert {tensor.type for tensor in tensors.values()} == {"F32", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS"}
    for name, tensor in tensors.items():
        stored = Stored.of(matrix_source(tensor), torch.float32)
        assert np.array_equal(unpack(stored.read()).view(tensor.shape), expected[name]), name
        assert (stored.nbytes <= 1.05 * tensor.nbytes) == (tensor.type != "Q3_K"), name


def test_a_type_without_kernels_is_announced_with_its_memory(caplog):
    generate(sample_file(K_QUANTS), [], **PLAIN)
    (notice,) = [message for message in caplog.messages if "converted" in message]
    assert "tensors in Q3_K" in notice
    assert "take 65.5 kB of memory instead of 7.0 kB" in notice  # 64 rows of 256


@pytest.mark.parametrize(("kind", "dtype"), [("F32", "float32"), ("F16", "float16"), ("BF16", "bfloat16")])
def test_unquantised_files_keep_their_dtype(tmp_path, kind, dtype):
    kind = gguf.GGMLQuantizationType[kind]
    matrices = {
        key: (gguf.quantize(value, kind), kind) for key, value in dequantised("qwen3").items() if value.ndim > 1
    }
    file = edited("qwen3", tmp_path / "plain.gguf", tensors=matrices)
    assert read_config_only(EngineConfig(model=str(file))).dtype == dtype
    assert largest_error(generate(file, JOBS, **PLAIN), original("qwen3")) < 1e-3


def test_deepseek_as_older_converters_wrote_it(tmp_path):
    """They left the matrix for keys and values whole."""
    model = original("deepseek")
    keys = {"key_length": 40, "value_length": 16, "key_length_mla": None, "value_length_mla": None}
    tensors = {}
    for index, layer in enumerate(model.model.layers):
        tensors |= {f"blk.{index}.attn_k_b.weight": None, f"blk.{index}.attn_v_b.weight": None}
        tensors[f"blk.{index}.attn_kv_b.weight"] = layer.self_attn.kv_b_proj.weight.detach().numpy()
    keys = {f"deepseek2.attention.{key}": value for key, value in keys.items()}
    file = edited("deepseek", tmp_path / "old.gguf", keys, tensors)
    assert largest_error(generate(file, JOBS, **PLAIN), model) < 1e-3


def test_an_mtp_layer_in_the_file_drafts_or_lies_idle(tmp_path):
    layer = {
        key.replace("blk.1.", "blk.2."): value for key, value in raw_tensors("deepseek").items() if "blk.1." in key
    }
    layer |= {f"blk.2.nextn.{norm}.weight": np.ones(32, "f") for norm in ("enorm", "hnorm", "shared_head_norm")}
    layer["blk.2.nextn.eh_proj.weight"] = np.eye(32, 64, dtype="f")
    layer["blk.2.nextn.embed_tokens.weight"] = raw_tensors("deepseek")["token_embd.weight"]
    keys = {"deepseek2.block_count": 3, "deepseek2.nextn_predict_layers": 1}
    file = edited("deepseek", tmp_path / "mtp.gguf", keys, layer)
    idle = generate(file, JOBS, **PLAIN)
    drafted = generate(file, JOBS, speculative_config={"decoding_type": "MTP", "max_draft_len": 1}, **PLAIN)
    assert any(grant.proposals for step in drafted.steps for grant in step.grants)
    assert drafted.outputs[0][0].token_ids == idle.outputs[0][0].token_ids
    assert largest_error(idle, original("deepseek")) < 1e-3


def test_a_gguf_file_drafts_for_another():
    jobs = [(random_prompt(20), SamplingParams(max_tokens=12, ignore_eos=True, temperature=0))]
    drafting = {"decoding_type": "DraftTarget", "speculative_model": str(sample_file("qwen3")), "max_draft_len": 2}
    drafted = generate(sample_file("qwen2"), jobs, speculative_config=drafting, **PLAIN)
    assert any(grant.proposals for step in drafted.steps for grant in step.grants)
    assert drafted.outputs[0][0].token_ids == generate(sample_file("qwen2"), jobs, **PLAIN).outputs[0][0].token_ids


def test_the_fingerprint_goes_by_the_weights_and_not_by_the_files_name(tmp_path):
    def fingerprint(file):
        return generate(file, [], **PLAIN).runtime.latest_runner.fingerprint

    data, kind = raw_tensors("qwen3")["blk.1.ffn_up.weight"]
    changed = data.copy()
    changed[-1, -1] ^= 1
    usual = fingerprint(sample_file("qwen3"))
    assert fingerprint(edited("qwen3", tmp_path / "blob", {"general.name": "Another"})) == usual
    assert fingerprint(edited("qwen3", tmp_path / "b.gguf", tensors={"blk.1.ffn_up.weight": (changed, kind)})) != usual


def test_the_check_of_a_device_covers_the_files_types():
    config = EngineConfig(model=str(sample_file(K_QUANTS)))
    shapes = model_shapes(read_config_only(config), config, Shard())
    assert set(shapes.expert_schemes) == {BLOCK_TYPES[name].scheme for name in ("Q4_K", "Q5_K", "Q6_K", "IQ4_XS")}
