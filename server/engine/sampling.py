"""From a caller's `SamplingParams` to what the sampler and the output actor are told."""

from msgspec import structs

from ...protocol.config.sampling_defaults import SamplingDefaults
from ...protocol.constraints import ReplySpec
from ...protocol.errors import RequestError
from ...protocol.messages import TextOptions
from ...protocol.sampling import MAX_STOP_TOKENS, Sampling
from .beams import check_beams
from .limits import Limits
from .params import SamplingParams
from .token_rules import TokenRules

GREEDY_BELOW = 1e-5  # a temperature


def with_defaults(params: SamplingParams, defaults: SamplingDefaults) -> SamplingParams:
    unset = {name: value for name, value in defaults.as_params().items() if getattr(params, name) is None}
    return structs.replace(params, **unset)


def check_params(params: SamplingParams, limits: Limits) -> None:
    """What their types cannot say: whether they go together, and whether this engine allows them."""
    check_beams(params, limits.max_beam_width)
    if params.n > limits.capacity:
        raise RequestError(f"n is {params.n}, but the queue holds {limits.capacity} sequences", "n")
    for name, count in (("logprobs", params.logprobs), ("prompt_logprobs", params.prompt_logprobs)):
        if count and count > limits.max_logprobs:
            raise RequestError(
                f"{name} asks for {count} tokens, but max_logprobs is {limits.max_logprobs}; "
                "ask for fewer, or raise that option",
                name,
            )
    if params.truncate_prompt_tokens == 0:
        raise RequestError("truncate_prompt_tokens must be at least 1, or -1", "truncate_prompt_tokens")
    if params.max_tokens and (params.min_tokens or 0) > params.max_tokens:
        raise RequestError(f"min_tokens ({params.min_tokens}) exceeds max_tokens ({params.max_tokens})", "min_tokens")


def as_sampling(params: SamplingParams, stop_tokens: list[int], rules: TokenRules) -> Sampling:
    """Without the seed and `min_tokens`, which each prompt has for itself."""
    vocab = rules.vocab_size
    if len(stop_tokens) > (most := min(MAX_STOP_TOKENS, vocab - 1)):
        raise RequestError(f"there are {len(stop_tokens)} stop tokens; the limit is {most}", "stop_token_ids")
    unset = params.top_k is None and params.top_p is None and params.min_p is None
    temperature = (0.0 if unset else 1.0) if params.temperature is None else params.temperature
    greedy = temperature < GREEDY_BELOW or params.top_k == 1 or params.top_p == 0
    return Sampling(
        temperature=0.0 if greedy else temperature,
        top_k=params.top_k if params.top_k and 0 < params.top_k < vocab else 0,
        top_p=params.top_p or 1.0,
        min_p=params.min_p or 0.0,
        repetition_penalty=params.repetition_penalty or 1.0,
        presence_penalty=params.presence_penalty or 0.0,
        frequency_penalty=params.frequency_penalty or 0.0,
        **rules.for_sampling(params),
        stop_tokens=tuple(stop_tokens),
        logprobs=params.logprobs and min(params.logprobs, vocab),
        prompt_logprobs=params.prompt_logprobs and min(params.prompt_logprobs, vocab),
    )


def as_text_options(params: SamplingParams, reply: ReplySpec | None) -> TextOptions:
    stops = [params.stop] if isinstance(params.stop, str) else params.stop or []
    if stops and not params.detokenize:
        raise RequestError("stop strings need detokenize=True", "stop")
    return TextOptions(
        tuple(filter(None, stops)),
        params.include_stop_str_in_output,
        params.skip_special_tokens,
        params.detokenize,
        reply,
    )
