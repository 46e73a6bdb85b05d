"""The prefix index: a tree of token runs, each a block long or shorter, with the blocks that hold their KV.

Tokens are compared, never hashed, so no collision can serve one prompt the blocks of another. The positions that a
node names were written by steps that have reported, and never change again.
"""

from bisect import bisect_left
from collections.abc import Iterator
from functools import partial
from itertools import islice
from operator import attrgetter
from typing import Any, NamedTuple

from ...protocol.layout import KvLayout
from ...protocol.messages import Prompt
from .pool import DEVICE, HOST, Block

MOST_NEIGHBOURS = 16  # on each side, that are tried for a partial hit before we settle for none
_tokens_of = attrgetter("tokens")


class PrefixNode:
    __slots__ = ("blocks", "children", "parent", "pins", "tokens")

    def __init__(self, parent: "PrefixNode | None", tokens: tuple[Any, ...], groups: int) -> None:
        self.parent = parent
        self.tokens = tokens
        self.children: list[PrefixNode] = []  # sorted, so that those with a common beginning are neighbours
        self.blocks: list[list[Block | None]] = [[None] * groups, [None] * groups]  # by tier and group
        self.pins = 0  # tables that go on from here

    def child(self, tokens: tuple[Any, ...]) -> "PrefixNode | None":
        at = bisect_left(self.children, tokens, key=_tokens_of)
        return self.children[at] if at < len(self.children) and self.children[at].tokens == tokens else None

    def grow(self, tokens: tuple[Any, ...]) -> "PrefixNode":
        """The child with these tokens, made if need be."""
        if (node := self.child(tokens)) is None:
            node = PrefixNode(self, tokens, len(self.blocks[DEVICE]))
            self.children.insert(bisect_left(self.children, tokens, key=_tokens_of), node)
        return node

    def closest(self, tokens: tuple[int, ...]) -> "tuple[PrefixNode | None, int]":
        """Of the children that have all their blocks, the one that shares most of these tokens, and how many."""
        at = bisect_left(self.children, tokens, key=_tokens_of)
        best = None
        most = 0
        for side in (range(at, len(self.children)), range(at - 1, -1, -1)):
            nearest = (self.children[index] for index in islice(side, MOST_NEIGHBOURS))
            node = next(filter(PrefixNode.is_whole, nearest), None)
            if node and (shared := _shared(node.tokens, tokens)) > most:
                best = node
                most = shared
        return best, most

    def child_starting_with(self, tokens: tuple[int, ...]) -> "PrefixNode | None":
        closest, shared = self.closest(tokens)
        return closest if shared == len(tokens) else self.child(tokens)

    def block(self, group: int) -> Block | None:
        return self.blocks[DEVICE][group] or self.blocks[HOST][group]

    def is_whole(self) -> bool:
        return all(map(self.block, range(len(self.blocks[DEVICE]))))

    def place(self, block: Block) -> bool:
        """If the place is taken, the block that is there stays."""
        if self.blocks[block.tier][block.group] is None:
            self.blocks[block.tier][block.group] = block
            if block.node:  # it has grown since it was last published
                block.node.remove(block)
            block.node = self
        return block.node is self

    def remove(self, block: Block) -> None:
        self.blocks[block.tier][block.group] = block.node = None
        self.prune()

    def prune(self) -> None:
        node = self
        while node.parent and not (node.children or node.pins or any(map(any, node.blocks))):
            siblings = node.parent.children
            del siblings[bisect_left(siblings, node.tokens, key=_tokens_of)]
            node = node.parent


def _shared(left: tuple[int, ...], right: tuple[int, ...]) -> int:
    return next((at for at, (a, b) in enumerate(zip(left, right, strict=False)) if a != b), min(len(left), len(right)))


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
