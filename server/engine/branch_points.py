"""Where later prompts are likely to depart from a chat's. A recurrent model takes snapshots there."""

from collections.abc import Sequence

from ...protocol.cache_kinds import FEW_TOKENS, Recurrent
from ...protocol.formats.thinking import THINK_TAGS
from ...protocol.messages import ImageSpan
from ...protocol.model_info import ModelInfo
from .tokenizer import Tokenizer


class BranchPointFinder:
    """It reads only tokens, so it also serves callers who apply the chat template themselves."""

    def __init__(self, model: ModelInfo, tokenizer: Tokenizer, end_tokens: Sequence[int]) -> None:
        self._is_needed = any(layer.kind == Recurrent() for layer in model.pool_layers)
        self._end_tokens = end_tokens
        marker = tokenizer.encode(THINK_TAGS.begin, add_special_tokens=False) if self._is_needed else []
        self._thought_token = marker[0] if len(marker) == 1 else None

    def find(self, tokens: tuple[int, ...], images: Sequence[ImageSpan] = ()) -> tuple[int, ...]:
        if not self._is_needed:
            return ()
        after_images = [span.end for span in images[-1:]]  # for another question about them
        return (*self._after_first_message(tokens), *after_images, *self._before_thought(tokens))

    def _after_first_message(self, tokens: tuple[int, ...]) -> list[int]:
        """If there are more messages, the first is usually a system prompt, which other chats share."""
        return [tokens.index(end) + 1 for end in self._end_tokens if tokens.count(end) > 1]

    def _before_thought(self, tokens: tuple[int, ...]) -> list[int]:
        """Templates that open the reply's thought in the prompt leave it out again in the next turn."""
        tail = range(max(len(tokens) - FEW_TOKENS, 0), len(tokens))
        return [position for position in tail if tokens[position] == self._thought_token][-1:]
