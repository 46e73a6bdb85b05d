"""Kimi's tokenizer. Its checkpoints have no tokenizer.json, but a tiktoken vocabulary and code that we do not run."""

import base64
from pathlib import Path
from typing import Any

from msgspec import Struct

from ...protocol.errors import ConfigError
from ..files import read_text
from .gguf_pre_tokenizers import PRE_TOKENIZERS, byte_level_backend
from .json_files import read_json

VOCABULARY_FILE = "tiktoken.model"
TOKENIZER_CLASS = "TikTokenTokenizer"  # the vocabulary does not say how text is split into words; this class does
RESERVED_IDS = 256  # they follow the vocabulary, and tokenizer_config.json names some of them
LONGEST_TOKEN = 1024  # bytes; finding a token's merges takes the square of its length
VISIBLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
# Byte-level BPE spells each of the other bytes as a character from U+0100 on.
STAND_INS = {byte: 0x100 + at for at, byte in enumerate(sorted(set(range(0x100)) - set(VISIBLE_BYTES)))}


class NamedToken(Struct):
    content: str
    special: bool = False


class TiktokenConfig(Struct):
    """What is read of tokenizer_config.json."""

    tokenizer_class: str | None = None
    added_tokens_decoder: dict[int, NamedToken] = {}
    bos_token: str | NamedToken | None = None
    eos_token: str | NamedToken | None = None
    unk_token: str | NamedToken | None = None
    pad_token: str | NamedToken | None = None
    chat_template: str | None = None


def build_tiktoken_tokenizer(folder: Path) -> Any:
    """Returns one of transformers' fast tokenizers."""
    from tokenizers import AddedToken
    from transformers import PreTrainedTokenizerFast

    config_file = folder / "tokenizer_config.json"
    config = read_json(config_file, TiktokenConfig) if config_file.exists() else TiktokenConfig()
    if config.tokenizer_class != TOKENIZER_CLASS:
        raise ConfigError(
            f"{folder} has a {VOCABULARY_FILE}, but its tokenizer_class is {config.tokenizer_class!r}, not Kimi's "
            f"{TOKENIZER_CLASS}; name a folder or hub model that has a tokenizer.json with --tokenizer"
        )
    ranks = _read_ranks(folder / VOCABULARY_FILE)
    added = _added_tokens(config, len(ranks), config_file)
    if taken := [token.content for token in added if token.content in ranks]:
        raise _damaged(config_file, f"its token {taken[0]!r} is in {VOCABULARY_FILE} already")

    backend = byte_level_backend(ranks, _merges(ranks), PRE_TOKENIZERS["kimi-k2"])
    backend.add_tokens([AddedToken(token.content, normalized=False, special=token.special) for token in added])
    roles = {role: getattr(config, role) for role in ("bos_token", "eos_token", "unk_token", "pad_token")}
    texts = {role: token if isinstance(token, str) else token.content for role, token in roles.items() if token}
    special = {role: text for role, text in texts.items() if backend.token_to_id(text) is not None}
    template_file = folder / "chat_template.jinja"
    template = read_text(template_file) if template_file.exists() else config.chat_template
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **special)


def _read_ranks(file: Path) -> dict[str, int]:
    """Each line has a token's bytes in base64, and its rank, which is also its id."""
    ranks = {}
    for number, line in enumerate(read_text(file).splitlines(), start=1):
        if not line.strip():
            continue
        try:
            encoded, rank = line.split()
            token = base64.b64decode(encoded, validate=True)
            ranks[token.decode("latin-1").translate(STAND_INS)] = int(rank)
        except ValueError:
            raise _damaged(file, f"line {number} is not a token in base64 and its rank") from None
        if len(token) > LONGEST_TOKEN:
            raise _damaged(file, f"the token in line {number} has {len(token):,} bytes")
    if sorted(ranks.values()) != list(range(len(ranks))):
        raise _damaged(file, "it has a token twice, or its ranks have a gap")
    if sum(len(token) == 1 for token in ranks) < 0x100:
        raise _damaged(file, "some bytes have no token")
    return ranks


def _merges(ranks: dict[str, int]) -> list[tuple[str, str]]:
    """tiktoken joins whichever neighbours make the token of the lowest rank. As merges, that is every split."""
    splits = [
        (rank, ranks[token[:cut]], token[:cut], token[cut:])
        for token, rank in ranks.items()
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    return [(left, right) for _, _, left, right in sorted(splits)]


def _added_tokens(config: TiktokenConfig, first_id: int, file: Path) -> list[NamedToken]:
    """In the order of their ids. Those without a name get the one that Kimi's code gives them."""
    named = config.added_tokens_decoder
    ids = range(first_id, first_id + RESERVED_IDS)
    if strays := sorted(named.keys() - ids):
        raise _damaged(file, f"it adds the token {strays[0]}, but the {RESERVED_IDS} added ones begin at {first_id}")
    tokens = [named.get(id) or NamedToken(f"<|reserved_token_{id}|>", special=True) for id in ids]
    if len({token.content for token in tokens if token.content}) < len(tokens):
        raise _damaged(file, "it adds an empty token, or one twice")
    return tokens


def _damaged(file: Path, cause: str) -> ConfigError:
    return ConfigError(f"{file} is damaged: {cause}; download it again")
