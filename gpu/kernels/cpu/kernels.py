"""The operations, as launches of the CPU kernels."""

from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from ....protocol.pooling import PoolingMode
from ...weights.stored import Packable
from ..interface import (
    QUERY_TILE,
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
from . import activations, adapters, attention, drafts, encoders, latent, matmul, recurrent, routing, rowwise, sampling
from .jit import Argument, KernelCall
from .matrices import Matrices
from .target import BF16_DOT, PANEL
from .thread_pool import Program, ThreadPool

NO_WINDOW = 2**40
NO_INDICES = torch.zeros(1, dtype=torch.int32)
NO_SINKS = torch.empty(0)


class CpuKernels(Kernels):
    factor_panel = PANEL

    def __init__(self, dtype: torch.dtype, threads: int, bf16_dot_products: bool = True) -> None:
        torch.set_num_threads(1)  # torch's own threads would spin against ours
        self.dtype = dtype
        paired = BF16_DOT and bf16_dot_products and dtype == torch.bfloat16
        self.operand_dtype = torch.bfloat16 if paired else torch.float32
        self.rounds_to_int8 = dtype != torch.float32
        self.arithmetic = "cpu, bf16 dot products" if paired else "cpu"
        self._threads = ThreadPool(threads)
        self._matrices = Matrices(self, self._launch)
        self._recording: list[KernelCall | Callable[[], None]] | None = None

    def pack_stack(self, count: int, weight: Callable[[int], Packable], *, gated: bool = False) -> Matrix:
        return self._matrices.pack_stack(count, weight, gated)

    def with_biases(self, stack: Matrix, biases: Tensor, *, gated: bool = False) -> Matrix:
        return self._matrices.with_biases(stack, biases, gated)

    def _single(self, stack: Matrix, bias: Tensor | None, gated: bool) -> Matrix:
        return self._matrices.single(stack, bias, gated)

    def embed(self, tokens: Tensor, rows: Rows, table: Matrix, scale: float, out: Tensor) -> None:
        self._matrices.embed((tokens, tokens.stride(0), rows.slots, rows.positions), table, scale, out)

    def gather(self, x: Tensor, indices: Tensor, out: Tensor, *, add: bool = False) -> None:
        self._launch(rowwise.gather(x, indices, out, x.shape[1], add, tasks=len(out)))

    def copy(self, x: Tensor, out: Tensor) -> None:
        self._launch(rowwise.copy(x, x.stride(0), out, out.stride(0), x.shape[1], tasks=len(out)))

    def copy_rows(self, x: Tensor, moves: Tensor, out: Tensor) -> None:
        self._launch(drafts.copy_rows(x, x.stride(0), moves, out, out.stride(0), x.shape[1], tasks=len(moves)))

    def spread(self, logits: Tensor, columns: Tensor, out: Tensor) -> None:
        self._launch(drafts.spread(logits, logits.shape[1], columns, out, len(columns), tasks=len(out)))

    def advance(self, cursors: Tensor, by: Tensor) -> None:
        self._launch(drafts.advance(cursors, cursors.stride(0), by, len(by), tasks=len(cursors)))

    def multiply(self, x: Tensor, by: Tensor, out: Tensor, *, gating: Gating = Gating.NONE) -> None:
        rows, width = x.shape
        launch = rowwise.multiply(
            x, x.stride(0), by, *by.stride(), *gating.factors, out, out.stride(0), width, tasks=rows
        )
        self._launch(launch)

    def scale_rows(self, x: Tensor, factors: Tensor, indices: Tensor | None = None) -> None:
        lookup = (NO_INDICES, False) if indices is None else (indices, True)
        self._launch(rowwise.scale_rows(x, x.stride(0), x.shape[1], factors, *lookup, tasks=len(x)))

    def soft_cap(self, x: Tensor, cap: float) -> None:
        self._launch(rowwise.soft_cap(x, x.stride(0), x.shape[1], float(cap), tasks=len(x)))

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, out: Tensor, *, add: bool = False) -> None:
        rows, width = x.shape
        self._launch(
            rowwise.rms_norm(x, x.stride(0), width, weight, len(weight), out, out.stride(0), add, eps, tasks=rows)
        )

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float, out: Tensor) -> None:
        rows, width = x.shape
        self._launch(rowwise.layer_norm(x, x.stride(0), width, weight, bias, out, out.stride(0), eps, tasks=rows))

    def activate(self, x: Tensor, activation: PlainActivation, out: Tensor) -> None:
        code = activations.activation_code(activation)
        self._launch(activations.activate(x, x.stride(0), out, out.stride(0), x.shape[1], code, tasks=len(x)))

    def linear(
        self, x: Tensor, matrix: Matrix, out: Tensor, *, add: bool = False, batches: Tensor | None = None
    ) -> None:
        self._matrices.linear(x, matrix, out, add, batches)

    def gated_linear(
        self, x: Tensor, matrix: Matrix, activation: GatedActivation, out: Tensor, *, batches: Tensor | None = None
    ) -> None:
        self._matrices.gated_linear(x, matrix, matmul.activation_coefficients(activation), out, batches)

    def gate(self, gates_and_ups: Tensor, activation: GatedActivation, out: Tensor) -> None:
        coefficients = matmul.activation_coefficients(activation)
        self._launch(matmul.gate(gates_and_ups, out, out.stride(0), out.shape[1], *coefficients, tasks=len(out)))

    def add_low_rank(self, x: Tensor, low_rank: LowRank, rows: AdapterRows, out: Tensor) -> None:
        inputs = x.shape[1]
        launch = adapters.add_low_rank(
            x, x.stride(0), inputs, rows.order, rows.tiles, low_rank.factors, low_rank.starts, low_rank.ranks,
            low_rank.scales, out, out.stride(0), out.shape[1],
            tasks=len(rows.tiles), scratch=adapters.scratch_floats(inputs, low_rank.max_rank),
        )  # fmt: skip
        self._launch(launch)

    def linear_per_head(self, x: Tensor, stack: Matrix, out: Tensor) -> None:
        self._matrices.linear_per_head(x, stack, out)

    def route(self, logits: Tensor, bias: Tensor, experts: Experts, out: Routes) -> None:
        choose = routing.choose(
            logits, bias, experts.count, experts.scoring.is_sigmoid, experts.groups, experts.kept_groups,
            experts.chosen, experts.normalised, out.experts, out.weights, experts.scale,
            tasks=len(logits), scratch=routing.scratch_floats(experts.count),
        )  # fmt: skip
        sort = routing.sort_by_expert(
            out.experts, len(out.sources), experts.chosen, out.places, out.sources, out.batches, experts.count, tasks=1
        )
        self._launch(choose)
        self._launch(sort)

    def combine(self, results: Tensor, routes: Routes, out: Tensor) -> None:
        rows, chosen = routes.places.shape
        self._launch(routing.combine(results, routes.places, routes.weights, chosen, out, out.shape[1], tasks=rows))

    def rotate_and_store(self, qkv: Tensor, rotations: Tensor, rows: Rows, cache: LayerCache) -> None:
        kv_heads = cache.pages.shape[1]
        dim = cache.head_dim
        group = qkv.shape[1] // (kv_heads * dim) - 2
        launch = attention.rotate_and_store(
            qkv, qkv.stride(0), rotations, rotations.shape[1], rows.slots, rows.positions, rows.tiles, *_paged(cache),
            kv_heads, group, dim, tasks=len(rows.tiles) * kv_heads,
        )  # fmt: skip
        self._launch(launch)

    def rotate(self, queries: Tensor, head_dim: int, rotations: Tensor, rows: Rows) -> None:
        launch = attention.rotate(
            queries, queries.stride(0), queries.shape[1] // head_dim, head_dim, rotations, rotations.shape[1],
            rows.positions, tasks=len(queries),
        )  # fmt: skip
        self._launch(launch)

    def attention(self, queries: Tensor, options: AttentionOptions, rows: Rows, cache: LayerCache, out: Tensor) -> None:
        kv_heads = cache.pages.shape[1]
        dim = cache.head_dim
        tiles = len(rows.tiles)
        group = queries.shape[1] // (kv_heads * dim)
        launch = attention.attend(
            queries, queries.stride(0), rows.slots, rows.positions, rows.tiles, tiles, *_paged(cache), group, dim,
            cache.window or NO_WINDOW, cache.first, out, out.stride(0),
            NO_SINKS if options.sinks is None else options.sinks, options.sinks is not None,
            float(options.scale), float(options.soft_cap or 0),
            tasks=tiles * kv_heads, scratch=attention.scratch_floats(QUERY_TILE * group, dim),
        )  # fmt: skip
        self._launch(launch)

    def rotate_and_store_latent(
        self, rotary: Tensor, entries: Tensor, rotations: Tensor, rows: Rows, cache: LayerCache
    ) -> None:
        rope = rotations.shape[1]
        launch = latent.rotate_and_store(
            rotary, rotary.stride(0), entries, entries.stride(0), rotations, rows.slots, rows.positions, *_paged(cache),
            rotary.shape[1] // rope, entries.shape[1] - rope, rope, tasks=len(entries),
        )  # fmt: skip
        self._launch(launch)

    def latent_attention(
        self, absorbed: Tensor, rotary: Tensor, scale: float, rows: Rows, cache: LayerCache, out: Tensor
    ) -> None:
        dim = cache.pages.shape[2]
        heads = (absorbed.shape[1] + rotary.shape[1]) // dim
        launch = latent.attend(
            absorbed, absorbed.stride(0), rotary, rotary.stride(0), rows.slots, rows.positions, rows.tiles,
            *_paged(cache), heads, absorbed.shape[1] // heads, rotary.shape[1] // heads, cache.window or NO_WINDOW,
            cache.first, out, out.stride(0), scale,
            tasks=len(rows.tiles) * -(-heads // latent.FEWEST_HEADS), scratch=latent.scratch_floats(QUERY_TILE, dim),
        )  # fmt: skip
        self._launch(launch)

    def full_attention(self, qkv: Tensor, heads: int, scale: float, tiles: Tensor, out: Tensor) -> None:
        dim = out.shape[1] // heads
        launch = encoders.full_attention(
            qkv, qkv.stride(0), tiles, heads, dim, out, out.stride(0), scale,
            tasks=len(tiles) * heads, scratch=encoders.attention_scratch_floats(dim),
        )  # fmt: skip
        self._launch(launch)

    def pool(self, x: Tensor, mode: PoolingMode, runs: Tensor, totals: Tensor, out: Tensor) -> None:
        self._launch(encoders.pool(x, x.shape[1], runs, totals, out, encoders.pooling_code(mode), tasks=len(runs)))

    def convolve(self, x: Tensor, convolution: Convolution, runs: StateRuns, units: StateUnits, out: Tensor) -> None:
        self._launch(recurrent.convolve(x, convolution, runs, units, out))

    def scan(
        self, qkv: Tensor, gates: Tensor, recurrence: Scan, runs: StateRuns, units: StateUnits, out: Tensor
    ) -> None:
        self._launch(recurrent.scan(qkv, gates, recurrence, runs, units, out))

    def sample(self, logits: Tensor, samples: SampleRows, state: SamplerState, out: Tensor) -> None:
        rows, vocab = logits.shape
        launch = sampling.sample(
            logits, vocab, samples.slots, samples.positions, state.tokens, state.tokens.stride(0), state.prompt_length,
            state.noise_key, state.temperature, state.top_k, state.top_p, state.min_p, state.penalties,
            state.bias_count, state.bias_tokens, state.bias_values, state.bias_tokens.stride(0),
            state.ban_count, state.ban_tokens, state.ban_tokens.stride(0), state.ban_until,
            state.word_count, state.word_bounds, state.word_bounds.stride(0),
            state.word_tokens, state.word_tokens.stride(0),
            samples.guided, samples.masks, samples.relaxed, out, samples.relaxed_delta,
            tasks=rows, scratch=sampling.scratch_floats(vocab),
        )  # fmt: skip
        self._launch(launch)

    def accept(self, sampled: Tensor, samples: SampleRows, runs: SampleRuns, tokens: Tensor) -> None:
        launch = drafts.accept(
            sampled, samples.slots, samples.positions, runs.firsts, runs.drafts, runs.accepted, tokens,
            tokens.stride(0), tasks=len(runs.firsts),
        )  # fmt: skip
        self._launch(launch)

    def process_logits(
        self, logits: Tensor, samples: SampleRows, state: SamplerState, tokens: Tensor, top: Tensor
    ) -> None:
        rows, vocab = logits.shape
        launch = sampling.process_logits(
            logits, vocab, samples.slots, samples.positions, state.tokens, state.tokens.stride(0), state.prompt_length,
            state.temperature, state.top_k, state.top_p, state.min_p, state.penalties,
            state.bias_count, state.bias_tokens, state.bias_values, state.bias_tokens.stride(0),
            state.ban_count, state.ban_tokens, state.ban_tokens.stride(0), state.ban_until,
            state.word_count, state.word_bounds, state.word_bounds.stride(0),
            state.word_tokens, state.word_tokens.stride(0),
            samples.guided, samples.masks, tokens, top, tasks=rows, scratch=sampling.scratch_floats(vocab),
        )  # fmt: skip
        self._launch(launch)

    def logprobs(self, logits: Tensor, tokens: Tensor, top: Tensor, out: Scores) -> None:
        rows, vocab = logits.shape
        launch = sampling.logprobs(
            logits, vocab, tokens, top, out.logprob, out.rank, out.top_tokens, out.top_logprobs,
            out.top_tokens.stride(0), tasks=rows, scratch=sampling.scratch_floats(vocab),
        )  # fmt: skip
        self._launch(launch)

    def record(self, operations: Callable[[], None]) -> Callable[[], None]:
        self._recording = []
        try:
            operations()
            parts: list[Callable[[], None]] = []
            for is_ours, run in groupby(self._recording, lambda entry: isinstance(entry, KernelCall)):
                entries: list[Any] = list(run)
                parts += [partial(self._threads.run, Program(entries))] if is_ours else entries
            return parts[0] if len(parts) == 1 else partial(_run_in_order, parts)
        finally:
            self._recording = None

    def interpose(self, operation: Callable[[], None]) -> None:
        operation() if self._recording is None else self._recording.append(operation)

    def progress(self) -> int:
        return self._threads.progress()

    def _launch(self, launch: KernelCall) -> None:
        if self._recording is None:
            self._threads.run(Program([launch]))
        else:
            self._recording.append(launch)


def _run_in_order(parts: list[Callable[[], None]]) -> None:
    for part in parts:
        part()


def _paged(cache: LayerCache) -> tuple[Argument, ...]:
    return cache.pages, cache.pages.stride(0), cache.tables, cache.tables.stride(0), cache.block
