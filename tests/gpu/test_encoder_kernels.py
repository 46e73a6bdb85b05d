"""The kernels of encoders and of pooling: against the reference, and against themselves in other batches."""

import pytest
import torch

from actors_engine.gpu.kernels.interface import ENCODER_TILE
from actors_engine.gpu.kernels.options import PlainActivation
from actors_engine.gpu.layers.full_attention import encoder_tiles
from actors_engine.protocol.pooling import PoolingMode
from support.kernels import assert_close, attention_tolerance, both, integers


def randn(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


def nans(*shape):
    return torch.full(shape, torch.nan)


@pytest.mark.parametrize("width", [5, 32, 84])
def test_layer_norm_in_place(width):
    ops, reference = both(torch.float32)
    weight, bias = randn(2, width)
    ours, expected = randn(3, width) + 7, randn(3, width) + 7
    ops.layer_norm(ours, weight, bias, 1e-2, ours)
    reference.layer_norm(expected, weight, bias, 1e-2, expected)
    assert_close(ours, expected)


@pytest.mark.parametrize("activation", PlainActivation)
def test_activations(activation):
    ops, reference = both(torch.float32)
    x = torch.cat([torch.linspace(-12, 12, 999), torch.tensor([0, -80, 80])]).view(2, -1)
    ours, expected = nans(*x.shape), nans(*x.shape)
    ops.activate(x, activation, ours)
    reference.activate(x, activation, expected)
    assert_close(ours, expected, 1e-6)


def test_gather_can_add():
    ops, _ = both(torch.float32)
    table, out = randn(5, 21), randn(3, 21)
    expected = out + table[[4, 0, 4]]
    ops.gather(table, integers([4, 0, 4]), out, add=True)
    assert torch.equal(out, expected)


@pytest.mark.parametrize(("heads", "dim"), [(3, 14), (1, 72)])
def test_full_attention_sees_a_whole_sequence_and_no_other(heads, dim):
    ops, reference = both(torch.float32)
    lengths = [1, 19, ENCODER_TILE + 75, 32]  # the long one has several tiles, and several spans
    qkv = randn(sum(lengths), 3 * heads * dim)

    def attend(kernels, qkv, lengths):
        out = nans(len(qkv) + 2, heads * dim)
        tiles = integers([*encoder_tiles(lengths), (0, 0, 0, 0)])
        kernels.full_attention(torch.cat([qkv, nans(2, qkv.shape[1])]), heads, 0.3, tiles, out)
        return out[:-2]

    together = attend(ops, qkv, lengths)
    assert_close(together, attend(reference, qkv, lengths), attention_tolerance(ops))
    assert torch.equal(together, torch.cat([attend(ops, part, [len(part)]) for part in qkv.split(lengths)]))


@pytest.mark.parametrize("mode", PoolingMode)
def test_pooling_does_not_depend_on_where_a_sequence_is_cut(mode):
    ops, reference = both(torch.float32)
    x = randn(30, 150)

    def pool(kernels, *cuts):
        """Rows 4 and on are one sequence, and the first three another."""
        totals, out = nans(3, 150), nans(2, 150)
        for start, end in zip([0, *cuts], [*cuts, 26], strict=True):
            kernels.pool(x, mode, integers([(0, 3, 1, 0), (4 + start, end - start, 2, start)]), totals, out)
        return out

    assert_close(pool(ops), pool(reference))
    assert_close(pool(reference, 1, 9), pool(reference))
    assert torch.equal(pool(ops, 1, 9), pool(ops))
