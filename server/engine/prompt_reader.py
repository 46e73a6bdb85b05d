"""From a prompt, in any of its forms, to tokens and images that fit into the context."""

from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from ...protocol.errors import PromptTooLongError, RequestError
from ...protocol.messages import ImageSpan
from ...protocol.model_info import ModelInfo
from ..log import log
from . import image_inputs
from .control_tokens import MARK
from .images import Images
from .limits import Limits
from .params import RequestOptions, SamplingParams
from .token_ids import TokenIdChecker
from .tokenizer import Tokenizer
from .validation import convert

MAX_CHARACTERS_PER_TOKEN = 128  # a text beyond this is refused without being tokenised
LEAVE_ROOM = -1  # as `truncate_prompt_tokens`: keep as many as leave room for the answer
CONTENT_KEYS = "prompt_token_ids", "prompt"  # of a prompt that is a mapping; the first that it has counts
SALT_KEY = "cache_salt"
MAX_REMEMBERED_KEYS = 64

PromptInput = str | Sequence[int] | Mapping[str, Any]


class TokenizedPrompt(NamedTuple):
    text: str | None  # if it was given as text, and none of that was cut off
    tokens: tuple[int, ...]
    images: tuple[ImageSpan, ...]
    cache_salt: str


@dataclass(frozen=True)
class PromptReader:
    model: ModelInfo
    limits: Limits
    tokenizer: Tokenizer
    token_ids: TokenIdChecker
    images: Images

    def read(self, prompt: PromptInput, params: SamplingParams, salt: str) -> TokenizedPrompt:
        """`salt` is the request's. As in vLLM, a prompt's own outranks it."""
        files = []
        if isinstance(prompt, Mapping):
            files = image_inputs.image_files(prompt, self.images)
            salt = convert({SALT_KEY: prompt.get(SALT_KEY)}, RequestOptions).cache_salt or salt
            prompt = content_of(prompt, other_keys=(image_inputs.KEY, SALT_KEY))
        tokens, is_whole = self._tokenize(prompt, params)
        tokens, images = self._with_images(tokens, files, params, salt) if files else (tokens, ())
        text = prompt.replace(MARK, "") if isinstance(prompt, str) and is_whole else None
        return TokenizedPrompt(text, tokens, images, salt)

    def _tokenize(self, prompt: Any, params: SamplingParams) -> tuple[tuple[int, ...], bool]:
        """The tokens, and whether none were cut off."""
        max_seq_len = self.limits.max_seq_len
        kept = params.truncate_prompt_tokens
        if kept == LEAVE_ROOM:
            kept = max_seq_len - min(params.max_tokens or 1, max_seq_len // 2)
        if isinstance(prompt, str):
            if not kept and len(prompt) > MAX_CHARACTERS_PER_TOKEN * max_seq_len:
                raise self._too_long(f"{len(prompt)} characters", len(prompt) // MAX_CHARACTERS_PER_TOKEN)
            parts: Iterable[Any] = self.tokenizer.encode_in_parts(prompt, params.add_special_tokens)
        else:
            parts = [prompt]
        count = 0
        last: deque[int] = deque(maxlen=min(kept or max_seq_len, max_seq_len))
        for part in parts:
            ids = self.token_ids(part, "prompt")
            count += len(ids)
            last.extend(ids[-max_seq_len:])
        length = min(count, kept or count)
        if not length:
            raise RequestError("the prompt is empty; give at least one token", "prompt")
        self._check_length(length, f"{length} tokens")
        return tuple(last), length == count

    def _with_images(
        self, tokens: tuple[int, ...], files: list[bytes], params: SamplingParams, salt: str
    ) -> tuple[tuple[int, ...], tuple[ImageSpan, ...]]:
        if params.truncate_prompt_tokens:
            raise RequestError("a prompt with images cannot be truncated; shorten it", "truncate_prompt_tokens")
        expanded, spans = self.images.expand(tokens, files, salt)
        of_images = len(expanded) - len(tokens) + len(files)
        self._check_length(len(expanded), f"{len(expanded)} tokens, {of_images} of them for images")
        return expanded, spans

    def _check_length(self, length: int, size: str) -> None:
        if length >= self.limits.max_seq_len:
            raise self._too_long(size, length)
        if length > self.limits.max_prompt:
            raise PromptTooLongError(
                f"the prompt has {size}, but max_num_tokens is {self.limits.max_prompt}; "
                "raise that, or turn enable_chunked_prefill on",
                length,
                self.limits.max_prompt,
            )

    def _too_long(self, size: str, tokens: int) -> RequestError:
        max_seq_len = self.limits.max_seq_len
        if max_seq_len == self.model.max_positions:
            limit = "the model's context"
            remedy = ""
        elif not self.limits.set_by_cache:
            limit = "max_seq_len"
            remedy = " or raise max_seq_len"
        else:
            limit = "the KV cache's capacity"
            remedy = " or enlarge the cache in kv_cache_config"
        message = f"the prompt has {size}, but {limit} is {max_seq_len} tokens, the answer included; shorten it"
        return PromptTooLongError(message + remedy, tokens, max_seq_len - 1)


def content_of(prompt: Mapping[str, Any], other_keys: Collection[str]) -> Any:
    """Its tokens or its text. The caller reads `other_keys`, and any further ones are reported as ignored."""
    for key, value in prompt.items():
        if value is not None and key not in CONTENT_KEYS and key not in other_keys:
            _report_ignored(key)
    return next((prompt[key] for key in CONTENT_KEYS if prompt.get(key) is not None), None)


@lru_cache(MAX_REMEMBERED_KEYS)
def _report_ignored(key: str) -> None:
    log.warning("prompts have the key %.80r, which is ignored; this is said only once", key)
