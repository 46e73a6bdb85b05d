"""Adapters wait their turn for a slot, and the seeds with adapters catch the bugs that are planted here."""

from dataclasses import replace

import trio

from actors_engine.actors.scheduler.adapters import AdapterPolicy
from actors_engine.gpu.adapters.residents import ResidentAdapters
from actors_engine.protocol.adapters import Adapter
from actors_engine.protocol.marks import Mark
from actors_engine.protocol.messages import Prompt
from simulation.adapters import with_adapter
from simulation.engine import SimulatedEngine
from simulation.planting import assert_caught, catches_each
from simulation.scenario import plain_scenario
from simulation.seeds import Feature, marks_of, seeds_with
from simulation.test_policies import client, visit_all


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
        engine.scheduler.suspects._by_rank.update(engine.scheduler.sequences.values())
    assert engine.marks[Mark.PREEMPTED]


def test_adapters_are_replaced_amid_updates_aborts_and_deaths():
    reached = {mark for seed in seeds_with(Feature.ADAPTERS | Feature.TRAINER, 20) for mark in marks_of(seed)}
    assert {Mark.WAITED_FOR_AN_ADAPTER_SLOT, Mark.RUNNER_DIED, Mark.RELOAD_REFUSED} <= reached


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

test_a_planted_bug_is_caught = catches_each(PLANTED, Feature.ADAPTERS)


def test_a_cache_that_adapters_share_is_caught(monkeypatch):
    monkeypatch.setattr(Prompt, "empty", lambda salt, adapter: Prompt((), salt, adapter))
    assert_caught(
        "let adapters share blocks", "differs from the plain run|the drafter read a wrong entry", Feature.ADAPTERS
    )
