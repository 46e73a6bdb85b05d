"""The CPU sampler against the reference, which sorts, and both against the distribution that they should draw."""

import itertools
import math
from functools import cache

import pytest
import torch

from actors_engine.gpu.kernels import load_kernels
from actors_engine.gpu.sampler import Sampler
from actors_engine.protocol.messages import Join
from actors_engine.protocol.sampling import Sampling

VOCAB = 1003
HISTORY, PROMPT_LENGTH = (3, 9, 9, 500, 9, 77, 77, 1002), 4
BOTH = pytest.mark.parametrize("kernels", ["cpu", "reference"])
ops = cache(lambda name: load_kernels(name, torch.float32, 2))


def sample(kernels, logits, samplings, history=HISTORY, positions=None, allowed=None):
    rows = len(samplings)
    sampler = Sampler(ops(kernels), rows, max(positions or [len(history)]) + 1, logits.shape[-1])
    for seat, sampling in enumerate(samplings):
        sampler.seat(seat, Join(seat, history, PROMPT_LENGTH, sampling, 0, guided=allowed is not None))
        if allowed is not None:
            sampler.mask(seat, sum(1 << token for token in allowed).to_bytes(128, "little"))
    out, positions = torch.empty(rows, dtype=torch.int32), torch.tensor(positions or [len(history)] * rows).int()
    ops(kernels).sample(logits.expand(rows, -1).contiguous(), torch.arange(rows).int(), positions, sampler.state, out)
    assert torch.equal(sampler.state.tokens[torch.arange(rows), positions], out.clamp(min=0))
    return out.tolist()


EXTREMES = {
    "temperature": [0.0, 1e-5, 0.7, 1e6],
    "top_k": [2, 40, VOCAB - 1],
    "top_p": [1e-30, 0.5, 0.999],
    "min_p": [0.05, 1.0],
    "repetition_penalty": [0.01, 1.3, 100.0],
    "presence_penalty": [-2.0, 2.0],
    "frequency_penalty": [-2.0, 2.0],
    "logit_bias": [((9, 100.0),), ((9, -100.0), (1002, 4.0))],
    "min_tokens": [4, 5],
}


@pytest.mark.parametrize("allowed", [None, range(1, VOCAB, 7), [9, 77]], ids=["free", "masked", "only stop tokens"])
def test_every_pair_of_options_agrees_with_the_reference_in_a_mixed_batch(allowed):
    settings = [(name, value) for name, values in EXTREMES.items() for value in values]
    samplings = [
        Sampling(**{"seed": seed, "temperature": 1.0, "stop_tokens": (9, 77)} | dict(pair))
        for seed, pair in enumerate(itertools.combinations(settings, 2))
    ]
    logits = torch.randn(len(samplings), VOCAB, generator=torch.Generator().manual_seed(0)) * 2
    logits[:, list(HISTORY)] += 5
    tokens = sample("cpu", logits, samplings, allowed=allowed)
    assert tokens == sample("reference", logits, samplings, allowed=allowed)
    assert set(tokens) <= set(allowed or range(VOCAB))
    assert len(set(tokens)) >= min(30, len(allowed or range(VOCAB)))


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [8, 4, 2, 1, 1]),
        ({"temperature": 0.5}, [64, 16, 4, 1, 1]),
        ({"top_k": 3}, [8, 4, 2, 0, 0]),
        ({"top_k": 4}, [8, 4, 2, 1, 1]),  # a tie at the cut-off is kept
        ({"top_p": 0.6}, [8, 4, 0, 0, 0]),
        ({"top_k": 2, "top_p": 0.6}, [1, 0, 0, 0, 0]),
        ({"min_p": 0.2}, [8, 4, 2, 0, 0]),
    ],
)
@pytest.mark.parametrize("varied", ["seed", "choice", "position"])
def test_draws_follow_the_distribution(options, weights, varied):
    draws, options = 2000, {"temperature": 1.0} | options
    logits = torch.tensor([8.0, 4, 2, 1, 1]).log()
    samplings = [Sampling(**options | ({} if varied == "position" else {varied: i})) for i in range(draws)]
    tokens = sample("cpu", logits, samplings, (0,), list(range(1, draws + 1)) if varied == "position" else None)
    for token, weight in enumerate(weights):
        share = weight / sum(weights)
        assert abs(tokens.count(token) - draws * share) <= 4 * math.sqrt(draws * share * (1 - share))


@BOTH
@pytest.mark.parametrize(
    ("options", "winner"),
    [
        ({}, 3),
        ({"repetition_penalty": 2.0}, 600),  # the prompt's tokens too
        ({"presence_penalty": -1.0}, 9),  # only generated tokens, and once each
        ({"frequency_penalty": -1.0}, 77),  # generated twice
        ({"logit_bias": ((700, 6.0),)}, 700),
        ({"stop_tokens": (3,), "min_tokens": 5}, 9),
        ({"stop_tokens": (3,), "min_tokens": 4}, 3),
    ],
)
def test_each_adjustment_moves_the_winner(kernels, options, winner):
    logits = torch.zeros(VOCAB)
    logits[[3, 9, 77, 600]] = torch.tensor([5.0, 4.8, 4.2, 4.0])
    assert sample(kernels, logits, [Sampling(**options)]) == [winner]


@BOTH
@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
def test_a_row_that_is_not_finite_is_reported_alone(kernels, poison):
    logits = torch.zeros(2, VOCAB)
    logits[0, -1], logits[1, 5] = poison, 1
    assert sample(kernels, logits, [Sampling()] * 2) == [-1, 5]
    scores = Sampler(ops(kernels), 1, 1, VOCAB).score(logits, [5, 5], [1, 1])
    assert scores[0] is None
    assert scores[1].rank == 1


@BOTH
def test_logprobs(kernels):
    logits = torch.randn(3, VOCAB, generator=torch.Generator().manual_seed(1)) * 8
    logits[0, [900, 20]] = 50
    first, skipped, last = Sampler(ops(kernels), 1, 1, VOCAB).score(logits, [900, 1, 1002], [20, None, 0])
    expected = logits.double().log_softmax(-1)
    assert skipped is None
    assert [token for token, _ in first.top] == [20, 900, *logits[0].topk(20).indices[2:].tolist()]
    assert [value for _, value in first.top] == pytest.approx(expected[0].topk(20).values.tolist(), abs=1e-5)
    assert (first.rank, first.logprob) == (1, first.top[1][1])
    assert (last.top, last.rank) == ((), 1 + (logits[2] > logits[2, 1002]).sum())
    assert last.logprob == pytest.approx(expected[2, 1002].item(), abs=1e-5)
