"""transformers, as the judge of what a model should say."""

import torch

from . import published


def logprobs(model, tokens, dtype=torch.float32):
    """[positions, vocabulary]: row i predicts token i + 1."""
    # torch's grouped matmul refuses the tiny models' awkward sizes.
    options = {"dtype": dtype, "experts_implementation": "eager"}
    config = published.load_config(model)
    reference = published.model_class(config.model_type).from_pretrained(model, config=config, **options)
    with torch.no_grad():
        return reference(input_ids=torch.tensor([tokens])).logits[0].float().log_softmax(-1)


def scored_positions(result):
    """The tokens of a result's first choice with its prompt, and every (position, token, logprob) that it reports."""
    output = result.outputs[0]
    entries = [*output.prompt_logprobs, *output.logprobs]
    reported = [(at, token, score.logprob) for at, entry in enumerate(entries) for token, score in entry.items()]
    tokens = result.prompt_token_ids + output.token_ids
    assert [next(iter(entry)) for entry in entries] == tokens[1:]
    return tokens, reported


def errors(reported, expected):
    return torch.tensor([abs(logprob - expected[at, token].item()) for at, token, logprob in reported])
