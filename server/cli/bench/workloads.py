"""The requests to send: random ones, or the first turns of chats in ShareGPT's format."""

import itertools
import json
import logging
import random
from typing import Any, NamedTuple

from ....protocol.errors import ConfigError
from ...files import read_text

log = logging.getLogger("actors_engine")

# Each is one token in the usual vocabularies, after a space.
WORDS = """the of and to in is that for it as was with be by on not he this are or his from at which but have an had
they you were their one all we can her has there been if more when will would who so no time up out about into than"""
TOKEN_IDS = range(1000, 30000)
CHARACTERS_PER_TOKEN = 4  # in English, roughly; the client has no tokenizer
MAX_CHARACTERS = 4096  # of a prompt or an answer; the data set has a few that fill any context


class BenchRequest(NamedTuple):
    prompt: str | list[int]
    max_tokens: int


def synthetic(
    count: int, shared: int, unique: int, output: int, as_ids: bool, rng: random.Random
) -> list[BenchRequest]:
    """Each prompt has a `shared` prefix and then `unique` words or token ids."""

    def drawn(length: int) -> list[Any]:
        return rng.choices(TOKEN_IDS if as_ids else WORDS.split(), k=length)

    prefix = drawn(shared)
    prompts = (prefix + drawn(unique) for _ in range(count))
    return [BenchRequest(prompt if as_ids else " ".join(prompt), output) for prompt in prompts]


def sharegpt(path: str, count: int, output: int | None, rng: random.Random) -> list[BenchRequest]:
    """Without `output`, each answer is as long as the one in the file."""
    chats = _read_chats(path)
    requests = [
        BenchRequest(prompt, output or -(-len(answer) // CHARACTERS_PER_TOKEN))
        for prompt, answer in filter(None, map(_first_exchange, chats))
        if max(len(prompt), len(answer)) <= MAX_CHARACTERS
    ]
    if not requests:
        raise ConfigError(
            f"{path} has no usable chat; each needs `conversations`, with a turn from `human` and its answer"
        )
    if skipped := len(chats) - len(requests):
        log.warning(
            "%d of %d chats are skipped: they are too long, or lack a turn from `human` and its answer",
            skipped,
            len(chats),
        )
    rng.shuffle(requests)
    return list(itertools.islice(itertools.cycle(requests), count))


def _read_chats(path: str) -> list[Any]:
    text = read_text(path).strip()
    try:
        if text.startswith("["):
            return list(json.loads(text))
        return [json.loads(line) for line in text.split("\n") if line.strip()]
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is neither a JSON array nor JSON Lines: {error}") from None


def _first_exchange(chat: Any) -> tuple[str, str] | None:
    turns = chat.get("conversations") if isinstance(chat, dict) else None
    for pair in itertools.pairwise(turns if isinstance(turns, list) else ()):
        match pair:
            case {"from": "human" | "user", "value": str(prompt)}, {"value": str(answer)} if prompt and answer:
                return prompt, answer
    return None
