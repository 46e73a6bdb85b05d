"""The CUDA kernels' ways to go faster, each against the plainest way: timed tiles, and operations that are fused."""

import pytest
import torch

from actors_engine.gpu.kernels import load_kernels
from actors_engine.gpu.kernels.cuda.tiles import (
    TIMED_ROWS,
    AttentionTile,
    AttentionTiles,
    MatmulTile,
    Operands,
    TileTable,
    read_table,
)
from actors_engine.gpu.kernels.interface import LayerCache
from actors_engine.gpu.kernels.options import Activation, AttentionOptions
from actors_engine.gpu.step.batch import RowBuffer, Shape
from actors_engine.gpu.weights.quantised import FP8_BY_BLOCK, FP8_BY_ROW, INT8, NVFP4, unpack
from support.cards import names, on_card
from support.kernels import FP8, INTERPRETED, integers
from support.schemes import made_up
from support.shuttle import Shuttle

pytestmark = pytest.mark.slow

BF16 = torch.bfloat16
SCHEMES = {
    Operands.HALF: None,
    Operands.FP8: FP8_BY_ROW,
    Operands.FP8_BLOCKS: FP8_BY_BLOCK,
    Operands.BYTES: INT8,
    Operands.FP4: NVFP4,
}
KV_HEADS, GROUP, DIM, BLOCK = (2, 4, 32, 16) if INTERPRETED else (8, 4, 128, 32)
WIDTH = KV_HEADS * GROUP * DIM


def cards_table():
    """The card's. The interpreter gets one tile of each sort."""
    if not INTERPRETED:
        return read_table(load_kernels("cuda", BF16, 1).device.card)
    tile = MatmulTile(32, 32, 64, 4, 3, BULK=True)
    tiles = AttentionTiles(AttentionTile(64, 32, 4, 3), AttentionTile(16, 32, 1, 3), span=64, warps_per_processor=1)
    return TileTable(matmul={kind: {1: [tile]} for kind in SCHEMES}, attention={"fp8": tiles, "16 bits": tiles})


@pytest.mark.parametrize("operands", SCHEMES)
def test_every_timed_tile_gives_the_bits_of_the_untimed_ones(operands):
    rows, outputs, depth = (35, 20, 288) if INTERPRETED else (2100, 1000, 4128)  # none fills its last tile
    scheme, x = SCHEMES[operands], torch.randn(rows, depth).to(BF16)
    weight = made_up(scheme, 2 * outputs, depth) if scheme else torch.randn(2 * outputs, depth) * depth**-0.5

    def product(ops):
        ops.gated_linear(x, ops.pack_gated(weight), Activation.SILU, out := torch.empty(rows, outputs))
        return out

    expected = product(Shuttle(on_card()[0]))
    gates, ups = (x.float() @ unpack(weight).T).chunk(2, 1)
    exact = torch.nn.functional.silu(gates) * ups
    assert (expected - exact).norm() < (0.06 if scheme and scheme.codes.dtype == FP8 else 0.01) * exact.norm()
    for tile in {tile for tiles in cards_table().matmul.get(operands, {}).values() for tile in tiles}:
        ops, launches = on_card(table=TileTable(matmul={operands: {1: [tile] * len(TIMED_ROWS)}}))
        assert torch.equal(product(Shuttle(ops)), expected), tile
        assert (launches[-1][2]["ROWS"], launches[-1][2]["BULK"]) == (tile.ROWS, tile.BULK)


class Sequences:
    """Three, whose contexts are in the pool already."""

    length = 160 if INTERPRETED else 1280

    def __init__(self, pool):
        blocks = self.length // BLOCK
        self.pages = torch.randn(3 * blocks, KV_HEADS, 2, BLOCK * DIM).to(pool)
        self.tables = integers(range(3 * blocks)).flip(0).view(3, blocks)
        self.qkv = torch.randn(3, self.length, KV_HEADS * (GROUP + 2) * DIM)
        self.rotations = torch.rand(self.length, DIM)

    def step(self, ops, counts):
        """Of the last so many rows of each. Returns its qkv, rows and cache on the device, and room for results."""
        spans, put = [(slot, self.length - count, self.length) for slot, count in counts.items()], ops.device.put
        buffer = RowBuffer(ops.device, self.length, 0)
        rows = buffer.view(buffer.fill(spans, Shape(0, 0, 0, 0)))
        qkv = put(torch.cat([self.qkv[slot, start:] for slot, start, _ in spans]))
        cache = LayerCache(put(self.pages.clone()), put(self.tables), BLOCK, None)
        return qkv, rows, cache, ops.device.zeros([len(qkv), WIDTH], BF16)


@pytest.mark.parametrize("pool", [BF16, FP8])
def test_short_and_tall_tiles_of_attention_give_the_same_bits_with_rope_fused_or_apart(pool):
    sequences, table = Sequences(pool), cards_table()
    ops, launches = on_card(table=table)
    reader = ops.pack(torch.randn(16, WIDTH))

    def apart(counts):
        qkv, rows, cache, out = sequences.step(ops, counts)
        ops.rotate_and_store(qkv, ops.device.put(sequences.rotations), rows, cache)
        ops.attention(qkv[:, :WIDTH], AttentionOptions(0.1), rows, cache, out)
        return out.cpu(), cache.pages.cpu()

    def fused(counts):
        qkv, rows, cache, out = sequences.step(ops, counts)
        launches.clear()
        ops.attention_for(reader, qkv, ops.device.put(sequences.rotations), AttentionOptions(0.1), rows, cache, out)
        return out.cpu(), cache.pages.cpu()

    mixed = {0: 1, 1: 24, 2: 3}  # the second sequence's last eight rows are too many for a short tile
    expected, sequences.pages = apart(mixed)
    results, pages = fused(mixed)
    assert torch.equal(results, expected)
    assert torch.equal(pages.view(torch.uint8), sequences.pages.view(torch.uint8))
    assert len({constants["LINES"] for name, _, constants in launches if name == "attend"}) == (
        2 if table.attention else 1
    )
    assert torch.equal(fused({1: 2})[0], expected[23:25])

    sequences.pages = torch.randn(pages.shape).to(pool)  # so that a key that is not stored shows
    decoded = fused({0: 1, 2: 3})
    assert "rotate_and_store" not in names(launches)
    for ours, plain in zip(decoded, apart({0: 1, 2: 3}), strict=True):
        assert torch.equal(ours.view(torch.uint8), plain.view(torch.uint8))


@pytest.mark.parametrize("scheme", [FP8_BY_ROW, FP8_BY_BLOCK], ids=["rows", "blocks"])
def test_rounding_to_fp8_in_the_norm_or_the_merge_gives_the_bits_of_rounding_apart(scheme):
    (ops, launches), sequences = on_card(processors=100), Sequences(BF16)
    put, matrix = ops.device.put, ops.pack(made_up(scheme, 16, WIDTH))

    def product(x):
        ops.linear(x, matrix, out := ops.device.zeros([len(x), 16], torch.float32))
        return out.cpu()

    qkv, rows, cache, out = sequences.step(ops, {0: 1, 1: 2})
    x, weight = qkv[:, :WIDTH].clone(), put(torch.rand(WIDTH))
    normed = product(ops.norm_for(matrix, x, weight, 1e-5, out))
    attended = product(
        ops.attention_for(matrix, qkv, put(sequences.rotations), AttentionOptions(0.1), rows, cache, out)
    )
    assert names(launches) == ["rms_norm", "multiply", "attend", "merge", "multiply"]

    assert torch.equal(normed, product(ops.norm_for(None, x, weight, 1e-5, out)))
    ops.rotate_and_store(qkv, put(sequences.rotations), rows, cache)
    ops.attention(qkv[:, :WIDTH], AttentionOptions(0.1), rows, cache, out)
    assert torch.equal(attended, product(out))
    assert names(launches).count("round_to_fp8") == 2
