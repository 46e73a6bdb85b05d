"""A recurrent draft model. Its mistakes would change no output and only cost speed, so its drafts are checked."""

import torch
import transformers

from actors_engine import SamplingParams
from support.drafts import watch_drafts
from support.local import generate, random_prompt

NAME = "qwen3.5-text"


def drafting(checkpoint):
    return {"decoding_type": "DraftTarget", "speculative_model": str(checkpoint(NAME)), "max_draft_len": 3}


def test_its_logits_are_those_of_transformers_after_hits_and_rejections(checkpoint, monkeypatch):
    """Its target is another model, with which it agrees at times because both choose between two tokens."""
    params = SamplingParams(max_tokens=16, temperature=3, seed=1, logit_bias={5: 100, 6: 100})
    jobs = [(random_prompt(40), params)] * 2 + [([7], params)]
    seen = watch_drafts(monkeypatch)
    run = generate(
        checkpoint(), jobs, in_turn=True, dtype="float32", max_num_tokens=16, speculative_config=drafting(checkpoint)
    )
    assert [result.cached_tokens for result in run.results] == [0, 39, 0]
    assert any(delta.accepted < delta.drafted for delta in run.deltas) and any(delta.accepted for delta in run.deltas)

    reference = transformers.AutoModelForCausalLM.from_pretrained(checkpoint(NAME), dtype=torch.float32)
    for _, known, drafts, logits in seen:
        with torch.no_grad():
            expected = reference(torch.tensor([[*known, *drafts[:-1]]])).logits[0, -len(drafts) :]
        torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)


def test_a_model_that_drafts_for_itself_is_always_right_in_a_batch(checkpoint):
    jobs = [(random_prompt(5 * length), SamplingParams(max_tokens=7 + length, ignore_eos=True)) for length in (1, 4, 7)]
    padding = {"batch_sizes": [4], "enable_padding": True}
    run = generate(
        checkpoint(NAME), jobs, max_num_tokens=24, cuda_graph_config=padding, speculative_config=drafting(checkpoint)
    )
    assert sum(delta.accepted for delta in run.deltas) == sum(delta.drafted for delta in run.deltas) > 12
