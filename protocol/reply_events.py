"""What a reply says, as typed events. The output actor makes them once, and every API only renders them."""

from collections.abc import Iterable, Iterator
from itertools import groupby

from msgspec import Struct


class _TaggedEvent(Struct, frozen=True, tag=True, array_like=True, gc=False):
    pass


class TextDelta(_TaggedEvent, frozen=True):
    """More of the answer."""

    text: str


class ThoughtDelta(_TaggedEvent, frozen=True):
    """More of the thought, without its markers."""

    text: str


class CallStart(_TaggedEvent, frozen=True):
    """A call of this tool begins."""

    name: str


class ArgumentsDelta(_TaggedEvent, frozen=True):
    """More of the open call's arguments. They are JSON, whatever syntax the model wrote them in."""

    text: str


class CallEnd(_TaggedEvent, frozen=True):
    """The open call's arguments are complete. A call that is cut short never gets this event."""


ContentDelta = TextDelta | ThoughtDelta | ArgumentsDelta
ReplyEvent = ContentDelta | CallStart | CallEnd


def join_events(events: Iterable[ReplyEvent]) -> Iterator[ReplyEvent]:
    """Yields the same events, with each run of deltas of one type joined into one."""
    for _, group in groupby(events, type):
        run = list(group)
        deltas = [event for event in run if isinstance(event, ContentDelta)]
        if deltas:
            yield type(deltas[0])("".join([delta.text for delta in deltas]))
        else:
            yield from run
