"""A command line in the one spelling that click reads. Other engines' users write flags in more ways."""

from collections import deque
from collections.abc import Collection, Iterator, Sequence

from ...protocol.config.vllm import SHORT_FLAGS
from ..log import log

BOOLEANS = dict.fromkeys(["true", "yes", "on", "1"], True) | dict.fromkeys(["false", "no", "off", "0"], False)
MODULES_FLAG = "--lora_modules"
NAME_FLAG = "--served_model_name"
DOMAINS_FLAG = "--allowed_media_domains"


def respell_words(
    words: Sequence[str], switches: Collection[str], with_values: Collection[str], takes_prompt: bool
) -> Iterator[str]:
    """`switches` may stand alone, and the flags in `with_values` take the next word, whatever it looks like."""
    rest = deque(words)
    has_model = bool(words) and (not words[0].startswith("-") or "--model" in words)  # so no later word is MODEL
    while rest and rest[0] != "--":
        word = rest.popleft()
        given, equals, value = word.partition("=")
        flag = SHORT_FLAGS.get(given) or given[:2] + given[2:].replace("-", "_")
        if flag in switches:
            has_word = bool(rest) and rest[0].lower() in BOOLEANS
            yield f"{flag}={value if equals else rest.popleft() if has_word else 'true'}"
        elif flag == DOMAINS_FLAG and has_model and not (equals or takes_prompt):  # vLLM takes several after one flag
            yield from (flag, ",".join(_take_values(rest)))
        elif flag in with_values:
            yield flag
            yield from [value] if equals else _take_one(rest)
            while flag == MODULES_FLAG and rest and _is_module(rest[0]):  # vLLM takes several after one flag
                yield from (flag, rest.popleft())
            while flag == NAME_FLAG and has_model and rest and not rest[0].startswith("-"):
                log.warning("the name %s is ignored: a model is served under one name", rest.popleft())
        elif not equals and (negated := flag.replace("--no_", "--", 1)) in switches:
            yield f"{negated}=false"
        elif flag.startswith("--") and "." in flag:  # --speculative-config.method ngram
            stands_alone = not rest or rest[0].startswith("--")
            yield f"--set={flag[2:]}={value if equals else 'true' if stands_alone else rest.popleft()}"
        elif word in ("-O0", "-O1", "-O2", "-O3"):
            yield f"--optimization_level={word[2]}"
        else:
            yield word
    yield from rest


def _take_one(rest: deque[str]) -> list[str]:
    return [rest.popleft()] if rest else []


def _take_values(rest: deque[str]) -> Iterator[str]:
    while rest and not rest[0].startswith("-"):
        yield rest.popleft()


def _is_module(word: str) -> bool:
    return not word.startswith("-") and ("=" in word or word.startswith("{"))
