"""Everything that actors say to each other.

A sequence is one choice of one request. Its id is made by the engine and never used again.
"""

from enum import StrEnum, auto
from typing import Literal

from msgspec import Struct, structs

from .config import EngineConfig
from .constraints import Grammar as Grammar
from .layout import KvLayout
from .lifecycle import Event, State
from .model import ModelSpec
from .sampling import Sampling, Scored

FinishReason = Literal["stop", "length", "cancelled", "timeout", "error"]


class Address(StrEnum):
    CLIENTS = auto()
    SCHEDULER = auto()
    CACHE = auto()
    SUPERVISOR = auto()
    RUNNER = auto()
    OUTPUT = auto()
    GUIDE = auto()
    COMPILER = auto()
    MATCHER = auto()
    TRACER = auto()
    TRANSFERS = auto()
    SERVERS = auto()  # a router's


class Message(Struct, frozen=True, tag=True, array_like=True):
    pass


class Part(Struct, frozen=True, array_like=True, gc=False):
    """One sequence's share of a message. Messages go per step, not per sequence. Being frozen, it is in no cycle."""


class Tick(Message, frozen=True):
    """To an actor from its own shell: the deadline that it asked for has come."""


# Clients, scheduler and output.


class Ending(Part, frozen=True):
    reason: FinishReason
    cause: str | int | None = None  # the stop string, the stop token or the error
    refused: bool = False  # the error lies in the request itself
    elsewhere: bool = False  # it lies in this server, and another may go on


class TextOptions(Part, frozen=True):
    stop: tuple[str, ...] = ()
    include_stop: bool = False
    skip_special_tokens: bool = True
    detokenize: bool = True


class Source(Part, frozen=True):
    """Where the blocks of a sequence's first tokens can be pulled."""

    host: str
    port: int
    lease: str
    length: int


class Submit(Message, frozen=True):
    sequence: int
    prompt: tuple[int, ...]
    max_tokens: int  # already cut to the context
    sampling: Sampling = Sampling()
    text: TextOptions = TextOptions()
    priority: float = 0.5
    timeout: float | None = None
    cache_salt: str = ""
    grammar: Grammar | None = None
    generated: tuple[int, ...] = ()  # on other servers; they count towards `max_tokens`
    lease: str | None = None  # the name under which its blocks are kept for another server, once its token is there
    source: Source | None = None


class Abort(Message, frozen=True):
    sequence: int
    ending: Ending


class Delta(Part, frozen=True):
    """What is new about a sequence. The scheduler leaves `text` empty, and the output fills it in.

    One with nothing in it says that the sequence's grammar has been accepted.
    """

    sequence: int
    tokens: tuple[int, ...] = ()
    logprobs: tuple[Scored, ...] = ()
    prompt_logprobs: tuple[Scored, ...] = ()
    text: str = ""
    ending: Ending | None = None
    cached_tokens: int = 0  # of the prompt; only in the first delta
    queued: float = 0.0  # seconds until it first ran; likewise
    drafted: int = 0  # tokens that were checked
    accepted: int = 0  # of `tokens`, those that took no step of their own
    proposed: tuple[int, ...] = ()  # for the guide and earlier stages: the drafts that the next step may check

    def cut(self, count: int) -> "Delta":
        """One step's delta, up to a token that ends the sequence. Drafts beyond the end count neither way."""
        if count == len(self.tokens):
            return self
        tokens, logprobs = self.tokens[:count], self.logprobs[:count]
        return structs.replace(self, tokens=tokens, logprobs=logprobs, drafted=count - 1, accepted=count - 1)


class Deltas(Message, frozen=True):
    deltas: tuple[Delta, ...]


class Moved(Message, frozen=True):
    sequence: int
    event: Event | None  # None on arrival
    state: State
    time: float


class Stepped(Message, frozen=True):
    """For the statistics: a step has reported."""

    steps: int  # so far
    seconds: float


# Scheduler and guide. The guide also gets the Submit and the Deltas of guided sequences.


class MaskReady(Message, frozen=True):
    """The sequence's next mask is there, so it may run."""

    sequence: int


class AwaitMask(Message, frozen=True):
    """The sequence's mask was late. It waits for a `MaskReady`."""

    sequence: int


class MasksWanted(Message, frozen=True):
    """For the oldest step in flight, whose tokens so far are therefore all known."""

    epoch: int
    step: int
    sequences: tuple[int, ...]


# Scheduler and cache manager.


class Want(Part, frozen=True):
    sequence: int
    end: int  # it would like to compute up to this position


class Newcomer(Part, frozen=True):
    sequence: int
    tokens: tuple[int, ...]
    claim: int  # admit it only if there will be room for this many positions
    reusable: int  # how many of its tokens may come from the cache: the logits of the others are needed
    salt: str = ""
    whole: bool = False  # its tokens may not be cut into chunks
    lease: str | None = None
    source: Source | None = None


class Wish(Part, frozen=True):
    """What a sequence would like for speculation, if its rows get as far as `after`."""

    after: int
    drafts: int  # to check in this step, a row each
    proposals: int  # drafts to make for the next
    limit: int  # no row lies at this position or beyond


class Reserve(Message, frozen=True):
    """Share out a step's budget of tokens, in this order, and find blocks for them."""

    step: int
    budget: int
    wants: tuple[Want, ...]
    newcomers: tuple[Newcomer, ...]
    wishes: dict[int, Wish] | None = None  # by sequence


class TableEdit(Part, frozen=True):
    group: int
    first_block: int
    pages: tuple[int, ...]  # block after block


class PageCopy(Part, frozen=True):
    source: tuple[int, ...]
    target: tuple[int, ...]


class Grant(Part, frozen=True):
    """A sequence's rows in a step, and the blocks that are new in its table. A newcomer's may have no rows.

    Its positions are the latest possible: they hold if all drafts in the steps before it are accepted.
    """

    sequence: int
    start: int
    end: int
    edits: tuple[TableEdit, ...] = ()
    copies: tuple[PageCopy, ...] = ()  # to be made before the rows are computed
    drafts: int = 0  # so many of the rows, at their end, are there to check drafts
    proposals: int = 0  # the most drafts to make for the next step; the blocks reach that far beyond `end`

    def known_rows(self, length: int) -> tuple[int, int]:
        """Where the rows that hold no drafts really start and end, for a sequence that has this many tokens."""
        return min(self.start, length - 1), min(self.end - self.drafts, length)


class Reserved(Message, frozen=True):
    """If anything was granted, the step holds those sequences' blocks until it is settled."""

    step: int
    grants: tuple[Grant, ...]
    starved: int | None = None  # the sequence at which the pool ran out, unless waiting will bring blocks back


class Settle(Message, frozen=True):
    """The step has reported, or was never run."""

    step: int
    deltas: tuple[Delta, ...] = ()


class Release(Message, frozen=True):
    sequence: int


# Scheduler and runner, by way of the supervisor.


class Join(Part, frozen=True):
    sequence: int
    tokens: tuple[int, ...]
    prompt_length: int
    sampling: Sampling
    score_from: int  # the first prompt position whose logprob is still wanted
    guided: bool = False


class Step(Message, frozen=True):
    """A plan carries only changes. A sequence is sampled when its rows reach the last token that it has."""

    epoch: int
    step: int
    leaves: tuple[int, ...]
    joins: tuple[Join, ...]
    grants: tuple[Grant, ...]
    masked: bool = False  # after the forward pass, wait for a `Sample`


class Sample(Message, frozen=True):
    epoch: int
    step: int
    masks: dict[int, tuple[bytes, ...]]  # by sequence and row: a bit for each token, least significant first


class StepDone(Message, frozen=True):
    step: int
    deltas: tuple[Delta, ...]
    broken: tuple[int, ...] = ()  # sequences whose logits were not finite
    unmasked: tuple[int, ...] = ()  # guided sequences that got no mask, and so no token
    bucket: int = 0  # the size of batch that it ran as, if it had a bucket's shape
    seconds: float = 0.0


class Swap(Message, frozen=True):
    """From the cache manager: copies between the pool and the host tier, to be made beside the steps."""

    epoch: int
    swap: int
    saves: tuple[PageCopy, ...]
    fetches: tuple[PageCopy, ...]


class Swapped(Message, frozen=True):
    swap: int


class Fingerprint(Part, frozen=True):
    """Digests of all that a runner has read from the checkpoints."""

    weights: str = ""
    drafter: str = ""
    code: str = ""  # and the configuration, of a model that transformers loads


class RunnerUp(Message, frozen=True):
    """A new runner, with an empty pool."""

    epoch: int
    layout: KvLayout
    arithmetic: str = ""
    kv_port: int = 0
    fingerprint: Fingerprint = Fingerprint()


class RunnerLost(Message, frozen=True):
    cause: str


class Failed(Message, frozen=True):
    """From a runner: it cannot start. From the supervisor: there will be no other runner."""

    cause: str


# Transfers: from the cache manager to the runner, by way of the transfer actor and the supervisor, and back.


class BlockPages(Part, frozen=True):
    index: int  # in its sequence
    group: int
    pages: tuple[int, ...]


class Lend(Message, frozen=True):
    """Let one peer pull any of these blocks."""

    epoch: int
    name: str
    blocks: tuple[BlockPages, ...]


class Pull(Message, frozen=True):
    epoch: int
    name: str
    source: Source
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


# Supervisor and runner.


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
