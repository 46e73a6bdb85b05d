"""A reply's content as the chat APIs show it: blocks of thought, text and calls, folded from the reply's events."""

import io
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, assert_never

from ...protocol.reply_events import ArgumentsDelta, CallEnd, CallStart, ReplyEvent, TextDelta, ThoughtDelta

BlockKind = Literal["thought", "text", "call"]


@dataclass(eq=False)
class ContentBlock:
    index: int
    kind: BlockKind
    name: str = ""  # of a call's tool
    closed: bool = False  # a call's arguments are complete
    written: io.StringIO = field(default_factory=io.StringIO)

    @property
    def text(self) -> str:
        """For a call, this is its arguments."""
        return self.written.getvalue()


Additions = list[tuple[ContentBlock, str]]  # what has been added to which block; a call begins with an empty text


def add_events(blocks: list[ContentBlock], events: Iterable[ReplyEvent]) -> Additions:
    additions: Additions = []

    def extend(kind: BlockKind, text: str) -> None:
        if not blocks or blocks[-1].kind != kind:
            blocks.append(ContentBlock(len(blocks), kind))
        blocks[-1].written.write(text)
        additions.append((blocks[-1], text))

    for event in events:
        match event:
            case TextDelta(text):
                extend("text", text)
            case ThoughtDelta(text):
                extend("thought", text)
            case CallStart(name):
                blocks.append(ContentBlock(len(blocks), "call", name))
                extend("call", "")
            case ArgumentsDelta(text):
                extend("call", text)
            case CallEnd():
                blocks[-1].closed = True
            case _:
                assert_never(event)
    return additions
