"""What the guide and the grammar workers say to each other."""

from ..constraints import Grammar
from .base import Message, Part
from .request import Ending
from .worker import Spawn

NAMES = {
    "json": "JSON schema",
    "regex": "regex",
    "choice": "list of choices",
    "ebnf": "EBNF grammar",
    "structural_tag": "structural tag",
}


class Vocabulary(Part, frozen=True):
    tokenizer: str  # as in tokenizer.json
    size: int  # the model's, which may have padding
    end_tokens: tuple[int, ...]


class StartWorker(Spawn, frozen=True):
    backend: str
    vocabulary: Vocabulary


class Compile(Message, frozen=True):
    id: int
    grammar: Grammar


class Compiled(Message, frozen=True):
    """From the compiler, and passed on to the matcher."""

    id: int
    compiled: str


class Refused(Message, frozen=True):
    id: int
    cause: str
    param: str | None = None  # as in `Ending`


class Loaded(Message, frozen=True):
    id: int


class Opening(Part, frozen=True):
    grammar: int
    stop_tokens: tuple[int, ...]


class Feed(Part, frozen=True):
    sequence: int
    tokens: tuple[int, ...]
    opening: Opening | None  # if the sequence is new to this worker
    drafts: tuple[int, ...] = ()  # they get masks, but do not move the matcher


class Advance(Message, frozen=True):
    feeds: tuple[Feed, ...]
    closed: tuple[int, ...]  # sequences
    forgotten: tuple[int, ...]  # grammars


class Mask(Part, frozen=True):
    """The tokens that may come next, or if there are none, how the sequence ends."""

    sequence: int
    bits: tuple[bytes, ...] = ()  # then those that may follow each draft, for as long as the grammar allows the drafts
    ending: Ending | None = None


class Masks(Message, frozen=True):
    masks: tuple[Mask, ...]


class WorkerLost(Message, frozen=True):
    """From the guide, for the log."""

    cause: str


ToCompiler = StartWorker | Compile
FromCompiler = Compiled | Refused
ToMatcher = StartWorker | Compiled | Advance
FromMatcher = Loaded | Masks
