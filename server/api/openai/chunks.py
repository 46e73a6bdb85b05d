"""What OpenAI's completions and chat share: choices, in one body or in chunks, and the usage."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping
from typing import ClassVar

from msgspec import Struct

from ....protocol.errors import EngineError
from ....protocol.messages import Delta
from ..bodies import ENCODED_STATE, Json
from ..content import Additions
from ..encoding import JsonArray, Pieces, encode_in_pieces
from ..errors import openai_error
from ..logprobs import PromptLogprobs
from ..reply import BYTES_PER_VALUE, Choice, Reply
from ..service import ApiService, Job
from .token_fields import TokenFields, check_prompt_logprobs

DONE = b"data: [DONE]\n\n"


class StreamOptions(Struct, forbid_unknown_fields=True):
    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False
    include_obfuscation: bool | None = False  # a hint


class ChunkedReply(Reply):
    TAKES_REQUEST_ID = True
    WHOLE: ClassVar[str]
    CHUNK: ClassVar[str]

    def __init__(
        self,
        service: ApiService,
        job: Job,
        names: Mapping[str, str | None],
        options: StreamOptions,
        tokens: TokenFields,
    ) -> None:
        super().__init__(service, job, names)
        self._options = options
        self._head = {"id": self.id, "object": self.CHUNK, "created": self.created, "model": job.model or service.name}
        self._wants_ids = tokens.return_token_ids or not job.requests[0].submits[0].text.detokenize
        self._tokens = tokens
        self._prompt_logprobs: dict[int, PromptLogprobs] = {}  # by choice

    def score_prompt(self, choices: list[Choice]) -> None:
        """These choices report their prompt's logprobs, if the request asks for them."""
        if self._tokens.prompt_logprobs is None:
            return
        tokens = sum(len(choice.request.prompt) for choice in choices)
        check_prompt_logprobs("prompt_logprobs", self._tokens.prompt_logprobs, tokens)
        for choice in choices:
            writer = self._prompt_logprobs[choice.index] = PromptLogprobs(self.service.runtime.tokenizer)
            choice.prompt_writers.append(writer)

    def prompt_fields(self, choice: Choice) -> Json:
        """What the request has asked to be told about this choice's prompt."""
        fields = writer.take() if (writer := self._prompt_logprobs.get(choice.index)) else {}
        if self._tokens.return_token_ids:
            self.keep(BYTES_PER_VALUE * len(choice.request.prompt))
            fields["prompt_token_ids"] = choice.request.prompt
        return fields

    @abstractmethod
    def whole_choice(self, choice: Choice) -> Json: ...

    @abstractmethod
    def choice_chunk(self, choice: Choice, delta: Delta, additions: Additions) -> Json: ...

    def finish_reason(self, choice: Choice) -> str | None:
        return choice.finish_reason

    async def body(self) -> Json:
        choices = JsonArray()
        for choice in self.choices:
            choices.extend([self._finished(choice, self.whole_choice(choice), choice.tokens)])
            await self.let_others_run()
        return self._head | {"object": self.WHOLE, "choices": choices, "usage": self._usage()}

    def update(self, choice: Choice, delta: Delta, additions: Additions) -> Iterable[Json]:
        if additions or delta.logprobs or delta.ending or (self._wants_ids and delta.tokens):
            yield self.chunk(self._finished(choice, self.choice_chunk(choice, delta, additions), delta.tokens))

    def chunk(self, choice: Json) -> Json:
        usage = {"usage": self._usage()} if self._options.continuous_usage_stats else {}
        return {**self._head, "choices": [choice], **usage}

    def closing(self) -> Pieces:
        last = self._head | {"choices": [], "usage": self._usage()}
        return [*self.frame(last), DONE] if self._options.include_usage else [DONE]

    def failure(self, error: EngineError) -> Pieces:
        return [*self.frame(openai_error(error)), DONE]

    def keep_alive(self) -> Pieces:
        return [b": keep-alive\n\n"]

    def frame(self, event: Json) -> Pieces:
        return [b"data: ", *encode_in_pieces(event), b"\n\n"]

    def _finished(self, choice: Choice, fields: Json, tokens: Iterable[int]) -> Json:
        fields = {"index": choice.index, **fields, "finish_reason": self.finish_reason(choice)}
        if self._wants_ids:
            fields["token_ids"] = list(tokens)
        if choice.ending:
            per_step = len(choice.tokens) / max(len(choice.tokens) - choice.accepted, 1)
            fields |= {"stop_reason": choice.stop_reason, "avg_decoded_tokens_per_iter": per_step}
            fields |= choice.version_field
            if ticket := choice.request.ticket:
                fields["disaggregated_params"] = {
                    "request_type": ticket.request_type,
                    "first_gen_tokens": list(choice.tokens),
                    ENCODED_STATE: ticket.opaque_state,
                }
        return fields

    def _usage(self) -> Json:
        usage = self.usage
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.generated,
            "total_tokens": usage.prompt + usage.generated,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
            "completion_tokens_details": {"reasoning_tokens": self.thought_tokens},
        }
