"""The prefix index and the block table of a model with recurrent layers.

Such a layer's state holds for one position only. So a hit must end at a snapshot: a copy of the state, which the index
lists under the tokens that it has taken in. A snapshot is a block like any other, and is evicted, saved and pulled so.
"""

import math
from collections import deque
from collections.abc import Iterable

from ...protocol.cache_kinds import Recurrent
from ...protocol.layout import KvLayout
from ...protocol.messages import Admission, Grant, PageCopy, Prompt, Snapshot, TableEdit
from .blocks import DEVICE, Block, PrefixNode
from .index import BlockKey, PrefixHit, PrefixIndex
from .pool import BlockPool
from .table import BlockTable

# A snapshot has a node of its own, below the last whole block before it. The node's tokens are this mark, which sorts
# before every token, and then the rest of those that the states have taken in.
MARK = -math.inf


def snapshot_key(layout: KvLayout, tokens: tuple[int, ...] | list[int], position: int) -> tuple[float, ...]:
    block_start = position - position % layout.tokens_per_block
    return MARK, *tokens[block_start : layout.paging.positions_written(position)]


class SnapshotIndex(PrefixIndex):
    def __init__(self, layout: KvLayout, partial_reuse: bool) -> None:
        super().__init__(layout, partial_reuse)
        assert layout.states
        self._group = layout.states.number

    def open_table(self, pool: BlockPool, admission: Admission, hit: PrefixHit, path: list[PrefixNode]) -> BlockTable:
        return RecurrentTable(pool, admission, hit, path, self.partial)

    def find(self, prompt: Prompt, limit: int, to_the_token: bool = False) -> PrefixHit:
        """The last snapshot within the hit that attention alone would have."""
        paging = self.layout.paging
        longest = hit = super().find(prompt, limit, to_the_token)
        while hit.length:
            position, snapshot = self._last_snapshot(prompt, hit, self.partial or to_the_token)
            matched = paging.positions_written(position)
            usable = self._shorten_for_all_groups(hit.nodes, matched) if snapshot else 0
            if usable == matched and snapshot:
                return PrefixHit(position, hit.nodes[: paging.blocks(matched)], longest.length, snapshot)
            hit = hit._replace(length=max(paging.rows_within(usable), 0))
        return PrefixHit(0, [], longest.length)

    def _last_snapshot(self, prompt: Prompt, hit: PrefixHit, to_the_token: bool) -> tuple[int, Block | None]:
        size = self.layout.tokens_per_block
        parents = [self.root(prompt), *hit.nodes]
        keys = prompt.keys
        for index in reversed(range(hit.length // size + 1)):
            children = parents[index].children
            if not children or children[0].tokens[0] != MARK:
                continue
            for position in reversed(range(index * size, min((index + 1) * size, hit.length + 1))):
                node = parents[index].child(snapshot_key(self.layout, keys, position))
                if node and self._may_end_at(position, to_the_token):
                    return position, node.block(self._group)
        return 0, None

    def _may_end_at(self, position: int, to_the_token: bool) -> bool:
        """The snapshot is copied, and so is the block in which computing goes on. All must fit into the pool."""
        layout = self.layout
        if not to_the_token and layout.paging.positions_written(position) % layout.tokens_per_block:
            return False
        copied = layout.pages_per_state + layout.pages_per_block
        return layout.most_pages(position + layout.tokens_per_block) + copied <= layout.pages

    def is_being_computed(self, admission: Admission, hit: PrefixHit, tables: Iterable[BlockTable]) -> bool:
        """Or whether a step in flight is on its way to a snapshot from which this prompt can go on."""
        return super().is_being_computed(admission, hit, tables) or any(
            table.holders > 1 and table.will_take_snapshot_for(admission, hit.length)
            for table in tables
            if isinstance(table, RecurrentTable)
        )

    def last_blocks(self, prompt: Prompt) -> list[Block]:
        """And its state, which with speculation has stayed a row behind."""
        assert self.layout.states
        position = len(prompt) - bool(self.layout.states.replayed_rows)
        snapshot = self._blocks_below(prompt, position, snapshot_key(self.layout, prompt.keys, position))
        return super().last_blocks(prompt) + snapshot

    def keys_to_transfer(self, length: int) -> list[BlockKey]:
        """A snapshot's index is its position. It is the one before the last token, like the other blocks."""
        return super().keys_to_transfer(length) + [(length - 1, self._group)] * (length > 1)

    def look_up(self, prompt: Prompt, length: int) -> dict[BlockKey, Block | None]:
        found = super().look_up(prompt, length)
        if length > 1:
            size = self.layout.tokens_per_block
            whole_blocks = (length - 1) // size
            parents = [self.top.child((prompt.namespace,)), *self.walk(prompt, whole_blocks * size)]
            parent = parents[whole_blocks] if whole_blocks < len(parents) else None
            node = parent and parent.child(snapshot_key(self.layout, prompt.keys, length - 1))
            found[length - 1, self._group] = node.block(self._group) if node else None
        return found

    def insert(self, prompt: Prompt, length: int, blocks: dict[BlockKey, Block]) -> None:
        super().insert(prompt, length, blocks)
        if (snapshot := blocks.get((length - 1, self._group))) and not snapshot.node:
            size = self.layout.tokens_per_block
            parent = self.root(prompt)
            keys = prompt.keys
            for end in range(size, length, size):
                parent = parent.grow(keys[end - size : end])
            _list_snapshot(parent, snapshot_key(self.layout, keys, length - 1), snapshot)


def _list_snapshot(parent: PrefixNode, key: tuple[float, ...], snapshot: Block) -> Block:
    """Returns the one that the index has there now, which may be an older one."""
    node = parent.grow(key, groups=snapshot.group + 1)
    node.place(snapshot)
    listed = node.blocks[DEVICE][snapshot.group]
    assert listed
    return listed


class RecurrentTable(BlockTable):
    """It also holds the sequence's state, and the snapshots that steps in flight are taking of it."""

    state: Block

    def __init__(
        self, pool: BlockPool, admission: Admission, hit: PrefixHit, path: list[PrefixNode], partial_reuse: bool
    ) -> None:
        super().__init__(pool, admission, hit.length, path)
        states = self.layout.states
        assert states
        self._group = states.number
        self._partial = partial_reuse
        # With speculation, the state stays a row behind, so that a sequence which ends or is preempted under a step
        # leaves one that its known tokens can use. A lent one does so because its last row may be computed again.
        self._stays_behind = bool(states.replayed_rows or admission.lease)
        self._position: int | None = hit.length  # of the state, once all steps have run that have reported
        self._is_named = False  # to the runner
        self._wanted = deque(self._snapshot_positions(hit) if path else ())
        # By step in flight. A snapshot without a position is a copy of the state as it is before that step.
        self.taking: deque[list[tuple[int | None, Block]]] = deque()
        self._taken: list[tuple[int, Block]] = []  # and not yet in the index
        self._listed: list[Block] = []

    def _snapshot_positions(self, hit: PrefixHit) -> list[int]:
        layout = self.layout
        prompt = self.admission.prompt
        state_blocks = layout.pages_per_state // layout.pages_per_block
        positions = Recurrent.snapshot_positions(self.paging, len(prompt), prompt.branch_points, hit.length, hit.shared)
        positions += Recurrent.regular_snapshots(self.paging, state_blocks, layout.max_seq_len)
        if not self._partial:
            positions = [self.paging.last_block_end(position) for position in positions]
        return sorted({position for position in positions if position > hit.length})

    def begin_with(self, blocks: list[Block]) -> None:
        has_state = bool(blocks) and blocks[-1].group == self._group
        self.state = blocks.pop() if has_state else self.pool.allocate(self._group)
        super().begin_with(blocks)

    def grant(self, end: int, copies: tuple[PageCopy, ...]) -> Grant:
        """A snapshot gets its pages if there are any, and is otherwise passed over."""
        start = self.reserved
        edits = self.extend(end)
        if not self._is_named:
            edits += (TableEdit(self._group, 0, self.state.pages),)
            self._is_named = True
        provisional = self._stays_behind and start < end >= self.prefill_length
        snapshots = []
        taking: list[tuple[int | None, Block]] = []
        # A kernel stores a row's state in one place only, so a snapshot where the state stops waits for the next step.
        while self._wanted and self._wanted[0] < end - provisional:
            position = self._wanted.popleft()
            if self.pool.available < self.layout.pages_per_state:
                continue
            block = self.pool.allocate(self._group)
            if position > start:
                snapshots.append(Snapshot(position, block.pages))
                taking.append((position, block))
            else:
                copies += (PageCopy(self.state.pages, block.pages),)
                taking.append((None, block))
        self.taking.append(taking)
        return Grant(
            self.admission.sequence, start, end, edits, copies, snapshots=tuple(snapshots), provisional=provisional
        )

    @property
    def holds_blocks_for_a_step(self) -> bool:
        return super().holds_blocks_for_a_step or any(self.taking)

    def will_take_snapshot_for(self, other: Admission, beyond: int) -> bool:
        upcoming = [position or self._position or 0 for step in self.taking for position, _ in step]
        position = next((position for position in (*upcoming, *self._wanted) if position > beyond), math.inf)
        if position > min(other.reusable, self.prefill_length - 1):
            return False
        return self.admission.prompt.starts_like(other.prompt, self.paging.positions_written(int(position)))

    def commit(self, grant: Grant, tokens: tuple[int, ...]) -> int:
        assert self._position is not None
        self._taken += [(position or self._position, block) for position, block in self.taking.popleft()]
        if known_rows := grant.end - grant.start - grant.drafts:
            self._position = grant.settled(self.committed + known_rows)
        return super().commit(grant, tokens)

    def commit_after_release(self, grant: Grant, tokens: tuple[int, ...]) -> None:
        """The step has moved the state on, which is of use if we know the tokens that it has taken in."""
        has_unknown_rows = self.committed + grant.end - grant.start - grant.drafts > len(self.tokens)
        # A step whose mask was late reports no tokens, but may have accepted drafts. The next one writes beyond those.
        hides_drafts = grant.drafts and not tokens and self.holders > 1
        if self._position is None or has_unknown_rows or hides_drafts:
            self._position = None
        else:
            self.commit(grant, tokens)
            self.publish(self._partial)

    def publish(self, partial: bool) -> None:
        super().publish(partial)
        for position, block in self._taken:
            self._offer(position, block)
        self._taken = []

    def _offer(self, position: int, block: Block) -> None:
        """Lets go of a block, which stays as a snapshot if a hit can end there."""
        is_known = self.paging.positions_written(position) <= len(self.tokens)
        may_end_hit = self._partial or position == self.paging.last_block_end(position)
        if self.path and position > self.start and is_known and may_end_hit:
            parent = self.path[position // self.layout.tokens_per_block]
            listed = _list_snapshot(parent, snapshot_key(self.layout, self.tokens, position), block)
            self._listed.append(listed)
        self.pool.drop(block)

    def block_to_lend(self, index: int, group: int) -> Block:
        return self.state if group == self._group else super().block_to_lend(index, group)

    def give_back_all(self) -> None:
        """The state becomes the last snapshot. The earlier ones count as used now, like the blocks before them."""
        for step in self.taking:
            for _, block in step:
                self.pool.drop(block)
        self._offer(self._position or 0, self.state)
        for block in reversed(self._listed):
            if block.node:
                self.pool.touch(block)
        super().give_back_all()
