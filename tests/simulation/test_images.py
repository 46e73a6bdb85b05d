"""Two images in prompts of the same tokens never share blocks, and the seeds with images catch it if they do."""

import pytest

from actors_engine.protocol.marks import Mark
from actors_engine.protocol.messages import Prompt
from simulation.planting import assert_caught
from simulation.seeds import Feature, marks_of, seeds_with


def test_seeds_with_images():
    reached = {mark for seed in seeds_with(Feature.IMAGES, 20) for mark in marks_of(seed)}
    assert {Mark.HIT, Mark.PARTIAL_HIT, Mark.PREEMPTED, Mark.PULLED, Mark.RUNNER_DIED} <= reached


@pytest.mark.parametrize("layers", ["attention", "recurrent"])
def test_a_cache_that_compares_only_tokens_is_caught(monkeypatch, layers):
    monkeypatch.setattr(Prompt, "keys", property(lambda prompt: prompt.tokens))
    assert_caught(
        f"take two images for one, in {layers} layers",
        "differs from the plain run|a hit on what nobody|read a wrong entry",
        Feature.IMAGES | Feature.RECURRENT if layers == "recurrent" else Feature.IMAGES,
    )
