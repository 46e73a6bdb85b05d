"""What a router and its servers say to each other. Besides these, the router sends `Abort` and `Recall`,
and hears `Deltas`, all under ids of its own."""

from msgspec import Struct

from ..adapters import ServedAdapters
from ..config.router import Role
from ..config.server import ChatConfig
from ..model_info import ModelInfo
from .base import Message
from .request import Abort, Deltas, Submit
from .transfer import Recall

VERSION = 5  # of all that passes between servers


class ServerProfile(Struct, frozen=True, kw_only=True):
    """What a server says of itself."""

    role: Role | None
    identity: dict[str, str]  # what must be the same in all, by the name of what it stands for
    kv_identity: dict[str, str] | None  # and in all that exchange blocks; None if it cannot
    arithmetic: str
    model: ModelInfo
    chat: ChatConfig
    adapters: ServedAdapters = ServedAdapters()
    max_seq_len: int
    max_prompt: int
    max_logprobs: int
    max_beam_width: int
    max_batch_size: int
    capacity: int  # in open sequences
    tokens_per_block: int
    blocks: int


class SubRequest(Message, frozen=True):
    """A `Submit`, without the prompt or the grammar if an earlier subrequest on this link had the same."""

    submit: Submit
    prompt_of: int | None = None  # 0 is the subrequest before this one
    grammar_of: int | None = None


class Ping(Message, frozen=True):
    pass


class ServerStatus(Message, frozen=True):
    """The answer to a ping. It also goes ahead of other messages, whenever it has changed."""

    accepting: bool
    epoch: int  # of its runner; a new one has an empty cache
    kv_host: str = ""  # empty if it listens on all addresses
    kv_port: int = 0


class Declined(Message, frozen=True):
    """The server has not begun this subrequest: it is draining, or others have filled its queue."""

    subrequest: int


ToServer = SubRequest | Abort | Recall | Ping
FromServer = Deltas | ServerStatus | Declined


# The router and the host of its links, which passes on what a server says as `Incoming`. Each link has an epoch.


class Joined(Message, frozen=True):
    server: int
    profile: ServerProfile
    host: str  # by which it was reached


class Outgoing(Message, frozen=True):
    epoch: int
    message: Message


def first_difference(ours: dict[str, str], theirs: dict[str, str]) -> str | None:
    name = next((name for name in ours | theirs if ours.get(name) != theirs.get(name)), None)
    return name and f"{name} ({theirs.get(name)}, not {ours.get(name)})"
