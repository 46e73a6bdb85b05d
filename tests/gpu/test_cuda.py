"""What only the CUDA path needs tested. It runs under Triton's interpreter, and with `make test-gpu` on the card."""

import os
import runpy
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import torch

from actors_engine import SamplingParams
from actors_engine.gpu.kernels import load_kernels
from actors_engine.gpu.kernels.cuda import attention
from actors_engine.gpu.kernels.interface import LayerCache, Rows
from actors_engine.gpu.kernels.options import Activation, AttentionOptions
from actors_engine.gpu.weights.quantised import FP8_BY_BLOCK, INT8, NVFP4, Quantised, unpack
from actors_engine.protocol.marks import Mark
from support import tiny
from support.cards import on_card
from support.edited import with_config
from support.kernels import FP8, INTERPRETED, integers
from support.local import PLAINEST, generate, random_prompt
from support.quantised import quantise, save_wide_r1
from support.schemes import made_up
from support.shuttle import Shuttle

HERE = Path(__file__).parent
BF16 = torch.bfloat16
SLOW = pytest.mark.slow if INTERPRETED else ()
SOAK = pytest.mark.soak if INTERPRETED else ()
SHARED = [
    str(HERE / f"test_{name}.py")
    for name in ("kernels", "sparse_kernels", "quantised_kernels", "encoder_kernels", "sampler")
]
SHARED.append(str(HERE / "test_recurrent_kernels.py"))


@pytest.mark.skipif(not INTERPRETED, reason="`make test-gpu` runs them itself")
@pytest.mark.parametrize(
    "chosen",
    [
        pytest.param("not heavy_when_interpreted and not slow", id="light", marks=pytest.mark.slow),
        pytest.param("heavy_when_interpreted or slow", id="heavy", marks=pytest.mark.soak),
    ],
)
def test_the_kernels_pass_the_tests_of_the_cpus(chosen):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *SHARED, "-m", chosen]
    done = subprocess.run(command, env=os.environ | {"TESTED_KERNELS": "cuda"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("gated", [False, True])
def test_every_tile_of_the_matmul_gives_the_same_bits(gated):
    ops, launches = on_card(processors=1)
    ops, outputs, depth = Shuttle(ops), *((70, 200) if INTERPRETED else (1024, 4096))
    weight, x = torch.randn(outputs * (1 + gated), depth) * depth**-0.5, torch.randn(140, depth).to(BF16)

    def run(rows):
        out = torch.empty(rows, outputs)
        if gated:
            ops.gated_linear(x[-rows:], ops.pack_gated(weight), Activation.SILU, out)
        else:
            ops.linear(x[-rows:], ops.pack(weight), out)
        return out

    together = run(140)
    assert all(torch.equal(run(rows), together[-rows:]) for rows in (1, 40))
    assert len({constants["ROWS"] for _, _, constants in launches}) == 3


def attend(ops, queries, pages, start, latent, window, options):
    """Rows of one sequence from `start` on, over blocks of 32 that lie in the pool backwards."""
    rows = Rows(
        integers([0] * len(queries)), integers(range(start, start + len(queries))), integers([[0, len(queries)]])
    )
    cache, out = LayerCache(pages, integers([range(len(pages))]).flip(1), 32, window), torch.empty(len(queries), 96)
    out = out.to(ops.operand_dtype)
    if latent:
        ops.latent_attention(queries[:, :96], queries[:, 96:], options.scale, rows, cache, out)
    else:
        ops.attention(queries[:, :96], options, rows, cache, out)
    return out


@pytest.mark.parametrize(
    ("latent", "window", "options"),
    [
        *((latent, window, AttentionOptions(0.2)) for latent in (False, True) for window in (None, 300)),
        (False, 300, AttentionOptions(0.2, soft_cap=2.0, sinks=torch.tensor([7.0, -torch.inf, 5.0]))),
    ],
    ids=["grouped", "grouped, window", "latent", "latent, window", "sinks and a soft cap"],
)
def test_splits_give_the_same_bits_apart_and_together(latent, window, options):
    start = attention.KV_SPLITS.value * (64 if latent else 256) + 250  # round all splits, to the end of the next span
    pages = torch.randn(start // 32 + 2, *((32, 48) if latent else (1, 2, 32 * 32))).to(BF16)
    # With no processor to spare, no step shares out its splits.
    queries, (together, few), (apart, many) = torch.randn(9, 144), on_card(processors=0), on_card(processors=100)
    chunk = attend(Shuttle(together), queries, pages, start, latent, window, options)
    for row in (0, 8):
        assert torch.equal(
            attend(Shuttle(apart), queries[row : row + 1], pages, start + row, latent, window, options)[0], chunk[row]
        )
    assert ([name for name, *_ in few], [name for name, *_ in many]) == (["attend"], ["attend", "merge"] * 2)
    expected = attend(load_kernels("reference", BF16, 1), queries, pages, start, latent, window, options)
    torch.testing.assert_close(chunk.float(), expected, atol=2e-3, rtol=2**-6)


def stored(ops, dtype, qkv):
    pages, count, dim = torch.zeros(1, 1, 2, 4 * (qkv.shape[1] // 3)).to(dtype), len(qkv), qkv.shape[1] // 3
    rotations = torch.cat([torch.ones(count, dim // 2), torch.zeros(count, dim // 2)], 1)
    rows = Rows(integers([0] * count), integers(range(count)), integers([[0, count]]))
    cache, out = LayerCache(pages, integers([[0]]), 4, None), torch.empty(count, dim, dtype=BF16)
    ops.rotate_and_store(qkv.clone(), rotations, rows, cache)
    ops.attention(qkv[:, :dim], AttentionOptions(0.01), rows, cache, out)
    return pages, out


def test_a_card_without_fp8_converts_it_by_itself():
    exact = torch.arange(256, dtype=torch.uint8).view(FP8).float().nan_to_num().sort().values
    ties = (exact[1:] + exact[:-1]) / 2
    values = torch.cat([exact, ties, ties * 1.0001, ties * 0.9999, torch.tensor([500.0, -1e30, 1e-30])])
    ops = Shuttle(on_card(capability=80)[0])
    for part in values.split(128):
        pages, out = stored(ops, FP8, torch.cat([part * 0, part, part])[None])
        expected = part.clamp(-448, 448).to(FP8)
        assert torch.equal(pages[0, 0, 1, :128].view(torch.uint8), expected.view(torch.uint8))
        assert torch.equal(out[0].float(), expected.float())


@pytest.mark.parametrize(("dtype", "card"), [(BF16, {}), (FP8, {}), (FP8, {"capability": 80})])
def test_a_value_that_is_not_finite_spoils_only_the_rows_that_see_it(dtype, card):
    ops, qkv = Shuttle(on_card(**card)[0]), torch.randn(4, 48)
    clean = stored(ops, dtype, qkv)[1]
    qkv[2, 40] = torch.nan
    spoiled = stored(ops, dtype, qkv)[1]
    assert torch.equal(spoiled[:2], clean[:2])
    assert spoiled[2:].isnan().all()


def test_offsets_hold_beyond_two_to_the_31_elements():
    ops = load_kernels("cuda", BF16, 1)
    # On the CPU, memory that is never touched is never taken.
    huge, put = torch.empty(2**31 + 2**21, dtype=BF16, device=ops.device.place), ops.device.put
    x, weight = put(torch.randn(2, 16).to(BF16)), torch.randn(16, 16)

    def product(x, matrix, batches=None):
        ops.linear(x, matrix, out := put(torch.empty(2, 16)), batches=batches)
        return out

    stack, last = huge.view(-1, 16, 16), len(huge) // 256 - 1
    stack[last] = put(weight)
    near = ops.pack(weight)
    assert torch.equal(product(x, type(near)(stack, None, 16), put(integers([[last, 0, 2]]))), product(x, near))

    def attended(pages):
        qkv, out = put(torch.arange(48.0)[None]), put(torch.empty(1, 16, dtype=BF16))
        rows = Rows(*(put(integers(values)) for values in ([0], [0], [[0, 1]])))
        cache = LayerCache(pages, put(integers([[len(pages) - 1]])), 4, None)
        ops.rotate_and_store(qkv, put(torch.ones(1, 16)), rows, cache)
        ops.attention(qkv[:, :16], AttentionOptions(1.0), rows, cache, out)
        return pages[-1, 0, 1, :16].tolist(), out[0].tolist()

    assert attended(huge.view(-1, 1, 2, 64)) == (list(range(32, 48)),) * 2


@pytest.mark.parametrize("kind", ["add", Activation.SILU])
def test_without_determinism_the_vendor_takes_the_sizes_that_it_wins(kind, monkeypatch):
    (ops, launches), plain = on_card(deterministic=False), Shuttle(on_card()[0])
    times = iter([2, 1, 1, 2, 1, 2, 1, 2])  # the vendor's, then ours, at each size
    monkeypatch.setattr(ops.device, "seconds", lambda operations: next(times))
    # cuBLAS rounds its sums to bf16. These are small enough to be exact there.
    weight = torch.randint(-2, 3, (40, 24)) / 4
    x = torch.randint(-3, 4, (17, 24)).to(BF16)
    bias = torch.randn(40)

    def run(ops, rows):
        out = torch.ones(rows, 40 if kind == "add" else 20)
        if kind == "add":
            ops.linear(x[:rows], ops.pack(weight, bias), out, add=True)
        else:
            ops.gated_linear(x[:rows], ops.pack_gated(weight, bias), kind, out)
        return out

    assert torch.equal(run(Shuttle(ops), 16), run(plain, 16))
    assert torch.equal(run(Shuttle(ops), 17), run(plain, 17))
    assert [name for name, *_ in launches] == ["multiply", "finish"]


def test_pages_are_read_and_written_through_staging_and_a_dropped_write_stops():
    gpu = load_kernels("cuda", BF16, 1).device
    pool = gpu.zeros([3, 4], torch.uint8)
    gpu.wait()
    for number, buffer in enumerate(gpu.visit([pool[2], pool[0]], writing=True), 1):
        buffer[:] = bytes([number] * 4)
    dropped = gpu.visit([pool[1]], writing=True)
    next(dropped)[:] = b"lost"
    dropped.close()
    assert [bytes(page) for page in gpu.visit(list(pool), writing=False)] == [b"\2" * 4, bytes(4), b"\1" * 4]


# The whole engine

STYLES = [{}, {"temperature": 0.9, "top_k": 30, "top_p": 0.9, "seed": 2}, {"min_p": 0.05, "frequency_penalty": 0.3}]
JOBS = [
    (random_prompt(length), SamplingParams(max_tokens=3, ignore_eos=True, logprobs=2, **{"seed": 1} | style))
    for length, style in zip((7, 1, 2), STYLES, strict=True)
]
PADDED = {"max_batch_size": 4, "cuda_graph_config": {"batch_sizes": [4], "enable_padding": True}}


@cache
def plainest(model):
    return generate(model, JOBS, kernels="cuda", **PLAINEST | {"cuda_graph_config": None}).outputs


@pytest.mark.parametrize(
    "name", [pytest.param("llama", marks=SLOW), *(pytest.param(name, marks=SOAK) for name in ("gemma3", "deepseek"))]
)
def test_padded_graphs_give_the_bits_of_the_plainest_run(checkpoint, monkeypatch, name):
    gpu, captured = type(load_kernels("cuda", BF16, 1).device), []
    capture = gpu.capture
    monkeypatch.setattr(gpu, "capture", lambda *arguments: captured.append(1) or capture(*arguments))
    expected = plainest(checkpoint(name))
    assert not captured
    run = generate(checkpoint(name), JOBS, kernels="cuda", **PADDED)
    assert run.outputs == expected
    assert captured
    assert any(done.bucket == 4 and len(done.deltas) == 3 for done in run.reports)


@pytest.mark.parametrize(
    "name", ["llama", pytest.param("gemma3", marks=SLOW), pytest.param("deepseek", marks=pytest.mark.soak)]
)
def test_the_engine_agrees_with_the_reference(checkpoint, name):
    params = SamplingParams(max_tokens=2, ignore_eos=True, logprobs=0, prompt_logprobs=0)
    options = {"dtype": "float32", "cuda_graph_config": {"batch_sizes": [2], "enable_padding": True}}
    ours, expected = (
        generate(checkpoint(name), [([5, 9], params)], kernels=kernels, **options).outputs[0][0]
        for kernels in ("cuda", "reference")
    )
    assert ours.token_ids == expected.token_ids
    assert ours.cumulative_logprob == pytest.approx(expected.cumulative_logprob, abs=1e-4)


@SOAK
@pytest.mark.parametrize("name", ["gemma4-small", "gemma4-experts", "minimax-m2", "ministral3", "gpt-oss", "glm4-moe"])
def test_a_familys_own_operations_are_right_and_keep_their_bits(checkpoint, tmp_path, name):
    """Shared KV, values from keys, per-layer inputs, capped logits, partial RoPE, scaled queries, and sinks."""
    model = checkpoint(name)
    if name == "ministral3":  # so that these few positions are scaled
        scaling = tiny.rope("default", llama_4_scaling_beta=0.3, original_max_position_embeddings=2)
        model = with_config(model, tmp_path / "model", **scaling)
    jobs = [([5, 9, 7], SamplingParams(max_tokens=2, ignore_eos=True, logprobs=0))]
    ours, expected = (generate(model, jobs, kernels=each, dtype="float32").outputs for each in ("cuda", "reference"))
    assert ours[0][0].token_ids == expected[0][0].token_ids
    assert ours[0][0].cumulative_logprob == pytest.approx(expected[0][0].cumulative_logprob, abs=1e-4)
    assert generate(model, jobs, kernels="cuda", dtype="float32", max_num_tokens=1, max_batch_size=1).outputs == ours


@pytest.mark.parametrize("kind", [pytest.param(kind, marks=SOAK) for kind in ("DraftTarget", "NGram")])
def test_drafts_change_nothing(checkpoint, kind):
    model, jobs = checkpoint(), [([4] * 4, SamplingParams(max_tokens=8, logprobs=1, logit_bias={4: 9.0}))]
    drafter = {"decoding_type": kind, "max_draft_len": 2} | ({"speculative_model": model} if kind != "NGram" else {})
    run = generate(model, jobs, kernels="cuda", speculative_config=drafter, **PADDED)
    assert run.outputs == generate(model, jobs, kernels="cuda", **PLAINEST).outputs
    assert any(grant.drafts for step in run.steps for grant in step.grants)


@pytest.mark.parametrize("_", [pytest.param(0, marks=SOAK)])
def test_blocks_come_back_from_the_host_tier(checkpoint, _):
    jobs = [(random_prompt(9, seed), SamplingParams(max_tokens=1, logprobs=1)) for seed in (0, 1, 2, 0)]
    cache = {"max_tokens": 16, "tokens_per_block": 4, "host_cache_size": 2**20}
    run = generate(checkpoint(), jobs, in_turn=True, kernels="cuda", kv_cache_config=cache)
    assert run.outputs[3] == run.outputs[0]
    assert run.results[3].cached_tokens >= 4
    assert run.marks[Mark.HOST_HIT]


@pytest.mark.parametrize(("capability", "names"), [(90, ["round_to_fp8", "multiply"]), (80, ["multiply"])])
def test_fp8_weights_get_fp8_activations_where_the_card_has_them(capability, names):
    torch.manual_seed(0)
    (ops, launches), codes = on_card(capability=capability), (100 * torch.randn(20, 200)).to(FP8)
    weight = Quantised(FP8_BY_BLOCK, codes, torch.rand(20, 2), torch.ones(20, 1))
    x, ops = (torch.randn(3, 200) * torch.tensor([[1e-4], [1], [1e4]])).to(BF16), Shuttle(ops)
    ops.linear(x, ops.pack(weight), together := torch.empty(3, 20))
    assert [name for name, *_ in launches] == names
    ops.linear(x[:1], ops.pack(weight), alone := torch.empty(1, 20))
    assert torch.equal(alone, together[:1])
    expected = x.float() @ unpack(weight).T
    errors = (together - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() < (0.05 if capability == 90 else 1e-5)


@pytest.mark.parametrize("scheme", [INT8, NVFP4, FP8_BY_BLOCK], ids=["int8", "nvfp4", "fp8"])
def test_every_tile_gives_the_same_bits_with_packed_weights(scheme):
    (ops, launches), (outputs, depth) = on_card(processors=1), (20, 272) if INTERPRETED else (1024, 4096)
    ops, weight, x = Shuttle(ops), made_up(scheme, outputs, depth), torch.randn(70, depth).to(BF16)

    def run(rows):
        ops.linear(x[-rows:], ops.pack(weight), out := torch.empty(rows, outputs))
        return out

    together = run(70)
    assert all(torch.equal(run(rows), together[-rows:]) for rows in (1, 20))
    assert len({(constants["LINES"], constants["ROWS"]) for name, _, constants in launches if name == "multiply"}) == 3


@pytest.mark.parametrize("form", [pytest.param(form, marks=SOAK) for form in ("nvfp4", "fp8-block")])
def test_a_quantised_deepseek_gives_the_bits_of_the_plainest_run(tmp_path, form):
    model = quantise(save_wide_r1(tmp_path / "wide"), tmp_path, form)[0]
    jobs = [(prompt, SamplingParams(max_tokens=2, logprobs=1)) for prompt in ([1, 2], [3])]
    run = generate(model, jobs, kernels="cuda", quantization="int8", max_batch_size=2)
    assert run.outputs == generate(model, jobs, kernels="cuda", quantization="int8", **PLAINEST).outputs
    assert any(len(step.grants) == 2 for step in run.steps)
    # In float32 no activation is rounded, so only the order of the sums differs from the reference's.
    exact = {"quantization": "int8", "dtype": "float32"}
    ours, expected = (generate(model, jobs, kernels=kernels, **exact).outputs for kernels in ("cuda", "reference"))
    for (output,), (reference,) in zip(ours, expected, strict=True):
        assert output.token_ids == reference.token_ids
        assert output.cumulative_logprob == pytest.approx(reference.cumulative_logprob, abs=1e-4)


@pytest.mark.soak
@pytest.mark.skipif(not INTERPRETED, reason="`make bench-gpu` is the real thing")
def test_the_benchmark_of_the_kernels_runs_at_a_tiny_size(monkeypatch, capsys):
    monkeypatch.syspath_prepend(HERE.parents[1] / "benchmarks")
    bench = runpy.run_path(str(HERE.parents[1] / "benchmarks/gpu_kernels.py"))
    shape = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    shape = bench["LLAMA_8B"] | shape | {"num_attention_heads": 2, "num_key_value_heads": 1}
    sizes = bench["Sizes"](shape, streams=8, context=32, beyond_cache=1)
    bench["report_kernels"](bench["Races"](load_kernels("cuda", BF16, 1), sizes), bench["Limits"](1e9, 1e9))
    assert capsys.readouterr().out.count("% |") == 36
