"""The sampler against the reference, which sorts, and both against the distribution that they should draw."""

import itertools
import math

import pytest
import torch

from actors_engine.gpu.kernels.interface import SampleRows, SampleRuns
from actors_engine.gpu.step.sampler import Sampler
from actors_engine.protocol.sampling import Sampling
from support.kernels import HEAVY, INTERPRETED, TESTED, both

VOCAB = 1003
HISTORY, PROMPT_LENGTH = (3, 9, 9, 500, 9, 77, 77, 1002), 4
BOTH = pytest.mark.parametrize("kernels", [TESTED, "reference"] if TESTED == "cpu" else [TESTED])


def ops(name):
    return both(torch.float32)[name == "reference"]


def integers(values):
    return torch.tensor(values, dtype=torch.int32)


def prepare(kernels, samplings, history=HISTORY, positions=None, allowed=None, relaxed=0, delta=0.0):
    rows = len(samplings)
    sampler = Sampler(ops(kernels), rows, max(positions or [len(history)]) + 1)
    for slot, sampling in enumerate(samplings):
        sampler.add_sequence(slot, history, PROMPT_LENGTH, sampling)
    mask = bytearray(sum(1 << token for token in allowed or ()).to_bytes(128, "little"))
    columns = range(rows), positions or [len(history)] * rows, [allowed is not None] * rows
    masks = torch.frombuffer(mask, dtype=torch.int32).repeat(rows, 1)
    return SampleRows(*map(integers, columns), masks, integers([relaxed] * rows), delta), sampler.state


def sample(kernels, logits, samplings, *arguments, **options):
    out = integers([0] * len(samplings))
    ops(kernels).sample(
        logits.expand(len(out), -1).contiguous(), *prepare(kernels, samplings, *arguments, **options), out
    )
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
    "bad_words": [((1002, 9), (77, 1002, 77), (9, 1002, 500), (500, 9, 77, 77, 1002, 3))],
}


@HEAVY
@pytest.mark.parametrize("allowed", [None, range(1, VOCAB, 7), [9, 77]], ids=["free", "masked", "only stop tokens"])
def test_every_pair_of_options_agrees_with_the_reference_in_a_mixed_batch(allowed):
    settings = [(name, value) for name, values in EXTREMES.items() for value in values]
    samplings = [
        Sampling(**{"seed": seed, "temperature": 1.0, "stop_tokens": (9, 77)} | dict(pair))
        for seed, pair in enumerate(itertools.combinations(settings, 2))
    ]
    logits = torch.randn(len(samplings), VOCAB, generator=torch.Generator().manual_seed(0)) * 2
    logits[:, list(HISTORY)] += 5
    tokens = sample(TESTED, logits, samplings, allowed=allowed)
    assert tokens == sample("reference", logits, samplings, allowed=allowed)
    assert set(tokens) <= set(allowed or range(VOCAB))
    assert len(set(tokens)) >= min(30, len(allowed or range(VOCAB)))


@HEAVY
@pytest.mark.parametrize("allowed", [None, range(1, VOCAB, 7)], ids=["free", "masked"])
def test_processed_logits_agree_with_the_reference_and_keep_the_sampled_token(allowed):
    options = [{name: value} for name, values in EXTREMES.items() for value in values]
    options += [{"top_k": 40, "top_p": 0.8, "min_p": 0.01}, {"temperature": 0.0, "top_k": 2}, {"top_k": 2}]
    samplings = [Sampling(**{"temperature": 0.9, "stop_tokens": (9, 77)} | chosen) for chosen in options]
    logits = torch.randn(len(samplings), VOCAB, generator=torch.Generator().manual_seed(0)) * 2
    tokens = integers(sample(TESTED, logits, samplings, allowed=allowed))
    top = integers([0] * (len(samplings) - 1) + [-1])
    ours, expected = logits.clone(), logits.clone()
    for kernels, rows in ((TESTED, ours), ("reference", expected)):
        ops(kernels).process_logits(rows, *prepare(kernels, samplings, allowed=allowed), tokens, top)
    torch.testing.assert_close(ours.clamp(min=-1e20), expected.clamp(min=-1e20), rtol=1e-5, atol=1e-4)
    assert ours.isfinite().all() and (ours[range(len(tokens)), tokens] > -1e20).all()
    assert torch.equal(ours[-1], logits[-1]) and (ours[options.index({"top_k": 2})] > -1e20).sum() == 2


@BOTH
def test_a_bad_word_is_matched_against_the_output_alone(kernels):
    logits = torch.zeros(VOCAB)
    logits[[5, 6]] = torch.tensor([2.0, 1.0])
    output = HISTORY[PROMPT_LENGTH:]
    beginnings = [output[-1:], output, HISTORY[PROMPT_LENGTH - 1 :], output[:-1], (8, *output[1:])]
    samplings = [Sampling(bad_words=((1, 2, 3), (*beginning, 5))) for beginning in beginnings]
    assert sample(kernels, logits, samplings) == [6, 6, 5, 5, 5]


@pytest.mark.skipif(TESTED != "cuda", reason="only these kernels cut a row into chunks")
def test_a_row_in_several_chunks_gets_the_plain_token(monkeypatch):
    monkeypatch.setattr("actors_engine.gpu.kernels.cuda.kernels.VOCABULARY_CHUNK", 128)
    settings = [{name: value} for name, values in EXTREMES.items() for value in values]
    settings += [{"top_k": k, "top_p": 0.8, "temperature": 3.0} for k in (5, 60, 200)]
    samplings = [
        Sampling(**{"seed": seed, "temperature": 1.0, "stop_tokens": (9, 1002)} | setting)
        for seed, setting in enumerate(settings)
    ]
    logits = (torch.randn(len(samplings), VOCAB, generator=torch.Generator().manual_seed(0)) * 16).round() / 8  # ties
    logits[:, list(HISTORY)] += 5
    assert sample(TESTED, logits, samplings) == sample("reference", logits, samplings)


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
@pytest.mark.skipif(TESTED == "cuda" and INTERPRETED, reason="thousands of draws would take the interpreter hours")
@pytest.mark.parametrize("varied", ["seed", "choice", "position"])
def test_draws_follow_the_distribution(options, weights, varied):
    draws, options = 2000, {"temperature": 1.0} | options
    logits = torch.tensor([8.0, 4, 2, 1, 1]).log()
    samplings = [Sampling(**options | ({} if varied == "position" else {varied: i})) for i in range(draws)]
    tokens = sample(TESTED, logits, samplings, (0,), list(range(1, draws + 1)) if varied == "position" else None)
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
    assert Sampler(ops(kernels), 1, 1).score(logits, [5, 5], 1) is None
    assert Sampler(ops(kernels), 1, 1).score(logits[1:], [5], 1)[0].rank == 1


@BOTH
@pytest.mark.parametrize(
    ("options", "allowed", "top_k", "delta", "taken"),
    [
        ({}, None, 3, 0.31, True),
        ({}, None, 2, 0.31, False),
        ({}, None, 3, 0.29, False),
        ({"temperature": 0.01}, None, 3, 0.31, True),
        ({}, [3, 9], VOCAB, 1.0, False),
        ({"stop_tokens": (77,), "min_tokens": 9}, None, VOCAB, 1.0, False),
        ({"logit_bias": ((77, -100.0),)}, None, VOCAB, 1.0, False),
    ],
)
def test_a_relaxed_draft_is_taken_if_it_is_close_and_allowed(kernels, options, allowed, top_k, delta, taken):
    logits = torch.full([VOCAB], -50.0)
    logits[[3, 9, 77]] = torch.tensor([0.5, 0.3, 0.2]).log() + 7
    tokens = sample(kernels, logits, [Sampling(**options)], (1, 1, 1, 1, 77), [4], allowed, top_k, delta)
    assert tokens == [77 if taken else 3]


@BOTH
@pytest.mark.parametrize(
    ("sampled", "accepted", "after"),
    [
        ([5, 6, 7, 8], 3, [5, 6, 7, 8]),
        ([5, 9, 7, 8], 1, [5, 9, 7, 0]),
        ([9, 6, 7, 8], 0, [9, 6, 7, 0]),
        ([5, 6, -1, 8], 1, [5, 6, 7, 0]),  # the next step will come upon that row again
        ([-1, 6, 7, 8], 0, [0, 6, 7, 0]),
    ],
)
def test_drafts_are_accepted_up_to_the_first_that_was_not_sampled(kernels, sampled, accepted, after):
    tokens, none = integers([[0] * 5, [1, 5, 6, 7, 0]]), integers([0] * 5)
    samples = SampleRows(integers([0, 1, 1, 1, 1]), integers([2, 1, 2, 3, 4]), none, none, none)
    runs = SampleRuns(integers([0, 1]), integers([0, 3]), integers([9, 9]))
    ops(kernels).accept(integers([4, *sampled]), samples, runs, tokens)
    assert (runs.accepted.tolist(), tokens.tolist()) == ([0, accepted], [[0, 0, 4, 0, 0], [1, *after]])


@BOTH
def test_logprobs(kernels):
    logits = torch.randn(3, VOCAB, generator=torch.Generator().manual_seed(1)) * 8
    logits[0, [900, 20]] = 50
    first, _ = Sampler(ops(kernels), 1, 1).score(logits[:2], [900, 1], 20)
    (last,) = Sampler(ops(kernels), 1, 1).score(logits[2:], [1002], 0)
    expected = logits.double().log_softmax(-1)
    assert [token for token, _ in first.top] == [20, 900, *logits[0].topk(20).indices[2:].tolist()]
    assert [value for _, value in first.top] == pytest.approx(expected[0].topk(20).values.tolist(), abs=1e-5)
    assert (first.rank, first.logprob) == (1, first.top[1][1])
    assert (last.top, last.rank) == ((), 1 + (logits[2] > logits[2, 1002]).sum())
    assert last.logprob == pytest.approx(expected[2, 1002].item(), abs=1e-5)
