"""POST /v1/completions"""

from dataclasses import replace

from msgspec import field

from ....protocol.errors import RequestError
from ....protocol.messages import Delta
from ...engine.guided import PARAM
from ...engine.requests import PromptInput, Request
from ..bodies import Body, Json, naming, split_fields
from ..content import Additions
from ..decoding import IdLists, read_fields
from ..logprobs import CompletionLogprobs
from ..reply import BYTES_PER_VALUE, Choice, Reply
from ..service import ApiService, Job
from .chunks import ChunkedReply, StreamOptions
from .response_format import GuidedFields

MAX_ECHOED_LOGPROBS = 2**21  # a step can make them far faster than they are written


class CompletionBody(Body, kw_only=True):
    prompt: str | list[str | int | list[int]]
    logprobs: int | None = None
    echo: bool = False
    stream_options: StreamOptions = field(default_factory=StreamOptions)


class CompletionReply(ChunkedReply):
    ID_PREFIX = "cmpl-"
    WHOLE = "text_completion"
    CHUNK = "text_completion"

    def __init__(self, service: ApiService, job: Job, names: dict[str, str | None], body: CompletionBody) -> None:
        super().__init__(service, job, names, body.stream_options)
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
                choice.logprobs = logprobs = CompletionLogprobs(tokenizer, request.submits[0].text.skip_special_tokens)
                if body.echo:
                    logprobs.begin_echo(request.prompt, echo)

    def whole_choice(self, choice: Choice) -> Json:
        return self._fields(choice, "".join(block.text for block in choice.blocks))

    def choice_chunk(self, choice: Choice, delta: Delta, additions: Additions) -> Json:
        return self._fields(choice, delta.text)

    def _fields(self, choice: Choice, text: str) -> Json:
        echo = self._unechoed.pop(choice.index, "")
        return {"text": echo + text, "logprobs": choice.logprobs and choice.logprobs.take()}


def read_completion(service: ApiService, data: bytes) -> Reply:
    fields = read_fields(data, harmless={"suffix": ""})
    source, guided = GuidedFields.take_from(fields)
    id_lists = fields["prompt"] if isinstance(fields.get("prompt"), IdLists) else None  # decoding has checked them
    sampling, body = split_fields(fields | {"prompt": []} if id_lists else fields, CompletionBody)
    sampling["logprobs"] = body.logprobs
    with naming(names := {PARAM: source}):
        job = service.complete(id_lists or _prompts(body.prompt), body, sampling, guided)
    if body.echo and body.logprobs is not None:
        count = (1 + body.logprobs) * sum(len(request.prompt) * len(request.submits) for request in job.requests)
        if count > MAX_ECHOED_LOGPROBS:
            raise RequestError(f"the echo would have {count} logprobs; the limit is {MAX_ECHOED_LOGPROBS}", "echo")
        job = replace(job, requests=list(map(_scoring_its_prompt, job.requests)))
    return CompletionReply(service, job, names, body)


def _scoring_its_prompt(request: Request) -> Request:
    """Every choice does, so that none has to wait for another's scores."""
    submits = (submit.with_sampling(prompt_logprobs=submit.task.sampling.logprobs) for submit in request.submits)
    return replace(request, submits=tuple(submits))


def _prompts(given: str | list[str | int | list[int]]) -> list[PromptInput]:
    if isinstance(given, str):
        return [given]
    ids = [item for item in given if isinstance(item, int)]
    if ids and len(ids) < len(given):
        raise RequestError("prompt mixes token ids with prompts; give one list of ids, or a list of prompts", "prompt")
    return [item for item in given if not isinstance(item, int)] or [ids]
