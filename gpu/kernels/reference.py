"""The operations in plain torch: to be read, and to check the others against.

torch chooses its order of summation by the shape of the batch, so these do not keep the same-bits promise.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import assert_never

import torch
from torch import Tensor
from torch.nn import functional

from ...protocol.pooling import PoolingMode
from ..weights.quantised import unpack
from ..weights.stored import Packable, read
from . import recurrent_reference, reference_encoders
from .interface import (
    BANNED,
    BANNING_BIAS,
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
from .low_rank import AdapterRows, LowRank, from_panels, padded
from .noise import POSITION_STRIDE, SCRAMBLE_FIRST, SCRAMBLE_SECOND
from .options import (
    Activation,
    AttentionOptions,
    ClampedSwiglu,
    Experts,
    GatedActivation,
    Gating,
    PlainActivation,
    Scoring,
)
from .recurrences import Convolution, Scan
from .states import StateRuns, StateUnits

WORD = 0xFFFFFFFF


class ReferenceKernels(Kernels):
    arithmetic = "reference"

    def __init__(self, dtype: torch.dtype, threads: int) -> None:
        torch.set_num_threads(threads)
        self.dtype = dtype
        self.operand_dtype = torch.float32
        self._products = 0

    def pack_stack(self, count: int, weight: Callable[[int], Packable], *, gated: bool = False) -> Matrix:
        matrices = (read(weight(index)) for index in range(count))
        stack = torch.stack([each.to(self.dtype) if isinstance(each, Tensor) else unpack(each) for each in matrices])
        return Matrix(stack, None, stack.shape[1] // 2 if gated else stack.shape[1])

    def embed(self, tokens: Tensor, rows: Rows, table: Matrix, scale: float, out: Tensor) -> None:
        out.copy_(table.weight[tokens[rows.slots, rows.positions]].float() * scale)

    def gather(self, x: Tensor, indices: Tensor, out: Tensor, *, add: bool = False) -> None:
        out.copy_(out + x[indices] if add else x[indices])

    def copy(self, x: Tensor, out: Tensor) -> None:
        out.copy_(x)

    def copy_rows(self, x: Tensor, moves: Tensor, out: Tensor) -> None:
        sources, targets = moves[moves[:, 0] >= 0].unbind(1)
        out[targets] = x[sources]

    def spread(self, logits: Tensor, columns: Tensor, out: Tensor) -> None:
        out.copy_(logits[:, columns].masked_fill(columns < 0, BANNED))

    def advance(self, cursors: Tensor, by: Tensor) -> None:
        cursors += by

    def multiply(self, x: Tensor, by: Tensor, out: Tensor, *, gating: Gating = Gating.NONE) -> None:
        match gating:
            case Gating.NONE:
                out.copy_(x * by)
            case Gating.SIGMOID:
                out.copy_(x * by.sigmoid())
            case Gating.SILU:
                out.copy_(x * functional.silu(by))
            case _:
                assert_never(gating)

    def scale_rows(self, x: Tensor, factors: Tensor, indices: Tensor | None = None) -> None:
        x *= factors if indices is None else factors[indices, None]

    def soft_cap(self, x: Tensor, cap: float) -> None:
        x.copy_(torch.where(x.isinf(), torch.nan, cap * (x / cap).tanh()))

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, out: Tensor, *, add: bool = False) -> None:
        runs = x.unflatten(1, (-1, len(weight)))
        normed = (runs * torch.rsqrt(runs.square().mean(-1, keepdim=True) + eps) * weight).flatten(1)
        out.copy_(out + normed if add else normed)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float, out: Tensor) -> None:
        out.copy_(functional.layer_norm(x, weight.shape, weight, bias, eps))

    def activate(self, x: Tensor, activation: PlainActivation, out: Tensor) -> None:
        out.copy_(reference_encoders.activated(x, activation))

    def linear(
        self, x: Tensor, matrix: Matrix, out: Tensor, *, add: bool = False, batches: Tensor | None = None
    ) -> None:
        product = self._multiply(x, matrix, batches)
        out.copy_(out + product if add else product)

    def gated_linear(
        self, x: Tensor, matrix: Matrix, activation: GatedActivation, out: Tensor, *, batches: Tensor | None = None
    ) -> None:
        self.gate(self._multiply(x, matrix, batches), activation, out)

    def gate(self, gates_and_ups: Tensor, activation: GatedActivation, out: Tensor) -> None:
        gate, up = gates_and_ups.chunk(2, dim=1)
        match activation:
            case Activation.SILU:
                out.copy_(functional.silu(gate) * up)
            case Activation.GELU_TANH:
                out.copy_(functional.gelu(gate, approximate="tanh") * up)
            case ClampedSwiglu(alpha, limit):
                gate = gate.clamp(max=limit)
                out.copy_(gate * (alpha * gate).sigmoid() * (up.clamp(-limit, limit) + 1))
            case _:
                assert_never(activation)

    def _multiply(self, x: Tensor, matrix: Matrix, batches: Tensor | None) -> Tensor:
        self._products += 1
        if batches is None:
            return functional.linear(x.float(), matrix.weight.float(), matrix.bias)
        products = []
        for expert, first, rows in batches[batches[:, 2] > 0].tolist():
            bias = None if matrix.bias is None else matrix.bias[expert]
            products.append(functional.linear(x[first : first + rows].float(), matrix.weight[expert].float(), bias))
        return torch.cat(products)

    def add_low_rank(self, x: Tensor, low_rank: LowRank, rows: AdapterRows, out: Tensor) -> None:
        inputs = x.shape[1]
        panel = self.factor_panel
        for slot, first, count in rows.tiles.tolist():
            if count and (rank := int(low_rank.ranks[slot])):
                factors = low_rank.factors[low_rank.starts[slot] :]
                a = from_panels(factors, rank, inputs, panel).float()
                b = from_panels(factors[padded(rank, panel) * inputs :], out.shape[1], rank, panel).float()
                chosen = rows.order[first : first + count]
                out[chosen] += x[chosen].float() @ a.T @ b.T * low_rank.scales[slot]

    def linear_per_head(self, x: Tensor, stack: Matrix, out: Tensor) -> None:
        heads = x.float().unflatten(1, (len(stack.weight), -1))
        out.copy_(torch.einsum("rhi,hoi->rho", heads, stack.weight.float()).flatten(1))

    def route(self, logits: Tensor, bias: Tensor, experts: Experts, out: Routes) -> None:
        match experts.scoring:
            case Scoring.SOFTMAX:
                scores = logits.softmax(-1)
            case Scoring.SIGMOID:
                scores = logits.sigmoid()
            case _:
                assert_never(experts.scoring)
        biased_scores = (scores + bias).unflatten(1, (experts.groups, -1))
        if experts.kept_groups < experts.groups:
            dropped = _best_first(biased_scores.topk(2).values.sum(-1))[:, experts.kept_groups :]
            biased_scores[torch.arange(len(logits))[:, None], dropped] = -torch.inf
        out.experts.copy_(_best_first(biased_scores.flatten(1))[:, : experts.chosen])
        weights = scores.gather(1, out.experts.long())
        if experts.normalised:
            weights /= weights.sum(-1, keepdim=True) + 1e-20
        out.weights.copy_(weights * experts.scale)

        order = out.experts.flatten().argsort(stable=True)
        out.places.copy_(order.argsort().view_as(out.places))
        out.sources.copy_(order // experts.chosen)
        used, lengths = out.experts.unique(return_counts=True)
        out.batches.zero_()[: len(used)] = torch.stack([used, lengths.cumsum(0) - lengths, lengths], dim=1)

    def combine(self, results: Tensor, routes: Routes, out: Tensor) -> None:
        out += (results[routes.places] * routes.weights[..., None]).sum(1)

    def rotate_and_store(self, qkv: Tensor, rotations: Tensor, rows: Rows, cache: LayerCache) -> None:
        keys, values = _keys_and_values(cache)
        kv_heads, head_dim = keys.shape[2:]
        heads = qkv.unflatten(1, (-1, head_dim))
        _rotate(heads[:, :-kv_heads], rotations[rows.positions])
        _store(keys, heads[:, -2 * kv_heads : -kv_heads], rows, cache)
        _store(values, heads[:, -kv_heads:], rows, cache)

    def rotate(self, queries: Tensor, head_dim: int, rotations: Tensor, rows: Rows) -> None:
        _rotate(queries.unflatten(1, (-1, head_dim)), rotations[rows.positions])

    def attention(self, queries: Tensor, options: AttentionOptions, rows: Rows, cache: LayerCache, out: Tensor) -> None:
        keys, values = _keys_and_values(cache)
        kv_heads, head_dim = keys.shape[2:]
        for row, visible in enumerate(_visible_entries(rows, cache)):
            query = queries[row].view(kv_heads, -1, head_dim)
            weights = attention_weights(torch.einsum("hgd,thd->hgt", query, keys[visible].float()), options)
            out[row] = torch.einsum("hgt,thd->hgd", weights, values[visible].float()).flatten()
            self._products += 1

    def rotate_and_store_latent(
        self, rotary: Tensor, entries: Tensor, rotations: Tensor, rows: Rows, cache: LayerCache
    ) -> None:
        rope_dim = rotations.shape[1]
        _rotate(rotary.unflatten(1, (-1, rope_dim)), rotations[rows.positions])
        _rotate(entries[:, None, -rope_dim:], rotations[rows.positions])
        _store(cache.pages, entries, rows, cache)

    def latent_attention(
        self, absorbed: Tensor, rotary: Tensor, scale: float, rows: Rows, cache: LayerCache, out: Tensor
    ) -> None:
        heads = (absorbed.shape[1] + rotary.shape[1]) // cache.pages.shape[2]
        queries = torch.cat([part.unflatten(1, (heads, -1)) for part in (absorbed, rotary)], dim=-1)
        for row, visible in enumerate(_visible_entries(rows, cache)):
            entries = cache.pages[visible].float()
            weights = (queries[row] @ entries.T * scale).softmax(-1)
            out[row] = (weights @ entries[:, : absorbed.shape[1] // heads]).flatten()
            self._products += 1

    def full_attention(self, qkv: Tensor, heads: int, scale: float, tiles: Tensor, out: Tensor) -> None:
        reference_encoders.full_attention(qkv, heads, scale, tiles, out)
        self._products += 1

    def pool(self, x: Tensor, mode: PoolingMode, runs: Tensor, totals: Tensor, out: Tensor) -> None:
        reference_encoders.pool(x, mode, runs, totals, out)

    def convolve(self, x: Tensor, convolution: Convolution, runs: StateRuns, units: StateUnits, out: Tensor) -> None:
        recurrent_reference.convolve(x, convolution, runs, units, out)

    def scan(
        self, qkv: Tensor, gates: Tensor, recurrence: Scan, runs: StateRuns, units: StateUnits, out: Tensor
    ) -> None:
        recurrent_reference.scan(qkv, gates, recurrence, runs, units, out)

    def sample(self, logits: Tensor, samples: SampleRows, state: SamplerState, out: Tensor) -> None:
        for row, (slot, position) in enumerate(zip(samples.slots.tolist(), samples.positions.tolist(), strict=True)):
            scores = _mask(_adjust(logits[row], state, slot, position), samples, row)
            draft = int(state.tokens[slot, position])
            if not logits[row].isfinite().all():
                out[row] = -1
            elif _is_close(scores, draft, int(samples.relaxed[row]), samples.relaxed_delta, state, slot):
                out[row] = draft
            elif state.temperature[slot] > 0:
                scores = _truncate((scores - scores.max()) / state.temperature[slot], state, slot)
                out[row] = (scores + gumbel_noise(int(state.noise_key[slot]), position, len(scores))).argmax()
            else:
                out[row] = scores.argmax()

    def accept(self, sampled: Tensor, samples: SampleRows, runs: SampleRuns, tokens: Tensor) -> None:
        for run, (first, drafts) in enumerate(zip(runs.firsts.tolist(), runs.drafts.tolist(), strict=True)):
            targets = sampled[first : first + drafts + 1]
            drafted = tokens[samples.slots[first], samples.positions[first] :]
            count = int(((targets[:-1] == drafted[:drafts]) & (targets[1:] >= 0)).cumprod(0).sum())
            runs.accepted[run] = count
            drafted[count] = targets[count].clamp(min=0)

    def process_logits(
        self, logits: Tensor, samples: SampleRows, state: SamplerState, tokens: Tensor, top: Tensor
    ) -> None:
        for row, (slot, position) in enumerate(zip(samples.slots.tolist(), samples.positions.tolist(), strict=True)):
            if tokens[row] < 0 or top[row] < 0:
                continue
            scores = _mask(_adjust(logits[row], state, slot, position), samples, row)
            scores -= scores.max()
            if state.temperature[slot] > 0:
                scores /= state.temperature[slot]
                is_kept = (_truncate(scores, state, slot) > -torch.inf) | (scores >= scores[tokens[row]])
                scores = scores.where(is_kept, BANNED)
            logits[row] = scores.clamp(min=BANNED)

    def logprobs(self, logits: Tensor, tokens: Tensor, top: Tensor, out: Scores) -> None:
        for row, (token, count) in enumerate(zip(tokens.tolist(), top.tolist(), strict=True)):
            if token < 0 or count < 0:
                continue
            logprobs = logits[row].log_softmax(-1)
            best = _best_first(logits[row])[:count]
            out.logprob[row] = logprobs[token] if logits[row].isfinite().all() else torch.nan
            out.rank[row] = 1 + (logits[row] > logits[row, token]).sum()
            out.top_tokens[row, :count] = best
            out.top_logprobs[row, :count] = logprobs[best]

    def record(self, operations: Callable[[], None]) -> Callable[[], None]:
        return operations

    def progress(self) -> int:
        return self._products


def _best_first(values: Tensor) -> Tensor:
    return values.argsort(dim=-1, descending=True, stable=True)


def attention_weights(products: Tensor, options: AttentionOptions) -> Tensor:
    """`products` is [kv_heads, group, positions]."""
    scores = products * options.scale
    if options.soft_cap:
        scores = (scores / options.soft_cap).tanh() * options.soft_cap
    if options.sinks is None:
        return scores.softmax(-1)
    sinks = options.sinks.view(*scores.shape[:2], 1)
    return torch.cat([scores, sinks], dim=-1).softmax(-1)[..., :-1]


def _rotate(heads: Tensor, rotations: Tensor) -> None:
    cos, sin = rotations[:, None].chunk(2, dim=-1)
    rotated = heads[..., : rotations.shape[1]]
    low, high = rotated.chunk(2, dim=-1)
    rotated.copy_(torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1))


def _store(pool: Tensor, values: Tensor, rows: Rows, cache: LayerCache) -> None:
    if pool.dtype == torch.float8_e4m3fn:
        values = values.clamp(torch.finfo(pool.dtype).min, torch.finfo(pool.dtype).max)
    pool[cache.tables[rows.slots, rows.positions // cache.block], rows.positions % cache.block] = values.to(pool.dtype)


def _visible_entries(rows: Rows, cache: LayerCache) -> Iterator[tuple[Tensor, Tensor]]:
    """For each row, the page, and the offset in it, of every position that it sees."""
    for slot, position in zip(rows.slots.tolist(), rows.positions.tolist(), strict=True):
        seen = torch.arange(max(cache.first, position + 1 - cache.window if cache.window else 0), position + 1)
        yield cache.tables[slot, seen // cache.block], seen % cache.block


def _keys_and_values(cache: LayerCache) -> tuple[Tensor, Tensor]:
    """Views of the pool, both as [pages, block, kv_heads, head_dim]."""
    keys = cache.pages[:, :, 0].unflatten(2, (-1, cache.block)).permute(0, 3, 1, 2)
    values = cache.pages[:, :, 1].unflatten(2, (cache.block, -1)).permute(0, 2, 1, 3)
    return keys, values


def _adjust(logits: Tensor, state: SamplerState, slot: int, position: int) -> Tensor:
    repetition, presence, frequency = state.penalties[slot]
    history = state.tokens[slot, :position]
    seen = torch.bincount(history, minlength=len(logits)) > 0
    generated = torch.bincount(history[state.prompt_length[slot] :], minlength=len(logits))
    scores = torch.where(seen, torch.where(logits > 0, logits / repetition, logits * repetition), logits)
    scores -= frequency * generated + presence * (generated > 0)
    biases = state.bias_count[slot]
    scores[state.bias_tokens[slot, :biases]] += state.bias_values[slot, :biases]
    if position < state.ban_until[slot]:
        scores[state.ban_tokens[slot, : state.ban_count[slot]]] = BANNED
    output = history[state.prompt_length[slot] :].tolist()
    for start, end in pairwise(state.word_bounds[slot, : state.word_count[slot] + 1].tolist()):
        *beginning, last = state.word_tokens[slot, start:end].tolist()
        if output[-len(beginning) :] == beginning:
            scores[last] = BANNED
    return scores


def _mask(scores: Tensor, samples: SampleRows, row: int) -> Tensor:
    if not samples.guided[row]:
        return scores
    tokens = torch.arange(len(scores))
    return scores.masked_fill(samples.masks[row, tokens // 32] >> tokens % 32 & 1 == 0, -torch.inf)


def _is_close(scores: Tensor, draft: int, top_k: int, delta: float, state: SamplerState, slot: int) -> bool:
    biases = state.bias_count[slot]
    probabilities = scores.softmax(-1)
    ruled_out = state.bias_tokens[slot, :biases][state.bias_values[slot, :biases] <= BANNING_BIAS]
    if scores[draft] <= BANNED or draft in ruled_out:
        return False
    return bool((scores > scores[draft]).sum() < top_k and probabilities.max() - probabilities[draft] <= delta)


def _truncate(scores: Tensor, state: SamplerState, slot: int) -> Tensor:
    if top_k := int(state.top_k[slot]):
        scores = scores.masked_fill(scores < scores.topk(top_k).values[-1], -torch.inf)
    if state.top_p[slot] < 1:
        ordered = scores.sort(descending=True).values
        probabilities = ordered.double().softmax(-1)
        nucleus = ordered[probabilities.cumsum(-1) - probabilities < state.top_p[slot]]
        scores = scores.masked_fill(scores < nucleus[-1], -torch.inf)
    return scores.masked_fill(scores < state.min_p[slot].log(), -torch.inf)


def gumbel_noise(noise_key: int, position: int, vocab_size: int) -> Tensor:
    def scramble(x: Tensor) -> Tensor:
        x = (x ^ x >> 16) * SCRAMBLE_FIRST & WORD
        x = (x ^ x >> 15) * SCRAMBLE_SECOND & WORD
        return x ^ x >> 15

    key = noise_key + position * POSITION_STRIDE
    bits = scramble(scramble(torch.arange(vocab_size) ^ key & WORD) + (key >> 32 & WORD) & WORD)
    return -(-(((bits >> 9) + 0.5) / 2**23).log()).log()
