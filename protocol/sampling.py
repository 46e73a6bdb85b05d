"""How a sequence picks its tokens, with every default resolved and every value checked."""

from msgspec import Struct

DEFAULT_MAX_LOGPROBS = 20
MAX_TOP_LOGPROBS = 1024  # the most that `max_logprobs` may be
MAX_LOGIT_BIASES = 1024
MAX_STOP_TOKENS = 256
MAX_BAD_WORDS = 512  # of several tokens
MAX_BAD_WORD_TOKENS = 2048  # in all of those
DEFAULT_MAX_BEAM_WIDTH = 16
MAX_BEAM_WIDTH = 128  # the most that `max_beam_width` may be
MAX_SPARE_CANDIDATES = 8  # for stop tokens, in a search that is narrower than this


def beam_candidates(width: int, stop_tokens: int = MAX_STOP_TOKENS) -> int:
    """How many next tokens each beam offers: enough to fill the width although some of them end it."""
    return width + max(width, min(stop_tokens, MAX_SPARE_CANDIDATES))


LOGIT_TYPE = "<f4"  # of the logits and biases in messages
LOGIT_BYTES = 4


class Sampling(Struct, frozen=True, omit_defaults=True):
    seed: int = 0
    choice: int = 0  # which of a request's `n` this is; choices share a seed and differ in their noise
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    bad_words: tuple[tuple[int, ...], ...] = ()  # the last token of each is banned once the others have been generated
    allowed_tokens: bytes = b""  # a bit for each token, as in a grammar's mask; empty if all are allowed
    stop_tokens: tuple[int, ...] = ()  # the model's end tokens too, unless they are ignored
    min_tokens: int = 0
    logprobs: int | None = None  # how many of the best tokens to report beside the chosen one
    prompt_logprobs: int | None = None
    processed_logprobs: bool = False  # whatever `logprobs_mode` is
    has_processors: bool = False  # they see its logits before each token is sampled
    embedding_bias: bytes = b""  # for each token of the vocabulary
    # Returned logits ride on the logprobs, which must be asked for too.
    context_logits: bool = False
    generation_logits: bool = False

    @property
    def returns_context_logits(self) -> bool:
        return self.context_logits and self.prompt_logprobs is not None


class Scored(Struct, frozen=True, array_like=True, gc=False, omit_defaults=True):
    """One position's log-probabilities, taken from the model's raw logits unless `logprobs_mode` says otherwise."""

    token: int
    logprob: float
    rank: int  # 1 is the most likely
    top: tuple[tuple[int, float], ...]  # the best tokens, best first
    logits: bytes = b""  # the raw ones, if they are to be returned
