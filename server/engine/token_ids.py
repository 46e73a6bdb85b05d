"""Token ids that a caller gives."""

import operator
from functools import cached_property
from itertools import islice
from typing import Any

from ...protocol.errors import RequestError

IDS_AT_ONCE = 2**16  # checked in one call, during which no other thread runs


class TokenIdChecker:
    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size

    def __call__(self, given: Any, name: str, hint: str = "") -> list[int]:
        """Returns the ids of the field `name`. `hint` ends the message about an id that is not in the vocabulary."""
        tokens: list[int] = []
        try:
            if isinstance(given, bytes):
                raise TypeError
            indices = map(operator.index, given)
            while part := list(islice(indices, IDS_AT_ONCE)):
                if not 0 <= min(part) <= max(part) < self._vocab_size:
                    stray = min(part) if min(part) < 0 else max(part)
                    last = self._vocab_size - 1
                    raise RequestError(f"{name} holds the token id {stray}, outside 0 to {last}{hint}", name)
                tokens += map(self._shared_ids.__getitem__, part)
        except TypeError:
            raise RequestError(f"{name} must be text or a list of token ids", name) from None
        return tokens

    @cached_property
    def _shared_ids(self) -> list[int]:
        """One object for each token id. Without this sharing, prompts would take five times the memory."""
        return list(range(self._vocab_size))
