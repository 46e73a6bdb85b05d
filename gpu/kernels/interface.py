"""What every implementation of the kernels provides.

Operations write to buffers that they are given, and read positions and lengths from tensors. A run of them can
therefore be recorded once and replayed for any step of the same shape.

A row's result must not depend on the rows beside it, nor on how its sequence was cut into steps.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...protocol.pooling import PoolingMode
from ..device import Device
from ..weights.stored import Packable, Stored
from .low_rank import AdapterRows, LowRank
from .options import AttentionOptions, Experts, GatedActivation, Gating, PlainActivation
from .recurrences import Convolution, Scan
from .states import StateRuns, StateUnits

QUERY_TILE = 16
ENCODER_TILE = 192  # rows; the CPU kernel lays out a sequence's keys once for each tile
BANNED = -1e30  # finite, so that a banned token is still chosen where a mask allows no other
BANNING_BIAS = -100.0  # the lowest that OpenAI's API takes, and its way to rule a token out


@dataclass(frozen=True)
class Matrix:
    """A linear layer, or a stack of them of one shape, in the layout of the kernels that packed it."""

    weight: Tensor
    bias: Tensor | None
    outputs: int


@dataclass(frozen=True)
class Rows:
    """The tokens of one step. A sequence's rows are adjacent, and in order."""

    slots: Tensor  # [rows] the sequence that a row belongs to, as an index into the per-sequence tensors
    positions: Tensor  # [rows]
    tiles: Tensor  # [tiles, 2] first row and length of each run of at most QUERY_TILE rows of one sequence
    longest_tile: int = QUERY_TILE  # no tile has more rows
    # Padding rows come last, and may lie in no tile. Their results may be anything, NaN too. Padding tiles are empty.


@dataclass(frozen=True)
class LayerCache:
    """One layer's part of the KV pool.

    A page is [kv_heads, 2, block * head_dim], with keys as [head_dim, block] and values as [block, head_dim].
    For latent attention it is [block, kv_rank + rope_dim].
    """

    pages: Tensor
    tables: Tensor  # [slots, blocks] the page that holds each block of each sequence
    block: int
    window: int | None
    first: int = 0  # no row sees a position before this one

    @property
    def head_dim(self) -> int:
        """Unless the attention is latent."""
        return self.pages.shape[3] // self.block


@dataclass(frozen=True)
class Routes:
    """Each row's choices of expert, and all the step's choices sorted by expert."""

    experts: Tensor  # [rows, chosen] best first; of equals, the lower
    weights: Tensor  # [rows, chosen]
    places: Tensor  # [rows, chosen] where each choice stands among the sorted ones
    sources: Tensor  # [rows * chosen] the row that each sorted choice came from
    batches: Tensor  # [experts, 3] expert, first place and length of each expert's run; then lines of length 0


@dataclass(frozen=True)
class SamplerState:
    """Each slot's sampling parameters; `Sampling` in the protocol says what they mean."""

    tokens: Tensor  # [slots, positions] the prompt, then all that was sampled
    prompt_length: Tensor
    noise_key: Tensor  # int64, from the seed and the choice
    temperature: Tensor
    top_k: Tensor
    top_p: Tensor
    min_p: Tensor
    penalties: Tensor  # [slots, 3] repetition, presence, frequency
    bias_count: Tensor
    bias_tokens: Tensor  # [slots, MAX_LOGIT_BIASES]
    bias_values: Tensor
    ban_count: Tensor
    ban_tokens: Tensor  # [slots, MAX_STOP_TOKENS]
    ban_until: Tensor  # the first position at which the banned tokens may stand
    word_count: Tensor  # of bad words
    word_bounds: Tensor  # [slots, MAX_BAD_WORDS + 1] where each begins in `word_tokens`, and where the last ends
    word_tokens: Tensor  # [slots, MAX_BAD_WORD_TOKENS]


@dataclass(frozen=True)
class SampleRows:
    """The rows that are sampled. A sequence has one, and one more after each of its drafts."""

    slots: Tensor
    positions: Tensor  # at which the token is to stand; a draft for it stands there now
    guided: Tensor  # whether the mask applies
    masks: Tensor  # [rows, words] a bit for each token that is allowed, least significant first
    relaxed: Tensor  # the draft is taken if it is among so many of the best tokens,
    relaxed_delta: float = 0.0  # and its probability is within this of the best one's


@dataclass(frozen=True)
class SampleRuns:
    """Which of the `SampleRows` belong to each sequence."""

    firsts: Tensor
    drafts: Tensor  # how many rows follow the first
    accepted: Tensor  # where `accept` puts its result


@dataclass(frozen=True)
class Scores:
    """Where `logprobs` puts its results, a row each."""

    logprob: Tensor
    rank: Tensor
    top_tokens: Tensor  # [rows, the largest `top`]; of equal logits, the lower id comes first
    top_logprobs: Tensor


class Kernels(ABC):
    device = Device()  # where every tensor that an operation is given must be
    arithmetic: str  # equal exactly where two sets of kernels round alike
    dtype: torch.dtype  # of the weights
    operand_dtype: torch.dtype  # of what a matmul reads; all other activations are float32
    rounds_to_int8 = False  # whether activations are rounded, by row and in groups of 32, for a matrix of integer codes
    factor_panel = 16  # outputs of an adapter's factor that lie side by side, as `as_panels` lays them out

    def pack(self, weight: Packable, bias: Tensor | None = None) -> Matrix:
        """Prepare an [outputs, inputs] matrix for `linear`, and for `embed` if it is plain or `can_embed` says so."""
        return self._single(self.pack_stack(1, lambda _: weight), bias, gated=False)

    def pack_gated(self, weight: Packable, bias: Tensor | None = None) -> Matrix:
        """Prepare a gate matrix, stacked on its up matrix, for `gated_linear`."""
        return self._single(self.pack_stack(1, lambda _: weight, gated=True), bias, gated=True)

    def pack_gates_and_ups(self, weight: Packable, bias: Tensor | None = None) -> Matrix:
        """The same for `linear` and then `gate`, which together give the bits of `gated_linear`."""
        return self.pack(weight, bias)

    @abstractmethod
    def pack_stack(self, count: int, weight: Callable[[int], Packable], *, gated: bool = False) -> Matrix:
        """Prepare a matrix for each expert or head, all quantised alike. They are read in turn, to spare memory."""

    def with_biases(self, stack: Matrix, biases: Tensor, *, gated: bool = False) -> Matrix:
        """Give each matrix of a stack its row of `biases`, which is in float32 and on the device."""
        return replace(stack, bias=biases)

    def pack_embedding(self, table: Stored) -> Matrix:
        """Prepare a matrix for `embed`. It stays quantised if these kernels can read it so."""
        return self.pack(table if self.can_embed(table) else table.plain)

    def can_embed(self, table: Stored) -> bool:
        """Whether `embed` can read this matrix as `pack` leaves it."""
        schemes = table.schemes
        return len(schemes) == 1 and (not schemes[0] or schemes[0].codes.is_integer)

    def _single(self, stack: Matrix, bias: Tensor | None, gated: bool) -> Matrix:
        return replace(stack, weight=stack.weight[0], bias=bias)

    @abstractmethod
    def embed(self, tokens: Tensor, rows: Rows, table: Matrix, scale: float, out: Tensor) -> None:
        """Look up `tokens[slot, position]` for each row, and multiply it by `scale`."""

    @abstractmethod
    def gather(self, x: Tensor, indices: Tensor, out: Tensor, *, add: bool = False) -> None:
        """out = x[indices], or with `add`, out += the same."""

    @abstractmethod
    def copy(self, x: Tensor, out: Tensor) -> None:
        """out = x, where `out` may have another dtype, and be some of the columns of a buffer."""

    @abstractmethod
    def copy_rows(self, x: Tensor, moves: Tensor, out: Tensor) -> None:
        """out[target] = x[source] for each pair of `moves`, in float32. A pair with a source of -1 is passed over."""

    @abstractmethod
    def spread(self, logits: Tensor, columns: Tensor, out: Tensor) -> None:
        """out = logits[:, columns], with BANNED for a column of -1."""

    @abstractmethod
    def advance(self, cursors: Tensor, by: Tensor) -> None:
        """cursors += by, for integers: [any, n] and [n]."""

    @abstractmethod
    def multiply(self, x: Tensor, by: Tensor, out: Tensor, *, gating: Gating = Gating.NONE) -> None:
        """out = x * gating(by), column by column. `out` may be `x`, or have another dtype.

        `by` may be one row or one column that has been expanded.
        """

    @abstractmethod
    def scale_rows(self, x: Tensor, factors: Tensor, indices: Tensor | None = None) -> None:
        """Multiply each row in place by `factors[indices[row]]`. Without indices there is one factor, for all."""

    @abstractmethod
    def soft_cap(self, x: Tensor, cap: float) -> None:
        """x = cap * tanh(x / cap). An infinity becomes NaN, so that the sampler still sees the fault."""

    @abstractmethod
    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, out: Tensor, *, add: bool = False) -> None:
        """Normalise each run of `len(weight)` columns by itself: a whole row, or each head. `out` may be `x`."""

    @abstractmethod
    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float, out: Tensor) -> None:
        """Of whole rows. `out` may be `x`."""

    @abstractmethod
    def activate(self, x: Tensor, activation: PlainActivation, out: Tensor) -> None:
        """out = activation(x), where `out` may be `x`, or have another dtype."""

    @abstractmethod
    def linear(
        self, x: Tensor, matrix: Matrix, out: Tensor, *, add: bool = False, batches: Tensor | None = None
    ) -> None:
        """out = x @ matrix.T + bias, or with `add`, out += the same.

        With the `batches` of `Routes`, the matrix is a stack, and each run of rows goes through its own expert's.
        """

    @abstractmethod
    def gated_linear(
        self, x: Tensor, matrix: Matrix, activation: GatedActivation, out: Tensor, *, batches: Tensor | None = None
    ) -> None:
        """out = activation(gate(x)) * up(x). `batches` is as for `linear`."""

    @abstractmethod
    def gate(self, gates_and_ups: Tensor, activation: GatedActivation, out: Tensor) -> None:
        """The end of `gated_linear` by itself. Each row has all its gates, and then all its ups."""

    @abstractmethod
    def add_low_rank(self, x: Tensor, low_rank: LowRank, rows: AdapterRows, out: Tensor) -> None:
        """out += scale * x @ a.T @ b.T, with the factors in each row's slot. Other rows are not touched."""

    @abstractmethod
    def linear_per_head(self, x: Tensor, stack: Matrix, out: Tensor) -> None:
        """Each head's columns of `x` go through its own matrix, to its columns of `out`."""

    @abstractmethod
    def route(self, logits: Tensor, bias: Tensor, experts: Experts, out: Routes) -> None:
        """Choose each row's experts by score plus bias, and weigh them by score. Even NaN gets valid experts."""

    @abstractmethod
    def combine(self, results: Tensor, routes: Routes, out: Tensor) -> None:
        """Add to each row the sorted `results` of its choices, weighted, in the order in which it chose them."""

    @abstractmethod
    def rotate_and_store(self, qkv: Tensor, rotations: Tensor, rows: Rows, cache: LayerCache) -> None:
        """Apply RoPE to the queries in place, and write the rotated keys and the values to the pool.

        `rotations` has a line for each position: the cosines, then the sines. If it is narrower than a head, only the
        first columns of each head are rotated. An fp8 pool saturates at its limits.
        """

    @abstractmethod
    def rotate(self, queries: Tensor, head_dim: int, rotations: Tensor, rows: Rows) -> None:
        """Apply RoPE in place, for a layer whose keys and values another has written."""

    @abstractmethod
    def attention(self, queries: Tensor, options: AttentionOptions, rows: Rows, cache: LayerCache, out: Tensor) -> None:
        """Causal attention over the pool. Positions that a row may not see can hold anything, NaN too."""

    @abstractmethod
    def rotate_and_store_latent(
        self, rotary: Tensor, entries: Tensor, rotations: Tensor, rows: Rows, cache: LayerCache
    ) -> None:
        """Apply RoPE in place to each head of `rotary`. Write the entries to the pool, with RoPE on their ends."""

    @abstractmethod
    def latent_attention(
        self, absorbed: Tensor, rotary: Tensor, scale: float, rows: Rows, cache: LayerCache, out: Tensor
    ) -> None:
        """As `attention`, where all heads' key is the whole entry, and their value is its first `kv_rank` columns.

        A head's query is its part of `absorbed`, [rows, heads * kv_rank], and then of `rotary`.
        """

    @abstractmethod
    def full_attention(self, qkv: Tensor, heads: int, scale: float, tiles: Tensor, out: Tensor) -> None:
        """Attention that is not causal, and needs no pool: each sequence lies whole among the rows.

        A row of `qkv` is all heads' queries, then their keys, then their values. `tiles` is [tiles, 4]: the first row
        and the length of a run of at most ENCODER_TILE rows, and those of the run's sequence. Padding tiles are empty.
        """

    @abstractmethod
    def pool(self, x: Tensor, mode: PoolingMode, runs: Tensor, totals: Tensor, out: Tensor) -> None:
        """Give each run a row of `out`: its sequence's rows so far, pooled in their order.

        `runs` is [runs, 4]: the first row, the length, the slot and the first position. `totals` is [slots, width],
        and carries a sequence from one step to the next.
        """

    @abstractmethod
    def convolve(self, x: Tensor, convolution: Convolution, runs: StateRuns, units: StateUnits, out: Tensor) -> None:
        """Convolve each column of `x` over the rows of each run, and over the rows that its state has kept."""

    @abstractmethod
    def scan(
        self, qkv: Tensor, gates: Tensor, recurrence: Scan, runs: StateRuns, units: StateUnits, out: Tensor
    ) -> None:
        """Take each run's state through its rows, one at a time. All tensors are float32.

        A row of `qkv` has all queries, all keys and all values. A row of `gates` has each head's step, and then, for
        the delta rule, each head's strength.
        """

    @abstractmethod
    def sample(self, logits: Tensor, samples: SampleRows, state: SamplerState, out: Tensor) -> None:
        """Choose each row's token, given the tokens before its position.

        The order is: penalties, bias, bans, bad words, mask, temperature, top_k, top_p, min_p, the argmax with Gumbel
        noise. Tokens that tie at a cut-off are all kept. A row with a logit that is not finite gets -1.

        Relaxed acceptance is decided before the temperature, and never takes a token that is masked or banned.
        """

    @abstractmethod
    def accept(self, sampled: Tensor, samples: SampleRows, runs: SampleRuns, tokens: Tensor) -> None:
        """Count each run's leading drafts that equal what was sampled, and put the next sampled token after them.

        A run stops short of a row that got -1. If that is its first, token 0 is put in its place.
        """

    @abstractmethod
    def process_logits(
        self, logits: Tensor, samples: SampleRows, state: SamplerState, tokens: Tensor, top: Tensor
    ) -> None:
        """Replace each row by the scores from which `sample` drew its token, in place, so that `logprobs` scores those.

        What could not be drawn gets BANNED. A greedy row is not scaled or truncated, and no cut-off removes the row's
        own token. Rows are passed over as by `logprobs`.
        """

    @abstractmethod
    def logprobs(self, logits: Tensor, tokens: Tensor, top: Tensor, out: Scores) -> None:
        """Score each row's token, and list its `top` best. Rows with a negative `top` or token are passed over.

        A row with a logit that is not finite gets NaN.
        """

    @abstractmethod
    def record(self, operations: Callable[[], None]) -> Callable[[], None]:
        """Return a function that does what `operations` does, as cheaply as these kernels can."""

    # The next two return the operand for a matrix. It is `out`, unless the kernels round it further for that matrix;
    # then it is of use to no other, and only until the next operation.

    def norm_for(self, matrix: Matrix | None, x: Tensor, weight: Tensor, eps: float, out: Tensor) -> Tensor:
        """`rms_norm` of whole rows. With no matrix, the result is `out`."""
        self.rms_norm(x, weight, eps, out)
        return out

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
        """`rotate_and_store`, and then `attention`. What is left in `qkv` may be anything."""
        self.rotate_and_store(qkv, rotations, rows, cache)
        self.attention(qkv[:, : out.shape[1]], options, rows, cache, out)
        return out

    def add_in_order(self, terms: Tensor, out: Tensor) -> None:
        """out = terms[0] + terms[1] + ..., from the left. `out` may be the first term. Only within `interpose`."""
        out.copy_(terms[0])
        for term in terms[1:]:
            out.add_(term)

    def keep_experts(self, batches: Tensor, kept: range) -> None:
        """Empty the runs of all other experts, and number the kept ones from 0. Only within `interpose`."""
        experts, _, lengths = batches.unbind(1)
        lengths.masked_fill_((experts < kept.start) | (experts >= kept.stop), 0)
        experts.sub_(kept.start).clamp_(0, len(kept) - 1)

    def interpose(self, operation: Callable[[], None]) -> None:
        """Run torch's operations, a collective among them, in their turn among ours, in a recording too."""
        self.device.enqueue(operation)

    def warming_up(self) -> AbstractContextManager[None]:
        """Within this, an operation also compiles what it would need for any other number of rows."""
        return nullcontext()

    @abstractmethod
    def progress(self) -> int:
        """A number that keeps changing while work gets done. Safe to call from another thread."""
