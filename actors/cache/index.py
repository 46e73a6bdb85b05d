"""The prefix index: a tree of token runs, each a block long or shorter, with the blocks that hold their KV.

Tokens are compared, never hashed, so no collision can serve one prompt the blocks of another. The positions that a
node names were written by steps that have reported, and never change again.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from ...protocol.layout import KvLayout
from ...protocol.messages import Prompt
from .blocks import Block, PrefixNode


class PrefixHit(NamedTuple):
    length: int  # the position at which computing goes on
    nodes: list[
        PrefixNode
    ]  # one for each block; the last may match only in part, or hold the drafter's entry at `length`

    def blocks(self, layout: KvLayout) -> Iterator[tuple[int, Block]]:
        """Those that the next token will see, each with its index, in order within a group."""
        for number, group in enumerate(layout.groups):
            for index in range(group.kind.first_needed_block(layout.paging, self.length), len(self.nodes)):
                block = self.nodes[index].block(number)
                assert block
                yield index, block


class PrefixIndex:
    def __init__(self, layout: KvLayout, partial_reuse: bool) -> None:
        self.layout = layout
        self.partial = partial_reuse
        self._gapless_groups = [number for number, group in enumerate(layout.groups) if group.kind.keeps_all_blocks]
        self.top = PrefixNode(
            None, (), len(layout.groups)
        )  # it has a child, and so a separate tree, for each namespace

    def root(self, prompt: Prompt) -> PrefixNode:
        return self.top.grow((prompt.namespace,))

    def walk(self, prompt: Prompt, length: int) -> list[PrefixNode]:
        """The nodes of a prompt's first tokens, as far as there are any, whichever blocks they have."""
        tokens = prompt.tokens[:length]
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
        return PrefixHit(length, nodes[: paging.blocks(matched)]) if length > 0 else PrefixHit(0, [])

    def _match(self, prompt: Prompt, limit: int, to_the_token: bool) -> tuple[list[PrefixNode], int]:
        """The nodes that match up to `limit` of the prompt's tokens, and how many tokens they match."""
        size = self.layout.tokens_per_block
        always_copies = self.layout.paging.hits_end_inside_a_block
        nodes: list[PrefixNode] = []
        matched = 0
        node = self.top.child((prompt.namespace,))
        while node:
            run = prompt.tokens[matched : min(matched + size, limit)]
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
