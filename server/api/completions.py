"""POST /v1/completions"""

from collections.abc import Sequence
from dataclasses import replace

from msgspec import field, structs

from ...protocol.errors import RequestError
from ...protocol.messages import Delta
from ...protocol.sampling import Scored
from ..guided import PARAM
from ..requests import Prompt, Request
from .bodies import Body, Json, naming, read_fields, split_fields
from .chunks import ChunkedReply, StreamOptions
from .formats import Guidance
from .reply import Choice, News, Reply
from .service import Job, Service


class CompletionBody(Body, kw_only=True):
    prompt: str | list[str | int | list[int]]
    logprobs: int | None = None
    echo: bool = False
    stream_options: StreamOptions = field(default_factory=StreamOptions)


class CompletionReply(ChunkedReply):
    ID_PREFIX, WHOLE, CHUNK = "cmpl-", "text_completion", "text_completion"

    def __init__(self, service: Service, job: Job, names: dict[str, str | None], body: CompletionBody) -> None:
        super().__init__(service, job, names, body.stream_options)
        self._tokenizer, self._scored = service.runtime.tokenizer, body.logprobs is not None
        self._offsets = [0] * len(self.choices)
        prompts = {id(own): own.text or self._tokenizer.decode(own.prompt) for own in job.requests if body.echo}
        self._unechoed = {choice.index: prompts[id(choice.request)] for choice in self.choices if body.echo}

    def whole_choice(self, choice: Choice) -> Json:
        return self._fields(choice, "".join(part.text for part in choice.reader.parts), choice.logprobs)

    def choice_chunk(self, choice: Choice, delta: Delta, news: News) -> Json:
        return self._fields(choice, delta.text, delta.logprobs)

    def _fields(self, choice: Choice, text: str, scores: Sequence[Scored]) -> Json:
        logprobs: dict[str, list[object]] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        if (prompt := self._unechoed.pop(choice.index, None)) is not None:
            text = prompt + text
            if self._scored:  # nothing predicts the first token
                for token, scored in zip(choice.request.prompt, [None, *choice.prompt_logprobs], strict=False):
                    self._append(logprobs, choice, token, scored, skip_special=False)
                self._offsets[choice.index] = len(prompt)
        for scored in scores:
            self._append(logprobs, choice, scored.token, scored, choice.request.submits[0].text.skip_special_tokens)
        return {"text": text, "logprobs": logprobs if self._scored else None}

    def _append(self, logprobs: Json, choice: Choice, token: int, scored: Scored | None, skip_special: bool) -> None:
        top: dict[str, float] = {}
        for own, logprob in (*scored.top, (token, scored.logprob)) if scored else ():
            top.setdefault(self._spell(own), logprob)  # of two that are spelled alike, the likelier
        logprobs["tokens"].append(self._spell(token))
        logprobs["token_logprobs"].append(scored and scored.logprob)
        logprobs["top_logprobs"].append(top or None)
        logprobs["text_offset"].append(self._offsets[choice.index])
        starts = (byte & 0xC0 != 0x80 for byte in self._tokenizer.token_bytes(token, skip_special))
        self._offsets[choice.index] += sum(starts)

    def _spell(self, token: int) -> str:
        data = self._tokenizer.token_bytes(token, False)
        try:
            return data.decode()
        except UnicodeDecodeError:  # part of a character, as OpenAI writes it
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def read_completion(service: Service, data: bytes) -> Reply:
    fields = read_fields(data, harmless={"suffix": ""})
    source, guided = Guidance.take_from(fields)
    sampling, body = split_fields(fields, CompletionBody)
    sampling["logprobs"] = body.logprobs
    with naming(names := {PARAM: source}):
        job = service.complete(_prompts(body.prompt), body, sampling, guided)
    if body.echo and body.logprobs is not None:
        job = replace(job, requests=list(map(_scoring_its_prompt, job.requests)))
    return CompletionReply(service, job, names, body)


def _scoring_its_prompt(request: Request) -> Request:
    """Every choice does, so that none has to wait for another's scores."""
    submits = (
        structs.replace(own, sampling=structs.replace(own.sampling, prompt_logprobs=own.sampling.logprobs))
        for own in request.submits
    )
    return replace(request, submits=tuple(submits))


def _prompts(given: str | list[str | int | list[int]]) -> list[Prompt]:
    if isinstance(given, str):
        return [given]
    ids = [item for item in given if isinstance(item, int)]
    if ids and len(ids) < len(given):
        raise RequestError("prompt mixes token ids with prompts; give one list of ids, or a list of prompts", "prompt")
    return [item for item in given if not isinstance(item, int)] or [ids]
