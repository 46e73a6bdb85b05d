"""Who can be spoken to, and what all messages have in common."""

from enum import StrEnum, auto

from msgspec import Struct


class Address(StrEnum):
    CLIENTS = auto()
    BEAMS = auto()
    SCHEDULER = auto()
    CACHE = auto()
    SUPERVISOR = auto()
    RUNNER = auto()
    OUTPUT = auto()
    GUIDE = auto()
    COMPILER = auto()
    MATCHER = auto()
    PROCESSORS = auto()
    PROCESSOR_THREADS = auto()
    TRACER = auto()
    TRANSFERS = auto()
    CONTROL = auto()
    SERVERS = auto()  # a router's


class Message(Struct, frozen=True, tag=True, array_like=True):
    pass


class Part(Struct, frozen=True, array_like=True, gc=False):
    """One sequence's share of a message. Messages go per step, not per sequence. Being frozen, it is in no cycle."""


class Batch(Message, frozen=True):
    """Messages within the process, all of which an actor takes in before it acts on any."""

    messages: tuple[Message, ...]


class Tick(Message, frozen=True):
    """To an actor from its own shell: the deadline that it asked for has come."""
