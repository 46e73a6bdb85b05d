"""POST /v1/completions"""

from collections.abc import Iterable, Sequence

from ...protocol.errors import RequestError
from ...protocol.messages import Delta
from ...protocol.sampling import Scored
from ..requests import Prompt, Request, convert
from ..runtime import Runtime
from .reply import Body, Json, Reply, admit, split_body


class CompletionBody(Body, kw_only=True):
    prompt: str | list[str | int | list[int]]
    logprobs: int | None = None


class CompletionReply(Reply):
    ID_PREFIX, WHOLE, CHUNK = "cmpl", "text_completion", "text_completion"

    def __init__(self, runtime: Runtime, model: str, body: CompletionBody, requests: Sequence[Request]) -> None:
        super().__init__(runtime, model, body, requests)
        self._scored = body.logprobs is not None
        self._offsets: dict[int, int] = {}

    def choices(self, index: int, delta: Delta) -> Iterable[Json]:
        if delta.text or delta.logprobs or delta.ending:
            yield {"text": delta.text, "logprobs": self._logprobs(index, delta.logprobs) if self._scored else None}

    def _logprobs(self, index: int, scores: Sequence[Scored]) -> Json:
        tokens, offsets = [self._spell(scored.token) for scored in scores], []
        for scored in scores:
            offsets.append(self._offsets.get(index, 0))
            starts = (byte & 0xC0 != 0x80 for byte in self.runtime.tokenizer.token_bytes(scored.token, True))
            self._offsets[index] = offsets[-1] + sum(starts)
        return {
            "tokens": tokens,
            "token_logprobs": [scored.logprob for scored in scores],
            "top_logprobs": [
                {self._spell(token): logprob for token, logprob in (*scored.top, (scored.token, scored.logprob))}
                for scored in scores
            ],
            "text_offset": offsets,
        }

    def _spell(self, token: int) -> str:
        data = self.runtime.tokenizer.token_bytes(token, False)
        try:
            return data.decode()
        except UnicodeDecodeError:  # part of a character, as OpenAI writes it
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def read_completion(runtime: Runtime, model: str, data: bytes) -> Reply:
    sampling, fields = split_body(data)
    body = convert(fields, CompletionBody)
    requests = admit(runtime, body, _prompts(body.prompt), sampling | {"logprobs": body.logprobs})
    return CompletionReply(runtime, model, body, requests)


def _prompts(given: str | list[str | int | list[int]]) -> list[Prompt]:
    if isinstance(given, str):
        return [given]
    ids = [item for item in given if isinstance(item, int)]
    if ids and len(ids) < len(given):
        raise RequestError("prompt mixes token ids with prompts; give one list of ids, or a list of prompts", "prompt")
    return [item for item in given if not isinstance(item, int)] or [ids]
