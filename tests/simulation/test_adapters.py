"""Adapters wait their turn for a slot, and the seeds with adapters catch the bugs that are planted here."""

import re
from collections import Counter
from dataclasses import replace

import pytest
import trio

from actors_engine.actors.scheduler.adapters import AdapterPolicy
from actors_engine.gpu.adapters.residents import ResidentAdapters
from actors_engine.protocol.adapters import Adapter
from actors_engine.protocol.marks import Mark
from actors_engine.protocol.messages import Prompt
from simulation.adapters import with_adapter
from simulation.engine import SimulatedEngine
from simulation.scenario import plain_scenario
from simulation.seeds import simulate
from simulation.test_policies import client, visit_all
from simulation.test_seeds import plant

WITH_A_TRAINER = [*range(1550, 1566), *range(1750, 1754)]


def client_of(digest, **options):
    plain = client(**options)
    return replace(plain, submits=[with_adapter(plain.submits[0], digest and Adapter(digest))])


async def test_busy_adapters_do_not_starve_another_nor_does_it_hold_up_the_rest(autojump_clock):
    async with SimulatedEngine(plain_scenario(max_loras=2)).started() as engine:
        busy = [client_of("ab"[at % 2], max_tokens=20, arrives=0.03 * at) for at in range(60)]
        late = [client_of(digest, max_tokens=1, arrives=0.1) for digest in ("c", None)]
        *others, (_, third_adapter), (_, base_model) = await visit_all(engine, [*busy, *late])
        assert base_model < third_adapter < others[30][1]
        assert engine.marks[Mark.ADAPTER_DRAINED]
        joined = [join.prompt.adapter for step in engine.runners.steps for join in step.joins]
        assert joined.index(Adapter("c")) > 6, "the adapter that kept its slot took no sequence meanwhile"


async def test_suspects_take_a_slot_from_those_that_have_been_cleared(autojump_clock):
    """A pipeline can lose steps with more adapters than slots: one step's sequence was preempted before the next."""
    async with SimulatedEngine(plain_scenario(max_loras=1)).started() as engine, trio.open_nursery() as nursery:
        nursery.start_soon(visit_all, engine, [client_of("a"), client_of("b")])
        await trio.sleep(0.0005)
        engine.scheduler.suspects.update(engine.scheduler.sequences.values())
    assert engine.marks[Mark.PREEMPTED]


def test_adapters_are_replaced_amid_updates_aborts_and_deaths():
    reached = sum((simulate(seed)[1] for seed in WITH_A_TRAINER), Counter())
    assert reached[Mark.WAITED_FOR_AN_ADAPTER_SLOT] and reached[Mark.RUNNER_DIED] and reached[Mark.RELOAD_REFUSED]


PLANTED = {
    "admit more adapters than slots": (
        AdapterPolicy.admissible,
        "in_use.add(adapter)",
        "pass",
        "more adapters run than there are slots",
    ),
    "take a slot over without loading": (
        ResidentAdapters.join,
        "return is_new",
        "return is_new and not is_full",
        ResidentAdapters.join,
        "is_new = ",
        "is_full = len(self.slots) == self._count; is_new = ",
        "differs from the plain run",
    ),
}


def expect_complaint(complaint):
    with pytest.raises(AssertionError) as caught:
        for seed in range(550, 600):
            simulate(seed)
    assert re.search(complaint, str(caught.value))


@pytest.mark.parametrize("bug", PLANTED)
def test_a_planted_bug_is_caught(monkeypatch, bug):
    *changes, complaint = PLANTED[bug]
    plant(monkeypatch, changes)
    expect_complaint(complaint)


def test_a_cache_that_adapters_share_is_caught(monkeypatch):
    monkeypatch.setattr(Prompt, "empty", lambda salt, adapter: Prompt((), salt, adapter))
    expect_complaint("differs from the plain run|the drafter read a wrong entry")
