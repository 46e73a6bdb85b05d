"""What a layer keeps in the cache. A model names a kind for each layer, and each kind answers three questions.

- How many blocks does a sequence need? `most_blocks` and `extra_blocks_for_chunk`.
- What can be given back while it runs? `keeps_all_blocks` and `first_needed_block`.
- Where may a cache hit end? `longest_match`.

A recurrent layer always needs one block and gives nothing back, so its kind only says where hits are to end.

The cache manager only asks. A kind knows nothing of the engine's settings, so it is given a `Paging`.
"""

from collections.abc import Callable, Sequence
from typing import ClassVar

from msgspec import Struct

FEW_TOKENS = 8  # it is better to compute so many again than to keep another snapshot
CHANCE_OVERLAP = 16  # tokens at the end of what two prompts share, which a third may well not have
KV_PER_SNAPSHOT = 4  # how many times its own size in keys and values lie between two regular snapshots
LEAST_BLOCKS_PER_SNAPSHOT = 8


class Paging(Struct, frozen=True):
    """How the rows that a step computes map to positions in the cache, and those to blocks.

    Row `i` writes position `i`. A drafter that is a model runs ahead: with row `i`, it writes its position `i + 1`.
    """

    tokens_per_block: int
    lookahead: int = 0  # positions that a drafter writes beyond the last row

    def blocks(self, positions: int) -> int:
        return -(-positions // self.tokens_per_block)

    def positions_written(self, rows: int) -> int:
        """How many positions have been written once a sequence's first `rows` are computed."""
        return rows + self.lookahead

    def rows_within(self, positions: int) -> int:
        """How many of a sequence's rows write to its first `positions` only."""
        return positions - self.lookahead

    def blocks_written(self, rows: int) -> int:
        return self.blocks(rows + self.lookahead)

    def rows_within_blocks(self, blocks: int) -> int:
        return blocks * self.tokens_per_block - self.lookahead

    def last_block_end(self, rows: int) -> int:
        """The most rows, up to so many, that fill whole blocks."""
        return self.rows_within_blocks(self.positions_written(rows) // self.tokens_per_block)

    @property
    def hits_end_inside_a_block(self) -> bool:
        """Whether even a match of whole blocks leaves a row to compute in the last one, which must then be copied."""
        return self.lookahead > 0


class Full(Struct, frozen=True, tag=True):
    """Full attention: a token sees every position before it."""

    # So a hit cannot go past a missing block, and sequences that share a block do so until they end.
    keeps_all_blocks: ClassVar[bool] = True

    @property
    def window(self) -> None:
        """For the attention kernels."""
        return None

    def within(self, max_seq_len: int) -> "AttentionKind":
        """The simplest kind that gives the same results for sequences up to this length."""
        return self

    def most_blocks(self, paging: Paging, rows: int) -> int:
        """The most that a sequence holds at once while so many rows are computed, one at a time."""
        return paging.blocks_written(rows)

    def extra_blocks_for_chunk(self, paging: Paging, rows: int, chunk: int) -> int:
        """How many more than `most_blocks` it may hold if up to `chunk` of those rows are computed in one step."""
        return 0

    def first_needed_block(self, paging: Paging, row: int) -> int:
        """The oldest block that this row or any later one reads. Those before it can be given back."""
        return 0

    def longest_match(self, paging: Paging, matched: int, is_cached: Callable[[int], bool]) -> int:
        """The first `matched` tokens of a prompt are in the prefix index. Returns how many of them a hit may use.

        `is_cached` says whether the block with an index is there. For a kind that keeps all blocks, the lookup has
        already stopped at the first that is not.
        """
        return matched


class Window(Struct, frozen=True, tag=True):
    """Sliding-window attention. `Full` explains the methods."""

    window: int  # how many positions a token sees, its own included

    keeps_all_blocks: ClassVar[bool] = False

    def within(self, max_seq_len: int) -> "AttentionKind":
        return self if self.window < max_seq_len else Full()

    def most_blocks(self, paging: Paging, rows: int) -> int:
        straddling = paging.blocks_written(self.window - 1) + 1  # a window may begin at a block's last position
        return min(paging.blocks_written(rows), straddling)

    def extra_blocks_for_chunk(self, paging: Paging, rows: int, chunk: int) -> int:
        return min(paging.blocks(chunk), paging.blocks(rows) - self.most_blocks(paging, rows))

    def first_needed_block(self, paging: Paging, row: int) -> int:
        return max(row + 1 - self.window, 0) // paging.tokens_per_block

    def longest_match(self, paging: Paging, matched: int, is_cached: Callable[[int], bool]) -> int:
        """A hit needs only the window before its end. A gap there rules out every end that would see it."""
        while True:
            needed = range(self.first_needed_block(paging, paging.rows_within(matched)), paging.blocks(matched))
            gap = next((index for index in needed if not is_cached(index)), None)
            if gap is None:
                return matched
            matched = gap * paging.tokens_per_block


class Recurrent(Struct, frozen=True, tag=True):
    """One state of a fixed size, which every token rewrites.

    A sequence needs one block however long it is, and can give nothing back. A hit can end only at a snapshot, which is
    a copy of the state at one position. Snapshots are large, so they are taken only where a hit is likely.
    """

    @property
    def window(self) -> None:
        return None

    @staticmethod
    def snapshot_positions(
        paging: Paging, length: int, branch_points: Sequence[int], hit: int, shared: int
    ) -> list[int]:
        """For a prompt of this length, which starts from a hit although it has `shared` tokens of a cached one."""
        last = length - 1  # a prompt's last token is always computed
        positions = [min(paging.rows_within(point), last) for point in branch_points]
        if last - max(positions, default=-FEW_TOKENS) >= FEW_TOKENS:
            positions.append(last)
        departures = [shared, shared - CHANCE_OVERLAP]  # where one prompt has left another, more may do so
        return positions + [position for position in departures if position - hit >= FEW_TOKENS]

    @staticmethod
    def regular_snapshots(paging: Paging, state_blocks: int, max_seq_len: int) -> range:
        """They bound what any hit loses. A state is as large as `state_blocks` blocks of attention."""
        blocks = max(KV_PER_SNAPSHOT * state_blocks, LEAST_BLOCKS_PER_SNAPSHOT)
        return range(paging.rows_within_blocks(blocks), max_seq_len, blocks * paging.tokens_per_block)


AttentionKind = Full | Window
CacheKind = AttentionKind | Recurrent
