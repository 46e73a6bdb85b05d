"""What passes between the scheduler and the runner, by way of the supervisor."""

from ..adapters import ProjectionShape
from ..layout import KvLayout
from .base import Message, Part
from .cache import Grant, PageCopy
from .request import Delta, Prompt, Task, WeightsVersion


class Join(Part, frozen=True):
    """A sequence takes a slot in the runner."""

    sequence: int
    prompt: Prompt
    task: Task
    generated: tuple[int, ...] = ()  # before it was preempted, or on other servers
    score_from: int = 1  # the first prompt position that still lacks its logprob, if the task scores the prompt
    guided: bool = False

    @property
    def tokens(self) -> tuple[int, ...]:
        return self.prompt.tokens + self.generated

    def scored_positions(self, start: int, end: int) -> range:
        """The prompt positions whose logprobs are wanted from the rows between `start` and `end`."""
        if not self.task.scores_prompt:
            return range(0)
        return range(max(start + 1, self.score_from), min(end + 1, len(self.prompt)))


class Step(Message, frozen=True):
    """A plan carries only changes. A sequence is sampled when its rows reach the last token that it has."""

    epoch: int
    step: int
    leaves: tuple[int, ...]
    joins: tuple[Join, ...]
    grants: tuple[Grant, ...]
    masked: bool = False  # after the forward pass, wait for a `Sample`
    processed: bool = False  # and send `RawLogits`, and wait for `ProcessedLogits`


class Sample(Message, frozen=True):
    epoch: int
    step: int
    masks: dict[int, tuple[bytes, ...]]  # by sequence and row: a bit for each token, least significant first


class StepDone(Message, frozen=True):
    step: int
    deltas: tuple[Delta, ...]
    broken: tuple[int, ...] = ()  # sequences whose logits were not finite
    unmasked: tuple[int, ...] = ()  # sequences whose mask or processed logits were late, and that got no token
    bucket: int = 0  # the size of batch that it ran as, if it had a bucket's shape
    seconds: float = 0.0


class JointStep(Message, frozen=True):
    """With attention data parallelism: a plan for each rank, all under one number. An idle rank's is empty."""

    epoch: int
    plans: tuple[Step, ...]


class JointStepDone(Message, frozen=True):
    reports: tuple[StepDone, ...]


class Swap(Message, frozen=True):
    """From the cache manager: copies between the pool and the host tier, to be made beside the steps."""

    epoch: int
    swap: int
    saves: tuple[PageCopy, ...]
    fetches: tuple[PageCopy, ...]
    rank: int = 0  # whose pool it is, with attention data parallelism


class Swapped(Message, frozen=True):
    swap: int
    rank: int = 0


class Fingerprint(Part, frozen=True):
    """Digests of all that a runner has read from the checkpoints."""

    weights: str = ""
    drafter: str = ""
    code: str = ""  # and the configuration, of a model that transformers loads

    @property
    def digest(self) -> str:
        return f"{self.weights} {self.drafter} {self.code}"


class RunnerUp(Message, frozen=True):
    """A new runner, or one that has reloaded, with an empty pool. Work for it must carry this epoch."""

    epoch: int
    layout: KvLayout
    arithmetic: str = ""
    kv_port: int = 0
    fingerprint: Fingerprint = Fingerprint()
    on_gpu: bool = False
    version: WeightsVersion | None = None  # if the weights can be updated
    is_reloaded: bool = False
    adaptable: tuple[ProjectionShape, ...] = ()  # those that LoRA adapters may target, if they are enabled


class RunnerLost(Message, frozen=True):
    cause: str
    is_shared: bool = False  # it was running another scheduler's sequences, which may be to blame


class Failed(Message, frozen=True):
    """From a runner: it cannot start. From the supervisor: there will be no other runner."""

    cause: str
