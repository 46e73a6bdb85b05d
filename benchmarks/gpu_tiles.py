"""Times tiles on the card at hand, and writes its table. Only tiles that give the same bits can get into it."""

import contextlib
import itertools
import math
import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from typing import NamedTuple

import msgspec
import torch
import triton
from gpu_kernels import BF16, BLOCK, Sizes, random_weight, weight_bytes
from torch import Tensor
from triton.runtime.errors import OutOfResources

from actors_engine.gpu.kernels.cuda.driver import NvidiaGpu
from actors_engine.gpu.kernels.cuda.gpu import Gpu
from actors_engine.gpu.kernels.cuda.kernels import CudaKernels
from actors_engine.gpu.kernels.cuda.tiles import (
    TIMED_HEAD,
    TIMED_LINES,
    TIMED_ROWS,
    AttentionTile,
    AttentionTiles,
    Card,
    MatmulTile,
    Operands,
    TileTable,
    pool_kind,
)
from actors_engine.gpu.kernels.interface import LayerCache, Matrix
from actors_engine.gpu.kernels.options import Activation, AttentionOptions
from actors_engine.gpu.step.batch import RowBuffer, Shape
from actors_engine.gpu.weights.quantised import FP8, FP8_BY_BLOCK, FP8_BY_ROW, INT8, NVFP4
from actors_engine.protocol.host_limits import usable_cores

SCHEMES = {
    Operands.HALF: None,
    Operands.FP8: FP8_BY_ROW,
    Operands.FP8_BLOCKS: FP8_BY_BLOCK,
    Operands.BYTES: INT8,
    Operands.FP4: NVFP4,
}
WORTH_A_BUILD = 1.03  # every tile more makes a first start longer

# Lines, rows, bytes of depth, warps and stages.
UNSCALED_TILES = [
    (32, 16, 512, 2, 4),
    (64, 16, 256, 4, 4),
    (64, 16, 512, 4, 3),
    (64, 16, 512, 4, 5),
    (64, 32, 256, 4, 4),
    (64, 32, 512, 4, 4),
    (64, 64, 256, 4, 3),
    (64, 64, 256, 4, 6),
    (64, 128, 128, 4, 4),
    (64, 128, 256, 4, 4),
    (128, 128, 128, 4, 3),
    (128, 128, 128, 8, 3),
    (128, 128, 128, 8, 6),
    (128, 256, 128, 8, 4),
]
SCALED_TILES = [  # their depth is the scales'
    (64, 16, 128, 4, 4),
    (64, 16, 128, 4, 8),
    (64, 32, 128, 4, 6),
    (64, 64, 128, 4, 4),
    (64, 128, 128, 4, 3),
    (128, 128, 128, 8, 4),
]
PREFETCHED = 2048  # bytes
SHORT_TILES = {32: [(1, 3), (1, 5), (2, 5)], 64: [(2, 3), (2, 5), (4, 3), (4, 5)]}  # warps and stages, by step
TALL_TILES = [(4, 3), (4, 5)]
SPANS = (128, 256)
WARPS_PER_PROCESSOR = (8, 16, 32, 128)
KV_HEADS = 8
GROUP = 4
STREAMS = {1: 1, 32: 1, 128: 2, 448: 4}  # how much each counts
PREFILL = 2048
PREFILL_COUNTS = 1


class Layer(NamedTuple):
    depth: int
    kind: str


LAYERS = dict(
    zip(
        TIMED_LINES, [Layer(4096, "plain"), Layer(8192, "add"), Layer(4096, "plain"), Layer(4096, "gated")], strict=True
    )
)


def operands_on(card: Card) -> list[Operands]:
    return [kind for kind in SCHEMES if card.has_fp8 or kind not in (Operands.FP8, Operands.FP8_BLOCKS)]


def matmul_candidates(card: Card, operands: Operands) -> Iterator[MatmulTile]:
    value_bytes = 2 if operands == Operands.HALF else 1
    shapes = UNSCALED_TILES if operands in (Operands.HALF, Operands.FP8) else SCALED_TILES
    for lines, rows, depth_bytes, warps, stages in shapes:
        for bulk in (False, True) if card.capability >= 90 else (False,):
            for prefetch in (0, PREFETCHED) if card.capability >= 90 and rows <= 32 else (0,):
                yield MatmulTile(lines, rows, depth_bytes // value_bytes, warps, stages, bulk, prefetch)


def attention_candidates() -> Iterator[AttentionTiles]:
    for span, (step, shorts) in itertools.product(SPANS, SHORT_TILES.items()):
        for short, tall in itertools.product([None, *shorts], TALL_TILES):
            yield AttentionTiles(AttentionTile(64, step, *tall), short and AttentionTile(16, step, *short), span)


class Product:
    """A norm and a matmul, as in a layer, with enough copies of the weights to overflow the L2 cache."""

    def __init__(self, gpu: Gpu, operands: Operands, lines: int, layer: Layer, copies: int, rows: int) -> None:
        self._gpu = gpu
        self._operands = operands
        self._kind = layer.kind
        ops = CudaKernels(BF16, gpu)
        gated = layer.kind == "gated"
        pack = ops.pack_gated if gated else ops.pack
        self._matrices = [pack(random_weight(SCHEMES[operands], lines, layer.depth, gpu.place)) for _ in range(copies)]
        self._x = torch.randn(rows, layer.depth, device=gpu.place)
        self._ones, self._normed = torch.ones_like(self._x[0]), self._x.to(BF16)
        self._out = gpu.zeros([rows, self._matrices[0].outputs], BF16 if gated else torch.float32)

    def kernels(self, tile: MatmulTile | None) -> CudaKernels:
        matmul = {self._operands: {1: [tile] * len(TIMED_ROWS)}} if tile else {}
        return CudaKernels(BF16, self._gpu, table=TileTable(matmul=matmul))

    def result(self, ops: CudaKernels, rows: int) -> Tensor:
        self._out[:rows].zero_()
        self._run(ops, rows, self._matrices[:1])
        return self._out[:rows].clone()

    def seconds(self, ops: CudaKernels, rows: int) -> float:
        return self._gpu.seconds(partial(self._run, ops, rows, self._matrices)) / len(self._matrices)

    def _run(self, ops: CudaKernels, rows: int, matrices: list[Matrix]) -> None:
        for matrix in matrices:
            x = ops.norm_for(matrix, self._x[:rows], self._ones, 1e-5, self._normed[:rows])
            if self._kind == "gated":
                ops.gated_linear(x, matrix, Activation.SILU, self._out[:rows])
            else:
                ops.linear(x, matrix, self._out[:rows], add=self._kind == "add")


class Attention:
    """Sequences of 1,000 to 2,000 tokens."""

    def __init__(self, gpu: Gpu, pool: torch.dtype, sequences: int) -> None:
        self._gpu = gpu
        tables = gpu.put(torch.randperm(sequences * PREFILL // BLOCK, dtype=torch.int32).view(sequences, -1))
        pages = torch.randn(tables.numel(), KV_HEADS, 2, BLOCK * TIMED_HEAD, dtype=BF16, device=gpu.place)
        self.cache = LayerCache(pages.to(pool), tables, BLOCK, None)
        self._qkv = torch.randn(PREFILL, KV_HEADS * (GROUP + 2) * TIMED_HEAD, device=gpu.place)
        self._rotations = torch.rand(PREFILL, TIMED_HEAD, device=gpu.place)
        self._out = gpu.zeros([PREFILL, KV_HEADS * GROUP * TIMED_HEAD], BF16)

    def kernels(self, tiles: AttentionTiles) -> CudaKernels:
        return CudaKernels(BF16, self._gpu, table=TileTable(attention={pool_kind(self.cache): tiles}))

    def decode(self, ops: CudaKernels, streams: int) -> Callable[[], Tensor]:
        lengths = [1000 + (500 + 389 * slot) % 1000 for slot in range(streams)]
        return self._step(ops, [(slot, length, length + 1) for slot, length in enumerate(lengths)], 0)

    def prefill(self, ops: CudaKernels) -> Callable[[], Tensor]:
        return self._step(ops, [(0, 0, PREFILL)], 0)

    def decodes_as_it_prefills(self, ops: CudaKernels) -> bool:
        together = self.prefill(ops)().clone()
        rows = range(0, PREFILL, 61)
        return all(torch.equal(self._step(ops, [(0, row, row + 1)], row)()[0], together[row]) for row in rows)

    def _step(self, ops: CudaKernels, spans: list[tuple[int, int, int]], first: int) -> Callable[[], Tensor]:
        buffer = RowBuffer(self._gpu, PREFILL, 0)
        rows = buffer.view(buffer.fill(spans, Shape(0, 0, 0, 0)))
        qkv = self._qkv[first:][: len(rows.slots)]
        out = self._out[: len(rows.slots)]
        reader = Matrix(out, None, 0)
        return partial(
            ops.attention_for, reader, qkv, self._rotations, AttentionOptions(TIMED_HEAD**-0.5), rows, self.cache, out
        )


@cache
def _worker_gpu() -> Gpu:
    return NvidiaGpu()


def _compile_matmul(operands: Operands, tile: MatmulTile) -> None:
    for kind in {layer.kind for layer in LAYERS.values()}:
        product = Product(_worker_gpu(), operands, 256, Layer(4096, kind), copies=1, rows=16)
        with contextlib.suppress(OutOfResources):
            product.result(product.kernels(tile), 16)


def _compile_attention(pool: torch.dtype, tiles: AttentionTiles) -> None:
    attention = Attention(_worker_gpu(), pool, 1)
    with contextlib.suppress(OutOfResources):
        attention.decode(attention.kernels(tiles), 1)()
        attention.prefill(attention.kernels(tiles))()


def compile_on_all_cores(card: Card) -> None:
    """Triton keeps the results on disk, where this process then finds them."""
    with ProcessPoolExecutor(min(usable_cores(), 16), multiprocessing.get_context("spawn")) as workers:
        jobs = [
            workers.submit(_compile_attention, pool, tiles) for tiles in attention_candidates() for pool in (BF16, FP8)
        ]
        for operands in operands_on(card):
            jobs += [workers.submit(_compile_matmul, operands, tile) for tile in matmul_candidates(card, operands)]
        for job in jobs:
            job.result()


def time_matmuls(gpu: Gpu, operands: Operands, lines: int) -> dict[int, dict[MatmulTile, float]]:
    """By rows, the seconds of each tile that has given the bits of the untimed tiles at every size."""
    layer = LAYERS[lines]
    copies = -(-Sizes().beyond_cache // weight_bytes(SCHEMES[operands], lines, layer.depth))
    product = Product(gpu, operands, lines, layer, copies, TIMED_ROWS[-1])
    expected = product.result(product.kernels(None), TIMED_ROWS[-1])
    times: dict[int, dict[MatmulTile, float]] = {rows: {} for rows in TIMED_ROWS}
    for tile in matmul_candidates(gpu.card, operands):
        ops = product.kernels(tile)
        with contextlib.suppress(OutOfResources):
            if torch.equal(product.result(ops, TIMED_ROWS[-1]), expected):
                for rows in TIMED_ROWS:
                    if rows >= tile.ROWS and (rows <= 4 * tile.ROWS or tile.ROWS >= 128):
                        times[rows][tile] = product.seconds(ops, rows)
    return times


def choose_matmuls(times: dict[int, dict[MatmulTile, float]]) -> list[MatmulTile]:
    chosen: list[MatmulTile] = []
    for by_tile in times.values():
        costs = {tile: seconds * (1 if tile in chosen else WORTH_A_BUILD) for tile, seconds in by_tile.items()}
        chosen.append(min(costs, key=costs.__getitem__))
    return chosen


def time_attention(attention: Attention, gpu: Gpu) -> dict[AttentionTiles, list[float]]:
    """The seconds for each of STREAMS, and then for a prefill."""
    times = {}
    for candidate in attention_candidates():
        with contextlib.suppress(OutOfResources):
            ops = attention.kernels(candidate)
            if not attention.decodes_as_it_prefills(ops):
                continue
            for warps in WARPS_PER_PROCESSOR:
                tiles = msgspec.structs.replace(candidate, warps_per_processor=warps)
                ops = attention.kernels(tiles)
                steps = [*(attention.decode(ops, streams) for streams in STREAMS), attention.prefill(ops)]
                times[tiles] = [gpu.seconds(step) for step in steps]
    return times


def choose_attention(times: dict[AttentionTiles, list[float]]) -> AttentionTiles:
    """By a weighted geometric mean."""
    counts = [*STREAMS.values(), PREFILL_COUNTS]
    return min(times, key=lambda tiles: math.prod(map(pow, times[tiles], counts)))


def write_table(gpu: Gpu) -> None:
    compile_on_all_cores(gpu.card)
    table = TileTable(f"{torch.cuda.get_device_name()}, Triton {triton.__version__}")
    for pool in (BF16, FP8) if gpu.card.has_fp8 else (BF16,):
        attention = Attention(gpu, pool, max(STREAMS))
        table.attention[pool_kind(attention.cache)] = choose_attention(time_attention(attention, gpu))
    for operands in operands_on(gpu.card):
        table.matmul[operands] = {lines: choose_matmuls(time_matmuls(gpu, operands, lines)) for lines in TIMED_LINES}
    gpu.card.table_file.parent.mkdir(exist_ok=True)
    gpu.card.table_file.write_text(msgspec.json.encode(table).decode().replace("]],", "]],\n") + "\n")
    print(f"Wrote {gpu.card.table_file}")
