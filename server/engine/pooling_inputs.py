"""From a text, or a pair of texts, to the tokens that a pooling model reads."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from ...protocol.errors import PromptTooLongError, RequestError
from ...protocol.pooling import Pooling
from .cancellation import check_cancelled
from .params import PoolingParams
from .prompt_reader import MAX_CHARACTERS_PER_TOKEN
from .requests import InputProcessor
from .tokenizer import TemplatePiece

LONGEST = -1  # as `truncate_prompt_tokens`
FOREIGN_IDS = (
    "; they may be another tokenizer's. LangChain's OpenAIEmbeddings sends OpenAI's token ids, "
    "unless it is given check_embedding_ctx_length=False"
)


class ModelInput(NamedTuple):
    tokens: tuple[int, ...]
    token_types: bytes = b""  # empty if all are 0


class _Text(NamedTuple):
    tokens: list[int]  # as many as could be kept
    length: int  # of the whole text, or enough of it to know that it is too long


class InputEncoder:
    """For the inputs of one request. Errors call an input by the `name` that it is given."""

    def __init__(self, processor: InputProcessor, pooling: Pooling, params: PoolingParams) -> None:
        self._processor = processor
        self._tokenizer = processor.tokenizer
        self._pooling = pooling
        self._templates = {texts: self._tokenizer.template(texts, params.add_special_tokens) for texts in (1, 2)}
        self._prompt = _prompt(pooling, params.prompt_name)
        self._cuts_the_start = self._tokenizer.wrapped.truncation_side == "left"

        kept = params.truncate_prompt_tokens
        if kept == 0:
            raise RequestError("truncate_prompt_tokens is 0; give a length, or -1", "truncate_prompt_tokens")
        self._truncates = kept is not None
        self._limit = min(processor.max_seq_len, processor.limits.max_prompt)
        if kept is not None and kept != LONGEST:
            self._limit = min(self._limit, kept)

    def single(self, given: str | Sequence[int], name: str) -> ModelInput:
        """Token ids are taken as they are, without special tokens or a prompt."""
        check_cancelled()
        if isinstance(given, str):
            return self._join([self._tokenize(self._prompt + given, name)], name)
        try:
            tokens = self._processor.token_ids(given, name, FOREIGN_IDS)
        except RequestError as error:
            error.param = _field(name)
            raise
        return self._join([_Text(tokens, len(tokens))], name, [TemplatePiece(text=0)])

    def pairs(self, firsts: Sequence[str], seconds: Sequence[str], first_name: str, name: str) -> list[ModelInput]:
        """A single first text goes with every second one."""
        queries = [self._tokenize(self._prompt + text, first_name) for text in firsts]
        pairs = []
        for index, second in enumerate(seconds):
            check_cancelled()
            texts = [queries[index % len(queries)], self._tokenize(second, f"{name}[{index}]")]
            pairs.append(self._join(texts, f"{name}[{index}] with its {first_name}"))
        return pairs

    def _tokenize(self, text: str, name: str) -> _Text:
        if not self._truncates and len(text) > MAX_CHARACTERS_PER_TOKEN * self._limit:
            raise self._too_long(name, f"{len(text)} characters", len(text) // MAX_CHARACTERS_PER_TOKEN)
        length = 0
        kept: deque[int] = deque(maxlen=self._limit)
        try:
            for part in self._tokenizer.encode_in_parts(text.lower() if self._pooling.lower_case else text, False):
                kept += part if self._cuts_the_start else part[: self._limit - len(kept)]
                length += len(part)
                if length > self._limit and self._truncates and not self._cuts_the_start:
                    break
        except RequestError as error:
            raise RequestError(str(error).replace("the prompt", name), _field(name), error.code) from None
        return _Text(list(kept), length)

    def _join(self, texts: list[_Text], name: str, template: Sequence[TemplatePiece] = ()) -> ModelInput:
        template = template or self._templates[len(texts)]
        room = self._limit - sum(piece.text is None for piece in template)
        lengths = [text.length for text in texts]
        if sum(lengths) > room:
            total = sum(lengths) + self._limit - room
            if not self._truncates:
                raise self._too_long(name, f"{total} tokens", total)
            if room < len(texts):
                message = f"truncate_prompt_tokens leaves no room beside the {self._limit - room} special tokens"
                raise RequestError(f"{message}; raise it", "truncate_prompt_tokens")
            lengths = [room] if len(texts) == 1 else _longest_first(lengths[0], lengths[1], room)

        tokens: list[int] = []
        types = bytearray()
        for piece in template:
            part = [piece.token] if piece.text is None else self._cut(texts[piece.text].tokens, lengths[piece.text])
            tokens += part
            types += bytes([piece.token_type]) * len(part)
        if not tokens:
            raise RequestError(f"{name} is empty; give at least one token", _field(name))
        if max(tokens) >= self._processor.model.vocab_size:
            raise RequestError(f"{name} has a token that the model has no embedding for", _field(name))
        while len(tokens) > 1 and tokens[-1] == self._pooling.pad_token:
            del tokens[-1], types[-1]
        return ModelInput(tuple(tokens), bytes(types) if any(types) else b"")

    def _cut(self, tokens: list[int], length: int) -> list[int]:
        return tokens[len(tokens) - length :] if self._cuts_the_start else tokens[:length]

    def _too_long(self, name: str, size: str, tokens: int) -> PromptTooLongError:
        error = PromptTooLongError(
            f"{name} has {size}, but the longest input is {self._limit} tokens; "
            "shorten it, or set truncate_prompt_tokens to -1",
            tokens,
            self._limit,
        )
        error.param = _field(name)
        return error


def _field(name: str) -> str:
    return name.partition("[")[0]


def _prompt(pooling: Pooling, name: str | None) -> str:
    name = pooling.default_prompt_name if name is None else name
    if name is not None and name not in pooling.prompts:
        known = f"use one of {', '.join(pooling.prompts)}" if pooling.prompts else "it has none, so leave it out"
        raise RequestError(f"the model has no prompt with the prompt_name {name!r}; {known}", "prompt_name")
    return "" if name is None else pooling.prompts[name]


def _longest_first(first: int, second: int, room: int) -> list[int]:
    """The lengths that are left of a pair, as transformers cuts it: the shorter text keeps up to half the room."""
    shorter = min(first, second, room // 2)
    return [room - shorter, shorter] if first > second else [shorter, room - shorter]
