"""Weights in twelve bits give what those in sixteen do, bit for bit."""

import pytest
import torch

from actors_engine.gpu.kernels import load_kernels
from actors_engine.gpu.kernels.cpu import lossless
from actors_engine.gpu.kernels.interface import Rows
from actors_engine.gpu.kernels.options import Activation
from support.kernels import integers

pytestmark = pytest.mark.skipif(not lossless.X86, reason="only x86 compresses")
DEPTH = 192


@pytest.fixture(scope="module")
def ops():
    return load_kernels("cpu", torch.bfloat16, 2)


@pytest.fixture
def weight():
    """With zeros, subnormals and outliers of every size, of which some groups need a table of their own."""
    torch.manual_seed(0)
    weight = torch.randn(70, DEPTH)
    odd = torch.randperm(weight.numel())[:40]
    weight.view(-1)[odd] *= 2.0 ** torch.randint(-140, 100, [40])
    weight[0, 0], weight[-1, -1] = -0.0, 1e30
    return weight.bfloat16()


@pytest.mark.parametrize("gated", [False, True])
def test_every_number_of_rows_gives_the_bits_of_plain_weights(ops, weight, gated, monkeypatch):
    pack, bias = ops.pack_gated if gated else ops.pack, torch.randn(len(weight))
    small = pack(weight, bias)
    monkeypatch.setattr(lossless, "compress", lambda *_: None)
    plain = pack(weight, bias)
    assert small.weight.dtype == lossless.TAG != plain.weight.dtype

    def run(x, matrix):
        out = torch.empty(len(x), matrix.outputs)
        ops.gated_linear(x, matrix, Activation.SILU, out) if gated else ops.linear(x, matrix, out)
        return out.view(torch.int32)

    for rows in [*range(1, 27), 230]:
        x = torch.randn(rows, DEPTH).to(ops.operand_dtype)
        assert torch.equal(run(x, small), run(x, plain)), rows


@pytest.mark.parametrize("transposed", [False, True])
def test_every_weight_is_read_back(ops, weight, transposed):
    table, count = ops.pack(weight[:64].T.contiguous().T if transposed else weight), 64 if transposed else len(weight)
    assert table.weight.dtype == lossless.TAG
    rows, out = Rows(integers([0] * count), integers(range(count)), None), torch.empty(count, DEPTH)
    ops.embed(integers([range(count)]), rows, table, 1.0, out)
    assert torch.equal(out.view(torch.int32), weight[:count].float().view(torch.int32))


def test_trained_sizes_take_three_quarters(ops):
    weight = (torch.randn(128, 1024) / 32).bfloat16()
    assert ops.pack(weight).weight.nbytes < 0.78 * weight.nbytes


@pytest.mark.parametrize("trouble", ["a group of every size", "no table in common"])
def test_weights_that_do_not_fit_stay_plain(ops, weight, trouble):
    if trouble == "a group of every size":
        weight[:16, :2] = 4.0 ** torch.arange(32).view(16, 2)
    else:
        weight = torch.ones_like(weight) * 4.0 ** (torch.arange(DEPTH) // 4 - 24).bfloat16()
    assert ops.pack(weight).weight.dtype != lossless.TAG
