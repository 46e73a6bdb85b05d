"""What a Python caller may do with logits: process them, bias them, and have them returned.

Only these features import numpy and torch into the caller's process, and only once a request uses them.
"""

import contextlib
import ctypes
import inspect
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

from msgspec import structs

from ...protocol.errors import GenerationError, RequestError, first_line
from ...protocol.messages import Submit
from ...protocol.sampling import LOGIT_BYTES, LOGIT_TYPE, Scored
from ..log import log
from .params import SamplingParams

if TYPE_CHECKING:
    from torch import Tensor

MAX_RETURNED_BYTES = 2**30  # of one request
ARGUMENTS = "req_id", "logits", "token_ids", "stream_ptr", "client_id"

request_ids = itertools.count(1)


class LogitsProcessor(ABC):
    """Changes the logits of each next token in place. Any callable with these arguments will do as well."""

    @abstractmethod
    def __call__(
        self, req_id: int, logits: "Tensor", token_ids: list[list[int]], stream_ptr: int | None, client_id: int | None
    ) -> None:
        """`logits` is float32, on the CPU, and has the shape [1, 1, vocabulary].

        `token_ids` holds one list, of the prompt and all that has been generated. The last two arguments are None.
        """


@dataclass(frozen=True)
class ProcessorChain:
    """One choice's processors, as `Submit.processor`."""

    processors: tuple[Callable[..., object], ...]
    request_id: int
    prompt: tuple[int, ...]

    def __call__(self, generated: Sequence[int], raw: bytes) -> bytes:
        logits = _as_tensor([raw])
        for processor in self.processors:
            try:
                with _one_torch_thread():
                    processor(self.request_id, logits.view(1, 1, -1), [[*self.prompt, *generated]], None, None)
            except BaseException as error:  # even `sys.exit` ends only this request
                log.warning("the logits processor %s raised", _name(processor), exc_info=True)
                cause = f"{type(error).__name__}: {first_line(error)}"
                raise GenerationError(f"the logits processor {_name(processor)} raised {cause}") from None
        row = logits.detach().numpy()
        if flaw := _flaw(row):
            raise GenerationError(f"after the logits processors, {flaw}")
        return row.astype(LOGIT_TYPE, copy=False).tobytes()


class LogitsOptions:
    """They are checked once, and then applied to each prompt's sequences.

    Returned logits travel with the logprobs of their positions, so those are computed even if nobody asked for them.
    """

    def __init__(self, params: SamplingParams, vocab_size: int) -> None:
        self._params = params
        self._row_bytes = vocab_size * LOGIT_BYTES
        self._processors = _read_processors(params.logits_processor)
        self._bias = b"" if params.embedding_bias is None else _read_bias(params.embedding_bias, vocab_size)
        self._unasked: dict[str, int] = {}
        if params.logprobs is None and (params.return_generation_logits or params.return_context_logits):
            self._unasked["logprobs"] = 0
        if params.prompt_logprobs is None and params.return_context_logits:
            self._unasked["prompt_logprobs"] = 0

    @property
    def unasked(self) -> frozenset[str]:
        return frozenset(self._unasked)

    def apply(self, submits: tuple[Submit, ...]) -> tuple[Submit, ...]:
        params = self._params
        if not (self._processors or self._bias or params.return_context_logits or params.return_generation_logits):
            return submits
        self._check_size(len(submits[0].prompt), len(submits), submits[0].task.max_tokens)
        return tuple(map(self._apply_to_choice, submits))

    def _apply_to_choice(self, submit: Submit) -> Submit:
        unasked = self._unasked.copy()
        if submit.task.sampling.choice:  # only the first scores the prompt
            unasked.pop("prompt_logprobs", None)
        submit = submit.with_sampling(
            has_processors=bool(self._processors),
            embedding_bias=self._bias,
            context_logits=self._params.return_context_logits,
            generation_logits=self._params.return_generation_logits,
            **unasked,
        )
        if not self._processors:
            return submit
        chain = ProcessorChain(self._processors, next(request_ids), submit.prompt.tokens)
        return structs.replace(submit, processor=chain)

    def _check_size(self, prompt: int, choices: int, max_tokens: int) -> None:
        most = MAX_RETURNED_BYTES // self._row_bytes
        of_prompt = prompt if self._params.return_context_logits else 0
        rows = of_prompt + (choices * max_tokens if self._params.return_generation_logits else 0)
        if rows <= most:
            return
        problem = (
            f"the logits of {rows} tokens would take {rows * self._row_bytes / 2**30:.1f} GiB, but a request may "
            f"return {MAX_RETURNED_BYTES / 2**30:g} GiB, which for this model is {most} tokens"
        )
        if fitting := max(most - of_prompt, 0) // choices:
            raise RequestError(f"{problem}; set max_tokens to {fitting} or less", "return_generation_logits")
        longest = most - choices * self._params.return_generation_logits
        remedy = f"shorten the prompt to {longest} tokens or less, or ask for prompt_logprobs instead"
        raise RequestError(f"{problem}; {remedy}", "return_context_logits")


class ReturnedLogits:
    """Rows arrive on the engine's thread. They become a tensor when the caller asks, and on the caller's thread."""

    def __init__(self) -> None:
        self._rows: list[bytes] = []
        self._tensor: Tensor | None = None

    def extend(self, scores: Iterable[Scored]) -> None:
        self._rows += [scored.logits for scored in scores]

    def tensor(self) -> "Tensor | None":
        """None until there is a row."""
        if rows := self._rows.copy():
            import torch

            self._tensor = _as_tensor(rows) if self._tensor is None else torch.cat([self._tensor, _as_tensor(rows)])
            del self._rows[: len(rows)]
        return self._tensor

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ReturnedLogits):
            return NotImplemented
        ours = self.tensor()
        theirs = other.tensor()
        return ours is theirs if ours is None or theirs is None else ours.equal(theirs)


@contextlib.contextmanager
def _one_torch_thread() -> Iterator[None]:
    """Torch splits even one row among threads, which then spin for milliseconds on the cores that run the model.

    OpenMP's setting is the calling thread's own, whereas `torch.set_num_threads` would change the caller's program.
    """
    import torch

    before = torch.get_num_threads()  # a thread's first call sets its count, so it has to come first
    set_count = getattr(_loaded_libraries(), "omp_set_num_threads", lambda _: None)
    set_count(1)
    try:
        yield
    finally:
        set_count(before)


@cache
def _loaded_libraries() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def _as_tensor(rows: Sequence[bytes]) -> "Tensor":
    import numpy as np
    import torch

    values = np.frombuffer(bytearray().join(rows), LOGIT_TYPE).astype(np.float32, copy=False)
    return torch.from_numpy(values.reshape(len(rows), -1))


def _read_processors(given: Any) -> tuple[Callable[..., object], ...]:
    processors = () if given is None else tuple(given) if isinstance(given, list | tuple) else (given,)
    for processor in processors:
        if problem := _why_no_processor(processor):
            signature = f"a callable that takes ({', '.join(ARGUMENTS)})"
            raise RequestError(f"logits_processor {problem}; give {signature}, or a list of them", "logits_processor")
    if processors:
        import torch  # noqa: F401  # now, or the first call would be late by seconds

    return processors


def _why_no_processor(given: Any) -> str | None:
    if isinstance(given, type):
        return f"is the class {given.__name__}, and not an instance of it"
    if not callable(given):
        return f"is a {type(given).__name__}"
    try:
        inspect.signature(given).bind(*ARGUMENTS)
    except TypeError:
        return f"{_name(given)} has other parameters"
    except ValueError:  # some built-in callables do not tell
        pass
    return None


def _read_bias(given: Any, vocab_size: int) -> bytes:
    import numpy as np

    wanted = f"give a tensor or a list with a number for each of the model's {vocab_size} tokens"
    try:
        values = given.detach().cpu().float().numpy() if hasattr(given, "detach") else given
        with np.errstate(over="ignore"):
            bias = np.asarray(values, LOGIT_TYPE)
    except (TypeError, ValueError, OverflowError):
        raise RequestError(f"embedding_bias holds more than numbers; {wanted}", "embedding_bias") from None
    if bias.shape not in ((vocab_size,), (1, vocab_size)):
        raise RequestError(f"embedding_bias has the shape {list(bias.shape)}; {wanted}", "embedding_bias")
    if flaw := _flaw(bias):
        raise RequestError(f"in embedding_bias, {flaw}", "embedding_bias")
    return _shared(bias.tobytes())


@lru_cache(1)
def _shared(bias: bytes) -> bytes:
    """The prompts of a batch usually have one bias, and then hold one copy of it."""
    return bias


def _flaw(row: Any) -> str | None:
    highest = float(row.max())
    if math.isnan(highest):
        return "a value is NaN"
    return "every value is -inf, so no token is left" if highest == -math.inf else None


def _name(processor: object) -> str:
    return getattr(processor, "__name__", type(processor).__name__)
