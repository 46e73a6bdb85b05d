"""Scenarios in which some clients search, and a beam search that needs no pool, steps or actors."""

import random
from dataclasses import replace

from msgspec import structs

from actors_engine.protocol import messages as m
from actors_engine.protocol.sampling import Scored, beam_candidates

from .fake_model import Outcome, plain_run, token_bytes


def with_searches(scenario):
    rng = random.Random(f"beams {scenario.seed}")
    for number, client in enumerate(scenario.clients):
        if number and rng.random() < 0.4:
            continue
        first = client.submits[0]
        sampling = first.task.sampling
        width = rng.randint(len(client.submits), 3)
        search = m.BeamSearch(
            id=str(number),
            width=width,
            candidates=beam_candidates(width, len(sampling.stop_tokens)),
            length_penalty=rng.choice([0.0, 1.0, 2.0]),
            early_stopping=rng.choice(["when full", "when unlikely", "when certain"]),
            prompt_logprobs=sampling.prompt_logprobs,
        )
        changes = {"beams": search, "max_tokens": min(first.task.max_tokens, 8)}
        client.submits = [structs.replace(one, task=structs.replace(one.task, **changes)) for one in client.submits]
        client.turns = 1
    return scenario


def plain_beam(submit, layout, seen):
    """What the choice must be. If the search that gave `seen` was cut short, it is as it stood at that length."""
    task = submit.task
    options = task.beams
    is_cut_short = seen.ending.reason not in ("stop", "length")
    prompt_logprobs = _next_tokens(submit, Outcome(), layout, seen.weights).prompt_logprobs
    running = [Outcome(prompt_logprobs=prompt_logprobs)]
    finished = []

    def chosen(beams):
        return beams[min(task.sampling.choice, len(beams) - 1)]

    def score(beam, length=None):
        return _logprob(beam) / max(length or len(beam.tokens), 1) ** options.length_penalty

    while running:
        answers = [_next_tokens(submit, beam, layout, seen.weights) for beam in running]
        error = next((answer.ending for answer in answers if answer.ending and answer.ending.reason == "error"), None)
        has_crashed = not all(answer.ending for answer in answers)
        if error or has_crashed or (is_cut_short and len(running[0].tokens) == len(seen.tokens)):
            return replace(chosen(running), ending=error)
        candidates = []
        for beam, answer in zip(running, answers, strict=True):
            if answer.tokens:
                candidates += [_extended(submit, beam, answer.logprobs[0].top, at) for at in answer.logprobs[0].top]
            else:
                finished.append(replace(beam, ending=answer.ending))
        candidates.sort(key=_logprob, reverse=True)
        finished += [beam for beam in candidates[: options.width] if beam.ending]
        finished = sorted(finished, key=score, reverse=True)[: options.width]
        running = [beam for beam in candidates if not beam.ending][: options.width]
        if running and len(finished) == options.width:
            is_certain = options.early_stopping == "when certain" and options.length_penalty > 0
            best = score(running[0], task.max_tokens if is_certain else None)
            if options.early_stopping == "when full" or best <= score(finished[-1]):
                break
    return chosen(finished)


def _logprob(beam):
    total = 0.0
    for scored in beam.logprobs:  # `sum` rounds less often
        total += scored.logprob
    return total


def _next_tokens(submit, beam, layout, weights):
    sampling = structs.replace(submit.task.sampling, logprobs=submit.task.beams.candidates, processed_logprobs=True)
    probe = structs.replace(submit, task=m.Generate(1, sampling), generated=tuple(beam.tokens))
    return plain_run(probe, layout, weights)


def _extended(submit, beam, top, entry):
    token, logprob = entry
    rank = 1 + sum(other > logprob for _, other in top)
    tokens = [*beam.tokens, token]
    beam = replace(beam, tokens=tokens, logprobs=[*beam.logprobs, Scored(token, logprob, rank, ())])
    if token in submit.task.sampling.stop_tokens:
        return replace(beam, ending=m.Ending("stop", token))
    text = beam.text + token_bytes(token, True).decode()
    if stop := max((stop for stop in submit.text.stop if text.endswith(stop)), key=len, default=None):
        return replace(beam, text=text.removesuffix(stop), ending=m.Ending("stop", stop))
    return replace(beam, text=text, ending=m.Ending("length") if len(tokens) == submit.task.max_tokens else None)
