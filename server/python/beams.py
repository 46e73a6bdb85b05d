"""vLLM's way to ask for a beam search, and to get its results."""

from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from ...protocol.errors import RequestError
from ...protocol.messages import FinishReason
from ...protocol.sampling import MAX_BEAM_WIDTH
from ..engine.adapters import LoRARequest
from ..engine.params import SamplingParams
from ..engine.tokenizer import Tokenizer
from .outputs import Logprob, RequestOutput

WHEN_CERTAIN = 2  # as `early_stopping`; vLLM never stops early, and this changes no beam


class BeamSearchParams(Struct):
    """For `LLM.beam_search`. `SamplingParams` with `use_beam_search` has more to choose from."""

    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    temperature: float = 0.0  # it has no effect on a search
    length_penalty: float = 1.0
    include_stop_str_in_output: bool = False
    structured_outputs: Any = None


@dataclass
class BeamSearchSequence:
    tokens: list[int]  # the prompt's, and then the beam's
    text: str  # of all those
    logprobs: list[dict[int, Logprob]]  # of the beam's
    cum_logprob: float
    finish_reason: FinishReason | None
    stop_reason: str | int | None
    lora_request: LoRARequest | None


@dataclass
class BeamSearchOutput:
    sequences: list[BeamSearchSequence]  # the best first


def as_sampling_params(params: BeamSearchParams) -> SamplingParams:
    if not isinstance(params, BeamSearchParams):
        raise RequestError(f"params is a {type(params).__name__}, not a BeamSearchParams", "params")
    if not isinstance(params.beam_width, int) or params.beam_width < 1:
        raise RequestError("beam_width must be a whole number, and at least 1", "beam_width")
    return SamplingParams(
        use_beam_search=True,
        best_of=params.beam_width,
        n=min(params.beam_width, MAX_BEAM_WIDTH),  # so that it is the width that is refused
        max_tokens=params.max_tokens,
        ignore_eos=params.ignore_eos,
        length_penalty=params.length_penalty,
        early_stopping=WHEN_CERTAIN,
        include_stop_str_in_output=params.include_stop_str_in_output,
        structured_outputs=params.structured_outputs,
        logprobs=0,
    )


def as_beams(result: RequestOutput, tokenizer: Tokenizer, adapter: LoRARequest | None) -> BeamSearchOutput:
    """If there are fewer beams than choices, the last is repeated among those, but not here."""
    sequences = []
    for output in {tuple(output.token_ids): output for output in result.outputs}.values():
        tokens = result.prompt_token_ids + output.token_ids
        sequence = BeamSearchSequence(
            tokens=tokens,
            text=tokenizer.wrapped.decode(tokens),
            logprobs=output.logprobs or [],
            cum_logprob=output.cumulative_logprob or 0.0,
            finish_reason=output.finish_reason,
            stop_reason=output.stop_reason,
            lora_request=adapter,
        )
        sequences.append(sequence)
    return BeamSearchOutput(sequences)
