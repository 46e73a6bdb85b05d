"""The prefix index: a tree of token runs, each a block long or shorter, with the blocks that hold their KV.

Tokens are compared, never hashed, so no collision can serve one prompt the blocks of another. An image's positions go
by its SHA-256 (`Prompt.keys`). The positions that a node names were written by steps that have reported, and never
change again.
"""

import itertools
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

from ...protocol.layout import KvLayout
from ...protocol.messages import Admission, Prompt
from .blocks import DEVICE, Block, PrefixNode
from .pool import BlockPool
from .table import BlockTable

BlockKey = tuple[int, int]  # a block's index in its sequence, and its group


class PrefixHit(NamedTuple):
    length: int  # the position at which computing goes on
    # One for each block. The last may match only in part, or hold the drafter's entry at `length`.
    nodes: list[PrefixNode]
    shared: int = 0  # how far the hit would go if there were no recurrent layers
    snapshot: Block | None = None  # of their state at `length`

    def blocks(self, layout: KvLayout) -> Iterator[tuple[int, Block]]:
        """Those that the next token will see, each with its index, in order within a group."""
        for number, group in enumerate(layout.groups):
            for index in range(group.kind.first_needed_block(layout.paging, self.length), len(self.nodes)):
                block = self.nodes[index].block(number)
                assert block
                yield index, block
        if self.snapshot:
            yield len(self.nodes), self.snapshot  # beyond the whole blocks, since it cannot be shared


class PrefixIndex:
    def __init__(self, layout: KvLayout, partial_reuse: bool) -> None:
        self.layout = layout
        self.partial = partial_reuse
        self._gapless_groups = [number for number, group in enumerate(layout.groups) if group.kind.keeps_all_blocks]
        # It has a child, and so a separate tree, for each namespace.
        self.top = PrefixNode(None, (), len(layout.groups))

    def open_table(self, pool: BlockPool, admission: Admission, hit: PrefixHit, path: list[PrefixNode]) -> BlockTable:
        """One that publishes to this index."""
        return BlockTable(pool, admission, hit.length, path)

    def root(self, prompt: Prompt) -> PrefixNode:
        return self.top.grow((prompt.namespace,))

    def walk(self, prompt: Prompt, length: int) -> list[PrefixNode]:
        """The nodes of a prompt's first tokens, as far as there are any, whichever blocks they have."""
        tokens = prompt.keys[:length]
        nodes = []
        node = self.top.child((prompt.namespace,))
        size = self.layout.tokens_per_block
        for at in range(0, len(tokens), size):
            run = tokens[at : at + size]
            node = node and (node.child(run) if len(run) == size else node.child_starting_with(run))
            if not node:
                break
            nodes.append(node)
        return nodes

    def find(self, prompt: Prompt, limit: int, to_the_token: bool = False) -> PrefixHit:
        """The longest prefix, of at most `limit` tokens, that has the blocks which each group needs to go on."""
        paging = self.layout.paging
        nodes, matched = self._match(prompt, paging.positions_written(limit), self.partial or to_the_token)
        matched = self._shorten_for_all_groups(nodes, matched)
        length = paging.rows_within(matched)
        return PrefixHit(length, nodes[: paging.blocks(matched)], length) if length > 0 else PrefixHit(0, [])

    def last_blocks(self, prompt: Prompt) -> list[Block]:
        """Those on the device that a sequence has left which ended with this prompt, inside a block."""
        rest = len(prompt) % self.layout.tokens_per_block
        return self._blocks_below(prompt, len(prompt), prompt.keys[-rest:]) if rest else []

    def _blocks_below(self, prompt: Prompt, position: int, key: tuple[float, ...]) -> list[Block]:
        """Of the node with this key, below the last whole block before a position."""
        size = self.layout.tokens_per_block
        path = [self.top.child((prompt.namespace,)), *self.walk(prompt, position - position % size)]
        parent = path[-1] if len(path) > position // size else None
        node = parent and parent.child(key)
        return list(filter(None, node.blocks[DEVICE])) if node else []

    def is_being_computed(self, admission: Admission, hit: PrefixHit, tables: Iterable[BlockTable]) -> bool:
        """Whether a step in flight works on a prompt that shares another block with this one, or all of its rest."""
        further = hit.shared + self.layout.tokens_per_block
        if self.partial:
            further = min(further, admission.reusable)
        return hit.shared < further <= admission.reusable and any(
            table.committed < further
            and table.holders > 1
            and table.admission.prompt.starts_like(admission.prompt, self.layout.paging.positions_written(further))
            for table in tables
        )

    def _match(self, prompt: Prompt, limit: int, to_the_token: bool) -> tuple[list[PrefixNode], int]:
        """The nodes that match up to `limit` of the prompt's tokens, and how many tokens they match."""
        size = self.layout.tokens_per_block
        always_copies = self.layout.paging.hits_end_inside_a_block
        nodes: list[PrefixNode] = []
        matched = 0
        node = self.top.child((prompt.namespace,))
        keys = prompt.keys
        while node:
            run = keys[matched : min(matched + size, limit)]
            child = node.child(run) if len(run) == size else None
            if child and all(map(child.block, self._gapless_groups)) and (not always_copies or self._can_copy(matched)):
                nodes.append(child)
                matched += size
                node = child
                continue
            if to_the_token and self._can_copy(matched):
                child, shared = node.closest(run)
                if child:
                    nodes.append(child)
                    matched += shared
            break
        return nodes, matched

    def _shorten_for_all_groups(self, nodes: list[PrefixNode], matched: int) -> int:
        """Where one group lets a hit end, another may not. So all are asked again until they agree."""

        def is_cached(group: int, index: int) -> bool:
            return nodes[index].block(group) is not None

        while True:
            before = matched
            for number, group in enumerate(self.layout.groups):
                matched = group.kind.longest_match(self.layout.paging, matched, partial(is_cached, number))
            if matched == before:
                return matched

    def _can_copy(self, start: int) -> bool:
        """The block in which computing goes on is copied, and the original and the copy must fit into the pool."""
        layout = self.layout
        return layout.most_pages(start + layout.tokens_per_block) + layout.pages_per_block <= layout.pages

    # Transfers.

    def keys_to_transfer(self, length: int) -> list[BlockKey]:
        return self._attention_keys(length)

    def _attention_keys(self, length: int) -> list[BlockKey]:
        """All the blocks that the last of so many tokens reads, since it may have to be computed again."""
        firsts = [group.kind.first_needed_block(self.layout.paging, length - 1) for group in self.layout.groups]
        keys = itertools.product(range(min(firsts), self.layout.blocks(length)), range(len(firsts)))
        return [(index, group) for index, group in keys if index >= firsts[group]]

    def look_up(self, prompt: Prompt, length: int) -> dict[BlockKey, Block | None]:
        """What there is of the blocks that a transfer of the prompt's first tokens would bring."""
        nodes = self.walk(prompt, length)
        return {
            (index, group): nodes[index].block(group) if index < len(nodes) else None
            for index, group in self._attention_keys(length)
        }

    def insert(self, prompt: Prompt, length: int, blocks: dict[BlockKey, Block]) -> None:
        """Those that it has brought."""
        tokens = prompt.keys[:length]
        size = self.layout.tokens_per_block
        node = self.root(prompt)
        for index in range(self.layout.blocks(len(tokens))):
            node = node.grow(tokens[index * size : (index + 1) * size])
            for group in range(len(self.layout.groups)):
                if (block := blocks.get((index, group))) and not block.node:
                    node.place(block)
        node.prune()
