"""The operations in plain torch: to be read, and to check the others against.

torch chooses its order of summation by the shape of the batch, so these do not keep the same-bits promise.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from .interface import BANNED, Kernels, LayerCache, Matrix, Rows, SamplerState, Scores
from .noise import POSITION_STRIDE, SCRAMBLE_FIRST, SCRAMBLE_SECOND

WORD = 0xFFFFFFFF


class ReferenceKernels(Kernels):
    def __init__(self, dtype: torch.dtype, threads: int) -> None:
        torch.set_num_threads(threads)
        self.dtype = dtype
        self.operand_dtype = torch.float32
        self._products = 0

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        return Matrix(weight.to(self.dtype, copy=True), bias, len(weight))

    def pack_gated(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        return Matrix(weight.to(self.dtype, copy=True), bias, len(weight) // 2)

    def embed(self, tokens: Tensor, rows: Rows, table: Matrix, scale: float, out: Tensor) -> None:
        out.copy_(table.weight[tokens[rows.seats, rows.positions]].float() * scale)

    def gather(self, x: Tensor, indices: Tensor, out: Tensor) -> None:
        out.copy_(x[indices])

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, out: Tensor, *, add: bool = False) -> None:
        runs = x.unflatten(1, (-1, len(weight)))
        normed = (runs * torch.rsqrt(runs.square().mean(-1, keepdim=True) + eps) * weight).flatten(1)
        out.copy_(out + normed if add else normed)

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor, *, add: bool = False) -> None:
        product = self._multiply(x, matrix)
        out.copy_(out + product if add else product)

    def gated_linear(self, x: Tensor, matrix: Matrix, activation: str, out: Tensor) -> None:
        gate, up = self._multiply(x, matrix).chunk(2, dim=1)
        out.copy_((functional.silu(gate) if activation == "silu" else functional.gelu(gate, approximate="tanh")) * up)

    def _multiply(self, x: Tensor, matrix: Matrix) -> Tensor:
        self._products += 1
        return functional.linear(x.float(), matrix.weight.float(), matrix.bias)

    def rotate_and_store(self, qkv: Tensor, rotations: Tensor, rows: Rows, cache: LayerCache) -> None:
        keys, values = _keys_and_values(cache)
        kv_heads, head_dim = keys.shape[2:]
        heads = qkv.unflatten(1, (-1, head_dim))
        cos, sin = rotations[rows.positions, None].chunk(2, dim=-1)
        low, high = heads[:, :-kv_heads].chunk(2, dim=-1)
        heads[:, :-kv_heads] = torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)
        slots = cache.tables[rows.seats, rows.positions // cache.block], rows.positions % cache.block
        if keys.dtype == torch.float8_e4m3fn:
            heads = heads.clamp(torch.finfo(keys.dtype).min, torch.finfo(keys.dtype).max)
        keys[slots] = heads[:, -2 * kv_heads : -kv_heads].to(keys.dtype)
        values[slots] = heads[:, -kv_heads:].to(values.dtype)

    def attention(self, queries: Tensor, scale: float, rows: Rows, cache: LayerCache, out: Tensor) -> None:
        keys, values = _keys_and_values(cache)
        kv_heads, head_dim = keys.shape[2:]
        for row, (seat, position) in enumerate(zip(rows.seats.tolist(), rows.positions.tolist(), strict=True)):
            seen = torch.arange(max(0, position + 1 - cache.window) if cache.window else 0, position + 1)
            slots = cache.tables[seat, seen // cache.block], seen % cache.block
            query = queries[row].view(kv_heads, -1, head_dim)
            weights = (torch.einsum("hgd,thd->hgt", query, keys[slots].float()) * scale).softmax(-1)
            out[row] = torch.einsum("hgt,thd->hgd", weights, values[slots].float()).flatten()
            self._products += 1

    def sample(self, logits: Tensor, seats: Tensor, positions: Tensor, state: SamplerState, out: Tensor) -> None:
        for row, (seat, position) in enumerate(zip(seats.tolist(), positions.tolist(), strict=True)):
            scores = _adjust(logits[row], state, seat, position)
            if state.temperature[seat] > 0:
                scores = _truncate((scores - scores.max()) / state.temperature[seat], state, seat)
                scores += gumbel_noise(int(state.noise_key[seat]), position, len(scores))
            token = int(scores.argmax()) if logits[row].isfinite().all() else -1
            out[row] = token
            state.tokens[seat, position] = max(token, 0)

    def logprobs(self, logits: Tensor, tokens: Tensor, top: Tensor, out: Scores) -> None:
        for row, (token, count) in enumerate(zip(tokens.tolist(), top.tolist(), strict=True)):
            if token < 0 or count < 0:
                continue
            logprobs = logits[row].log_softmax(-1)
            best = logits[row].argsort(descending=True, stable=True)[:count]
            out.logprob[row] = logprobs[token] if logits[row].isfinite().all() else torch.nan
            out.rank[row] = 1 + (logits[row] > logits[row, token]).sum()
            out.top_tokens[row, :count] = best
            out.top_logprobs[row, :count] = logprobs[best]

    def record(self, operations: Callable[[], None]) -> Callable[[], None]:
        return operations

    def progress(self) -> int:
        return self._products


def _keys_and_values(cache: LayerCache) -> tuple[Tensor, Tensor]:
    """Views of the pool, both as [pages, block, kv_heads, head_dim]."""
    keys = cache.pages[:, :, 0].unflatten(2, (-1, cache.block)).permute(0, 3, 1, 2)
    values = cache.pages[:, :, 1].unflatten(2, (cache.block, -1)).permute(0, 2, 1, 3)
    return keys, values


def _adjust(logits: Tensor, state: SamplerState, seat: int, position: int) -> Tensor:
    repetition, presence, frequency = state.penalties[seat]
    history = state.tokens[seat, :position]
    seen = torch.bincount(history, minlength=len(logits)) > 0
    generated = torch.bincount(history[state.prompt_length[seat] :], minlength=len(logits))
    scores = torch.where(seen, torch.where(logits > 0, logits / repetition, logits * repetition), logits)
    scores -= frequency * generated + presence * (generated > 0)
    biases = state.bias_count[seat]
    scores[state.bias_tokens[seat, :biases]] += state.bias_values[seat, :biases]
    if position < state.ban_until[seat]:
        scores[state.ban_tokens[seat, : state.ban_count[seat]]] = BANNED
    if state.guided[seat]:
        tokens = torch.arange(len(logits))
        scores[state.masks[seat, tokens // 32] >> tokens % 32 & 1 == 0] = -torch.inf
    return scores


def _truncate(scores: Tensor, state: SamplerState, seat: int) -> Tensor:
    if top_k := int(state.top_k[seat]):
        scores = scores.masked_fill(scores < scores.topk(top_k).values[-1], -torch.inf)
    if state.top_p[seat] < 1:
        ordered = scores.sort(descending=True).values
        probabilities = ordered.double().softmax(-1)
        nucleus = ordered[probabilities.cumsum(-1) - probabilities < state.top_p[seat]]
        scores = scores.masked_fill(scores < nucleus[-1], -torch.inf)
    return scores.masked_fill(scores < state.min_p[seat].log(), -torch.inf)


def gumbel_noise(noise_key: int, position: int, vocab_size: int) -> Tensor:
    def scramble(x: Tensor) -> Tensor:
        x = (x ^ x >> 16) * SCRAMBLE_FIRST & WORD
        x = (x ^ x >> 15) * SCRAMBLE_SECOND & WORD
        return x ^ x >> 15

    key = noise_key + position * POSITION_STRIDE
    bits = scramble(scramble(torch.arange(vocab_size) ^ key & WORD) + (key >> 32 & WORD) & WORD)
    return -(-(((bits >> 9) + 0.5) / 2**23).log()).log()
