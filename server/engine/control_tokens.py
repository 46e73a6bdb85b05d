"""Keeping a message's text from being read as the control tokens that a chat template writes around it.

A template makes one string, in which the two look the same. So a mark is put into each control token that a message
spells. The tokenizer finds no added token there, and then drops the mark as it normalises the text.
"""

import json
import re
import secrets
from collections.abc import Collection, Iterable
from itertools import groupby
from typing import Any

from ...protocol.formats import detect_format
from ...protocol.formats.thinking import THINK_TAGS
from .cancellation import check_cancelled
from .text_size import check_text_size

# Digits, which no filter of a template changes.
MARK = str(10**15 + secrets.randbelow(9 * 10**15))
PLAIN_TAG = re.compile(r"</?\w+>")
CHARACTERS_AT_ONCE = 2**16
NEVER_CHOSEN = -1e4  # as a piece's log-probability


class Escaper:
    """Marks some tokens wherever a text spells them."""

    def __init__(self, tokens: Iterable[str]) -> None:
        spellings = sorted(token for token in tokens if len(token) > 1)
        self._pattern = re.compile(_pattern_for_any(spellings) if spellings else "(?!)")
        self._longest = max(map(len, spellings), default=0)

    def text(self, text: str) -> str:
        slices = []
        size = 0
        for start in range(0, len(text), CHARACTERS_AT_ONCE):
            slices.append(self._slice(text, start, start + CHARACTERS_AT_ONCE))
            size += len(slices[-1])
            check_text_size(size)
        return "".join(slices)

    def json(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self.json(key): self.json(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [self.json(inner) for inner in value]
        return self.text(value) if isinstance(value, str) else value

    def _slice(self, text: str, start: int, end: int) -> str:
        check_cancelled()
        pieces = []
        while (found := self._pattern.search(text, start, end + self._longest)) and found.start() < end:
            pieces.append(text[start : found.start() + 1])
            start = found.start() + 1  # another token may begin within this one
        return MARK.join([*pieces, text[start:end]])


class ControlTokens:
    """The special tokens, and the other added ones that the template or its chat format writes."""

    def __init__(self, added: Collection[Any], template: str) -> None:
        """`added` are `tokenizers.AddedToken`s."""
        special = {token.content for token in added if token.special}
        markers = detect_format(template).markers
        markup = {token.content for token in added if _is_markup(token.content)}
        written = {token for token in markup if token in template or token in markers}
        # People ask a model to use tags such as <think> or <tool_call>, and mean the tokens.
        tags = {token for token in written - special if PLAIN_TAG.fullmatch(token)}
        tags |= {THINK_TAGS.begin, THINK_TAGS.end}
        self.from_users = Escaper((special | written) - tags)
        self.from_tools = Escaper(special | written)


def mark_dropping_backend(backend: Any) -> Any:
    """Returns a `tokenizers.Tokenizer` for texts that have marks. It shares the given one's vocabulary."""
    from tokenizers import AddedToken, Tokenizer, normalizers

    dropping = Tokenizer(_without_control_pieces(backend))
    dropping.normalizer = normalizers.Sequence([normalizers.Replace(MARK, ""), *filter(None, [backend.normalizer])])
    dropping.pre_tokenizer = backend.pre_tokenizer
    dropping.post_processor = backend.post_processor
    for _, token in sorted(backend.get_added_tokens_decoder().items()):
        # One that is looked for in the normalised text would be found once its mark is gone.
        normalized = token.normalized and not (token.special or _is_markup(token.content))
        how = {"single_word": token.single_word, "lstrip": token.lstrip, "rstrip": token.rstrip}
        dropping.add_tokens([AddedToken(token.content, normalized=normalized, special=token.special, **how)])
    return dropping


def _without_control_pieces(backend: Any) -> Any:
    """BPE has no merge that makes a control token. Unigram would find one in plain text, unless that costs too much."""
    from tokenizers.models import Unigram

    if not isinstance(backend.model, Unigram):
        return backend.model
    added = backend.get_added_tokens_decoder().values()
    control = {token.content for token in added if token.special or _is_markup(token.content)}
    model = json.loads(backend.model.__getstate__())
    pieces = [(piece, NEVER_CHOSEN if piece in control else score) for piece, score in model["vocab"]]
    return Unigram(pieces, model["unk_id"], model["byte_fallback"])


def _is_markup(token: str) -> bool:
    """Other added tokens are words, or runs of white space."""
    return token.startswith(("<", "[")) and token.endswith((">", "]"))


def _pattern_for_any(texts: list[str]) -> str:
    """Returns a pattern for any of these sorted texts, as a tree: a vocabulary may have thousands of special tokens."""
    if "" in texts:
        return ""
    groups = groupby(texts, key=lambda text: text[0])
    branches = [re.escape(first) + _pattern_for_any([text[1:] for text in group]) for first, group in groups]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
