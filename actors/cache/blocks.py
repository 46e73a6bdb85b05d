"""A block, and the node of the prefix index that lists it. Each refers to the other."""

from bisect import bisect_left
from dataclasses import dataclass
from itertools import islice
from operator import attrgetter
from typing import Any

# The tiers.
DEVICE = 0
HOST = 1

MAX_NEIGHBOURS = 16  # on each side, that are tried for a partial hit before we settle for none
_tokens_of = attrgetter("tokens")


@dataclass(eq=False, slots=True)
class Block:
    tier: int
    group: int
    pages: tuple[int, ...]
    holders: int = 1
    node: "PrefixNode | None" = None  # its place in the prefix index


class PrefixNode:
    """A run of tokens that follows its parent's, with the blocks that hold their keys and values."""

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

    def grow(self, tokens: tuple[Any, ...], groups: int = 0) -> "PrefixNode":
        """The child with these tokens, made if need be. Unless told otherwise, it has room for the same groups."""
        if (node := self.child(tokens)) is None:
            node = PrefixNode(self, tokens, groups or len(self.blocks[DEVICE]))
            self.children.insert(bisect_left(self.children, tokens, key=_tokens_of), node)
        return node

    def closest(self, tokens: tuple[int, ...]) -> "tuple[PrefixNode | None, int]":
        """Of the children that have all their blocks, the one that shares most of these tokens, and how many."""
        at = bisect_left(self.children, tokens, key=_tokens_of)
        best = None
        most = 0
        for side in (range(at, len(self.children)), range(at - 1, -1, -1)):
            nearest = (self.children[index] for index in islice(side, MAX_NEIGHBOURS))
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
