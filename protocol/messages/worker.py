"""What passes between a worker's process and the actor that owns it."""

from ..adapters import ProjectionShape
from ..config.engine import EngineConfig
from ..layout import KvLayout
from ..model_info import ModelInfo
from .base import Message
from .control import Reload, Reloaded
from .logits import ProcessedLogits, RawLogits
from .step import Failed, Fingerprint, JointStep, JointStepDone, Sample, Step, StepDone, Swap, Swapped
from .transfer import Cancel, Lend, Pull, Transferred


class Spawn(Message, frozen=True):
    """The first message to a worker, on which its host starts the process."""

    epoch: int


class Start(Spawn, frozen=True):
    model: ModelInfo
    config: EngineConfig
    layout: KvLayout | None  # a replacement takes its predecessor's, to which requests were admitted
    rank: int = 0
    asleep: bool = False  # a replacement loads nothing until it is woken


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
    on_gpu: bool = False
    adaptable: tuple[ProjectionShape, ...] = ()  # of the whole model; a runner that starts asleep reports none


class Heartbeat(Message, frozen=True):
    """Work has advanced since the last message."""


class Probe(Message, frozen=True):
    """To a runner that has only transfers in hand. A peer sets their pace, so they say nothing of its health."""


class Alive(Message, frozen=True):
    """The answer to a probe."""


class StoreEntry(Message, frozen=True):
    """From one rank to all the others."""

    key: str
    value: bytes


class Exited(Message, frozen=True):
    cause: str


RequestBody = Step | JointStep | Swap | Lend | Pull | Probe | Reload
ReplyBody = StepDone | JointStepDone | Swapped | Transferred | Alive | Reloaded


class RunnerRequest(Message, frozen=True):
    """The envelope of all work that the runner must answer. The supervisor numbers it, and routes the reply."""

    id: int
    body: RequestBody


class RunnerReply(Message, frozen=True):
    """The envelope of the one reply to the request with this id."""

    id: int
    body: ReplyBody


class Incoming(Message, frozen=True):
    """From the host of a worker or of a link, to the actor that owns it."""

    epoch: int
    message: Message  # what the peer has sent, or that it has exited


# What other actors send to the supervisor.
RunnerWork = Step | JointStep | Swap | Lend | Pull | Sample | ProcessedLogits | Cancel
ToRunner = Start | RunnerRequest | Sample | ProcessedLogits | Cancel | StoreEntry | StepDone
FromRunner = Loading | Warned | Ready | Failed | Heartbeat | RunnerReply | RawLogits | StoreEntry
