"""Each kernel against the reference, at awkward shapes, and each row against itself alone."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from actors_engine.gpu.kernels.interface import BANNED, LayerCache, Rows
from actors_engine.gpu.kernels.options import Activation, AttentionOptions
from actors_engine.gpu.memory import lazy_zeros
from support.kernels import (
    FP8,
    HEAVY,
    TESTED,
    assert_close,
    attention_tolerance,
    both,
    chunk_sizes,
    examples,
    in_chunks,
    integers,
    scattered_tables,
)

DTYPES = pytest.mark.parametrize(
    "dtype",
    [
        pytest.param(torch.bfloat16, id="bf16"),
        pytest.param(torch.float16, id="f16", marks=HEAVY),
        pytest.param(torch.float32, id="f32", marks=HEAVY),
    ],
)


@DTYPES
@examples(40)
@given(
    st.integers(1, 30),
    st.integers(1, 150),
    st.integers(1, 90),
    st.sampled_from(["plain", "add", Activation.SILU, Activation.GELU_TANH]),
    st.booleans(),
)
@example(230, 70, 33, "plain", True)
def test_matmul(dtype, rows, outputs, depth, kind, biased):
    torch.manual_seed(rows)
    gated = kind in (Activation.SILU, Activation.GELU_TANH)
    weight = torch.randn(outputs * (1 + gated), depth) * depth**-0.5
    bias = torch.randn(len(weight)) if biased else None
    x, before = torch.randn(rows, depth).to(both(dtype)[0].operand_dtype), torch.randn(rows, outputs + 3)

    def run(ops, picked=slice(None)):
        out = before[picked].to(ops.operand_dtype if gated else torch.float32, copy=True)
        if gated:
            ops.gated_linear(x[picked], ops.pack_gated(weight, bias), kind, out[:, :outputs])
        else:
            ops.linear(x[picked], ops.pack(weight, bias), out[:, :outputs], add=kind == "add")
        return out

    cpu, reference = both(dtype)
    together = run(cpu)
    assert_close(together, run(reference))
    for first, count in [(0, 1), (rows - 1, 1), (rows // 2, 2), (1, 5)][:rows]:
        assert torch.equal(run(cpu, slice(first, first + count)), together[first : first + count])


@DTYPES
@pytest.mark.parametrize("width", [7, 64])
def test_embedding_reads_the_packed_matrix(dtype, width):
    table, tokens = torch.randn(101, width), integers([[5, 100, 0], [33, 64, 17]])
    rows, out = Rows(integers([1, 0, 0, 1]), integers([2, 1, 2, 0]), None), torch.empty(4, width)
    cpu, _ = both(dtype)
    cpu.embed(tokens, rows, cpu.pack(table), 2.0, out)
    assert torch.equal(out / 2, table.to(dtype).float()[[17, 100, 0, 33]])


@examples(30)
@given(st.integers(1, 70), st.integers(1, 3), st.booleans())
def test_norm(size, heads, add):
    torch.manual_seed(size)
    x, weight = torch.randn(3, size * heads + 2) * 10, torch.randn(size)
    ours, expected = x.clone(), x.clone()
    for ops, out in zip(both(torch.float32), (ours, expected), strict=True):
        ops.rms_norm(out[:, 1:-1], weight, 1e-3, out[:, 1:-1], add=add)
    assert_close(ours, expected)


@DTYPES
def test_what_the_drafters_move_about(dtype):
    x = torch.randn(3, 21)
    for ops in both(dtype):
        wide, spread = torch.zeros(3, 50, dtype=ops.operand_dtype), torch.zeros(3, 4)
        cursors = integers([[1, 2, 3], [10, 20, 30]])
        ops.copy(x, wide[:, 21:42])
        ops.spread(x, integers([20, -1, 0, 7]), spread)
        ops.advance(cursors[:, :2], integers([5, 0]))
        assert torch.equal(wide, torch.nn.functional.pad(x, (21, 8)).to(wide.dtype))
        assert torch.equal(spread, torch.stack([x[:, 20], torch.full([3], BANNED), x[:, 0], x[:, 7]], dim=1))
        assert cursors.tolist() == [[6, 2, 3], [15, 20, 30]]
        moved = torch.zeros(4, 30)
        ops.copy_rows(x[:, 1:], integers([[2, 0], [-1, -1], [0, 2]]), moved[:, 5:25])
        assert torch.equal(moved[::2, 5:25], x[[2, 0], 1:]) and moved.count_nonzero() == 40


def test_silu_at_its_extremes():
    cpu, _ = both(torch.float32)
    x = torch.tensor([[-1e30], [-100.0], [-87.0], [-20.0], [0.0], [1e-9], [20.0], [100.0], [1e18]])
    out = torch.empty_like(x)
    cpu.gated_linear(x, cpu.pack_gated(torch.tensor([[1.0], [0.0]]), torch.tensor([0.0, 1.0])), Activation.SILU, out)
    torch.testing.assert_close(out, torch.nn.functional.silu(x), rtol=1e-6, atol=1e-30)


def attend(ops, dtype, qkv, rotations, chunks, kv_heads, block, window, first=0, dim=None, **options):
    """One sequence, in chunks, over scattered pages that start out as NaN."""
    dim, blocks = dim or rotations.shape[1], -(-len(qkv) // block)
    pages = lazy_zeros([blocks + 2, 2, kv_heads, 2, block * dim], dtype).fill_(torch.nan)[:, 1]
    cache = LayerCache(pages, scattered_tables(blocks), block, window, first)
    qkv, width = qkv.clone(), qkv.shape[1] - 2 * kv_heads * dim
    out = torch.empty(len(qkv), width, dtype=ops.operand_dtype)
    for step, rows in in_chunks(len(qkv), chunks):
        ops.rotate_and_store(qkv[step], rotations, rows, cache)
        ops.attention(qkv[step, :width], AttentionOptions(0.3, **options), rows, cache, out[step])
    return out, pages


@HEAVY
@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float16, torch.float32, FP8], ids=["bf16", "f16", "f32", "fp8"]
)
@examples(20)
@given(
    length=st.integers(1, 90),
    kv_heads=st.integers(1, 2),
    group=st.sampled_from([1, 2, 3, 7]),
    dim=st.sampled_from([2, 14, 32, 72]),
    block=st.sampled_from([1, 4, 16, 32, 256]),
    window=st.sampled_from([None, 1, 5, 16, 37]),
)
@example(length=600, kv_heads=1, group=3, dim=64, block=32, window=None)
@example(length=600, kv_heads=1, group=2, dim=16, block=8, window=270)
@example(length=300, kv_heads=1, group=2, dim=16, block=64, window=7)
def test_attention(dtype, length, kv_heads, group, dim, block, window):
    torch.manual_seed(length)
    qkv, angles = torch.randn(length, (group + 2) * kv_heads * dim), torch.randn(length, dim // 2)
    rotations = torch.cat([angles.cos(), angles.sin()], 1)
    cpu, reference = both(torch.bfloat16 if dtype == FP8 else dtype)
    whole, pages = attend(cpu, dtype, qkv, rotations, [], kv_heads, block, window)
    expected, expected_pages = attend(reference, dtype, qkv, rotations, [], kv_heads, block, window)
    torch.testing.assert_close(pages.float(), expected_pages.float(), rtol=0, atol=0, equal_nan=True)
    assert_close(whole, expected, attention_tolerance(cpu))
    for size in chunk_sizes(length, 1, 7, 33):
        assert torch.equal(
            attend(cpu, dtype, qkv, rotations, range(size, length, size), kv_heads, block, window)[0], whole
        )


@HEAVY
@pytest.mark.parametrize(("block", "window"), [(1, None), (16, None), (4, 5)])
def test_attention_can_leave_out_position_0(block, window):
    qkv, rotations = torch.randn(40, 32), torch.cat([torch.ones(40, 4), torch.zeros(40, 4)], 1)
    qkv[0] = torch.nan
    for ops in both(torch.float32):
        out, _ = attend(ops, torch.float32, qkv, rotations, [1, 9], 1, block, window, first=1)
        assert_close(out[1:], attend(ops, torch.float32, qkv[1:], rotations, [], 1, block, window)[0])


@HEAVY
@pytest.mark.parametrize(
    "options",
    [{"soft_cap": 1.5}, {"sinks": torch.tensor([3.0, -torch.inf, 0.0, 200.0, 5.0, -2.0])}],
    ids=["soft cap", "sinks"],
)
def test_attention_with_options(options):
    torch.manual_seed(0)
    length = 280 if TESTED == "cpu" else 40
    qkv, rotations = torch.randn(length, 10 * 14), torch.cat([torch.ones(length, 7), torch.zeros(length, 7)], 1)

    def run(ops, chunk=length, **options):
        return attend(ops, torch.float32, qkv, rotations, range(chunk, length, chunk), 2, 4, 37, **options)[0]

    cpu, reference = both(torch.float32)
    whole = run(cpu, **options)
    assert_close(whole, run(reference, **options))
    assert (whole - run(cpu)).abs().max() > 0.1
    assert all(torch.equal(run(cpu, chunk, **options), whole) for chunk in (1, 7))


@pytest.mark.parametrize(("dim", "rotated"), [(14, 6), (72, 36)])
def test_rope_may_turn_only_the_start_of_each_head(dim, rotated):
    torch.manual_seed(0)
    qkv, angles = torch.randn(20, 10 * dim), torch.randn(20, rotated // 2)
    rotations = torch.cat([angles.cos(), angles.sin()], 1)
    heads = qkv.unflatten(1, (-1, dim))
    turned = torch.complex(*heads[..., :rotated].chunk(2, dim=-1)) * torch.polar(angles**0, angles)[:, None]
    expected = torch.cat([turned.real, turned.imag, heads[..., rotated:]], dim=-1).flatten(1)
    ((_, rows),) = in_chunks(20, [])
    for ops in both(torch.float32):
        queries = qkv.clone()
        ops.rotate(queries[:, dim:], dim, rotations, rows)
        assert_close(queries, torch.cat([qkv[:, :dim], expected[:, dim:]], dim=1))

    cpu, reference = both(torch.float32)
    ours, pages = attend(cpu, torch.float32, qkv, rotations, [7], 2, 4, None, dim=dim)
    theirs, their_pages = attend(reference, torch.float32, qkv, rotations, [], 2, 4, None, dim=dim)
    torch.testing.assert_close(pages, their_pages, equal_nan=True)
    assert_close(ours, theirs)


def test_rows_are_multiplied_scaled_and_capped():
    x, factors = torch.randn(3, 1030) * 40, torch.tensor([0.5, -3.0, 7.0])
    x[1, 5:8] = torch.tensor([torch.inf, -torch.inf, torch.nan])
    for ops in both(torch.float32):
        product, indexed, alike, capped = torch.empty(3, 1029), x.clone(), x.clone(), x.clone()
        ops.multiply(x[:, 1:], x[:, :-1], product)
        ops.scale_rows(indexed[:, :-1], factors, integers([2, 0, 2]))
        ops.scale_rows(alike, factors[:1])
        ops.soft_cap(capped, 30)
        torch.testing.assert_close(product, x[:, 1:] * x[:, :-1], equal_nan=True)
        assert torch.equal(indexed[:, -1], x[:, -1])
        torch.testing.assert_close(indexed[:, :-1], x[:, :-1] * factors[[2, 0, 2], None], equal_nan=True)
        torch.testing.assert_close(alike, x / 2, equal_nan=True)
        torch.testing.assert_close(capped, (x / 30).tanh().where(x.isfinite(), torch.nan) * 30, equal_nan=True)


def test_fp8_rounds_as_torch_does_and_saturates():
    exact = torch.arange(256, dtype=torch.uint8).view(FP8).float().nan_to_num().sort().values
    ties = (exact[1:] + exact[:-1]) / 2
    values = torch.cat([exact, ties, ties * 1.0001, ties * 0.9999, torch.tensor([500.0, -1e30, 1e-30])])
    rotations = torch.cat([torch.ones(1, len(values) // 2), torch.zeros(1, len(values) // 2)], 1)
    qkv = torch.cat([values * 0, values, values])[None]
    out, pages = attend(both(torch.float32)[0], FP8, qkv, rotations, [], 1, 1, None)
    expected = values.clamp(-448, 448).to(FP8).float()
    assert torch.equal(out[0], expected)
    assert any(torch.equal(page[0, 0].float(), expected) for page in pages)


@pytest.mark.skipif(TESTED != "cpu", reason="of the CPU's threads")
def test_a_recording_replays_on_new_data():
    cpu, _ = both(torch.float32)
    x, middle, out = torch.zeros(50, 40), torch.empty(50, 40), torch.empty(50, 40)
    double = cpu.pack(2 * torch.eye(40))
    replay = cpu.record(lambda: (cpu.linear(x, double, middle), cpu.linear(middle, double, out)))
    for _ in range(300):  # a thread that ran ahead of a launch would read the previous round's data
        before = cpu.progress()
        x.normal_()
        replay()
        assert torch.equal(out, 4 * x)
        assert cpu.progress() != before
