"""A choice's logprobs, in OpenAI's two shapes and vLLM's for the prompt. They are encoded as they arrive."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from ...protocol.sampling import Scored
from ..engine.tokenizer import Tokenizer
from .bodies import Json
from .encoding import JsonArray


class LogprobWriter(ABC):
    def __init__(self, tokenizer: Tokenizer, *columns: str) -> None:
        self._token_bytes = tokenizer.token_bytes
        self._columns = {name: JsonArray() for name in columns}

    @abstractmethod
    def add(self, scores: Sequence[Scored]) -> None:
        """Those of the prompt first, if it is echoed, and then those of the generated tokens."""

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in self._columns.values())

    def take(self) -> Json:
        """All that has been added since the last call."""
        taken = self._columns
        self._columns = {name: JsonArray() for name in taken}
        return taken


def _as_id(token: int) -> str:
    return f"token_id:{token}"


class PromptLogprobs(LogprobWriter):
    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__(tokenizer, "prompt_logprobs")
        self._columns["prompt_logprobs"].extend([None])  # nothing predicts the first token

    def add(self, scores: Sequence[Scored]) -> None:
        self._columns["prompt_logprobs"].extend([self._by_token(scored) for scored in scores])

    def _by_token(self, scored: Scored) -> dict[int, Json]:
        """The prompt's own token comes first."""
        entries = {scored.token: self._entry(scored.token, scored.logprob, scored.rank)}
        for rank, (token, logprob) in enumerate(scored.top, 1):
            entries.setdefault(token, self._entry(token, logprob, rank))
        return entries

    def _entry(self, token: int, logprob: float, rank: int) -> Json:
        text = self._token_bytes(token, False).decode(errors="replace")
        return {"logprob": logprob, "rank": rank, "decoded_token": text}


class ChatLogprobs(LogprobWriter):
    def __init__(self, tokenizer: Tokenizer, spells_ids: bool) -> None:
        super().__init__(tokenizer, "content")
        self._spells_ids = spells_ids

    def add(self, scores: Sequence[Scored]) -> None:
        entries = [
            self._entry(scored.token, scored.logprob) | {"top_logprobs": [self._entry(*pair) for pair in scored.top]}
            for scored in scores
        ]
        self._columns["content"].extend(entries)

    def _entry(self, token: int, logprob: float) -> Json:
        data = self._token_bytes(token, False)
        spelling = _as_id(token) if self._spells_ids else data.decode(errors="replace")
        return {"token": spelling, "logprob": logprob, "bytes": list(data)}


class CompletionLogprobs(LogprobWriter):
    def __init__(self, tokenizer: Tokenizer, skip_special_tokens: bool, spells_ids: bool) -> None:
        super().__init__(tokenizer, "tokens", "token_logprobs", "top_logprobs", "text_offset")
        self._skip_special_tokens = skip_special_tokens
        self._spells_ids = spells_ids
        self._offset = 0
        self._echoed_characters = 0
        self._echoed_tokens_left = 0

    def begin_echo(self, prompt: Sequence[int], text: str) -> None:
        self._echoed_characters = len(text)
        self._echoed_tokens_left = len(prompt)
        self._write([prompt[0]], [None], [None])  # nothing predicts the first token

    def add(self, scores: Sequence[Scored]) -> None:
        tokens = [scored.token for scored in scores]
        self._write(tokens, [scored.logprob for scored in scores], [self._best(scored) for scored in scores])

    def _write(self, tokens: list[int], logprobs: list[float | None], best: list[dict[str, float] | None]) -> None:
        self._columns["tokens"].extend([self._spell(token) for token in tokens])
        self._columns["token_logprobs"].extend(logprobs)
        self._columns["top_logprobs"].extend(best)
        self._columns["text_offset"].extend([self._advance(token) for token in tokens])

    def _best(self, scored: Scored) -> dict[str, float]:
        best: dict[str, float] = {}
        for token, logprob in (*scored.top, (scored.token, scored.logprob)):
            best.setdefault(self._spell(token), logprob)  # of two that are spelled alike, the likelier
        return best

    def _advance(self, token: int) -> int:
        """Returns the character at which the token starts."""
        offset = self._offset
        is_echoed = self._echoed_tokens_left > 0
        data = self._token_bytes(token, self._skip_special_tokens and not is_echoed)
        self._offset += sum(byte & 0xC0 != 0x80 for byte in data)
        if is_echoed:
            self._echoed_tokens_left -= 1
            if not self._echoed_tokens_left:
                self._offset = self._echoed_characters
        return offset

    def _spell(self, token: int) -> str:
        if self._spells_ids:
            return _as_id(token)
        data = self._token_bytes(token, False)
        try:
            return data.decode()
        except UnicodeDecodeError:  # part of a character, as OpenAI writes it
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
