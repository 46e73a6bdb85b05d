"""vLLM's fields with which a trainer asks completions and chat for token ids, and for the prompt's logprobs."""

from msgspec import Struct

from ....protocol.errors import RequestError
from ...engine.params import TopCount
from ...engine.validation import take_fields
from ..bodies import Json

MAX_PROMPT_LOGPROBS = 2**21  # in one reply; a step can make them far faster than they are written


class TokenFields(Struct):
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    prompt_logprobs: TopCount | None = None

    @classmethod
    def take_from(cls, fields: Json) -> "TokenFields":
        given = take_fields(fields, cls)
        if given.prompt_logprobs is not None and fields.get("stream"):
            raise RequestError("prompt_logprobs cannot be streamed; leave out stream", "prompt_logprobs")
        return given


def check_prompt_logprobs(field: str, top: int, tokens: int) -> None:
    """`field` asks for the logprobs of so many prompt tokens."""
    if (count := (1 + top) * tokens) > MAX_PROMPT_LOGPROBS:
        raise RequestError(f"{field} would give {count} logprobs; the limit is {MAX_PROMPT_LOGPROBS}", field)
