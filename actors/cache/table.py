"""One sequence's block table. It is never rebuilt from the index, which may lack a block or hold a duplicate of it."""

from collections import deque
from itertools import chain

from ...protocol.messages import Admission, Grant, PageCopy, TableEdit
from .blocks import DEVICE, Block, PrefixNode
from .pool import BlockPool


class BlockTable:
    """Held by its sequence and by each step in flight. The blocks go back when the last of them drops it."""

    def __init__(self, pool: BlockPool, admission: Admission, start: int, path: list[PrefixNode]) -> None:
        self.pool = pool
        self.layout = pool.layout
        self.paging = pool.layout.paging
        self.admission = admission
        self.tokens = list(admission.prompt.keys)
        self.prefill_length = len(admission.prompt)
        self.holders = 1
        self.released = False  # by its sequence
        self.start = start  # the positions that came from the cache
        self.committed = start  # and those written by steps that have reported
        self.reserved = start  # and by steps in flight, if all their drafts are accepted
        self.horizon = start  # and those beyond, to which a drafter writes
        self.pending_fetches = 0  # blocks that are still on their way from the host tier
        # For each group, the blocks from the oldest that is still seen to the one before `end_block`.
        self.blocks: list[deque[Block]] = [deque() for _ in self.layout.groups]
        self.end_block = self.paging.blocks_written(start) if start else 0
        self._edited = 0  # the runner has been told of the blocks before this index
        self.prepared = -1  # and rows up to here need no others
        self.frees_while_running = not all(group.kind.keeps_all_blocks for group in self.layout.groups)
        # The index's root, then the node of each whole block that is committed. Empty if reuse is off.
        self.path = path
        if path:
            path[-1].pins += 1

    @property
    def reach(self) -> int:
        """How far its rows could go with the pages that are available."""
        if not self.layout.groups:  # an encoder
            return self.layout.max_seq_len
        affordable = self.pool.available // self.layout.pages_per_block
        return self.paging.rows_within_blocks(self.end_block + affordable)

    @property
    def holds_blocks_for_a_step(self) -> bool:
        """Whether it holds more than its reserved rows write, which a report may give back."""
        return self.horizon > self.paging.positions_written(self.reserved)

    def begin_with(self, blocks: list[Block]) -> None:
        """Take over the hold on the blocks of its hit, or on their copies."""
        for block in blocks:
            self.blocks[block.group].append(block)

    def grant(self, end: int, copies: tuple[PageCopy, ...]) -> Grant:
        start = self.reserved
        return Grant(self.admission.sequence, start, end, self.extend(end), copies)

    def extend(self, end: int, proposals: int = 0) -> tuple[TableEdit, ...]:
        """Reserve the rows up to `end`, and room for so many new drafts. Returns what the runner must be told."""
        self.reserved = end
        horizon = end + proposals if proposals else self.paging.positions_written(end)
        if horizon > self.horizon:
            self.horizon = horizon
        if end <= self.prepared and not proposals:
            return ()
        first = self.end_block
        last = self.layout.blocks(self.horizon)
        self.end_block = last
        self.prepared = self.paging.rows_within_blocks(last)
        if self._edited == last:
            return ()
        edits = []
        for group, blocks in enumerate(self.blocks):
            blocks += [self.pool.allocate(group) for _ in range(first, last)]
            new = [blocks[at] for at in range(-min(len(blocks), last - self._edited), 0)]
            edits.append(TableEdit(group, last - len(new), tuple(chain.from_iterable(block.pages for block in new))))
        self._edited = last
        return tuple(edits)

    def commit(self, grant: Grant, tokens: tuple[int, ...]) -> int:
        """A step has reported. Returns how many of its draft rows were in vain; later steps start that much sooner."""
        unused = grant.drafts and grant.drafts - len(tokens[1:])
        self.tokens += tokens
        self.committed += grant.end - grant.start - unused
        if not unused and self.horizon == self.reserved:
            return 0
        self.reserved -= unused
        is_ahead = self.committed < self.reserved  # a later step is in flight
        self.horizon = self.horizon - unused if is_ahead else self.paging.positions_written(self.reserved)
        while self.end_block > self.layout.blocks(self.horizon):
            self.end_block -= 1
            self._edited = self.end_block
            self.prepared -= self.layout.tokens_per_block
            for blocks in self.blocks:
                self.pool.drop(blocks.pop())
        return unused

    def commit_after_release(self, grant: Grant, tokens: tuple[int, ...]) -> None:
        """A step has computed rows after the sequence's end. They have changed nothing that came before."""

    def publish(self, partial: bool) -> None:
        """Offer the committed blocks for reuse; with `partial`, the unfinished last one too."""
        size = self.layout.tokens_per_block
        if not self.path or self.committed == self.start:  # its copies may not have been made yet
            return
        while (end := len(self.path) * size) <= self.committed:
            self.path[-1].pins -= 1
            self.path.append(self.path[-1].grow(tuple(self.tokens[end - size : end])))
            self.path[-1].pins += 1
            self._place(self.path[-1], len(self.path) - 2)
        rest = tuple(self.tokens[end - size : self.committed]) if partial else ()
        if rest and self.path[-1].closest(rest)[1] < len(rest):
            self._place(self.path[-1].grow(rest), len(self.path) - 1)

    def _place(self, node: PrefixNode, index: int) -> None:
        for blocks in self.blocks:
            node.place(blocks[index - self.end_block])

    def block_to_lend(self, index: int, group: int) -> Block:
        return self.blocks[group][index - self.end_block]

    def unneeded_from(self, position: int) -> list[int]:
        """How many of each group's blocks no token from this position on will see."""
        return [
            group.kind.first_needed_block(self.paging, position) - (self.end_block - len(blocks))
            for group, blocks in zip(self.layout.groups, self.blocks, strict=True)
        ]

    def free_unneeded(self) -> bool:
        """Give back the blocks that no later row needs. Steps still in flight start later, and never read them."""
        behind = self.unneeded_from(self.committed)
        for blocks, count in zip(self.blocks, behind, strict=True):
            for _ in range(count):
                self._give_back(self.end_block - len(blocks), blocks.popleft())
        return any(behind)

    def drop(self) -> None:
        self.holders -= 1
        if not self.holders:
            self.give_back_all()

    def give_back_all(self) -> None:
        index = self.end_block
        while any(self.blocks):  # from the end, so that the end is evicted first: it is of no use without the start
            index -= 1
            for blocks in filter(None, self.blocks):
                self._give_back(index, blocks.pop())
        if self.path:
            self.path[-1].pins -= 1
            self.path[-1].prune()

    def _give_back(self, index: int, block: Block) -> None:
        # A duplicate may have taken this block's place. If it has since been evicted, take over; if not, it was used.
        if self.committed > self.start and index + 1 < len(self.path) and not self.path[index + 1].place(block):
            duplicate = self.path[index + 1].blocks[DEVICE][block.group]
            assert duplicate
            self.pool.touch(duplicate)
        self.pool.drop(block)
