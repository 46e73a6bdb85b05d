"""One of the whole engines that `data_parallel_size` starts, and what passes between it and the router's process."""

import os

import msgspec
from msgspec import Struct

from .config.engine import EngineConfig
from .config.server import ServerConfig
from .messages import Failed, Message

SHARE_VARIABLE = "ACTORS_ENGINE_REPLICA"  # set by a replica, for its runners


class HostShare(Struct, frozen=True):
    """A replica's part of its host. It is fixed at the first start, when no replica has taken any memory yet."""

    index: int
    count: int
    memory: int  # in bytes

    def pass_to_children(self) -> None:
        os.environ[SHARE_VARIABLE] = msgspec.json.encode(self).decode()

    @classmethod
    def inherited(cls) -> "HostShare | None":
        text = os.environ.get(SHARE_VARIABLE)
        return msgspec.json.decode(text, type=cls) if text else None


class StartReplica(Message, frozen=True):
    config: EngineConfig
    options: ServerConfig
    share: HostShare


class StopReplica(Message, frozen=True):
    pass


class ReplicaUp(Message, frozen=True):
    """It has loaded the model, and the link's handshake follows."""


class LinkData(Message, frozen=True):
    """A message of the link that any router has to any server."""

    data: bytes


ToReplica = StartReplica | StopReplica | LinkData
FromReplica = ReplicaUp | Failed | LinkData
