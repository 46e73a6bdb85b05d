"""How many drafts a sequence is worth."""

from types import SimpleNamespace

import pytest

from actors_engine.actors.scheduler.drafting import DraftPolicy
from actors_engine.protocol.config.engine import EngineConfig, parse_options
from actors_engine.protocol.messages import RunnerUp


@pytest.mark.parametrize(("on_gpu", "batch", "drafts"), [(False, 1, 3), (False, 100, 0), (True, 100, 3)])
def test_a_large_batch_keeps_drafting_where_rows_are_cheap(on_gpu, batch, drafts):
    options = {"model": "m", "max_num_tokens": 8192, "speculative_config": {"decoding_type": "MTP"}}
    drafting = DraftPolicy(parse_options(EngineConfig, options), lambda _: None)
    drafting.adapt_to(RunnerUp(1, None, on_gpu=on_gpu))
    record = SimpleNamespace(proposals=1, chance=0.85)
    fields = {"is_running": True, "drafts": record, "known": 9, "max_length": 99}
    running = [SimpleNamespace(id=id, submit=SimpleNamespace(processor=None), **fields) for id in range(batch)]
    assert {wanted.proposals for wanted in drafting.drafts_wanted(running, 8192).values()} == {drafts}
