"""Text to tokens, chats to text, and each token's bytes. None of it imports torch."""

import contextlib
import inspect
import os
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, cached_property
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from msgspec import Struct

from ...actors.output.token_bytes import TokenDecoder
from ...protocol.errors import ConfigError, RequestError, first_line
from ...protocol.gguf_header import GgufHeader
from ..checkpoint.gguf_files import find_gguf
from ..checkpoint.gguf_tokenizer import build_tokenizer
from ..checkpoint.hub import PROCESSOR_TEMPLATE_FILES, find_folder
from ..checkpoint.json_files import read_json
from ..checkpoint.tiktoken_tokenizer import VOCABULARY_FILE, build_tiktoken_tokenizer
from ..files import read_text
from . import long_texts
from .control_tokens import MARK, ControlTokens, mark_dropping_backend
from .text_size import check_text

MAX_DECODED_BYTES = 2**25


class TemplatePiece(NamedTuple):
    """A part of a model's input: a special token, or one of the texts."""

    token: int = 0
    text: int | None = None
    token_type: int = 0


class ProcessorTemplate(Struct):
    chat_template: str | None = None


class Tokenizer:
    def __init__(self, wrapped: Any, chat_template: str | None = None, required_bos: int | None = None) -> None:
        """`wrapped` is one of transformers' fast tokenizers. `required_bos` comes first, even if that adds none."""
        self.wrapped = wrapped
        self._reserved = {"self", "messages", *inspect.signature(wrapped.apply_chat_template).parameters}
        self._chat_template = chat_template
        # A private copy, which nobody else truncates, pads or changes while other threads read it.
        self._backend = type(wrapped.backend_tokenizer).from_str(wrapped.backend_tokenizer.to_str())
        self._backend.no_truncation()
        self._backend.no_padding()
        self._json = str(self._backend.to_str())
        self._required_bos = required_bos
        self.end_token: int | None = wrapped.eos_token_id
        self.token_bytes = cache(TokenDecoder(self._backend).token_bytes)

    def parts(self) -> tuple[str, Any, dict[str, Any], int | None]:
        """Returns the arguments with which `from_parts` makes the same tokenizer in another process."""
        template = self._chat_template or self.wrapped.chat_template
        return self.as_json(), template, dict(self.wrapped.special_tokens_map), self._required_bos

    @classmethod
    def from_parts(
        cls, json: str, chat_template: Any, special_tokens: dict[str, Any], required_bos: int | None
    ) -> "Tokenizer":
        import tokenizers
        from transformers import PreTrainedTokenizerFast

        backend = tokenizers.Tokenizer.from_str(json)
        wrapped = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=chat_template, **special_tokens)
        return cls(wrapped, required_bos=required_bos)

    @property
    def chat_template(self) -> str | None:
        """If a checkpoint has several, this is the one for tools."""
        templates = self._chat_template or self.wrapped.chat_template
        if isinstance(templates, dict):
            return templates.get("tool_use") or templates.get("default")
        return str(templates) if templates else None

    @property
    def has_chat_template(self) -> bool:
        return bool(self.chat_template)

    def as_json(self) -> str:
        return self._json

    def added_tokens(self) -> dict[int, Any]:
        """The `AddedToken` objects of tokenizers, by id."""
        return dict(self._backend.get_added_tokens_decoder())

    def token_id(self, token: str) -> int | None:
        found: int | None = self._backend.token_to_id(token)
        return found

    def control_tokens(self, template: str) -> ControlTokens:
        return ControlTokens(self.added_tokens().values(), template)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return list(chain.from_iterable(self.encode_in_parts(text, add_special_tokens)))

    def encode_in_parts(self, text: str, add_special_tokens: bool) -> Iterator[list[int]]:
        """Yields the tokens of a text that may be long, a window at a time."""
        check_text(text)
        backend = self._mark_dropping_backend if MARK in text else self._backend
        if len(text) <= long_texts.WINDOW:
            # The batch form lets go of the GIL.
            parts = iter([backend.encode_batch_fast([text], add_special_tokens=False)[0].ids])
        else:
            parts = long_texts.encode_in_windows(backend, text)
        before, after = self._special_tokens_around if add_special_tokens else ([], [])
        first = before + next(parts)
        if add_special_tokens and self._required_bos is not None and first[:1] != [self._required_bos]:
            first.insert(0, self._required_bos)
        yield first
        yield from parts
        yield after

    @cached_property
    def _special_tokens_around(self) -> tuple[list[int], list[int]]:
        """What the post-processor puts before a text, and after it."""
        probe = self._backend.encode("a")
        in_text = [index for index, sequence in enumerate(probe.sequence_ids) if sequence is not None]
        if not in_text:
            return probe.ids, []
        return probe.ids[: in_text[0]], probe.ids[in_text[-1] + 1 :]

    def template(self, texts: int, add_special_tokens: bool) -> list[TemplatePiece]:
        """How the post-processor lays out one text, or a pair."""
        probe = self._backend.encode(*["a"] * texts, add_special_tokens=add_special_tokens)
        pieces = []
        for token, text, token_type in zip(probe.ids, probe.sequence_ids, probe.type_ids, strict=True):
            piece = TemplatePiece(token if text is None else 0, text, token_type)
            if text is None or piece not in pieces:
                pieces.append(piece)
        if add_special_tokens and self._required_bos is not None and probe.ids[:1] != [self._required_bos]:
            pieces.insert(0, TemplatePiece(self._required_bos))
        return pieces

    @cached_property
    def _mark_dropping_backend(self) -> Any:
        return mark_dropping_backend(self._backend)

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool = False) -> str:
        size = sum(len(self.token_bytes(token, False)) for token in tokens)
        if size > MAX_DECODED_BYTES:
            raise RequestError(f"the tokens spell {size} bytes; the limit is {MAX_DECODED_BYTES}", "prompt")
        return str(self._backend.decode_batch([list(tokens)], skip_special_tokens=skip_special_tokens)[0])

    def render_chat(
        self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any] = {}, **options: Any
    ) -> str:
        """Renders in Jinja's sandbox. The options are those of transformers' `apply_chat_template`."""
        given = options.get("chat_template")
        if not (given or self.has_chat_template):
            raise RequestError(
                "this model has no chat template; give --chat_template, or use plain completion", "messages"
            )
        if taken := sorted(variables.keys() & self._reserved):
            raise RequestError(f"chat_template_kwargs cannot set {taken[0]}", "chat_template_kwargs")
        options = {"add_generation_prompt": True, **options, "chat_template": given or self._chat_template}
        try:
            return str(self.wrapped.apply_chat_template(list(messages), **options, **variables, tokenize=False))
        except jinja2.TemplateSyntaxError as error:
            problem = f"the chat template is broken in line {error.lineno}: {first_line(error)}"
            raise (RequestError(problem, "chat_template") if given else ConfigError(problem)) from None
        except Exception as error:  # a template can raise anything
            cause = first_line(error).replace(MARK, "")
            raise RequestError(f"the chat template refused these messages: {cause}", "messages") from None


def load_tokenizer(source: Any, chat_template: str | None) -> Tokenizer:
    """Loads from a hub name, a folder, a GGUF model, or a tokenizer object of transformers or tokenizers."""
    from transformers import PreTrainedTokenizerFast

    required_bos = None
    if isinstance(source, str | Path) and not Path(source, "tokenizer.json").expanduser().exists():
        gguf = find_gguf(str(source), None)
        source = gguf.header if gguf else source
    if isinstance(source, GgufHeader):
        source = build_tokenizer(source)
    elif isinstance(source, str | Path):
        source, required_bos = _load_from_folder(str(source))
    elif hasattr(source, "encode_batch_fast"):
        source = PreTrainedTokenizerFast(tokenizer_object=source)
    elif not hasattr(source, "backend_tokenizer"):
        raise ConfigError(f"tokenizer is a {type(source).__name__}; give a path, or a fast tokenizer of transformers")
    tokenizer = Tokenizer(source, chat_template and _read_template(chat_template), required_bos)
    if chat_template:
        with contextlib.suppress(RequestError):  # it may refuse this chat, as long as it can be read
            tokenizer.render_chat([{"role": "user", "content": ""}])
    return tokenizer


def _load_from_folder(name: str) -> tuple[Any, int | None]:
    """Returns a fast tokenizer, and the token that must come first even if that adds none."""
    from transformers import PreTrainedTokenizerFast

    folder = find_folder(name, None)
    if not (folder / "tokenizer.json").exists():
        if (folder / VOCABULARY_FILE).exists():
            return build_tiktoken_tokenizer(folder), None
        raise ConfigError(f"{name} has no tokenizer.json; name a folder or hub model that has one with --tokenizer")
    template = _processor_template(folder)
    try:
        tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
        tokenizer.chat_template = template or tokenizer.chat_template
        return tokenizer, tokenizer.bos_token_id if _asks_for_bos(folder) else None
    except Exception as error:  # the tokenizers library raises plain Exception
        raise ConfigError(f"cannot read the tokenizer in {folder} ({first_line(error)}); download it again") from None


def _processor_template(folder: Path) -> str | None:
    """A model that reads images may keep its template with its processor. In transformers, that one comes first."""
    paths = [folder / file for file in PROCESSOR_TEMPLATE_FILES]
    templates = (read_json(path, ProcessorTemplate).chat_template for path in paths if path.exists())
    return next(filter(None, templates), None)


def _asks_for_bos(folder: Path) -> bool:
    """DeepSeek says so only in this file, which transformers passes over if there is a tokenizer.json."""
    path = folder / "tokenizer_config.json"
    return path.exists() and read_json(path).get("add_bos_token") is True


def _read_template(given: str) -> str:
    if os.path.isfile(given):
        return read_text(given)
    if "{" not in given:
        raise ConfigError(f"chat_template {given!r} is neither a file nor a Jinja template; check the path")
    return given
