"""A completion's `suffix`: code models fill in the middle of a text, if it is laid out with their tokens for that."""

from typing import NamedTuple

from ....protocol.errors import RequestError
from ...engine.tokenizer import Tokenizer


class Markers(NamedTuple):
    before_prefix: str
    before_suffix: str
    before_middle: str


KNOWN_MARKERS = (
    Markers("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen and CodeGemma
    Markers("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder and Granite
    Markers("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek  # noqa: RUF001
)
# A middle is followed by one of these in training, and they need not be among the model's end tokens.
ENDS = ("<|endoftext|>", "<|fim_pad|>", "<fim_pad>", "<|file_sep|>", "<file_sep>", "<|file_separator|>")


class Infill:
    def __init__(self, tokenizer: Tokenizer) -> None:
        found = (markers for markers in KNOWN_MARKERS if None not in map(tokenizer.token_id, markers))
        if not (markers := next(found, None)):
            raise RequestError("suffix needs a model with tokens for filling in the middle; leave it out", "suffix")
        self._markers = markers
        self.end_tokens = [token for token in map(tokenizer.token_id, ENDS) if token is not None]

    def prompt(self, prefix: str, suffix: str) -> str:
        before_prefix, before_suffix, before_middle = self._markers
        return before_prefix + prefix + before_suffix + suffix + before_middle
