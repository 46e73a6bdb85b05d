"""The engine on a GPU that is not there: compiled for real cards at real shapes, with `support.phantom`."""

import ctypes
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from actors_engine import ConfigError, SamplingParams
from actors_engine.gpu import kernels
from actors_engine.gpu.kernels.cuda.driver import NvidiaGpu
from actors_engine.gpu.kernels.cuda.interpreter import InterpretedGpu
from support.local import generate

TESTS = Path(__file__).parents[1]
SHAPES = runpy.run_path(str(TESTS.parent / "benchmarks/shapes.py"))
FP8 = {"kv_cache_config": {"dtype": "fp8"}}
MODELS = {
    "llama": (SHAPES["LLAMA_8B"] | {"num_hidden_layers": 1}, {}),
    "gemma": (SHAPES["GEMMA_1B"] | {"num_hidden_layers": 6}, {}),
    "gpt-oss": (SHAPES["GPT_OSS_20B"] | {"num_hidden_layers": 2}, {}),
    "deepseek": (
        SHAPES["DEEPSEEK_V3"] | {"num_hidden_layers": 2, "first_k_dense_replace": 1},
        {"speculative_config": {"decoding_type": "MTP"}},
    ),
}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
MODELS |= {
    name: (MODELS[base][0] | {"quantization_config": declared}, options)
    for name, base, declared, options in [
        ("nvfp4", "deepseek", NVFP4, {"quantization": "int8"}),
        ("fp8", "llama", BLOCK_FP8, {}),
        ("fp8 by row", "llama", {"quant_method": "modelopt", "quant_algo": "FP8"}, FP8),
    ]
}
ADAPTERS = {"lora_config": {"max_loras": 2, "lora_cache_dir": "unused"}}
IN_CI = "sm_90", "llama", {}
# These are compiled only for sm_90. Where a size is not given, transformers' default is that of a published model.
BF16 = {"dtype": "bfloat16"}
SHARING_KV = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
SHARING_KV |= {"num_kv_shared_layers": 2, "hidden_size": 1536, "num_key_value_heads": 1, "intermediate_size": 6144}
NEWER_MODELS = {
    "gemma 4 with experts": (SHAPES["GEMMA4_26B"] | {"num_hidden_layers": 2}, {}),
    "gemma 4 sharing kv": ({"model_type": "gemma4_text"} | BF16 | SHARING_KV, {}),
    "glm": (
        {"model_type": "glm4_moe", "num_hidden_layers": 2, "head_dim": 128, "attention_bias": True} | BF16,
        {"speculative_config": {"decoding_type": "MTP"}},
    ),
    "qwen3.5": (SHAPES["QWEN35_27B"] | {"num_hidden_layers": 4}, {"speculative_config": {"decoding_type": "MTP"}}),
    "qwen3.5 with experts": (SHAPES["QWEN35_35B"] | {"num_hidden_layers": 4}, {}),
    "nemotron": (SHAPES["NEMOTRON3_NANO"] | {"hybrid_override_pattern": "ME*", "moe_latent_size": 1024}, {}),
    "lfm2": (SHAPES["LFM2_1B"] | {"num_hidden_layers": 3}, {}),
    "glm lite": ({"model_type": "glm4_moe_lite", "num_hidden_layers": 2} | BF16, {}),
    "minimax": ({"model_type": "minimax_m2", "num_hidden_layers": 1, "rotary_dim": 64}, {}),
    "ministral": ({"model_type": "ministral3", "num_hidden_layers": 1} | BF16, {}),
}
CASES = [
    *(("sm_90", model, {}) for model in NEWER_MODELS),
    *((card, model, {}) for card in ("sm_80", "sm_90", "sm_100", "sm_120") for model in MODELS),
    *((card, model, FP8) for card, model in [("sm_80", "llama"), ("sm_90", "deepseek"), ("sm_120", "gemma")]),
    *(("sm_90", model, ADAPTERS) for model in ("fp8", "deepseek")),
    ("sm_90", "llama", {"logprobs_mode": "processed_logprobs", "max_logprobs": 100}),
    ("sm_90", "llama", {"deterministic": False, "speculative_config": {"decoding_type": "NGram"}}),
]


def compile_for(card, folder, subject):
    """In a process of its own, since this one has Triton's interpreter."""
    path = os.pathsep.join([str(TESTS), *filter(None, [os.environ.get("PYTHONPATH")])])
    done = subprocess.run(
        [sys.executable, "-m", "support.phantom", card, folder, subject],
        env=os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": path}, capture_output=True, text=True,
    )  # fmt: skip
    assert done.returncode == 0, done.stderr
    return json.loads((folder / "report.json").read_text())


@pytest.mark.soak
@pytest.mark.parametrize("card", ["sm_80", "sm_90", "sm_100", "sm_120"])
@pytest.mark.parametrize("scheme", ["Q4_K", "Q5_K", "Q6_K", "Q8_0", "IQ4_XS", "MXFP4", "awq", "gptq8", "w8a8"])
def test_every_packed_form_compiles_without_a_race(card, scheme, tmp_path):
    report = compile_for(card, tmp_path, scheme)
    assert max(build["shared"] for build in report["builds"]) <= report["shared_limit"]
    matmuls = [build for build in report["builds"] if build["name"] == "multiply"]
    assert len(matmuls) == 3
    assert {tuple(build["instructions"]) for build in matmuls} in ({(kind,)} for kind in KINDS)
    if card == "sm_90":
        assert not [build for build in matmuls if build["register_races"] or build["spills"]]


@pytest.mark.parametrize(
    ("card", "model", "options"),
    [pytest.param(*case, marks=pytest.mark.slow if case == IN_CI else pytest.mark.soak) for case in CASES],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else value,
)
def test_every_kernel_fits_and_no_step_compiles_or_waits(card, model, options, tmp_path):
    shape, model_options = (MODELS | NEWER_MODELS)[model]
    (tmp_path / "config.json").write_text(json.dumps(shape))
    report = compile_for(card, tmp_path, json.dumps(model_options | options))
    assert not report["compiled_late"]
    assert report["graphs"]
    assert max(build["shared"] for build in report["builds"]) <= report["shared_limit"]
    matmuls, attentions = ([b for b in report["builds"] if b["name"] == name] for name in ("multiply", "attend"))
    assert attentions and all(build["instructions"] for build in attentions)
    assert {tuple(build["instructions"]) for build in matmuls} in ({(kind,)} for kind in KINDS)  # one for all tiles
    assert any(build["multiplies_fp8"] for build in matmuls) == (model.startswith("fp8") and card != "sm_80")
    assert all(build["asynchronous_loads"] for build in matmuls)
    if card == "sm_90":
        assert not [build for build in matmuls + attentions if build["register_races"]]
    if card == "sm_90" and shape["model_type"] == "llama":
        assert not [build for build in matmuls + attentions if build["spills"] or not build["loads_ahead"]]


@pytest.mark.soak
@pytest.mark.parametrize(("card", "dtype"), [("sm_90", "float32"), ("sm_90", "bfloat16"), ("sm_120", "float16")])
def test_an_encoder_fits_and_no_step_compiles(card, dtype, tmp_path):
    config = {"model_type": "bert", "architectures": ["BertForSequenceClassification"], "num_hidden_layers": 1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    report = compile_for(card, tmp_path, json.dumps({"dtype": dtype}))
    assert not report["compiled_late"]
    assert {"full_attention", "layer_norm", "activate", "pool"} <= {build["name"] for build in report["builds"]}
    assert max(build["shared"] for build in report["builds"]) <= report["shared_limit"]
    attentions = [build for build in report["builds"] if build["name"] == "full_attention"]
    assert not [build for build in attentions if build.get("register_races")]


KINDS = "mma.sync", "wgmma.mma_async", "tcgen05.mma"


@pytest.mark.parametrize(
    ("name", "device", "built", "cards", "outcome"),
    [
        ("auto", "auto", "13.0", [(9, 0)], "cuda"),
        ("auto", "cpu", "13.0", [(9, 0)], "cpu"),
        ("reference", "auto", "13.0", [(9, 0)], "reference"),
        ("auto", "auto", "13.0", [], "cpu"),
        ("auto", "cuda", None, [], "built without CUDA"),
        ("auto", "cuda", "13.0", [], "finds no GPU.*CUDA 13.0"),
        ("cuda", "auto", "13.0", [(7, 5)], "the T4 is sm_75; use sm_80"),
        ("cuda", "cpu", "13.0", [(9, 0)], "device is cpu"),
        ("cpu", "cuda", "13.0", [(9, 0)], "drop one"),
    ],
)
def test_the_choice_of_device(monkeypatch, name, device, built, cards, outcome):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setenv("CC", "cc")
    monkeypatch.setattr(torch.version, "cuda", built)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(cards))
    monkeypatch.setattr(torch.cuda, "get_device_capability", cards.__getitem__)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "T4")
    if " " in outcome:
        with pytest.raises(ConfigError, match=outcome):
            kernels.choose_kernels(name, device)
    else:
        assert kernels.choose_kernels(name, device) == outcome


def test_a_gpu_that_goes_unused_is_explained(monkeypatch, caplog, tmp_path):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(kernels, "NVIDIA_DRIVER", tmp_path)
    assert kernels.choose_kernels("auto", "auto") == "cpu"
    assert "built without CUDA" in caplog.text


@pytest.mark.parametrize(
    ("largest", "remedy"), [(1000, "use a smaller model"), (10**5, "lower max_num_tokens|max_batch_size")]
)
def test_running_out_of_memory_names_what_to_lower(checkpoint, monkeypatch, largest, remedy):
    def zeros(self, shape, dtype, **_):
        if np.prod(shape) > largest:
            raise torch.OutOfMemoryError
        return torch.zeros(shape, dtype=dtype)

    monkeypatch.setattr(InterpretedGpu, "zeros", zeros)
    with pytest.raises(ConfigError, match=f"too little memory.*({remedy})"):
        generate(checkpoint(), [], kernels="cuda")


def test_pages_move_through_cupy_on_the_copy_stream(monkeypatch):
    """Against a runtime whose copies happen only when their stream is waited for."""
    queued, pinned = [], {}
    runtime = SimpleNamespace(
        memcpyDefault=4,
        setDevice=lambda index: None,
        hostRegister=lambda address, size, flags: pinned.update({address: size}),
        hostUnregister=pinned.pop,
        memcpyAsync=lambda target, source, size, kind, stream: queued.append((stream, target, source, size)),
        streamSynchronize=lambda stream: [
            ctypes.memmove(*copy) for queued_on, *copy in queued if queued_on == stream == 7
        ],
    )
    monkeypatch.setitem(sys.modules, "cupy.cuda", SimpleNamespace(runtime=runtime))
    gpu = NvidiaGpu.__new__(NvidiaGpu)
    gpu.place, gpu._copies = torch.device("cuda", 0), SimpleNamespace(cuda_stream=7)
    pool, host = torch.arange(12, dtype=torch.uint8).view(3, 4), gpu.staging(2, 4)
    assert pinned == {host.ctypes.data: 8}
    gpu.move([pool[2], pool[0]], list(host))
    queued.clear()
    gpu.move([host[0]], [pool[1]])
    assert (host.tolist(), pool[1].tolist()) == ([[8, 9, 10, 11], [0, 1, 2, 3]], [8, 9, 10, 11])
    del host
    assert not pinned


def test_dummy_weights_need_no_files_and_are_the_same_at_every_start(checkpoint, tmp_path):
    (tmp_path / "config.json").write_bytes((checkpoint("deepseek") / "config.json").read_bytes())
    jobs = [([1, 2, 3], SamplingParams(max_tokens=4, ignore_eos=True, logprobs=1))]
    options = {"load_format": "DUMMY", "tokenizer": checkpoint("deepseek"), "kernels": "reference", "num_threads": 1}
    first, second = (generate(tmp_path, jobs, **options).outputs for _ in range(2))
    assert first == second
    assert len(first[0][0].token_ids) == 4
