"""What a caller may ask of one request. The limits here hold for every way in."""

from typing import Annotated, Any

from msgspec import Meta, Struct, structs

from ...protocol.config.sampling_defaults import Fraction, Penalty
from ...protocol.errors import RequestError
from ...protocol.sampling import MAX_LOGIT_BIASES, MAX_TOP_LOGPROBS
from .adapters import LoRARequest
from .guided import GuidedDecodingParams
from .tickets import DisaggregatedParams

MAX_CHOICES = 128
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024

TopCount = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]
Stop = Annotated[str, Meta(max_length=MAX_STOP_LENGTH)]
Biases = Annotated[dict[int, Annotated[float, Meta(ge=-100, le=100)]], Meta(max_length=MAX_LOGIT_BIASES)]


class SamplingParams(Struct, kw_only=True):
    """How to generate. With `temperature`, `top_k`, `top_p` and `min_p` all unset, decoding is greedy."""

    max_tokens: Annotated[int, Meta(ge=1)] | None = 32
    min_tokens: Annotated[int, Meta(ge=0)] | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    seed: int | None = None

    temperature: Annotated[float, Meta(ge=0, le=1e6)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    top_p: Fraction | None = None
    min_p: Fraction | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: Biases | None = None

    stop: Stop | Annotated[list[Stop], Meta(max_length=MAX_STOP_STRINGS)] | None = None
    stop_token_ids: list[int] | None = None
    end_id: int | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False

    bad: Stop | Annotated[list[Stop], Meta(max_length=MAX_LOGIT_BIASES)] | None = None
    bad_words: Annotated[list[Stop], Meta(max_length=MAX_LOGIT_BIASES)] | None = None
    bad_token_ids: Annotated[list[int], Meta(max_length=MAX_LOGIT_BIASES)] | None = None
    allowed_token_ids: list[int] | None = None

    use_beam_search: bool = False
    best_of: int | None = None  # the beam width, which is `n` if unset
    length_penalty: float | None = None
    early_stopping: int | bool | None = None

    guided_decoding: GuidedDecodingParams | None = None
    structured_outputs: GuidedDecodingParams | None = None  # vLLM's name for it

    logprobs: TopCount | None = None
    prompt_logprobs: TopCount | None = None

    # Only in Python:
    logits_processor: Any = None  # a `LogitsProcessor`, or a list of them
    embedding_bias: Any = None  # a number for each token
    return_context_logits: bool = False
    return_generation_logits: bool = False

    add_special_tokens: bool = True
    skip_special_tokens: bool = True
    detokenize: bool = True
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None  # -1 is as many as leave room for the answer

    # TensorRT-LLM's. These only matter to features that are refused:
    pad_id: int | None = None
    spaces_between_special_tokens: bool = True
    return_perf_metrics: bool = False
    # And these are refused if they ask for anything:
    additional_model_outputs: Any = None


UNSUPPORTED = {
    "additional_model_outputs": "leave it out",
}
PYTHON_ONLY = {
    "logits_processor": "use logit_bias or guided decoding",
    "embedding_bias": "use logit_bias",
    "return_context_logits": "ask for the prompt's logprobs",
    "return_generation_logits": "ask for logprobs",
}


def respell_params(params: SamplingParams) -> SamplingParams:
    """In one spelling. vLLM and TensorRT-LLM also take True for a count of logprobs, and read it as 1."""
    if params.guided_decoding and params.structured_outputs:
        raise RequestError("structured_outputs is another name for guided_decoding; give one", "structured_outputs")
    return structs.replace(
        params,
        guided_decoding=params.guided_decoding or params.structured_outputs,
        structured_outputs=None,
        logprobs=_as_count(params.logprobs),
        prompt_logprobs=_as_count(params.prompt_logprobs),
    )


def _as_count(given: int | None) -> int | None:
    return (int(given) or None) if isinstance(given, bool) else given


class PoolingParams(Struct, kw_only=True):
    """How to embed, classify or score. What is unset is as the checkpoint says."""

    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None  # -1 is the model's longest input
    add_special_tokens: bool = True
    prompt_name: str | None = None

    # For an embedding model:
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    normalize: bool | None = None
    # For a classifier. If it is false, the results are logits.
    use_activation: bool | None = None


class RequestOptions(Struct):
    """How the engine treats a request. Only the adapter changes a token."""

    priority: Fraction = 0.5
    timeout: Annotated[float, Meta(gt=0, le=10**7)] | None = None
    cache_salt: Annotated[str, Meta(max_length=1024)] | None = None
    disaggregated_params: DisaggregatedParams | None = None
    lora_request: LoRARequest | None = None
