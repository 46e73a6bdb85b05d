"""What a router and its servers say to each other. Besides these, the router sends `Abort` and `Recall`,
and hears `Deltas`, all under ids of its own."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from .config import ChatConfig, Seconds
from .messages import Abort, Deltas, Message, Recall, Submit
from .model import ModelSpec
from .options import doc

VERSION = 2  # of all that passes between servers
Role = Literal["CONTEXT", "GENERATION"]
Policy = Literal["round_robin", "load_balancing", "kv_cache_aware"]


class RouterConfig(Struct, frozen=True, kw_only=True):
    context_urls: tuple[str, ...] = ()
    generation_urls: tuple[str, ...]
    context_policy: Policy = "round_robin"
    generation_policy: Policy = "round_robin"
    max_local_prefill_length: Annotated[int, Meta(ge=0)] | None = None
    max_retries: Annotated[int, Meta(ge=0), doc("How often in a row a request may lose its server.")] = 1
    server_start_timeout: Seconds = 180.0
    request_timeout: Seconds = 180.0

    @property
    def servers(self) -> list[tuple[str, Role]]:
        roles: dict[Role, tuple[str, ...]] = {"GENERATION": self.generation_urls, "CONTEXT": self.context_urls}
        return [(url, role) for role, urls in roles.items() for url in urls]


class Profile(Struct, frozen=True, kw_only=True):
    """What a server says of itself."""

    role: Role | None
    identity: dict[str, str]  # what must be the same in all, by the name of what it stands for
    kv_identity: dict[str, str] | None  # and in all that exchange blocks; None if it cannot
    arithmetic: str
    model: ModelSpec
    chat: ChatConfig
    max_seq_len: int
    max_prompt: int
    max_batch_size: int
    capacity: int  # in open sequences
    tokens_per_block: int
    blocks: int


class Leg(Message, frozen=True):
    """A `Submit`, without the prompt or the grammar if an earlier leg on this link had the same."""

    submit: Submit
    prompt_of: int | None = None  # 0 is the leg before this one
    grammar_of: int | None = None


class Ping(Message, frozen=True):
    pass


class Status(Message, frozen=True):
    """The answer to a ping. It also goes ahead of other messages, whenever it has changed."""

    accepting: bool
    epoch: int  # of its runner; a new one has an empty cache
    kv_host: str = ""  # empty if it listens on all addresses
    kv_port: int = 0


class Declined(Message, frozen=True):
    """The server has not begun this leg: it is draining, or others have filled its queue."""

    leg: int


ToServer = Leg | Abort | Recall | Ping
FromServer = Deltas | Status | Declined


# The router and the host of its links, which passes on what a server says as `Heard`. Each link has an epoch.


class Joined(Message, frozen=True):
    server: int
    profile: Profile
    host: str  # by which it was reached


class Tell(Message, frozen=True):
    epoch: int
    message: Message


def first_difference(ours: dict[str, str], theirs: dict[str, str]) -> str | None:
    name = next((name for name in ours | theirs if ours.get(name) != theirs.get(name)), None)
    return name and f"{name} ({theirs.get(name)}, not {ours.get(name)})"
