"""What a step has made of each of its sequences, as the scheduler is told."""

from collections.abc import Container, Mapping

from ...protocol.messages import Delta, StepDone
from .prompt_scores import PromptScores
from .stage import LaunchedStep
from .verifier import NOT_FINITE, NewTokens


def report_step(
    launched: LaunchedStep,
    results: list[NewTokens],
    prompt_scores: Mapping[int, PromptScores],
    *,
    masked: Container[int],
    processed: Container[int],
    in_pipeline: bool,
) -> StepDone:
    """`results` has an entry for each sampled sequence. The other three containers go by the sequences' ids."""
    deltas = []
    broken = []
    unmasked = []  # sampled before their masks or their processors' results came, so their tokens are thrown away
    upcoming = iter(results)
    for sequence in launched.sequences:
        is_guided = sequence.slot.join.guided
        tokens, scores = next(upcoming) if sequence.sampled else ((), ())
        scored_prompt = prompt_scores.get(sequence.id, ())
        is_finite = NOT_FINITE not in tokens
        lacks_mask = is_guided and sequence.id not in masked
        lacks_processing = sequence.sampling.has_processors and sequence.id not in processed and is_finite
        if tokens and (lacks_mask or lacks_processing):
            unmasked.append(sequence.id)
        elif scored_prompt is None or not is_finite:
            broken.append(sequence.id)
        elif tokens or scored_prompt:
            delta = Delta(
                sequence.id,
                tokens,
                scores,
                scored_prompt,
                drafted=len(sequence.drafts),
                accepted=len(tokens[1:]),
                # Only a grammar and the earlier stages need to know the next drafts.
                proposed=sequence.slot.drafts if is_guided or in_pipeline else (),
            )
            deltas.append(delta)
    bucket = launched.shape.sampled_sequences if launched.shape.bucket else 0
    return StepDone(launched.step, tuple(deltas), tuple(broken), tuple(unmasked), bucket)
