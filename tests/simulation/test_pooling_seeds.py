"""The seeds that pool catch a scheduler that may do with a pooled sequence what it does with any other."""

import pytest
from msgspec import structs

from simulation import pooling
from simulation.planting import assert_caught
from simulation.seeds import Feature

PLANTED = {
    "cut an encoder's input into chunks": "enable_chunked_prefill",
    "skip tokens that count towards the mean": "kv_cache_config",
}


@pytest.mark.parametrize("bug", PLANTED)
def test_a_planted_bug_is_caught(monkeypatch, bug):
    fit_to_pooling = pooling.fit_to_pooling

    def leave_one_option(config, model):
        fitted = fit_to_pooling(config, model)
        if model.is_encoder != ("encoder" in bug):
            return fitted
        return structs.replace(fitted, **{PLANTED[bug]: getattr(config, PLANTED[bug])})

    monkeypatch.setattr(pooling, "fit_to_pooling", leave_one_option)
    assert_caught(bug, "differs from the plain run", Feature.POOLING)
