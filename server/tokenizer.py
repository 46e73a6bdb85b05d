"""Text to tokens, chats to text, and each token's bytes. None of it imports torch."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from ..actors.spelling import Spelling
from ..protocol.errors import ConfigError, RequestError, first_line
from .files import read_text
from .hub import find_folder


class Tokenizer:
    def __init__(self, wrapped: Any, chat_template: str | None = None) -> None:
        """`wrapped` is one of transformers' fast tokenizers."""
        self._wrapped = wrapped
        self._chat_template = chat_template
        # Our own copy, which nobody else truncates, pads or changes while other threads read it.
        self._backend = type(wrapped.backend_tokenizer).from_str(wrapped.backend_tokenizer.to_str())
        self._backend.no_truncation()
        self._backend.no_padding()
        self.end_token: int | None = wrapped.eos_token_id
        self.token_bytes = cache(Spelling(self._backend).token_bytes)

    @property
    def has_chat_template(self) -> bool:
        return bool(self._chat_template or self._wrapped.chat_template)

    def as_json(self) -> str:
        return str(self._backend.to_str())

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # The batch form lets go of the GIL.
        return list(self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    def render_chat(self, messages: Sequence[Mapping[str, Any]]) -> str:
        if not self.has_chat_template:
            raise RequestError(
                "this model has no chat template; give --chat_template, or use plain completion", "messages"
            )
        try:
            options = {"chat_template": self._chat_template, "add_generation_prompt": True, "tokenize": False}
            return str(self._wrapped.apply_chat_template(list(messages), **options))
        except jinja2.TemplateSyntaxError as error:
            raise ConfigError(f"the chat template is broken in line {error.lineno}: {first_line(error)}") from None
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
