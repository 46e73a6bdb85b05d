"""The one form of quantised matrices: GGUF's blocks in it, cutting and joining it, and rounding to it."""

import gguf
import numpy as np
import pytest
import torch

from actors_engine.gpu.weights import gguf_blocks
from actors_engine.gpu.weights.gguf_blocks import BLOCK_TYPES, from_blocks
from actors_engine.gpu.weights.quantised import INT4, INT8, Quantised, parts_of, scheme_of, unpack
from actors_engine.gpu.weights.rounding import quantise, rounding_for
from actors_engine.gpu.weights.stored import MatrixSource, Stored
from support.schemes import SCHEMES, made_up


def stored(weight, rounding=None):
    def read(rows, columns):
        if isinstance(weight, torch.Tensor):
            return weight[rows, columns]
        assert columns.start % weight.scheme.period == 0
        return weight[rows].columns(columns.start, columns.stop)

    return Stored.of(MatrixSource(*weight.shape, scheme_of(weight), read, rounding), torch.float32)


def bytes_of(weight):
    tensors = [part.tensors.values() if isinstance(part, Quantised) else [part] for part in parts_of(weight)]
    return sum(tensor.nbytes for part in tensors for tensor in part)


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_random_blocks_have_the_values_that_gguf_gives_them(name, monkeypatch):
    monkeypatch.setattr(gguf_blocks, "WEIGHTS_AT_ONCE", 2**14)  # so that it takes several turns, and a short last one
    gguf_type = gguf.GGMLQuantizationType[name]
    weights, nbytes = gguf.GGML_QUANT_SIZES[gguf_type]
    file = np.random.default_rng(0).integers(256, size=(100, 1024 // weights * nbytes), dtype=np.uint8)
    file.flags.writeable = False
    blocks = file[:, 256 // weights * nbytes :]  # as a rank reads its columns
    with np.errstate(all="ignore"):  # random scales may be infinite or NaN
        expected = gguf.dequantize(blocks.copy(), gguf_type)
    weight = from_blocks(name, blocks)
    assert np.array_equal(unpack(weight).numpy(), expected, equal_nan=True)
    assert bytes_of(weight) == weight.scheme.nbytes(100, 768) <= 1.03 * blocks.size


def test_zero_points_are_taken_from_the_codes():
    scheme = SCHEMES["awq"]._replace(group=16)
    codes = torch.full([1, 16], 0xF2, dtype=torch.uint8)
    weight = Quantised(scheme, codes, torch.tensor([[0.5, 2]]).half(), zero_points=torch.tensor([[3, 16]]).char())
    assert unpack(weight).tolist() == [[-0.5, 6] * 8 + [-28, -2] * 8]


@pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)
def test_rows_are_picked_and_joined_and_columns_cut_without_changing_a_weight(scheme):
    first, second = made_up(scheme, 5, 768), made_up(scheme, 4, 768)
    whole, expected = Stored.cat(stored(first), stored(second)), torch.cat([unpack(first), unpack(second)])
    for rows in (slice(3, 7), torch.tensor([8, 3, 2, 5, 4])):
        for start, stop in [(0, 768), (256, 512), (384, 768), (96, 416), (48, 96), (7, 20)]:
            part = whole[rows, start:stop]
            read = part.read()
            assert torch.equal(unpack(read), expected[rows, start:stop])
            assert (part.nbytes, part.schemes) == (bytes_of(read), (scheme_of(read),))
            assert isinstance(read, Quantised) or start in (48, 7)


def test_matrices_of_different_schemes_are_joined_packed():
    schemes = [SCHEMES["Q4_K"], SCHEMES["Q4_K"], SCHEMES["Q6_K"]]
    parts = [*(made_up(scheme, 4, 512) for scheme in schemes), torch.randn(2, 512)]
    share = Stored.cat(*map(stored, parts))[1:, 256:]
    read = share.read()
    assert share.schemes == tuple(map(scheme_of, read.parts)) == (*schemes[1:], None)
    assert share.nbytes == bytes_of(read)
    assert torch.equal(unpack(read), torch.cat([unpack(part) for part in parts])[1:, 256:])


@pytest.mark.parametrize("scheme", [INT8, INT4], ids=["int8", "int4"])
def test_a_weight_is_rounded_alike_wherever_its_matrix_is_cut(scheme):
    weight = torch.randn(6, 600)
    for columns in (slice(128, 256), slice(288, 600), slice(7, 20)):
        assert torch.equal(
            unpack(stored(weight, scheme)[2:, columns].read()), unpack(quantise(weight, scheme))[2:, columns]
        )


def test_int8_is_within_half_a_step_of_each_groups_largest():
    weight = torch.randn(3000, 100) * torch.logspace(-6, 2, 100)
    weight[0] = 0
    for exact, rounded in zip(weight.split(64, 1), unpack(quantise(weight, INT8)).split(64, 1), strict=True):
        assert ((exact - rounded).abs() <= exact.abs().amax(1, keepdim=True) / 253.9).all()


def test_int4_is_within_about_half_a_step_of_each_groups_range():
    torch.manual_seed(0)
    weight = torch.randn(1000, 320) * torch.logspace(-8, 3, 1000)[:, None]
    weight[0] = 0
    weight[1] += 3e-8
    for exact, rounded in zip(weight.split(32, 1), unpack(quantise(weight, INT4)).split(32, 1), strict=True):
        step = (exact.amax(1, keepdim=True) - exact.amin(1, keepdim=True)) / 15
        assert ((exact - rounded).abs() <= 0.52 * step).all()


def test_int4_leaves_eight_bits_to_the_vocabulary_and_to_rows_of_odd_length():
    names = "model.layers.0.mlp.up_proj.weight", "model.embed_tokens.weight", "lm_head.weight"
    assert [rounding_for("int4", name, 64) for name in names] == [INT4, INT8, INT8]
    assert rounding_for("int4", names[0], 63) == INT8
