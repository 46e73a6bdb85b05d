"""The kernels of experts and of latent attention against the reference, and each row against itself alone."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from actors_engine.gpu.kernels.interface import LayerCache, Routes
from actors_engine.gpu.kernels.options import Activation, ClampedSwiglu, Experts, Scoring
from actors_engine.gpu.memory import lazy_zeros
from support.kernels import (
    FP8,
    HEAVY,
    assert_close,
    attention_tolerance,
    both,
    chunk_sizes,
    examples,
    in_chunks,
    scattered_tables,
)

DTYPES = [
    pytest.param(torch.bfloat16, id="bf16"),
    pytest.param(torch.float32, id="f32", marks=pytest.mark.slow),
    pytest.param(torch.float16, id="f16", marks=pytest.mark.slow),
]
ROUTERS = {
    "mixtral": Experts(count=8, chosen=2, size=1),
    "qwen": Experts(count=37, chosen=8, size=1, normalised=False),
    "deepseek": Experts(count=256, chosen=8, size=1, scoring=Scoring.SIGMOID, groups=8, kept_groups=4, scale=2.5),
    "all-it-may": Experts(count=6, chosen=4, size=1, scoring=Scoring.SIGMOID, groups=3, kept_groups=2),
    "one": Experts(count=1, chosen=1, size=1),
}
EVERY_ROUTER = pytest.mark.parametrize(
    "experts",
    [pytest.param(router, id=name, marks=HEAVY if router.count > 8 else ()) for name, router in ROUTERS.items()],
)


def route(ops, logits, bias, experts):
    """Into buffers that hold leftovers."""
    shape = len(logits), experts.chosen
    chosen, places, sources, batches = (
        torch.full(size, 77, dtype=torch.int32) for size in (shape, shape, shape, (experts.count, 3))
    )
    routes = Routes(chosen, torch.empty(shape), places, sources.view(-1), batches)
    ops.route(logits, bias, experts, routes)
    return routes


@EVERY_ROUTER
@pytest.mark.parametrize("rows", [1, pytest.param(50, marks=HEAVY)])
@pytest.mark.parametrize("spread", [0, 2], ids=["ties", "spread"])
def test_routing(experts, rows, spread):
    torch.manual_seed(rows)
    logits, bias = torch.randn(rows, experts.count) * spread, (torch.randn(experts.count) * 0.1 - 1) * spread
    cpu, reference = both(torch.float32)
    ours, expected = route(cpu, logits, bias, experts), route(reference, logits, bias, experts)
    for part in ("experts", "places", "sources"):
        assert torch.equal(getattr(ours, part), getattr(expected, part))
    used = len(ours.experts.unique())
    assert torch.equal(ours.batches[:used], expected.batches[:used])
    assert not ours.batches[used:, 2].any()
    assert_close(ours.weights, expected.weights, 1e-6)
    assert torch.equal(route(cpu, logits[-1:], bias, experts).weights, ours.weights[-1:])


@EVERY_ROUTER
@pytest.mark.parametrize("garbage", [torch.nan, torch.inf, -torch.inf])
def test_a_row_of_garbage_gets_valid_experts_and_harms_no_other(experts, garbage):
    cpu, _ = both(torch.float32)
    logits, bias = torch.randn(3, experts.count), torch.zeros(experts.count)
    logits[0], logits[1, ::2] = garbage, garbage
    routes, alone = route(cpu, logits, bias, experts), route(cpu, logits[2:], bias, experts)
    assert all(len(set(row) & set(range(experts.count))) == experts.chosen for row in routes.experts.tolist())
    assert torch.equal(routes.experts[2:], alone.experts)
    assert torch.equal(routes.weights[2:], alone.weights)


@pytest.mark.parametrize("dtype", DTYPES)
@examples(15)
@given(st.integers(1, 30), st.integers(3, 20), st.integers(1, 90), st.integers(1, 70), st.booleans())
@example(400, 4, 40, 34, False)  # an expert's rows fill several bands
@example(9, 5, 70, 37, True)
def test_experts(dtype, rows, count, width, size, biased_and_clamped):
    torch.manual_seed(rows)
    cpu, reference = both(dtype)
    experts, logits = Experts(count=count, chosen=3, size=size), torch.randn(rows, count)
    gate_up, down = torch.randn(count, 2 * size, width) * width**-0.5, torch.randn(count, width, size) * size**-0.5
    x, before = torch.randn(rows, width).to(cpu.operand_dtype), torch.randn(rows, width)
    activation = ClampedSwiglu(alpha=1.7, limit=0.9) if biased_and_clamped else Activation.SILU

    def pack(ops, weights, gated):
        stack = ops.pack_stack(count, weights.__getitem__, gated=gated)
        biases = ops.device.put(weights[..., 0] * weights.shape[2] ** 0.5)
        return ops.with_biases(stack, biases, gated=gated) if biased_and_clamped else stack

    def run(ops, picked=slice(None), gated_by_cpu=None):
        routes, out = route(ops, logits[picked], torch.zeros(count), experts), before[picked].clone()
        inputs, gated = (torch.empty(3 * len(out), n, dtype=ops.operand_dtype) for n in (width, size))
        results = torch.empty(3 * len(out), width)
        ops.gather(x[picked], routes.sources, inputs)
        ops.gated_linear(inputs, pack(ops, gate_up, True), activation, gated, batches=routes.batches)
        operand = gated if gated_by_cpu is None else gated_by_cpu  # which may have been rounded
        ops.linear(operand, pack(ops, down, False), results, batches=routes.batches)
        ops.combine(results, routes, out)
        return gated, out

    gated, together = run(cpu)
    expected_gated, expected = run(reference, gated_by_cpu=gated)
    assert_close(gated, expected_gated)
    assert_close(together, expected)
    for picked in (slice(1), slice(rows - 1, rows), slice(rows // 2, rows)):
        assert torch.equal(run(cpu, picked)[1], together[picked])


@pytest.mark.parametrize("dtype", DTYPES)
@examples(15)
@given(rows=st.integers(1, 30), heads=st.integers(1, 5), inputs=st.integers(1, 50), outputs=st.integers(1, 90))
@example(rows=230, heads=2, inputs=18, outputs=70)
def test_a_matrix_per_head(dtype, rows, heads, inputs, outputs):
    torch.manual_seed(rows)
    cpu, reference = both(dtype)
    stack, x = torch.randn(heads, outputs, inputs), torch.randn(rows, heads * inputs).to(cpu.operand_dtype)

    def run(ops, x):
        out = torch.empty(len(x), heads * outputs)
        ops.linear_per_head(x, ops.pack_stack(heads, stack.__getitem__), out)
        return out

    assert_close(run(cpu, x), run(reference, x))
    assert torch.equal(run(cpu, x[-1:]), run(cpu, x)[-1:])


@HEAVY
@pytest.mark.parametrize("dtype", [*DTYPES, pytest.param(FP8, id="fp8")])
@examples(12)
@given(
    length=st.integers(1, 70),
    heads=st.sampled_from([1, 3, 16, 37]),
    rank=st.sampled_from([1, 14, 32, 72]),
    rope=st.sampled_from([2, 12, 64]),
    block=st.sampled_from([1, 4, 32, 256]),
    window=st.sampled_from([None, None, 1, 5, 37]),
)
@example(length=530, heads=5, rank=40, rope=8, block=32, window=None)
@example(length=530, heads=2, rank=16, rope=8, block=8, window=270)
@example(length=20, heads=128, rank=512, rope=64, block=16, window=None)
def test_latent_attention(dtype, length, heads, rank, rope, block, window):
    torch.manual_seed(length)
    absorbed, angles, blocks = torch.randn(length, heads * rank), torch.randn(length, rope // 2), -(-length // block)
    unrotated, rotations = torch.randn(length, (heads + 1) * rope + rank), torch.cat([angles.cos(), angles.sin()], 1)

    def run(ops, cuts):
        pages = lazy_zeros([blocks + 2, 2, block, rank + rope], dtype).fill_(torch.nan)[:, 1]
        cache = LayerCache(pages, scattered_tables(blocks), block, window)
        rotary, entries = unrotated.clone().split([heads * rope, rank + rope], 1)
        out = torch.empty(length, heads * rank, dtype=ops.operand_dtype)
        for step, rows in in_chunks(length, cuts):
            ops.rotate_and_store_latent(rotary[step], entries[step], rotations, rows, cache)
            ops.latent_attention(absorbed[step], rotary[step], (rank + rope) ** -0.5, rows, cache, out[step])
        return out, pages

    cpu, reference = both(torch.bfloat16 if dtype == FP8 else dtype)
    (whole, pages), (expected, expected_pages) = run(cpu, []), run(reference, [])
    torch.testing.assert_close(pages.float(), expected_pages.float(), rtol=0, atol=0, equal_nan=True)
    assert_close(whole, expected, attention_tolerance(cpu))
    for size in chunk_sizes(length, 1, 3, 33):
        assert torch.equal(run(cpu, range(size, length, size))[0], whole)
