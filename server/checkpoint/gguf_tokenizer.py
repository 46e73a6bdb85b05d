"""The tokenizer that a GGUF header describes, built so that it gives llama.cpp's ids.

transformers' own conversion imports torch to read the file, and guesses if it does not know the pre-tokenizer.
"""

import re
from enum import IntEnum
from typing import Any, NamedTuple

from ...protocol.errors import ConfigError
from ...protocol.gguf_header import GgufHeader, StringArray, damaged
from .gguf_pre_tokenizers import PRE_TOKENIZERS, PreTokenizer, byte_level_backend

PREFIX = "tokenizer.ggml."
TEMPLATE = "tokenizer.chat_template"
# Those that are read here, and those that change no id of a text.
TOKENIZER_KEYS = re.compile(
    r"tokenizer\.(chat_templates?(\..+)?|ggml\.(model|pre|tokens|token_type|scores|merges|\w+_token_id"
    r"|add_(bos|eos|sep)_token|add_space_prefix|normalizer\.nfc|clean_spaces))"
)
SPECIAL_TOKENS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
SENTENCEPIECE_DEFAULT_IDS = {"unknown": 0, "bos": 1, "eos": 2}
# A file lists one end token, where its model may have several. These end a reply in every vocabulary that has them.
END_TOKENS = {"<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>"}
# gpt-oss has these instead. Its <|end|> only closes a thought, and the answer is still to come.
HARMONY_END_TOKENS = {"<|endoftext|>", "<|return|>", "<|call|>"}
SPACE = "\u2581"
LONGEST_PIECE = 1024  # characters; finding the merges of a SentencePiece token takes the square of its length
USE_ANOTHER = "name the original model's tokenizer with --tokenizer"


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class GgufToken(NamedTuple):
    text: str
    type: int


def read_tokens(header: GgufHeader) -> list[GgufToken]:
    """Without the unused ones at the end, which only pad the vocabulary."""
    texts = header.get(f"{PREFIX}tokens", StringArray, StringArray(b"")).decode()
    types = header.get(f"{PREFIX}token_type", list, [TokenType.NORMAL] * len(texts))
    if len(types) != len(texts):
        raise damaged(header.file, f"it has {len(types)} token types for {len(texts)} tokens")
    tokens = list(map(GgufToken, texts, types))
    while tokens and tokens[-1].type == TokenType.UNUSED:
        tokens.pop()
    return tokens


def end_tokens(header: GgufHeader) -> list[int]:
    listed = [_special_id(header, role) for role in ("eos", "eot", "eom")]
    texts = [token.text for token in read_tokens(header)]
    ends = HARMONY_END_TOKENS if HARMONY_END_TOKENS.issubset(texts) else END_TOKENS
    known = [index for index, text in enumerate(texts) if text in ends]
    return [token for token in dict.fromkeys([*listed, *known]) if token is not None]


def build_tokenizer(header: GgufHeader) -> Any:
    """Returns one of transformers' fast tokenizers."""
    from tokenizers import AddedToken
    from transformers import PreTrainedTokenizerFast

    kind = header.get(f"{PREFIX}model", str)
    if kind not in ("gpt2", "llama"):
        raise ConfigError(f"{header.file} has the tokenizer {kind!r}, which is not supported; {USE_ANOTHER}")
    tokens = read_tokens(header)
    vocabulary = _vocabulary(header, tokens)
    if kind == "gpt2":
        pre_tokenizer = _pre_tokenizer(header)
        backend = _byte_level_backend(header, vocabulary, pre_tokenizer)
        adds_bos = pre_tokenizer.adds_bos
    else:
        backend = _sentencepiece_backend(header, vocabulary, tokens)
        adds_bos = True

    taken_whole = TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED
    backend.add_tokens(
        [
            AddedToken(text, normalized=False, special=token.type != TokenType.USER_DEFINED or text in END_TOKENS)
            for text, token in zip(vocabulary, tokens, strict=True)
            if token.type in taken_whole
        ]
    )
    special = _special_tokens(header, list(vocabulary))
    backend.post_processor = _post_processor(header, vocabulary, special, adds_bos)
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=_chat_templates(header), **special)


def _vocabulary(header: GgufHeader, tokens: list[GgufToken]) -> dict[str, int]:
    if not tokens:
        raise ConfigError(f"{header.file} lacks the key {PREFIX}tokens; {USE_ANOTHER}")
    vocabulary: dict[str, int] = {}
    for index, token in enumerate(tokens):
        if vocabulary.setdefault(token.text or f"[EMPTY_{index}]", index) != index:
            raise ConfigError(f"{header.file} has the token {token.text!r} twice; {USE_ANOTHER}")
    return vocabulary


def _pre_tokenizer(header: GgufHeader) -> PreTokenizer:
    name = header.get(f"{PREFIX}pre", str)
    if name is None:
        raise ConfigError(f"{header.file} is too old to name its pre-tokenizer ({PREFIX}pre); {USE_ANOTHER}")
    if name not in PRE_TOKENIZERS:
        raise ConfigError(f"{header.file} has the unknown pre-tokenizer {name!r}; {USE_ANOTHER}")
    return PRE_TOKENIZERS[name]


def _byte_level_backend(header: GgufHeader, vocabulary: dict[str, int], pre_tokenizer: PreTokenizer) -> Any:
    from tokenizers import normalizers

    merges = header.get(f"{PREFIX}merges", StringArray)
    if merges is None:
        raise ConfigError(f"{header.file} lacks the key {PREFIX}merges; {USE_ANOTHER}")
    pairs = [merge.partition(" ")[::2] for merge in merges.decode()]
    for left, right in pairs:  # the tokenizers library panics at some of these
        if left not in vocabulary or right not in vocabulary or left + right not in vocabulary:
            raise damaged(header.file, f"its merges do not fit its tokens, as with {left[:40]!r} and {right[:40]!r}")
    backend = byte_level_backend(vocabulary, pairs, pre_tokenizer)
    if header.get(f"{PREFIX}normalizer.nfc", bool):
        backend.normalizer = normalizers.NFC()
    return backend


def _sentencepiece_backend(header: GgufHeader, vocabulary: dict[str, int], tokens: list[GgufToken]) -> Any:
    from tokenizers import Tokenizer, decoders, models, normalizers

    unknown = _special_tokens(header, list(vocabulary)).get("unk_token")
    merges = _merges_by_score(header, tokens)
    backend = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    normalizing: list[Any] = [normalizers.Replace(" ", SPACE)]
    decoding = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if header.get(f"{PREFIX}add_space_prefix", bool, True):
        normalizing.append(normalizers.Prepend(SPACE))
        decoding.append(decoders.Strip(" ", 1, 0))
    backend.normalizer = normalizers.Sequence(normalizing)
    backend.decoder = decoders.Sequence(decoding)
    return backend


def _merges_by_score(header: GgufHeader, tokens: list[GgufToken]) -> list[tuple[str, str]]:
    """SentencePiece joins whichever neighbours make the token with the best score. As merges, that is every split."""
    scores = header.get(f"{PREFIX}scores", list, [0.0] * len(tokens))
    if len(scores) < len(tokens):
        raise damaged(header.file, f"it has {len(scores)} scores for {len(tokens)} tokens")
    pieces = {token.text: score for token, score in zip(tokens, scores, strict=False) if token.type == TokenType.NORMAL}
    if (longest := max(map(len, pieces), default=0)) > LONGEST_PIECE:
        raise damaged(header.file, f"it has a token of {longest:,} characters")
    if len(set(pieces.values())) == 1:  # the converter had no scores, and the ids are in the order of the merges
        pieces = {text: -index for index, text in enumerate(pieces)}
    merges = [
        (-score, -cut, text[:cut], text[cut:])  # among equals, a run of spaces grows from its left
        for text, score in pieces.items()
        for cut in range(1, len(text))
        if text[:cut] in pieces and text[cut:] in pieces
    ]
    return [(left, right) for _, _, left, right in sorted(merges)]


def _special_id(header: GgufHeader, role: str) -> int | None:
    default = SENTENCEPIECE_DEFAULT_IDS.get(role) if header.keys.get(f"{PREFIX}model") == "llama" else None
    token: int | None = header.get(f"{PREFIX}{role}_token_id", int, default)
    return token


def _special_tokens(header: GgufHeader, texts: list[str]) -> dict[str, str]:
    """By transformers' names. An id beyond the vocabulary is how some files say that there is no such token."""
    ids = {name: _special_id(header, role) for name, role in SPECIAL_TOKENS.items()}
    return {name: texts[token] for name, token in ids.items() if token is not None and 0 <= token < len(texts)}


def _post_processor(header: GgufHeader, vocabulary: dict[str, int], special: dict[str, str], adds_bos: bool) -> Any:
    from tokenizers import processors

    before = ["bos_token"] if header.get(f"{PREFIX}add_bos_token", bool, adds_bos) else []
    after = ["eos_token"] if header.get(f"{PREFIX}add_eos_token", bool, False) else []
    added = []
    for name in before + after:
        if name not in special:
            raise ConfigError(f"{header.file} adds a {name} to each text, but has no {PREFIX}{name}_id; {USE_ANOTHER}")
        added.append({"id": name, "ids": [vocabulary[special[name]]], "tokens": [special[name]]})
    return processors.TemplateProcessing(single=[*before, "$A", *after], special_tokens=added)


def _chat_templates(header: GgufHeader) -> str | dict[str, str] | None:
    default: str | None = header.get(TEMPLATE, str)
    named = {
        key.removeprefix(f"{TEMPLATE}."): header.get(key, str) for key in header.keys if key.startswith(f"{TEMPLATE}.")
    }
    if not named:
        return default
    return named | {"default": default} if default else named
