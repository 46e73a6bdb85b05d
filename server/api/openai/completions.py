"""POST /v1/completions"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

from msgspec import Meta, field

from ....protocol.errors import RequestError
from ....protocol.messages import Delta
from ...engine.guided import PARAM
from ...engine.prompt_reader import PromptInput
from ...engine.requests import Request
from ...engine.text_size import check_text_size
from ..bodies import HARMLESS, Body, Json, naming, split_fields
from ..content import Additions
from ..decoding import IdLists
from ..fields import LACKING_IN_GENERATION, RequestFields
from ..logprobs import CompletionLogprobs
from ..reply import BYTES_PER_VALUE, Choice, Reply
from ..service import ApiService, Job
from .chunks import ChunkedReply, StreamOptions
from .infill import Infill
from .response_format import GuidedFields
from .token_fields import TokenFields, check_prompt_logprobs


class CompletionBody(Body, kw_only=True):
    prompt: str | list[str | int | list[int]]
    suffix: str = ""
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None
    logprobs: int | None = None
    echo: bool = False
    stream_options: StreamOptions = field(default_factory=StreamOptions)


FIELDS = RequestFields(
    "CompletionRequest",
    (CompletionBody, GuidedFields, TokenFields),
    samples=True,
    harmless=HARMLESS,
    lacking=LACKING_IN_GENERATION,
)


class CompletionReply(ChunkedReply):
    ID_PREFIX = "cmpl-"
    WHOLE = "text_completion"
    CHUNK = "text_completion"

    def __init__(
        self, service: ApiService, job: Job, names: dict[str, str | None], body: CompletionBody, tokens: TokenFields
    ) -> None:
        super().__init__(service, job, names, body.stream_options, tokens)
        self.score_prompt(self.choices)
        self._unbegun = {choice.index for choice in self.choices}
        tokenizer = service.runtime.tokenizer
        self._unechoed: dict[int, str] = {}  # by choice
        echo = ""
        for choice in self.choices:
            request = choice.request
            if body.echo:
                if choice.index % len(request.submits) == 0:  # a prompt's first choice
                    echo = request.text or tokenizer.decode(request.prompt)
                self.keep(BYTES_PER_VALUE * len(echo))
                self._unechoed[choice.index] = echo
            if body.logprobs is not None:
                skips_special = request.submits[0].text.skip_special_tokens
                logprobs = CompletionLogprobs(tokenizer, skips_special, tokens.return_tokens_as_token_ids)
                choice.logprobs = logprobs
                if body.echo:
                    logprobs.begin_echo(request.prompt, echo)
                    choice.prompt_writers.append(logprobs)

    def whole_choice(self, choice: Choice) -> Json:
        return self._fields(choice, "".join(block.text for block in choice.blocks))

    def choice_chunk(self, choice: Choice, delta: Delta, additions: Additions) -> Json:
        return self._fields(choice, delta.text)

    def _fields(self, choice: Choice, text: str) -> Json:
        echo = self._unechoed.pop(choice.index, "")
        fields = {"text": echo + text, "logprobs": choice.logprobs and choice.logprobs.take()}
        if choice.index not in self._unbegun:
            return fields
        self._unbegun.remove(choice.index)
        return fields | self.prompt_fields(choice)


def read_completion(service: ApiService, data: bytes) -> Reply:
    fields = service.read(data, FIELDS)
    source, guided = GuidedFields.take_from(fields)
    tokens = TokenFields.take_from(fields)
    id_lists = fields["prompt"] if isinstance(fields.get("prompt"), IdLists) else None  # decoding has checked them
    sampling, body = split_fields(fields | {"prompt": []} if id_lists else fields, CompletionBody)
    sampling["max_tokens"] = body.max_completion_tokens or sampling["max_tokens"]
    sampling["logprobs"] = body.logprobs
    echoed_logprobs = body.logprobs if body.echo else None
    sampling["prompt_logprobs"] = tokens.prompt_logprobs if echoed_logprobs is None else echoed_logprobs
    if tokens.prompt_logprobs not in (None, sampling["prompt_logprobs"]):
        raise RequestError("with echo, prompt_logprobs must equal logprobs", "prompt_logprobs")
    prompts: Sequence[PromptInput] = id_lists or _prompts(body.prompt)
    if body.suffix:
        prompts, sampling = _around_a_gap(service, prompts, body, sampling)
    with naming(names := {PARAM: source}):
        job = service.complete(prompts, body, sampling, guided)
    if echoed_logprobs is not None:
        echoed = sum(len(request.prompt) * len(request.submits) for request in job.requests)
        check_prompt_logprobs("echo", echoed_logprobs, echoed)
    if sampling["prompt_logprobs"] is not None:
        job = replace(job, requests=list(map(_scoring_its_prompt, job.requests)))
    return CompletionReply(service, job, names, body, tokens)


def _around_a_gap(
    service: ApiService, prompts: Sequence[PromptInput], body: CompletionBody, sampling: Json
) -> tuple[list[str], Json]:
    """The prompts and the sampling parameters with which the model writes what lies before the suffix."""
    infill = Infill(service.runtime.tokenizer)
    texts = [prompt for prompt in prompts if isinstance(prompt, str)]
    if len(texts) < len(prompts) or body.echo or sampling.get("truncate_prompt_tokens"):
        raise RequestError("suffix cannot be used with token ids, echo or truncate_prompt_tokens", "suffix")
    with naming({"prompt": "suffix"}):
        check_text_size(len(texts) * len(body.suffix))
    if not sampling.get("ignore_eos"):
        sampling = sampling | {"stop_token_ids": [*sampling.get("stop_token_ids", ()), *infill.end_tokens]}
    return [infill.prompt(text, body.suffix) for text in texts], sampling


def _scoring_its_prompt(request: Request) -> Request:
    """Every choice does, so that none has to wait for another's scores."""
    top = request.submits[0].task.sampling.prompt_logprobs
    submits = (submit.with_sampling(prompt_logprobs=top) for submit in request.submits)
    return replace(request, submits=tuple(submits))


def _prompts(given: str | list[str | int | list[int]]) -> list[PromptInput]:
    """Those of a field with a text in it. One that has only token ids is decoded as `IdLists`."""
    if isinstance(given, str):
        return [given]
    prompts: list[PromptInput] = [item for item in given if not isinstance(item, int)]
    if len(prompts) < len(given):
        raise RequestError("prompt mixes token ids with prompts; give one list of ids, or a list of prompts", "prompt")
    return prompts
