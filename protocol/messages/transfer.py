"""Transfers of blocks: from the cache manager to the runner, by way of the transfer actor, and back."""

from .base import Message, Part
from .request import KvSource


class BlockPages(Part, frozen=True):
    index: int  # in its sequence
    group: int
    pages: tuple[int, ...]
    rank: int = 0  # whose pool has them, with attention data parallelism


class Lend(Message, frozen=True):
    """Let one peer pull any of these blocks."""

    epoch: int
    name: str
    blocks: tuple[BlockPages, ...]


class Pull(Message, frozen=True):
    epoch: int
    name: str
    source: KvSource
    blocks: tuple[BlockPages, ...]


class Recall(Message, frozen=True):
    """The lease or the pull is not wanted any more."""

    name: str


class Cancel(Message, frozen=True):
    epoch: int
    name: str


class Transferred(Message, frozen=True):
    """The runner will not touch that lease's or pull's blocks again."""

    name: str
    is_pull: bool
    failure: str | None
    sent: int = 0  # bytes
    received: int = 0
