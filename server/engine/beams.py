"""From a request's parameters to a beam search."""

import secrets
from typing import Any

from msgspec import structs

from ...protocol.errors import RequestError
from ...protocol.messages import BeamSearch, EarlyStopping, Submit
from ...protocol.sampling import MAX_BEAM_WIDTH, beam_candidates
from .params import PYTHON_ONLY, SamplingParams
from .validation import refuse_fields

MAX_LENGTH_PENALTY = 10
EARLY_STOPPING: dict[Any, EarlyStopping] = {None: "when full", 1: "when full", 0: "when unlikely"}  # TensorRT-LLM's
NOT_WITH_BEAMS = dict.fromkeys(PYTHON_ONLY, "leave one of them out")


def check_beams(params: SamplingParams, max_beam_width: int) -> None:
    if not params.use_beam_search:
        if params.best_of not in (None, params.n):
            raise RequestError("best_of must equal n, unless use_beam_search is set", "best_of")
        return
    refuse_fields(params, NOT_WITH_BEAMS, "does not work with beam search")
    width = _width(params)
    name = "n" if params.best_of is None else "best_of"
    if width < params.n:
        raise RequestError(f"best_of ({width}) is the beam width, and must be at least n ({params.n})", name)
    if width > max_beam_width:
        remedy = f", or start the engine with max_beam_width={width}" if width <= MAX_BEAM_WIDTH else ""
        raise RequestError(
            f"the beam width is {width}, but max_beam_width is {max_beam_width}; ask for at most that many{remedy}",
            name,
        )
    if not abs(params.length_penalty or 0) <= MAX_LENGTH_PENALTY:
        raise RequestError(
            f"length_penalty must be from -{MAX_LENGTH_PENALTY} to {MAX_LENGTH_PENALTY}", "length_penalty"
        )


def as_search(submit: Submit, params: SamplingParams, vocab_size: int) -> Submit:
    """For one prompt, whose choices are all made from the result."""
    sampling = submit.task.sampling
    width = _width(params)
    search = BeamSearch(
        id=secrets.token_hex(16),
        width=width,
        candidates=min(beam_candidates(width, len(sampling.stop_tokens)), vocab_size),
        length_penalty=params.length_penalty or 0.0,
        early_stopping=EARLY_STOPPING.get(params.early_stopping, "when certain"),
        prompt_logprobs=sampling.prompt_logprobs,
    )
    return structs.replace(submit, task=structs.replace(submit.task, beams=search))


def _width(params: SamplingParams) -> int:
    return params.n if params.best_of is None else params.best_of
