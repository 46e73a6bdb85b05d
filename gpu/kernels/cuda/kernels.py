"""The operations, as launches of the Triton kernels."""

import contextlib
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace

import msgspec
import torch
import triton
from torch import Tensor
from triton import cdiv, next_power_of_2

from ....protocol.pooling import PoolingMode
from ...weights.quantised import Mixed, unpack
from ...weights.stored import Packable, read
from ..interface import (
    ENCODER_TILE,
    Kernels,
    LayerCache,
    Matrix,
    Routes,
    Rows,
    SampleRows,
    SamplerState,
    SampleRuns,
    Scores,
)
from ..low_rank import AdapterRows, LowRank
from ..options import AttentionOptions, Experts, GatedActivation, Gating, PlainActivation
from ..recurrences import Convolution, Scan
from ..states import StateRuns, StateUnits
from . import adapters, encoders, packed, recurrent, rope, routing, rowwise, sampling
from .attending import IN_TRITON, Attending, Queries
from .gpu import Gpu
from .launcher import CHUNK, Launcher, strided, warps_for
from .matrices import MatrixInParts, Packer, described
from .products import Epilogue, Products, Rounding
from .tiles import Tiles, TileTable, read_table

VOCABULARY_CHUNK = 4096


class CudaKernels(Kernels):
    device: Gpu
    factor_panel = adapters.PANEL.value

    def __init__(
        self, dtype: torch.dtype, gpu: Gpu, deterministic: bool = True, table: TileTable | None = None
    ) -> None:
        self.device = gpu
        self.card = gpu.card
        self.dtype = dtype
        self.operand_dtype = dtype
        table = table or read_table(gpu.card)
        tiles_digest = zlib.crc32(msgspec.json.encode(table))
        self.arithmetic = f"cuda, {gpu.name}, Triton {triton.__version__}, tiles {tiles_digest:08x}"
        if not deterministic:
            self.arithmetic += ", cuBLAS"
        tiles = Tiles(gpu.card, table)
        self._launch = Launcher(gpu)
        self._packer = Packer(self._launch, dtype)
        self._products = Products(self._launch, dtype, tiles, deterministic)
        self._attending = Attending(self._launch, dtype, tiles)

    def pack_stack(self, count: int, weight: Callable[[int], Packable], *, gated: bool = False) -> Matrix:
        return self._packer.pack_stack(count, weight, gated)

    def with_biases(self, stack: Matrix, biases: Tensor, *, gated: bool = False) -> Matrix:
        assert not isinstance(stack, MatrixInParts)
        return replace(stack, bias=torch.stack([self._packer.lines(bias, gated) for bias in biases]))

    def pack_gates_and_ups(self, weight: Packable, bias: Tensor | None = None) -> Matrix:
        matrix = read(weight)
        return self.pack(unpack(matrix) if isinstance(matrix, Mixed) else matrix, bias)  # as a gated one would be

    def _single(self, stack: Matrix, bias: Tensor | None, gated: bool) -> Matrix:
        matrix = super()._single(stack, None if bias is None else self._packer.lines(bias, gated), gated)
        self._products.race_the_vendor(matrix, gated)
        return matrix

    def embed(self, tokens: Tensor, rows: Rows, table: Matrix, scale: float, out: Tensor) -> None:
        ids = *strided(tokens), rows.slots, rows.positions
        fields, form = described(table)
        arguments = table.weight, fields, out.shape[1], float(scale), *strided(out)
        self._launch.by_chunks(packed.embed, out, *ids, *arguments, **form)

    def gather(self, x: Tensor, indices: Tensor, out: Tensor, *, add: bool = False) -> None:
        self._launch.by_chunks(rowwise.gather, out, *strided(x), indices, out.shape[1], *strided(out), ADD=add)

    def copy(self, x: Tensor, out: Tensor) -> None:
        self._launch.by_chunks(rowwise.gather, out, *strided(x), None, out.shape[1], *strided(out), ADD=False)

    def copy_rows(self, x: Tensor, moves: Tensor, out: Tensor) -> None:
        grid = len(moves), cdiv(x.shape[1], CHUNK)
        self._launch(rowwise.copy_rows, grid, *strided(x), moves, x.shape[1], *strided(out), CHUNK=CHUNK)

    def spread(self, logits: Tensor, columns: Tensor, out: Tensor) -> None:
        self._launch.by_chunks(rowwise.spread, out, *strided(logits), columns, out.shape[1], *strided(out))

    def advance(self, cursors: Tensor, by: Tensor) -> None:
        self._launch.by_chunks(rowwise.advance, cursors, *strided(cursors), by, len(by))

    def multiply(self, x: Tensor, by: Tensor, out: Tensor, *, gating: Gating = Gating.NONE) -> None:
        by_itself, by_sigmoid = gating.factors
        self._launch.by_chunks(
            rowwise.multiply_elements, out, *strided(x), *strided(by), out.shape[1], *strided(out),
            BY_STEP=by.stride(1), BY_ITSELF=by_itself, BY_SIGMOID=by_sigmoid,
        )  # fmt: skip

    def scale_rows(self, x: Tensor, factors: Tensor, indices: Tensor | None = None) -> None:
        self._launch.by_chunks(rowwise.scale_rows, x, *strided(x), x.shape[1], factors, indices)

    def soft_cap(self, x: Tensor, cap: float) -> None:
        self._launch.by_chunks(rowwise.soft_cap, x, *strided(x), x.shape[1], float(cap))

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, out: Tensor, *, add: bool = False) -> None:
        self._norm(x, weight, eps, out, add, None)

    def norm_for(self, matrix: Matrix | None, x: Tensor, weight: Tensor, eps: float, out: Tensor) -> Tensor:
        rounding = self._products.rounding(matrix, out)
        self._norm(x, weight, eps, out, False, rounding)
        return rounding.target.codes if rounding else out

    def _norm(self, x: Tensor, weight: Tensor, eps: float, out: Tensor, add: bool, rounding: Rounding | None) -> None:
        size = next_power_of_2(len(weight))
        self._launch(
            rowwise.rms_norm, (len(x), x.shape[1] // len(weight)), *strided(x), weight, len(weight), float(eps),
            *strided(out), rounding and rounding.target, ADD=add, SIZE=size, SCALED=rounding and rounding.group,
            num_warps=warps_for(size),
        )  # fmt: skip

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float, out: Tensor) -> None:
        size = next_power_of_2(len(weight))
        self._launch(
            encoders.layer_norm, (len(x),), *strided(x), weight, bias, len(weight), float(eps), *strided(out),
            SIZE=size, num_warps=warps_for(size),
        )  # fmt: skip

    def activate(self, x: Tensor, activation: PlainActivation, out: Tensor) -> None:
        name = encoders.activation_name(activation)
        self._launch.by_chunks(encoders.activate, out, *strided(x), out.shape[1], *strided(out), ACTIVATION=name)

    def linear(
        self, x: Tensor, matrix: Matrix, out: Tensor, *, add: bool = False, batches: Tensor | None = None
    ) -> None:
        self._products.linear(x, matrix, out, Epilogue(add=add), batches)

    def gated_linear(
        self, x: Tensor, matrix: Matrix, activation: GatedActivation, out: Tensor, *, batches: Tensor | None = None
    ) -> None:
        self._products.linear(x, matrix, out, Epilogue(activation), batches)

    def gate(self, gates_and_ups: Tensor, activation: GatedActivation, out: Tensor) -> None:
        self._products.gate(gates_and_ups, activation, out)

    def add_low_rank(self, x: Tensor, low_rank: LowRank, rows: AdapterRows, out: Tensor) -> None:
        adapters.add_low_rank(self._launch, x, low_rank, rows, out)

    def linear_per_head(self, x: Tensor, stack: Matrix, out: Tensor) -> None:
        self._products.multiply(x, stack, out, Epilogue(), heads=len(stack.weight))

    def route(self, logits: Tensor, bias: Tensor, experts: Experts, out: Routes) -> None:
        self._launch(
            routing.choose, (len(logits),), logits, bias, float(experts.scale), out.experts, out.weights,
            GROUPS=experts.groups, MEMBERS=experts.count // experts.groups, KEPT=experts.kept_groups,
            CHOSEN=experts.chosen, SIGMOID=experts.scoring.is_sigmoid, NORMALISED=experts.normalised, num_warps=1,
        )  # fmt: skip
        self._launch(
            routing.sort_by_expert, (experts.count,), out.experts, len(out.sources), out.places, out.sources,
            out.batches, CHOSEN=experts.chosen, BINS=max(next_power_of_2(experts.count), 32), CHUNK=CHUNK,
        )  # fmt: skip

    def combine(self, results: Tensor, routes: Routes, out: Tensor) -> None:
        arguments = results, routes.places, routes.weights, out.shape[1], *strided(out)
        self._launch.by_chunks(routing.combine, out, *arguments, CHOSEN=routes.places.shape[1])

    def keep_experts(self, batches: Tensor, kept: range) -> None:
        count = len(batches)
        self._launch(routing.keep_experts, (1,), batches, count, kept.start, len(kept), BINS=next_power_of_2(count))

    def add_in_order(self, terms: Tensor, out: Tensor) -> None:
        grid = (cdiv(len(out), CHUNK),)
        self._launch(rowwise.add_in_order, grid, terms, len(out), out, TERMS=len(terms), CHUNK=CHUNK)

    def rotate_and_store(self, qkv: Tensor, rotations: Tensor, rows: Rows, cache: LayerCache) -> None:
        self._attending.rotate_and_store(rope.Projected(*strided(qkv), rotations), rows, cache, qkv)

    def rotate(self, queries: Tensor, head_dim: int, rotations: Tensor, rows: Rows) -> None:
        self._launch(
            rope.rotate, (len(queries), queries.shape[1] // head_dim), *strided(queries), rotations, rows.positions,
            DIM=head_dim, TURNED=rotations.shape[1], num_warps=1,
        )  # fmt: skip

    def rotate_and_store_latent(
        self, rotary: Tensor, entries: Tensor, rotations: Tensor, rows: Rows, cache: LayerCache
    ) -> None:
        turned = rotations.shape[1]
        self._launch(
            rope.rotate_and_store_latent, (len(entries),), *strided(rotary), *strided(entries), rotations, rows.slots,
            rows.positions, self._attending.paged(cache), HEADS=rotary.shape[1] // turned,
            RANK=entries.shape[1] - turned, ROPE=turned, BLOCK=cache.block, num_warps=8,
        )  # fmt: skip

    def attention(self, queries: Tensor, options: AttentionOptions, rows: Rows, cache: LayerCache, out: Tensor) -> None:
        kv_heads = cache.pages.shape[1]
        self._attending.attend(Queries(queries, options, kv_heads, cache.head_dim), rows, cache, out)

    def attention_for(
        self,
        matrix: Matrix | None,
        qkv: Tensor,
        rotations: Tensor,
        options: AttentionOptions,
        rows: Rows,
        cache: LayerCache,
        out: Tensor,
    ) -> Tensor:
        rotated = self._launch.scratch("queries", out, out.shape[1], self._attending.math(cache))
        projected = rope.Projected(*strided(qkv), rotations)
        queries = Queries(rotated, options, cache.pages.shape[1], cache.head_dim, projected=projected)
        rounding = self._products.rounding(matrix, out)
        was_rounded = self._attending.attend(queries, rows, cache, out, rounding)
        if rounding and (not was_rounded or self._launch.warming_up):
            self._products.round(out[:0] if was_rounded else out, rounding)
        return rounding.target.codes if rounding else out

    def latent_attention(
        self, absorbed: Tensor, rotary: Tensor, scale: float, rows: Rows, cache: LayerCache, out: Tensor
    ) -> None:
        heads = (absorbed.shape[1] + rotary.shape[1]) // cache.pages.shape[2]
        queries = Queries(absorbed, AttentionOptions(scale), 1, absorbed.shape[1] // heads, rotary)
        self._attending.attend(queries, rows, cache, out)

    def full_attention(self, qkv: Tensor, heads: int, scale: float, tiles: Tensor, out: Tensor) -> None:
        dim = out.shape[1] // heads
        tile = encoders.attention_tile(dim, self.dtype.itemsize)
        self._launch(
            encoders.full_attention, (len(tiles), heads, ENCODER_TILE // tile["LINES"]), *strided(qkv), tiles,
            float(scale), *strided(out), HEADS=heads, DIM=dim, MATH=IN_TRITON[self.dtype], **tile,
        )  # fmt: skip

    def pool(self, x: Tensor, mode: PoolingMode, runs: Tensor, totals: Tensor, out: Tensor) -> None:
        width = x.shape[1]
        self._launch(
            encoders.pool, (len(runs), cdiv(width, encoders.POOLED_AT_ONCE)), x, width, runs, totals, out,
            MODE=encoders.pooling_name(mode), CHUNK=encoders.POOLED_AT_ONCE,
        )  # fmt: skip

    def convolve(self, x: Tensor, convolution: Convolution, runs: StateRuns, units: StateUnits, out: Tensor) -> None:
        recurrent.convolve(self._launch, x, convolution, runs, units, out)

    def scan(
        self, qkv: Tensor, gates: Tensor, recurrence: Scan, runs: StateRuns, units: StateUnits, out: Tensor
    ) -> None:
        recurrent.scan(self._launch, qkv, gates, recurrence, runs, units, out)

    def _adjust(self, logits: Tensor, samples: SampleRows, state: SamplerState) -> tuple[Tensor, Tensor]:
        """Returns the scores before the temperature, and the summaries of their chunks."""
        rows, vocab = logits.shape
        chunk = _sweep(vocab)["CHUNK"]
        chunks = cdiv(vocab, chunk)
        scores = self._launch.scratch("scores", logits, vocab, torch.float32)
        summaries = self._launch.scratch("summaries", logits, sampling.SUMMARY_FIELDS.value * chunks, torch.float32)
        self._launch(
            sampling.adjust, (rows, chunks), logits, vocab, samples.slots, samples.positions, samples.guided,
            samples.masks, sampling.State(**vars(state)), state.tokens.stride(0), scores, summaries, CHUNK=chunk,
            CHUNKS=chunks,
        )  # fmt: skip
        return scores, summaries

    def sample(self, logits: Tensor, samples: SampleRows, state: SamplerState, out: Tensor) -> None:
        rows, vocab = logits.shape
        sweep = _sweep(vocab)
        tensors = sampling.State(**vars(state))
        chunks = cdiv(vocab, sweep["CHUNK"])
        places = (vocab, samples.slots, samples.positions)
        history_stride = state.tokens.stride(0)
        scores, summaries = self._adjust(logits, samples, state)
        self._launch(
            sampling.draw, (rows, chunks), *places, tensors, scores, summaries, CHUNK=sweep["CHUNK"], CHUNKS=chunks
        )
        self._launch(
            sampling.choose, (rows,), *places, samples.relaxed, float(samples.relaxed_delta), tensors, history_stride,
            scores, summaries, out, CHUNKS=chunks, **sweep,
        )  # fmt: skip

    def accept(self, sampled: Tensor, samples: SampleRows, runs: SampleRuns, tokens: Tensor) -> None:
        self._launch(
            sampling.accept, (len(runs.firsts),), sampled, samples.slots, samples.positions, runs.firsts, runs.drafts,
            runs.accepted, *strided(tokens), num_warps=1,
        )  # fmt: skip

    def process_logits(
        self, logits: Tensor, samples: SampleRows, state: SamplerState, tokens: Tensor, top: Tensor
    ) -> None:
        rows, vocab = logits.shape
        sweep = _sweep(vocab)
        self._launch(
            sampling.scale_and_truncate, (rows,), vocab, samples.slots, tokens, top, sampling.State(**vars(state)),
            *self._adjust(logits, samples, state), logits, CHUNKS=cdiv(vocab, sweep["CHUNK"]), **sweep,
        )  # fmt: skip

    def logprobs(self, logits: Tensor, tokens: Tensor, top: Tensor, out: Scores) -> None:
        rows, vocab = logits.shape
        results = *vars(out).values(), out.top_tokens.stride(0)
        self._launch(sampling.logprobs, (rows,), logits, vocab, tokens, top, *results, **_sweep(vocab))

    def record(self, operations: Callable[[], None]) -> Callable[[], None]:
        """The second run is captured. Most shapes of prefill never come again, and a graph would cost them more."""
        runs = 0
        graph = operations

        def replay() -> None:
            nonlocal runs, graph
            runs += 1
            if runs == 2:
                graph = self.device.capture(operations)
            graph()
            self._launch.count += 1

        return replay

    @contextlib.contextmanager
    def warming_up(self) -> Iterator[None]:
        """The variants that this batch does not need are launched on an empty grid, which compiles and loads them."""
        self._launch.warming_up = True
        try:
            yield
        finally:
            self._launch.warming_up = False

    def progress(self) -> int:
        return self._launch.count


def _sweep(vocab: int) -> dict[str, int]:
    return {"CHUNK": min(next_power_of_2(vocab), VOCABULARY_CHUNK), "num_warps": 16}
