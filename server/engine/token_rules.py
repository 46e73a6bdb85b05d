"""Which tokens a request bans, or allows, as the sampler wants to be told."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...protocol.errors import RequestError
from ...protocol.sampling import MAX_BAD_WORD_TOKENS, MAX_BAD_WORDS, MAX_LOGIT_BIASES
from .params import SamplingParams
from .tokenizer import Tokenizer

BAN = -1e30  # a bias that no logit makes up for


@dataclass(frozen=True)
class TokenRules:
    tokenizer: Tokenizer
    vocab_size: int
    token_ids: Callable[[Any, str], list[int]]  # checks the ids of the field that it is told

    def for_sampling(self, params: SamplingParams) -> dict[str, Any]:
        """Returns fields of `Sampling`. A word of one token is banned by a bias."""
        self.token_ids(params.logit_bias or (), "logit_bias")
        words = self._bad_words(params)
        banned = self.token_ids(params.bad_token_ids or (), "bad_token_ids")
        banned += [word[0] for word in words if len(word) == 1]
        biases = (params.logit_bias or {}) | dict.fromkeys(banned, BAN)
        if len(biases) > MAX_LOGIT_BIASES or len(set(banned)) == self.vocab_size:
            name = "bad_words" if params.bad_words else "bad_token_ids"
            raise RequestError(f"too many tokens are banned or biased; the limit is {MAX_LOGIT_BIASES}", name)
        longer = tuple(word for word in words if len(word) > 1)
        if len(longer) > MAX_BAD_WORDS or sum(map(len, longer)) > MAX_BAD_WORD_TOKENS:
            name = "bad_words" if params.bad_words else "bad"
            raise RequestError(
                f"{name} gives {len(longer)} spellings of several tokens, with {sum(map(len, longer))} tokens in all; "
                f"the limits are {MAX_BAD_WORDS} and {MAX_BAD_WORD_TOKENS}",
                name,
            )
        return {"logit_bias": tuple(biases.items()), "bad_words": longer, "allowed_tokens": self._mask(params, banned)}

    def _bad_words(self, params: SamplingParams) -> list[tuple[int, ...]]:
        """`bad` is taken as it is written. Each of `bad_words` is banned with and without a space before it."""
        spellings = dict.fromkeys([params.bad] if isinstance(params.bad, str) else params.bad or (), "bad")
        for word in map(str.lstrip, params.bad_words or ()):
            spellings |= dict.fromkeys((word, f" {word}"), "bad_words")
        words = []
        for text, name in spellings.items():
            if not (tokens := self.token_ids(self.tokenizer.encode(text, False), name)):
                raise RequestError(f"{name} holds an empty word", name)
            words.append(tuple(tokens))
        return list(dict.fromkeys(words))

    def _mask(self, params: SamplingParams, banned: Collection[int]) -> bytes:
        if params.allowed_token_ids is None:
            return b""
        is_allowed = np.zeros(-(-self.vocab_size // 32) * 32, bool)
        is_allowed[self.token_ids(params.allowed_token_ids, "allowed_token_ids")] = True
        is_allowed[list(banned)] = False
        if not is_allowed.any():
            raise RequestError("allowed_token_ids must hold a token that is not banned", "allowed_token_ids")
        return np.packbits(is_allowed, bitorder="little").tobytes()
