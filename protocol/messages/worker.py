"""What passes between a worker's process and the actor that owns it."""

from ..config.engine import EngineConfig
from ..layout import KvLayout
from ..model import ModelSpec
from .base import Message
from .step import Failed, Fingerprint, Sample, Step, StepDone, Swap, Swapped
from .transfer import Cancel, Lend, Pull, Transferred


class Launch(Message, frozen=True):
    """The first message to a worker, on which its host starts the process."""

    epoch: int


class Start(Launch, frozen=True):
    model: ModelSpec
    config: EngineConfig
    layout: KvLayout | None  # a replacement takes its predecessor's, to which requests were admitted
    rank: int = 0


class Kill(Message, frozen=True):
    epoch: int


class Loading(Message, frozen=True):
    stage: str
    done: int
    total: int


class Warned(Message, frozen=True):
    """For the user's log, which the runner's stderr may not reach."""

    text: str


class Ready(Message, frozen=True):
    layout: KvLayout
    arithmetic: str = ""  # the same for runners that round alike
    kv_port: int = 0  # on which it lends blocks
    fingerprint: Fingerprint = Fingerprint()


class Heartbeat(Message, frozen=True):
    """Work has advanced since the last word."""


class Probe(Message, frozen=True):
    """To a runner that has only transfers in hand. A peer sets their pace, so they say nothing of its health."""


class Alive(Message, frozen=True):
    """The answer to a probe."""


class Note(Message, frozen=True):
    """From one rank to all the others."""

    key: str
    value: bytes


class Exited(Message, frozen=True):
    cause: str


ToRunner = Start | Step | Sample | Swap | Lend | Pull | Cancel | Probe | Note | StepDone
FromRunner = Loading | Warned | Ready | Failed | Heartbeat | StepDone | Swapped | Transferred | Alive | Note


class Heard(Message, frozen=True):
    epoch: int
    message: Message  # what a worker said, or that it has exited
