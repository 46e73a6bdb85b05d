"""POST /v1/chat/completions"""

from collections.abc import Iterable, Sequence
from typing import Annotated, Literal

from msgspec import Meta, Struct

from ...protocol.errors import RequestError
from ...protocol.messages import Delta
from ..params import TopCount
from ..requests import Request, convert
from ..runtime import Runtime
from .reply import Body, Json, Reply, admit, split_body

MAX_MESSAGES = 16384


class TextPart(Struct):
    type: Literal["text"]
    text: str


class ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart] | None = None
    name: str | None = None
    tool_calls: Annotated[list[object], Meta(max_length=0)] | None = None

    def __post_init__(self) -> None:
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs `content`")

    def for_template(self) -> Json:
        text = "\n".join(part.text for part in self.content) if isinstance(self.content, list) else self.content
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": text or ""} | ({"name": self.name} if self.name else {})


class ChatBody(Body, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0


class ChatReply(Reply):
    ID_PREFIX, WHOLE, CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, runtime: Runtime, model: str, body: ChatBody, requests: Sequence[Request]) -> None:
        super().__init__(runtime, model, body, requests)
        self._scored = body.logprobs
        self._begun: set[int] = set()

    def choices(self, index: int, delta: Delta) -> Iterable[Json]:
        content = [
            self._entry(scored.token, scored.logprob) | {"top_logprobs": [self._entry(*pair) for pair in scored.top]}
            for scored in delta.logprobs
        ]
        logprobs = {"content": content} if self._scored else None
        if not self.body.stream:
            yield {"message": {"role": "assistant", "content": delta.text}, "logprobs": logprobs}
            return
        if index not in self._begun:
            self._begun.add(index)
            yield {"delta": {"role": "assistant", "content": ""}, "logprobs": None}
        if delta.text or delta.logprobs or delta.ending:
            yield {"delta": {"content": delta.text}, "logprobs": logprobs}

    def _entry(self, token: int, logprob: float) -> Json:
        data = self.runtime.tokenizer.token_bytes(token, False)
        return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}


def read_chat(runtime: Runtime, model: str, data: bytes) -> Reply:
    sampling, fields = split_body(data)
    body = convert(fields, ChatBody)
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
    sampling["max_tokens"] = body.max_completion_tokens or sampling["max_tokens"]
    sampling.setdefault("add_special_tokens", False)  # the template writes them
    sampling["logprobs"] = body.top_logprobs if body.logprobs else None
    prompt = runtime.tokenizer.render_chat([message.for_template() for message in body.messages])
    return ChatReply(runtime, model, body, admit(runtime, body, [prompt], sampling))
