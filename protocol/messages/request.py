"""What passes between the clients, the scheduler and the output actor."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal

from msgspec import structs

from ..adapters import Adapter
from ..constraints import Grammar, ReplySpec
from ..lifecycle import Event, State
from ..reply_events import ReplyEvent, TextDelta
from ..sampling import Sampling, Scored
from .base import Address, Message, Part

FinishReason = Literal["stop", "length", "cancelled", "timeout", "error"]
# Once a search has as many finished beams as it is wide, it ends: at once, or when no other is likely or able to win.
EarlyStopping = Literal["when full", "when unlikely", "when certain"]


class Ending(Part, frozen=True):
    reason: FinishReason
    cause: str | int | None = None  # the stop string, the stop token or the error
    refused: bool = False  # the error lies in the request itself
    elsewhere: bool = False  # it lies in this server, and another may go on
    param: str | None = None  # the field that a refusal is about, if that is not the answer's grammar


CANCELLED = Ending("cancelled")


class TextOptions(Part, frozen=True):
    stop: tuple[str, ...] = ()
    include_stop: bool = False
    skip_special_tokens: bool = True
    detokenize: bool = True
    reply: ReplySpec | None = None  # how to find a thought and tool calls in the text


class KvSource(Part, frozen=True):
    """Where the blocks of a sequence's first tokens can be pulled."""

    host: str
    port: int
    lease: str
    length: int


class WeightsVersion(Part, frozen=True):
    name: str  # for people; two servers may give one name to different weights
    digest: str


class ImageTile(Part, frozen=True):
    """An image, or a part of one that is encoded by itself. It is a grid of tokens."""

    digest: bytes  # of the other fields
    rows: int
    columns: int
    pixels: bytes  # in the order in which the family's encoder reads them

    def __len__(self) -> int:
        return self.rows * self.columns


class ImageSpan(Part, frozen=True):
    """The positions of a prompt at which the model reads a tile, and not the image token that stands at each."""

    start: int
    tile: ImageTile

    @property
    def end(self) -> int:
        return self.start + len(self.tile)


class Prompt(Part, frozen=True):
    """What the model reads. The scheduler only measures and extends it; the cache and the runner look inside."""

    tokens: tuple[int, ...]
    namespace: str = ""  # only prompts with the same one share cached blocks
    adapter: Adapter | None = None
    branch_points: tuple[int, ...] = ()  # positions at which later prompts are likely to depart from this one
    images: tuple[ImageSpan, ...] = ()
    is_private: bool = False  # its namespace is one request's, whose blocks are cached even if reuse is off

    @classmethod
    def empty(cls, salt: str, adapter: Adapter | None) -> "Prompt":
        """A digest has no slash, so no salt can reach into the namespace of another adapter."""
        return cls((), f"{adapter.digest if adapter else ''}/{salt}", adapter)

    @property
    def keys(self) -> tuple[int, ...]:
        """What the cache compares: the tokens, but a tile's digest at each of its positions. No token is as large."""
        if not self.images:
            return self.tokens
        keys = list(self.tokens)
        for span in self.images:
            keys[span.start : span.end] = [int.from_bytes(b"\1" + span.tile.digest)] * len(span.tile)
        return tuple(keys)

    def with_private_cache(self, name: str) -> "Prompt":
        return structs.replace(self, namespace=f"{self.namespace}/{name}", is_private=True)

    def __len__(self) -> int:
        return len(self.tokens)

    def followed_by(self, tokens: Sequence[int]) -> "Prompt":
        return structs.replace(self, tokens=(*self.tokens, *tokens)) if tokens else self

    def starts_like(self, other: "Prompt", length: int) -> bool:
        """Whether the two can share the cached blocks of their first `length` tokens."""
        return self.namespace == other.namespace and self.keys[:length] == other.keys[:length]


class BeamSearch(Part, frozen=True):
    id: str  # the same for all choices of one prompt, and for no others
    width: int
    candidates: int  # next tokens of each beam
    length_penalty: float = 0.0
    early_stopping: EarlyStopping = "when full"
    prompt_logprobs: int | None = None  # if any of the choices asks for them


class Generate(Part, frozen=True, tag=True):
    """The task of sampling tokens after the prompt."""

    max_tokens: int  # already cut to the context
    sampling: Sampling = Sampling()
    beams: BeamSearch | None = None  # the tokens are then a beam's, and the task never reaches a scheduler

    @property
    def scores_prompt(self) -> bool:
        return self.sampling.prompt_logprobs is not None

    def ending_at(self, token: int, generated: int) -> Ending | None:
        """How the sequence ends, if it does so with this token, which is the last of so many."""
        if token in self.sampling.stop_tokens:
            return Ending("stop", token)
        return Ending("length") if generated == self.max_tokens else None


class Pool(Part, frozen=True, tag=True):
    """The task of making one vector of the prompt. The runner reports that with the sequence's ending."""

    token_types: bytes = b""  # for an encoder that tells the texts of a pair apart; empty if all are 0

    # To an actor that only counts tokens, it is a task that generates none.
    max_tokens: ClassVar[int] = 0
    sampling: ClassVar[Sampling] = Sampling()
    beams: ClassVar[None] = None
    scores_prompt: ClassVar[bool] = False

    def ending_at(self, token: int, generated: int) -> Ending | None:
        raise AssertionError("a sequence that is pooled gets no token")


Task = Generate | Pool  # what the runner is to make of a prompt


class Submit(Message, frozen=True):
    """The prompt and the task go on to the runner as they are. The rest is for the actors of the front process."""

    sequence: int
    prompt: Prompt
    task: Task
    text: TextOptions = TextOptions()
    priority: float = 0.5
    timeout: float | None = None
    grammar: Grammar | None = None
    generated: tuple[int, ...] = ()  # on other servers; they count towards `max_tokens`
    lease: str | None = None  # the name under which its blocks are kept for another server, once its token is there
    source: KvSource | None = None
    request_id: str = ""  # names the sequence in a trace
    weights_digest: str | None = None  # of those that made `generated`, if they can be updated
    processor: Any = None  # takes the generated tokens and a row of logits, and returns a row; it crosses no link
    reader: Address = Address.OUTPUT  # of its deltas; the beams actor reads those of its probes

    def with_max_tokens(self, max_tokens: int) -> "Submit":
        return structs.replace(self, task=structs.replace(self.task, max_tokens=max_tokens))

    def with_sampling(self, **changes: object) -> "Submit":
        sampling = structs.replace(self.task.sampling, **changes)
        return structs.replace(self, task=structs.replace(self.task, sampling=sampling))


class Abort(Message, frozen=True):
    sequence: int
    ending: Ending


class Delta(Part, frozen=True):
    """What is new about a sequence. The scheduler leaves `events` empty, and the output actor fills them in.

    One with nothing in it says that the sequence's grammar has been accepted.
    """

    sequence: int
    tokens: tuple[int, ...] = ()
    logprobs: tuple[Scored, ...] = ()
    prompt_logprobs: tuple[Scored, ...] = ()
    events: tuple[ReplyEvent, ...] = ()
    ending: Ending | None = None
    cached_tokens: int = 0  # of the prompt; only in the first delta
    queued: float = 0.0  # seconds until it first ran; likewise
    drafted: int = 0  # tokens that were checked
    accepted: int = 0  # of `tokens`, those that took no step of their own
    proposed: tuple[int, ...] = ()  # for the guide and earlier stages: the drafts that the next step may check
    thought_tokens: int = 0  # so far, in the whole sequence; the output actor counts them
    version: WeightsVersion | None = None  # only in the first delta, and only if the weights can be updated
    pooled: bytes = b""  # the vector of a `Pool` task, in little-endian float32; it is in the only delta

    @property
    def text(self) -> str:
        """What this adds to the answer."""
        return "".join([event.text for event in self.events if isinstance(event, TextDelta)])

    def cut(self, count: int) -> "Delta":
        """One step's delta, up to a token that ends the sequence. Drafts beyond the end count neither way."""
        if count == len(self.tokens):
            return self
        tokens = self.tokens[:count]
        logprobs = self.logprobs[:count]
        return structs.replace(self, tokens=tokens, logprobs=logprobs, drafted=count - 1, accepted=count - 1)


class Deltas(Message, frozen=True):
    deltas: tuple[Delta, ...]


class Moved(Message, frozen=True):
    sequence: int
    event: Event | None  # None on arrival
    state: State
    time: float
    request_id: str = ""  # only on arrival


class Stepped(Message, frozen=True):
    """For the statistics: a step has reported."""

    steps: int  # so far
    seconds: float
