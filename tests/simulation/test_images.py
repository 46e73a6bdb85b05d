"""Two images in prompts of the same tokens never share blocks, and the seeds with images catch it if they do."""

import pytest

from actors_engine.protocol.marks import Mark
from actors_engine.protocol.messages import Prompt
from simulation.seeds import simulate

SEEDS = [*range(2200, 2210), *range(2800, 2810)]  # the second ten have recurrent layers


def test_seeds_with_images():
    reached = {mark for seed in SEEDS for mark in simulate(seed)[1]}
    assert {Mark.HIT, Mark.PARTIAL_HIT, Mark.PREEMPTED, Mark.PULLED, Mark.RUNNER_DIED} <= reached


@pytest.mark.parametrize("seeds", [range(2200, 2250), range(2800, 2850)], ids=["attention", "recurrent"])
def test_a_cache_that_compares_only_tokens_is_caught(monkeypatch, seeds):
    monkeypatch.setattr(Prompt, "keys", property(lambda prompt: prompt.tokens))
    with pytest.raises(AssertionError, match=r"differs from the plain run|a hit on what nobody|read a wrong entry"):
        for seed in seeds:
            simulate(seed)
