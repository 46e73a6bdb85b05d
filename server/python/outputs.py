"""Results for Python callers: a request's stream of deltas, folded."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ...protocol.errors import GenerationError, RequestError
from ...protocol.messages import Delta, FinishReason
from ...protocol.sampling import Scored
from ..engine.logits import ReturnedLogits, request_ids
from ..engine.requests import Request
from ..engine.tickets import DisaggregatedParams

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Logprob:
    logprob: float
    rank: int  # 1 is the most likely
    decoded_token: str | None = field(default=None, compare=False)  # with U+FFFD for a part of a character


@dataclass
class CompletionOutput:
    """One choice. In a stream it grows, and the `_diff` fields hold what the last turn added."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[dict[int, Logprob]] | None = None
    prompt_logprobs: list[dict[int, Logprob]] | None = None  # from the prompt's second token on
    cumulative_logprob: float | None = None
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    weight_version: str | None = field(default=None, compare=False)  # that made it, if the weights can be updated
    disaggregated_params: DisaggregatedParams | None = field(default=None, repr=False, compare=False)
    _logits: ReturnedLogits | None = field(default=None, repr=False)
    _seen_text: int = field(default=0, repr=False, compare=False)
    _seen_tokens: int = field(default=0, repr=False, compare=False)

    @property
    def generation_logits(self) -> "Tensor | None":
        """With `return_generation_logits`, the model's logits for each of `token_ids`: [tokens, vocabulary]."""
        return self._logits.tensor() if self._logits else None

    @property
    def length(self) -> int:
        return len(self.token_ids)

    @property
    def text_diff(self) -> str:
        return self.text[self._seen_text :]

    @property
    def token_ids_diff(self) -> list[int]:
        return self.token_ids[self._seen_tokens :]

    @property
    def logprobs_diff(self) -> list[dict[int, Logprob]]:
        return (self.logprobs or [])[self._seen_tokens :]


class RequestOutput:
    """A prompt and its choices."""

    def __init__(self, request: Request, token_bytes: Callable[[int, bool], bytes] | None = None) -> None:
        self.request_id = chain.request_id if (chain := request.submits[0].processor) else next(request_ids)
        self.prompt = request.text
        self.prompt_token_ids = list(request.prompt)
        self.outputs = [CompletionOutput(index) for index in range(len(request.submits))]
        self.cached_tokens = 0  # of the prompt, that did not have to be computed
        self.disaggregated_params = self.outputs[0].disaggregated_params = request.ticket
        self._refused = False
        self._token_bytes = token_bytes
        self._end_tokens = request.end_tokens
        sampling = request.submits[0].task.sampling
        self._logits = ReturnedLogits() if sampling.context_logits else None
        prompt_logprobs: list[dict[int, Logprob]] = []
        for output in self.outputs:
            if sampling.generation_logits:
                output._logits = ReturnedLogits()
            if sampling.logprobs is not None and "logprobs" not in request.unasked:
                output.logprobs = []
            if output.logprobs is not None or request.submits[0].task.beams:
                output.cumulative_logprob = 0.0
            if sampling.prompt_logprobs is not None and "prompt_logprobs" not in request.unasked:
                output.prompt_logprobs = prompt_logprobs

    @property
    def context_logits(self) -> "Tensor | None":
        """With `return_context_logits`, the model's logits after each of the prompt's tokens: [tokens, vocabulary]."""
        return self._logits.tensor() if self._logits else None

    @property
    def finished(self) -> bool:
        return all(output.finish_reason for output in self.outputs)

    @property
    def prompt_logprobs(self) -> list[dict[int, Logprob] | None] | None:
        """As vLLM has them: one for each token of the prompt, of which the first is None."""
        scored = self.outputs[0].prompt_logprobs
        return None if scored is None else [None, *scored]

    @property
    def num_cached_tokens(self) -> int:
        return self.cached_tokens

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle holds no tokenizer."""
        return vars(self) | {"_token_bytes": None}

    def __repr__(self) -> str:
        return f"RequestOutput(request_id={self.request_id}, prompt={self.prompt!r}, outputs={self.outputs})"

    def _begin_turn(self) -> None:
        for output in self.outputs:
            output._seen_text, output._seen_tokens = len(output.text), len(output.token_ids)

    def _fold(self, news: Iterable[tuple[int, Delta]]) -> None:
        for choice, delta in news:
            output = self.outputs[choice]
            self.cached_tokens += delta.cached_tokens if choice == 0 else 0
            output.text += delta.text
            if delta.version:
                output.weight_version = delta.version.name
            if self._logits and choice == 0 and not output.token_ids:
                self._logits.extend(delta.prompt_logprobs + delta.logprobs[:1])
            if output._logits:
                output._logits.extend(delta.logprobs)
            output.token_ids += delta.tokens
            if output.disaggregated_params:
                output.disaggregated_params.first_gen_tokens = output.token_ids
            if output.logprobs is not None:
                output.logprobs += map(self._by_token, delta.logprobs)
            if output.cumulative_logprob is not None:
                for scored in delta.logprobs:  # one by one, so that the sum does not depend on how they were grouped
                    output.cumulative_logprob += scored.logprob
            if output.prompt_logprobs is not None:
                output.prompt_logprobs += map(self._by_token, delta.prompt_logprobs)
            if ending := delta.ending:
                output.stop_reason = None if ending.cause in self._end_tokens else ending.cause
                self._refused |= ending.refused
                output.finish_reason = ending.reason

    def _by_token(self, scored: Scored) -> dict[int, Logprob]:
        """The token itself comes first."""
        ranked = [(scored.token, scored.logprob, scored.rank)]
        ranked += [(token, value, rank) for rank, (token, value) in enumerate(scored.top, 1) if token != scored.token]
        return {token: Logprob(value, rank, self._token_text(token)) for token, value, rank in ranked}

    def _token_text(self, token: int) -> str | None:
        return self._token_bytes(token, False).decode(errors="replace") if self._token_bytes else None

    def _raise_if_failed(self) -> None:
        for output in self.outputs:
            if output.finish_reason == "error":
                cause = str(output.stop_reason)
                raise RequestError(cause, "guided_decoding") if self._refused else GenerationError(cause)
