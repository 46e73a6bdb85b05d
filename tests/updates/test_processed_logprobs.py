"""`logprobs_mode: processed_logprobs` reports the distribution that was sampled from."""

import pytest
import torch
from msgspec import structs
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from actors_engine import SamplingParams
from support import tiny
from support.local import PLAINEST, generate, random_prompt

PROCESSED = {"logprobs_mode": "processed_logprobs", "max_logprobs": tiny.VOCAB}
BASE = SamplingParams(max_tokens=10, seed=3, temperature=0.7, ignore_eos=True, logprobs=tiny.VOCAB, prompt_logprobs=1)
WARPERS = {"top_k": (9, TopKLogitsWarper), "top_p": (0.6, TopPLogitsWarper), "min_p": (0.1, MinPLogitsWarper)}


def as_row(logprobs):
    row = torch.full([1, tiny.VOCAB], -torch.inf)
    row[0, list(logprobs)] = torch.tensor([entry.logprob for entry in logprobs.values()])
    return row


def test_they_are_the_raw_ones_after_transformers_warpers_in_any_batch(checkpoint):
    jobs = [(random_prompt(9), structs.replace(BASE, **{name: value})) for name, (value, _) in WARPERS.items()]
    raw = generate(checkpoint(), jobs, max_logprobs=tiny.VOCAB).outputs
    processed = generate(checkpoint(), jobs, **PROCESSED, speculative_config={"decoding_type": "NGram"}).outputs
    assert processed == generate(checkpoint(), jobs, **PROCESSED, **PLAINEST).outputs
    for (before,), (after,), (value, warper) in zip(raw, processed, WARPERS.values(), strict=True):
        assert (after.token_ids, after.prompt_logprobs) == (before.token_ids, before.prompt_logprobs)
        for theirs, ours in zip(before.logprobs, after.logprobs, strict=True):
            expected = warper(value)(None, TemperatureLogitsWarper(0.7)(None, as_row(theirs))).log_softmax(-1)
            assert len(ours) < tiny.VOCAB
            assert as_row(ours)[0].tolist() == pytest.approx(expected[0].tolist(), abs=1e-5)
