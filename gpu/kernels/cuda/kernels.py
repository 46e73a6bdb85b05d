"""The operations, as launches of the Triton kernels."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import triton
from torch import Tensor
from triton import cdiv, next_power_of_2

from ....protocol.model import Experts
from ...quantised import FP4, FP8, Quantised, Scheme
from ...stored import Packable, read
from ..interface import Kernels, LayerCache, Matrix, Picks, Routes, Rows, Runs, SamplerState, Scores
from . import attention, matmul, rope, routing, rowwise, sampling
from .gpu import Gpu
from .tiles import SCALED_DEPTH, attention_tile, best_matmul_tile, matmul_tiles, padded
from .vendor import Vendor

CHUNK = 1024  # columns to a program, where nothing is added across them
VOCABULARY_CHUNK = 4096
MERGED_AT_ONCE = 4
NO_WINDOW = 2**30


@dataclass(frozen=True)
class Scaled(Matrix):
    """A `Quantised`, on the device."""

    scheme: Scheme
    scales: Tensor
    factors: Tensor


class CudaKernels(Kernels):
    device: Gpu

    def __init__(self, dtype: torch.dtype, gpu: Gpu, deterministic: bool = True) -> None:
        self.device, self.card, self.dtype, self.operand_dtype = gpu, gpu.card, dtype, dtype
        self.arithmetic = f"cuda, {gpu.name}, Triton {triton.__version__}" + ", cuBLAS" * (not deterministic)
        self._vendor = None if deterministic else Vendor(gpu, dtype)
        # By name and size, which no batch changes: graphs keep the address.
        self._workspace = cache(lambda name, size, dtype=torch.float32: gpu.zeros([size], dtype))
        self._warming_up = False
        self._launches = 0

    def pack_stack(self, count: int, weight: Callable[[int], Packable], *, gated: bool = False) -> Matrix:
        for index in range(count):
            matrix = read(weight(index))
            parts = matrix.tensors if isinstance(matrix, Quantised) else (self.device.put(matrix).to(self.dtype),)
            if index == 0:
                stacks = [self.device.zeros([count, *part.shape], part.dtype) for part in parts]
            for stack, part in zip(stacks, parts, strict=True):
                stack[index] = self.device.put(part)
        outputs = matrix.shape[0] // (1 + gated)
        if isinstance(matrix, Tensor):
            return Matrix(stacks[0], None, outputs)
        codes, scales, factors = map(self._as_card_takes, stacks)
        return Scaled(codes, None, outputs, matrix.scheme, scales, factors)

    def _single(self, stack: Matrix, bias: Tensor | None, gated: bool) -> Matrix:
        matrix = super()._single(stack, None if bias is None else self.device.put(bias), gated)
        if self._vendor and not isinstance(matrix, Scaled):
            activation = "silu" if gated else None
            self._vendor.race(
                matrix.weight,
                gated,
                lambda x, out, by_vendor: self._dense(x, matrix, out, activation, False, by_vendor),
            )
        return matrix

    def embed(self, tokens: Tensor, rows: Rows, table: Matrix, scale: float, out: Tensor) -> None:
        ids = *_strided(tokens), rows.seats, rows.positions
        self._by_chunks(matmul.embed, out, *ids, table.weight, out.shape[1], float(scale), *_strided(out))

    def gather(self, x: Tensor, indices: Tensor, out: Tensor) -> None:
        self._by_chunks(rowwise.gather, out, *_strided(x), indices, out.shape[1], *_strided(out))

    def copy(self, x: Tensor, out: Tensor) -> None:
        self._by_chunks(rowwise.gather, out, *_strided(x), None, out.shape[1], *_strided(out))

    def spread(self, logits: Tensor, columns: Tensor, out: Tensor) -> None:
        self._by_chunks(rowwise.spread, out, *_strided(logits), columns, out.shape[1], *_strided(out))

    def advance(self, cursors: Tensor, by: Tensor) -> None:
        self._by_chunks(rowwise.advance, cursors, *_strided(cursors), by, len(by))

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, out: Tensor, *, add: bool = False) -> None:
        size = next_power_of_2(len(weight))
        self._launch(
            rowwise.rms_norm, (len(x), x.shape[1] // len(weight)), *_strided(x), weight, len(weight), float(eps),
            *_strided(out), ADD=add, SIZE=size, num_warps=min(max(size // 512, 1), 16),
        )  # fmt: skip

    def linear(
        self, x: Tensor, matrix: Matrix, out: Tensor, *, add: bool = False, batches: Tensor | None = None
    ) -> None:
        self._linear(x, matrix, out, None, add, batches)

    def gated_linear(
        self, x: Tensor, matrix: Matrix, activation: str, out: Tensor, *, batches: Tensor | None = None
    ) -> None:
        self._linear(x, matrix, out, activation, False, batches)

    def linear_per_head(self, x: Tensor, stack: Matrix, out: Tensor) -> None:
        self._multiply(x, stack, out, None, False, heads=len(stack.weight))

    def _linear(
        self, x: Tensor, matrix: Matrix, out: Tensor, activation: str | None, add: bool, batches: Tensor | None
    ) -> None:
        if self._vendor and batches is None and not isinstance(matrix, Scaled):
            by_vendor = self._vendor.wins(matrix.weight, bool(activation), len(x))
            if self._warming_up:
                self._dense(x[:0], matrix, out[:0], activation, add, not by_vendor)
            self._dense(x, matrix, out, activation, add, by_vendor)
        else:
            self._multiply(x, matrix, out, activation, add, batches)

    def _dense(
        self, x: Tensor, matrix: Matrix, out: Tensor, activation: str | None, add: bool, by_vendor: bool
    ) -> None:
        def finish(products: Tensor, own: Tensor) -> None:
            arguments = products, matrix.bias, matrix.outputs, *_strided(own)
            self._by_chunks(matmul.finish, own, *arguments, ACTIVATION=activation, ADD=add)

        if self._vendor and by_vendor:
            self._vendor.multiply(x, matrix.weight, out, finish)
        else:
            self._multiply(x, matrix, out, activation, add)

    def _multiply(
        self, x: Tensor, matrix: Matrix, out: Tensor, activation: str | None, add: bool,
        batches: Tensor | None = None, heads: int = 1,
    ) -> None:  # fmt: skip
        assert x.dtype == self.operand_dtype
        rows, scheme = len(x), matrix.scheme if isinstance(matrix, Scaled) else None
        scales, x_scales = (matrix.scales, matrix.factors) if isinstance(matrix, Scaled) else (None, None), None
        if scheme and self._multiplies_in_fp8(scheme) and heads == 1:
            x, x_scales = self._to_fp8(x)
        tiles = matmul_tiles(self.card, self.dtype.itemsize, bool(activation), scheme)
        runs = 1 if batches is None else min(rows, len(batches))
        best = best_matmul_tile(self.card, tiles, cdiv(rows, runs), matrix.outputs, runs * heads)
        for tile in tiles if self._warming_up else [best]:
            programs = cdiv(rows, tile.ROWS) if batches is None else runs
            self._launch(
                matmul.multiply, (programs if tile is best else 0, cdiv(matrix.outputs, tile.OUTPUTS), heads),
                *_strided(x), x_scales, rows, batches, matrix.weight, *scales, matrix.bias, matrix.outputs,
                x.shape[1] // heads, *_strided(out), ACTIVATION=activation, ADD=add, GROUP=scheme and scheme.group,
                FP4=bool(scheme and scheme.codes == FP4), **tile._asdict(),
            )  # fmt: skip

    def _multiplies_in_fp8(self, scheme: Scheme) -> bool:
        return scheme.codes == FP8 and scheme.group >= SCALED_DEPTH and self.card.has_fp8 and self.dtype.itemsize == 2

    def _to_fp8(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each row has a scale for each step of the matmul. The results have room for the whole buffer of `x`."""
        (rows, depth), steps = x.shape, cdiv(x.shape[1], SCALED_DEPTH)
        capacity = x.untyped_storage().nbytes() // (depth * x.element_size())
        codes = self._workspace("codes", capacity * depth, FP8)[: rows * depth].view(rows, depth)
        scales = self._workspace("scales", capacity * steps)
        self._by_chunks(rowwise.to_fp8, x, *_strided(x), depth, codes, scales, GROUP=SCALED_DEPTH)
        return codes, scales

    def route(self, logits: Tensor, bias: Tensor, experts: Experts, out: Routes) -> None:
        self._launch(
            routing.choose, (len(logits),), logits, bias, float(experts.scale), out.experts, out.weights,
            GROUPS=experts.groups, MEMBERS=experts.count // experts.groups, KEPT=experts.kept_groups,
            CHOSEN=experts.chosen, SIGMOID=experts.scoring == "sigmoid", NORMALISED=experts.normalised, num_warps=1,
        )  # fmt: skip
        self._launch(
            routing.sort_by_expert, (experts.count,), out.experts, len(out.sources), out.places, out.sources,
            out.batches, CHOSEN=experts.chosen, BINS=max(next_power_of_2(experts.count), 32), CHUNK=CHUNK,
        )  # fmt: skip

    def combine(self, results: Tensor, routes: Routes, out: Tensor) -> None:
        arguments = results, routes.places, routes.weights, out.shape[1], *_strided(out)
        self._by_chunks(routing.combine, out, *arguments, CHOSEN=routes.places.shape[1])

    def keep_experts(self, batches: Tensor, kept: range) -> None:
        count = len(batches)
        self._launch(routing.keep_experts, (1,), batches, count, kept.start, len(kept), BINS=next_power_of_2(count))

    def add_in_order(self, terms: Tensor, out: Tensor) -> None:
        grid = (cdiv(len(out), CHUNK),)
        self._launch(rowwise.add_in_order, grid, terms, len(out), out, TERMS=len(terms), CHUNK=CHUNK)

    def rotate_and_store(self, qkv: Tensor, rotations: Tensor, rows: Rows, cache: LayerCache) -> None:
        kv_heads, dim = cache.pages.shape[1], rotations.shape[1]
        self._launch(
            rope.rotate_and_store, (len(qkv), kv_heads), *_strided(qkv), rotations, rows.seats, rows.positions,
            self._paged(cache), KV_HEADS=kv_heads, GROUP=qkv.shape[1] // (kv_heads * dim) - 2, DIM=dim,
            BLOCK=cache.block,
        )  # fmt: skip

    def rotate_and_store_latent(
        self, rotary: Tensor, entries: Tensor, rotations: Tensor, rows: Rows, cache: LayerCache
    ) -> None:
        turned = rotations.shape[1]
        self._launch(
            rope.rotate_and_store_latent, (len(entries),), *_strided(rotary), *_strided(entries), rotations, rows.seats,
            rows.positions, self._paged(cache), HEADS=rotary.shape[1] // turned, RANK=entries.shape[1] - turned,
            ROPE=turned, BLOCK=cache.block, num_warps=8,
        )  # fmt: skip

    def attention(self, queries: Tensor, scale: float, rows: Rows, cache: LayerCache, out: Tensor) -> None:
        self._attend(queries, None, scale, rows, cache, out, cache.pages.shape[1], cache.pages.shape[3] // cache.block)

    def latent_attention(
        self, absorbed: Tensor, rotary: Tensor, scale: float, rows: Rows, cache: LayerCache, out: Tensor
    ) -> None:
        heads = (absorbed.shape[1] + rotary.shape[1]) // cache.pages.shape[2]
        self._attend(absorbed, rotary, scale, rows, cache, out, 1, absorbed.shape[1] // heads)

    def _attend(
        self, queries: Tensor, rotary: Tensor | None, scale: float, rows: Rows, cache: LayerCache, out: Tensor,
        kv_heads: int, dim: int,
    ) -> None:  # fmt: skip
        group, wide, strands = queries.shape[1] // (kv_heads * dim), padded(dim), attention.STRANDS.value
        turned = 0 if rotary is None else rotary.shape[1] // group
        tile = attention_tile(self.card, self.dtype.itemsize, group, wide, padded(turned) if turned else 0)
        if cache.pages.dtype == FP8 and not self.card.has_fp8:
            tile = tile._replace(num_stages=1)  # Triton fails to pipeline keys that it must convert by hand
        longest = min(rows.longest_tile, len(queries))
        grid = len(rows.tiles), kv_heads * cdiv(longest * group, tile.LINES)
        most_apart = 2 * self.card.processors  # more programs than these fill the card without sharing out strands
        shares = min(max(2 * most_apart // math.prod(grid), 1), strands)
        partials = self._workspace("partials", most_apart * strands * tile.LINES * (wide + 4))
        shape = {"KV_HEADS": kv_heads, "GROUP": group, "DIM": dim, "WIDE": wide}
        self._launch(
            attention.attend, (*grid, shares), *_strided(queries), rotary, 0 if rotary is None else rotary.stride(0),
            float(scale), rows.seats, rows.positions, rows.tiles, self._paged(cache), cache.window or NO_WINDOW,
            cache.first, partials, *_strided(out), ROPE=turned, WIDE_ROPE=padded(turned), BLOCK=cache.block,
            **shape, **tile._asdict(),
        )  # fmt: skip
        if shares > 1 or self._warming_up:
            lines = min(longest * group, tile.LINES) if shares > 1 else 0
            self._launch(
                attention.merge, (*grid, cdiv(lines, MERGED_AT_ONCE)), rows.positions, rows.tiles, partials,
                *_strided(out), **shape, LINES=tile.LINES, AT_ONCE=MERGED_AT_ONCE,
            )  # fmt: skip

    def sample(self, logits: Tensor, picks: Picks, state: SamplerState, out: Tensor) -> None:
        rows, vocab = logits.shape
        self._launch(
            sampling.sample, (min(rows, self.card.processors),), logits, rows, vocab, picks.seats, picks.positions,
            picks.guided, picks.masks, picks.relaxed, float(picks.relaxed_delta), sampling.State(**vars(state)),
            state.tokens.stride(0), self._workspace("scores", self.card.processors * vocab), out, **_sweep(vocab),
        )  # fmt: skip

    def accept(self, sampled: Tensor, picks: Picks, runs: Runs, tokens: Tensor) -> None:
        self._launch(
            sampling.accept, (len(runs.firsts),), sampled, picks.seats, picks.positions, runs.firsts, runs.drafts,
            runs.accepted, *_strided(tokens), num_warps=1,
        )  # fmt: skip

    def logprobs(self, logits: Tensor, tokens: Tensor, top: Tensor, out: Scores) -> None:
        rows, vocab = logits.shape
        self._launch(sampling.logprobs, (rows,), logits, vocab, tokens, top, *vars(out).values(), **_sweep(vocab))

    def record(self, operations: Callable[[], None]) -> Callable[[], None]:
        """The second run is captured. Most shapes of prefill never come again, and a graph would cost them more."""
        runs, graph = 0, operations

        def replay() -> None:
            nonlocal runs, graph
            runs += 1
            if runs == 2:
                graph = self.device.capture(operations)
            graph()
            self._launches += 1

        return replay

    @contextlib.contextmanager
    def warming_up(self) -> Iterator[None]:
        """The variants that this batch does not need are launched on an empty grid, which compiles and loads them."""
        self._warming_up = True
        try:
            yield
        finally:
            self._warming_up = False

    def progress(self) -> int:
        return self._launches

    def _launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        self.device.launch(kernel, grid, *arguments, **constants)
        self._launches += 1

    def _by_chunks(self, kernel: Any, out: Tensor, *arguments: Any, **constants: Any) -> None:
        self._launch(kernel, (len(out), cdiv(out.shape[1], CHUNK)), *arguments, **constants, CHUNK=CHUNK)

    def _paged(self, cache: LayerCache) -> rope.Paged:
        return rope.Paged(*_strided(self._as_card_takes(cache.pages)), *_strided(cache.tables))

    def _as_card_takes(self, tensor: Tensor) -> Tensor:
        return tensor.view(torch.uint8) if tensor.dtype == FP8 and not self.card.has_fp8 else tensor


def _strided(rows: Tensor) -> tuple[Tensor, int]:
    return rows, rows.stride(0)


def _sweep(vocab: int) -> dict[str, int]:
    return {"CHUNK": min(next_power_of_2(vocab), VOCABULARY_CHUNK), "num_warps": 16}
