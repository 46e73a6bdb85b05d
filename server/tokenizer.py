"""Text to tokens, chats to text, and each token's bytes. None of it imports torch."""

import contextlib
import inspect
import os
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from ..actors.spelling import Spelling
from ..protocol.errors import ConfigError, PromptTooLongError, RequestError, first_line
from .files import read_text
from .hub import find_folder

MOST_CHARACTERS = 2**23  # tokenising takes a hundred times the memory of the text


class Tokenizer:
    def __init__(self, wrapped: Any, chat_template: str | None = None) -> None:
        """`wrapped` is one of transformers' fast tokenizers."""
        self.wrapped = wrapped
        self._reserved = {"self", "messages", *inspect.signature(wrapped.apply_chat_template).parameters}
        self._chat_template = chat_template
        # Our own copy, which nobody else truncates, pads or changes while other threads read it.
        self._backend = type(wrapped.backend_tokenizer).from_str(wrapped.backend_tokenizer.to_str())
        self._backend.no_truncation()
        self._backend.no_padding()
        self.end_token: int | None = wrapped.eos_token_id
        self.token_bytes = cache(Spelling(self._backend).token_bytes)

    def parts(self) -> tuple[str, Any, dict[str, Any]]:
        """All that another process needs to make the same."""
        return self.as_json(), self._chat_template or self.wrapped.chat_template, dict(self.wrapped.special_tokens_map)

    @classmethod
    def from_parts(cls, json: str, chat_template: Any, special_tokens: dict[str, Any]) -> "Tokenizer":
        import tokenizers
        from transformers import PreTrainedTokenizerFast

        backend = tokenizers.Tokenizer.from_str(json)
        return cls(PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=chat_template, **special_tokens))

    @property
    def chat_template(self) -> str | None:
        """Of a checkpoint that has several, the one for tools."""
        own = self._chat_template or self.wrapped.chat_template
        return (own.get("tool_use") or own.get("default")) if isinstance(own, dict) else own

    @property
    def has_chat_template(self) -> bool:
        return bool(self.chat_template)

    def as_json(self) -> str:
        return str(self._backend.to_str())

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        if len(text) > MOST_CHARACTERS:
            message = f"the prompt has {len(text)} characters; the limit is {MOST_CHARACTERS}"
            raise PromptTooLongError(message, len(text), MOST_CHARACTERS)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(f"the prompt is not valid Unicode at character {error.start}", "prompt") from None
        # The batch form lets go of the GIL.
        return list(self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool = False) -> str:
        return str(self._backend.decode_batch([list(tokens)], skip_special_tokens=skip_special_tokens)[0])

    def render_chat(
        self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any] = {}, **options: Any
    ) -> str:
        """In Jinja's sandbox. The options are those of transformers' `apply_chat_template`."""
        own = options.get("chat_template")
        if not (own or self.has_chat_template):
            raise RequestError(
                "this model has no chat template; give --chat_template, or use plain completion", "messages"
            )
        if taken := sorted(variables.keys() & self._reserved):
            raise RequestError(f"chat_template_kwargs cannot set {taken[0]}", "chat_template_kwargs")
        options = {"add_generation_prompt": True, **options, "chat_template": own or self._chat_template}
        try:
            return str(self.wrapped.apply_chat_template(list(messages), **options, **variables, tokenize=False))
        except jinja2.TemplateSyntaxError as error:
            problem = f"the chat template is broken in line {error.lineno}: {first_line(error)}"
            raise (RequestError(problem, "chat_template") if own else ConfigError(problem)) from None
        except Exception as error:  # a template can raise anything
            raise RequestError(f"the chat template refused these messages: {first_line(error)}", "messages") from None


def load_tokenizer(source: Any, chat_template: str | None) -> Tokenizer:
    """From a hub name, a folder, or a tokenizer object of transformers or tokenizers."""
    from transformers import PreTrainedTokenizerFast

    if isinstance(source, str | Path):
        folder = find_folder(str(source), None)
        if not (folder / "tokenizer.json").exists():
            raise ConfigError(
                f"{source} has no tokenizer.json; name a folder or hub model that has one with --tokenizer"
            )
        try:
            source = PreTrainedTokenizerFast.from_pretrained(folder)
        except Exception as error:  # the tokenizers library raises plain Exception
            raise ConfigError(
                f"cannot read the tokenizer in {folder} ({first_line(error)}); download it again"
            ) from None
    elif hasattr(source, "encode_batch_fast"):
        source = PreTrainedTokenizerFast(tokenizer_object=source)
    elif not hasattr(source, "backend_tokenizer"):
        raise ConfigError(f"tokenizer is a {type(source).__name__}; give a path, or a fast tokenizer of transformers")
    tokenizer = Tokenizer(source, chat_template and _read_template(chat_template))
    if chat_template:
        with contextlib.suppress(RequestError):  # it may refuse this chat, as long as it can be read
            tokenizer.render_chat([{"role": "user", "content": ""}])
    return tokenizer


def _read_template(given: str) -> str:
    if os.path.isfile(given):
        return read_text(given)
    if "{" not in given:
        raise ConfigError(f"chat_template {given!r} is neither a file nor a Jinja template; check the path")
    return given
